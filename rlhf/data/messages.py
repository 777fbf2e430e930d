"""Normalise conversations from many formats into the messages that chat templates take."""

import json
import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from rlhf.data.records import Message, Prompt, Reply
from rlhf.data.row import Malformed, Row, Unusable, is_blank, is_true, sequence, short_repr, text
from rlhf.data.tools import tool_calls_of, tools_of

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # in ShareGPT, the text of such a turn is the call as JSON
REASONING = ("reasoning_content", "thinking", "reasoning")
WEIGHTS = ("weight", "loss", "train")
SPEAKER = re.compile(r"\n\n(Human|Assistant):")
DIFFERENT_PROMPTS = "the conversations differ before the last reply"


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": _stripped(content)}


def _stripped(content: str) -> str:
    """Strip white space, but keep a first indent that looks like code: a tab, four spaces, or a repeated two."""
    rest = content.strip()
    if not rest or content[0] == rest[0]:
        return rest
    indent = content[: content.index(rest[0])].rpartition("\n")[2]
    is_code = re.fullmatch(r"[ \t]*\t[ \t]*| {4,}", indent) or (indent in ("  ", "   ") and "\n  " in rest)
    return indent + rest if is_code else rest


def answered(prompt: list[Message], reply: str | Reply) -> list[Message]:
    return [*prompt, (Reply(reply) if isinstance(reply, str) else reply).message]


def turn_text(message: Message) -> str:
    return Reply.of(message).shown


def mask_assistant_turns(prompt: Prompt) -> Prompt:
    """The same prompt with weight 0 on its assistant turns, so that they get no loss."""
    if isinstance(prompt, str):
        return prompt
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]


def with_tools(prompt: Prompt, tools: Any) -> Prompt:
    """Attach the tool schemas from a row's `tools` field to the prompt's first message."""
    if not tools or isinstance(prompt, str) or not prompt or not (schemas := tools_of(tools)):
        return prompt
    return [{**prompt[0], "tools": schemas}, *prompt[1:]]


def row_tools(row: Row) -> Any:
    return row.get(row.column("tools", "functions"))


def is_cut_off(row: Row) -> bool:
    """Whether a row or a message says that its reply stopped at the token limit."""
    return is_true(row.get("cut_off")) or row.get("finish_reason") == "length"


def excerpt(content: Prompt, limit: int) -> str:
    """A text, or a conversation's last turn, on one line of at most `limit` characters."""
    line = " ".join((content if isinstance(content, str) else content[-1]["content"]).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def conversation(value: Any) -> list[Message]:
    return [
        _message(message)
        for item in ([value] if isinstance(value, dict) else sequence(value))
        for message in _turns(item)
    ]


def _turns(item: Any) -> list[Any]:
    """ms-swift's ShareGPT layout has a question and its reply in one item."""
    if isinstance(item, dict) and "human" in item and "assistant" in item:
        return [{"role": role, "content": item[role]} for role in ("human", "assistant")]
    return [item]


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def is_transcript(value: str) -> bool:
    return value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(transcript: str) -> list[Message]:
    """Parse Anthropic's HH format, where each turn starts with a blank line and "Human:" or "Assistant:"."""
    before, *parts = SPEAKER.split("\n\n" + transcript.lstrip())
    if before.strip():
        raise Malformed(f"expected a transcript that starts with 'Human:', not {short_repr(transcript)}")
    return [turn(ROLES[speaker.lower()], content) for speaker, content in zip(parts[::2], parts[1::2], strict=True)]


def alternating(turns: list[Message]) -> list[Message]:
    """Merge consecutive turns of one role, which chat templates reject. A quoted "Human:" can produce them."""
    runs = groupby(turns, key=lambda message: message["role"])
    return [turn(role, "\n\n".join(message["content"] for message in run)) for role, run in runs]


def _message(item: Any) -> Message:
    if not isinstance(item, dict) or not ("content" in item or "value" in item or "text" in item or "role" in item):
        raise Malformed(f"expected a message with a role and content, not {short_repr(item)}")
    role = text(item.get("role") or item.get("from")).strip().lower()
    content = _first(item, ("content", "value", "text"))
    if role in CALL_ROLES:
        role, content, item = "assistant", "", item | {"tool_calls": content}
    if role not in ROLES:
        raise Malformed(f"a message has the role {short_repr(role)}; the roles are system, user, assistant and tool")
    if ROLES[role] == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = content if isinstance(content, list) else []
    message = turn(ROLES[role], "".join(map(_part, parts)) if isinstance(content, list) else text(content))
    if len(item) > 2 or parts:
        message.update(_fields(message["role"], item, parts))
    return message


def _fields(role: str, item: dict[str, Any], parts: list[Any]) -> Any:
    fields: dict[str, Any] = {"tools": tools_of(item.get("tools"))}
    if role == "tool":
        fields |= {name: text(item.get(name)) for name in ("name", "tool_call_id")}
    if role == "assistant":
        reasoning = [text(_first(part, (*REASONING, "text"))) for part in parts if _is_reasoning(part)]
        fields["reasoning_content"] = (text(_first(item, REASONING)) or "".join(reasoning)).strip()
        fields["tool_calls"] = tool_calls_of(item.get("tool_calls") or item.get("function_call"))
        fields["cut_off"] = is_cut_off(Row(item, ""))
    fields = {name: value for name, value in fields.items() if value}
    return fields | {"weight": 0} if role == "assistant" and _is_masked(_first(item, WEIGHTS)) else fields


def _first(item: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), None)


