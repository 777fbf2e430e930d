"""Write a run's settings into the chat template, so that they are saved and exported with the model.

Each setting is a Jinja statement in front of the original template. Values are literals, so they are never evaluated.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
VALUE = rf"""(?:{STRING}|[^"'%])*"""
SYSTEM = "{% if messages[0]['role'] != 'system' %}{% set messages = [{'role': 'system', 'content': VALUE}] + messages %}{% endif %}"  # noqa: E501
OPTION = "{% set NAME = NAME if NAME is defined else VALUE %}"
DATE = "{% macro strftime_now(format) %}{{ VALUE[format] }}{% endmacro %}"
END_TOKEN = "{% set eos_token = VALUE %}"
AS_PARTS = (
    "{% set given = namespace(messages=[]) %}{% for message in messages %}{% set given.messages = given.messages + "
    "[dict(message, content=[{'type': 'text', 'text': message.content}]) if message.content is string else message] %}"
    "{% endfor %}{% set messages = given.messages %}"
)
CALLS_AS_TEXT = (
    "{% for call in reply.tool_calls %}{{ '\\n' if reply.content or not loop.first }}"
    "{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
)
FOR_SCORING = "{% macro turns(messages, tools, add_generation_prompt) %}"
AFTER_TURNS = "{% endmacro %}{% set reply = messages[-1] %}"


def _pattern(statement: str) -> str:
    return re.escape(statement).replace("VALUE", VALUE).replace("NAME", r"\w+")


STATEMENTS = re.compile("|".join(map(_pattern, (SYSTEM, OPTION, DATE, END_TOKEN, AS_PARTS))), re.DOTALL)


def split(template: str) -> tuple[list[str], str]:
    """Split a template into the statements that were added, newest first, and the original template."""
    statements, end = [], 0
    while match := STATEMENTS.match(template, end):
        statements.append(match[0])
        end = match.end()
    return statements, template[end:]


def _with(template: str, form: str, literal: str) -> str:
    statement, prefix = form.replace("VALUE", literal), form.partition("VALUE")[0]
    current = next((added for added in split(template)[0] if added.startswith(prefix)), None)
    return template if current == statement else statement + template


def with_system(template: str, system: str) -> str:
    return _with(template, SYSTEM, json.dumps(system, ensure_ascii=False))


def with_options(template: str, options: Mapping[str, Any]) -> str:
    """`chat_template_kwargs` as defaults, which a caller of `apply_chat_template` can still override."""
    for name, value in sorted(options.items()):
        template = _with(template, OPTION.replace("NAME", name), repr(value))
    return template


def has_options(template: str) -> bool:
    return any(re.match(_pattern(OPTION), added) for added in split(template)[0])


def with_eos_token(template: str, token: str) -> str:
    return _with(template, END_TOKEN, repr(token))


def with_date(template: str, date: str) -> str:
    """Make the template print this date instead of today's. A date that was fixed earlier is kept."""
    formats = [literal[1:-1] for literal in re.findall(rf"strftime_now\(\s*({STRING})", template)]
    if not formats or without_date(template) != template:
        return template
    return _with(template, DATE, repr({code: datetime.fromisoformat(date).strftime(code) for code in formats}))


def without_date(template: str) -> str:
    statements, original = split(template)
    return "".join(added for added in statements if not added.startswith(DATE.partition("VALUE")[0])) + original


def with_parts(template: str) -> str:
    """Some multimodal templates print a message only if its content is a list of parts."""
    statements, original = split(template)
    return "".join(statements) + AS_PARTS + original


def for_scoring(template: str, lead: str, calls: tuple[str, str] | None) -> str:
    """A reward model's template: the prompt as the policy sees it, then the answer, with no EOS token.

    The last token therefore always belongs to the reply. `lead` is the text that the template puts before an answer.
    `calls` is the text before and after the tool calls in a reply to "Hello", or None if it cannot render any.
    """
    body = template.removesuffix("\n")  # Jinja drops a final newline; a comment below records it for `for_generation`
    if calls:
        alone = (
            "[{'role': 'user', 'content': 'Hello'}, dict(role='assistant', content='', tool_calls=reply.tool_calls)]"
        )
        shown = f"{{{{ turns({alone}, none, false).removeprefix({calls[0]!r}).rsplit({calls[1]!r}, 1)[0] }}}}"
    else:
        shown = CALLS_AS_TEXT
    return (
        FOR_SCORING + body + AFTER_TURNS + f"{{#{template[len(body) :]}#}}" + "{% if reply.role != 'assistant' %}"
        "{{ turns(messages, tools, add_generation_prompt) }}{% else %}"
        f"{{{{ turns(messages[:-1], tools, true) + {lead!r} + reply.content | default('') }}}}"
        f"{{% if reply.tool_calls %}}{shown}{{% endif %}}{{% endif %}}"
    )


def for_generation(template: str) -> str:
    """The inverse of `for_scoring`."""
    if not template.startswith(FOR_SCORING):
        return template
    body, _, rest = template.removeprefix(FOR_SCORING).rpartition(AFTER_TURNS)
    return body + "\n" * rest.startswith("{#\n")
