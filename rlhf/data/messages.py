"""Conversations in their many spellings, brought to the messages that chat templates take."""

import json
import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from rlhf.data.records import Message, Prompt, Reply
from rlhf.data.row import Malformed, Row, Unusable, brief, is_blank, is_true, sequence, text
from rlhf.data.tools import tool_calls_of, tools_of

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call as JSON
REASONING = ("reasoning_content", "thinking", "reasoning")
WEIGHTS = ("weight", "loss", "train")
SPEAKER = re.compile(r"\n\n(Human|Assistant):")
DIFFERENT_PROMPTS = "the conversations differ before the last reply"


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": _stripped(content)}


def _stripped(content: str) -> str:
    """Without white space around it, but for indented code: a tab, four spaces, or two if another line has them."""
    rest = content.strip()
    if not rest or content[0] == rest[0]:
        return rest
    indent = content[: content.index(rest[0])].rpartition("\n")[2]
    is_code = re.fullmatch(r"[ \t]*\t[ \t]*| {4,}", indent) or (indent in ("  ", "   ") and "\n  " in rest)
    return indent + rest if is_code else rest


def answered(prompt: list[Message], reply: str | Reply) -> list[Message]:
    return [*prompt, (Reply(reply) if isinstance(reply, str) else reply).message]


def shown_turn(message: Message) -> str:
    return Reply.of(message).shown


def as_context(prompt: Prompt) -> Prompt:
    """The same prompt, of whose assistant's turns none is to be imitated."""
    if isinstance(prompt, str):
        return prompt
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]


def with_tools(prompt: Prompt, tools: Any) -> Prompt:
    """`tools` is a row's field."""
    if not tools or isinstance(prompt, str) or not prompt or not (schemas := tools_of(tools)):
        return prompt
    return [{**prompt[0], "tools": schemas}, *prompt[1:]]


def row_tools(row: Row) -> Any:
    return row.get(row.column("tools", "functions"))


def is_cut_off(row: Row) -> bool:
    """Whether a row or a message says that its reply stopped at the token limit."""
    return is_true(row.get("cut_off")) or row.get("finish_reason") == "length"


def excerpt(said: Prompt, limit: int) -> str:
    """A text, or a conversation's last turn, on one line of at most `limit` characters."""
    line = " ".join((said if isinstance(said, str) else said[-1]["content"]).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def conversation(value: Any) -> list[Message]:
    return [
        _message(each) for item in ([value] if isinstance(value, dict) else sequence(value)) for each in _turns(item)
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
    """Anthropic's turns, each after a blank line and "Human:" or "Assistant:"."""
    before, *parts = SPEAKER.split("\n\n" + transcript.lstrip())
    if before.strip():
        raise Malformed(f"expected a transcript that starts with 'Human:', not {brief(transcript)}")
    return [turn(ROLES[speaker.lower()], said) for speaker, said in zip(parts[::2], parts[1::2], strict=True)]


def alternating(turns: list[Message]) -> list[Message]:
    """A speaker's name inside a transcript's turn makes two of one role in a row, which chat templates refuse."""
    runs = groupby(turns, key=lambda message: message["role"])
    return [turn(role, "\n\n".join(message["content"] for message in run)) for role, run in runs]


def _message(item: Any) -> Message:
    if not isinstance(item, dict) or not ("content" in item or "value" in item or "text" in item or "role" in item):
        raise Malformed(f"expected a message with a role and content, not {brief(item)}")
    role = text(item.get("role") or item.get("from")).strip().lower()
    content = _first(item, ("content", "value", "text"))
    if role in CALL_ROLES:
        role, content, item = "assistant", "", item | {"tool_calls": content}
    if role not in ROLES:
        raise Malformed(f"a message has the role {brief(role)}; the roles are system, user, assistant and tool")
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
        thoughts = [text(_first(part, (*REASONING, "text"))) for part in parts if _is_thought(part)]
        fields["reasoning_content"] = (text(_first(item, REASONING)) or "".join(thoughts)).strip()
        fields["tool_calls"] = tool_calls_of(item.get("tool_calls") or item.get("function_call"))
        fields["cut_off"] = is_cut_off(Row(item, ""))
    fields = {name: value for name, value in fields.items() if value}
    return fields | {"weight": 0} if role == "assistant" and _is_masked(_first(item, WEIGHTS)) else fields


def _first(item: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), None)


def _is_masked(weight: Any) -> bool:
    spelled = "1" if is_blank(weight) else str(weight).strip().lower().removesuffix(".0")
    if spelled not in ("0", "false", "no", "1", "true", "yes"):
        raise Malformed(f"a message's weight is {brief(weight)}; it must be 1 to learn the turn, or 0 not to")
    return spelled in ("0", "false", "no")


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and "type" in p for p in content)


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return text(part)
    if _is_thought(part):
        return ""
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise Unusable("holds content other than text")
    return text(part.get("text") or part.get("value"))


def as_prompt(value: Any, chat: bool) -> Prompt:
    """Messages stay a conversation; plain text is the user's turn, or raw text if `chat` is false.

    A transcript that stops at an open "Assistant:" is a conversation too. One that goes on may be quoted in a question.
    """
    if isinstance(value, list | dict):
        return conversation(value)
    said = text(value)
    if chat and said.rstrip().endswith("\n\nAssistant:") and is_transcript(said):
        return alternating(transcript_turns(said)[:-1])
    return [turn("user", said)] if chat else said


def continued(prompt: Prompt, turns: list[Message]) -> list[Message]:
    """A prompt and the turns stored beside it, which either go on from it or are the whole conversation again."""
    prompt = [turn("user", prompt)] if isinstance(prompt, str) else prompt
    if not prompt or not turns or turns[0]["role"] == "assistant":
        return prompt + turns
    if prompt[-1]["role"] == "assistant" and prompt_key(turns[: len(prompt)]) != prompt_key(prompt):
        return prompt + turns
    return [prompt[0], *turns] if prompt[0]["role"] == "system" != turns[0]["role"] else turns


def split_reply(messages: list[Message]) -> tuple[list[Message], Message]:
    """A conversation's last turn, which must be the assistant's, and what came before it."""
    if not messages or messages[-1]["role"] != "assistant":
        raise Unusable("does not end with the assistant's reply")
    return messages[:-1], messages[-1]


def split_replies(conversations: list[list[Message]]) -> tuple[list[Message], list[Message]]:
    """The prompt that whole conversations share, and the last reply of each."""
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
    """White space at the start of raw text is part of it. Around a chat reply it is the template's business."""
    return reply if isinstance(prompt, str) else _stripped(reply)


def check_prompt(prompt: Prompt) -> None:
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "tool":
        return
    if not (prompt.strip() if isinstance(prompt, str) else prompt and prompt[-1]["content"]):
        raise Unusable("empty prompt")
    if not isinstance(prompt, str) and prompt[-1]["role"] != "user":
        raise Unusable("the prompt does not end with the user's turn")


def prompt_key(prompt: Prompt) -> Any:
    """What a model reads of a prompt, in a form that can be hashed."""
    return prompt if isinstance(prompt, str) else tuple([_message_key(message) for message in prompt])


def _message_key(message: Message) -> tuple[str, ...]:
    if len(message) == 2 + ("weight" in message):
        return message["role"], message["content"]
    return (json.dumps({**message, "weight": 1}, sort_keys=True),)