def _is_masked(weight: Any) -> bool:
    value = "1" if is_blank(weight) else str(weight).strip().lower().removesuffix(".0")
    if value not in ("0", "false", "no", "1", "true", "yes"):
        raise Malformed(f"a message's weight is {short_repr(weight)}; it must be 1 to train on it, or 0 to mask it")
    return value in ("0", "false", "no")


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and "type" in p for p in content)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return text(part)
    if _is_reasoning(part):
        return ""
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise Unusable("holds content other than text")
    return text(part.get("text") or part.get("value"))


def as_prompt(value: Any, chat: bool) -> Prompt:
    """Messages become a conversation. A string becomes a user turn, or stays raw text if `chat` is false.

    An HH transcript is parsed only if it ends with "Assistant:". Otherwise it may be a quotation in a question.
    """
    if isinstance(value, list | dict):
        return conversation(value)
    content = text(value)
    if chat and content.rstrip().endswith("\n\nAssistant:") and is_transcript(content):
        return alternating(transcript_turns(content)[:-1])
    return [turn("user", content)] if chat else content


def join_turns(prompt: Prompt, turns: list[Message]) -> list[Message]:
    """Join a prompt and the turns in another column, which either continue it or repeat the whole conversation."""
    prompt = [turn("user", prompt)] if isinstance(prompt, str) else prompt
    if not prompt or not turns or turns[0]["role"] == "assistant":
        return prompt + turns
    if prompt[-1]["role"] == "assistant" and prompt_key(turns[: len(prompt)]) != prompt_key(prompt):
        return prompt + turns
    return [prompt[0], *turns] if prompt[0]["role"] == "system" != turns[0]["role"] else turns


def split_reply(messages: list[Message]) -> tuple[list[Message], Message]:
    """Split a conversation into its prompt and its last turn, which must be the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        raise Unusable("does not end with the assistant's reply")
    return messages[:-1], messages[-1]


def split_replies(conversations: list[list[Message]]) -> tuple[list[Message], list[Message]]:
    """Split conversations into the prompt that they must share and the last reply of each."""
    prompts, replies = zip(*map(split_reply, conversations), strict=True)
    if any(prompt != prompts[0] for prompt in prompts):
        raise Unusable(DIFFERENT_PROMPTS)
    return prompts[0], list(replies)


def reply_of(value: Any, prompt: Prompt, model: str | None = None) -> Reply:
    """A reply given as text, or as the assistant's message."""
    if not isinstance(value, list | dict):
        return Reply(trimmed(text(value), prompt), model)
    before, message = split_reply(conversation(value))
    if before:
        raise Unusable("the reply has several turns")
    if isinstance(prompt, str) and message.get("cut_off") and isinstance(value, dict):
        message["content"] = text(value.get("content"))  # raw text keeps its white space
    return replace(Reply.of(message), model=model)


def trimmed(reply: str, prompt: Prompt) -> str:
    """Strip a chat reply, since the template adds its own white space. A raw-text completion keeps all of it."""
    return reply if isinstance(prompt, str) else _stripped(reply)


def check_prompt(prompt: Prompt) -> None:
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "tool":
        return
    if not (prompt.strip() if isinstance(prompt, str) else prompt and prompt[-1]["content"]):
        raise Unusable("empty prompt")
    if not isinstance(prompt, str) and prompt[-1]["role"] != "user":
        raise Unusable("the prompt does not end with the user's turn")


def prompt_key(prompt: Prompt) -> Any:
    """A hashable key that is equal for prompts that a model sees as the same."""
    return prompt if isinstance(prompt, str) else tuple([_message_key(message) for message in prompt])


def _message_key(message: Message) -> tuple[str, ...]:
    if len(message) == 2 + ("weight" in message):
        return message["role"], message["content"]
    return (json.dumps({**message, "weight": 1}, sort_keys=True),)
