"""Conversations in their many spellings, brought to {"role", "content"}."""

from typing import Any

from rlhf.data.records import Message, Prompt
from rlhf.data.row import Malformed, Unusable, brief, sequence, text

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
}
TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
DIFFERENT_PROMPTS = "the conversations differ before the last reply"


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content.strip()}


def answered(prompt: list[Message], reply: str) -> list[Message]:
    return [*prompt, {"role": "assistant", "content": reply}]


def excerpt(said: Prompt, limit: int) -> str:
    """A text, or a conversation's last turn, on one line of at most `limit` characters."""
    line = " ".join((said if isinstance(said, str) else said[-1]["content"]).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def conversation(value: Any) -> list[Message]:
    return [_message(item) for item in ([value] if isinstance(value, dict) else sequence(value))]


def _message(item: Any) -> Message:
    if not isinstance(item, dict) or not ("content" in item or "value" in item or "text" in item or "role" in item):
        raise Malformed(f"expected a message with a role and content, not {brief(item)}")
    role = text(item.get("role") or item.get("from")).strip().lower()
    if role in TOOL_ROLES or item.get("tool_calls"):
        raise Unusable("holds tool calls")
    if role not in ROLES:
        raise Malformed(f"a message has the role {brief(role)}; the roles are system, user and assistant")
    content = next((item[key] for key in ("content", "value", "text") if item.get(key) is not None), None)
    return turn(ROLES[role], "".join(map(_part, content)) if isinstance(content, list) else text(content))


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return text(part)
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise Unusable("holds content other than text")
    return text(part.get("text") or part.get("value"))


def as_prompt(value: Any, chat: bool) -> Prompt:
    """Messages stay a conversation; plain text is the user's turn, or raw text if `chat` is false."""
    if isinstance(value, list | dict):
        return conversation(value)
    return [turn("user", text(value))] if chat else text(value)


def continued(prompt: Prompt, turns: list[Message]) -> list[Message]:
    """A prompt and the turns stored beside it, which either go on from it or are the whole conversation again."""
    prompt = [turn("user", prompt)] if isinstance(prompt, str) else prompt
    if not prompt or not turns or turns[0]["role"] == "assistant":
        return prompt + turns
    if prompt[-1]["role"] == "assistant" and turns[: len(prompt)] != prompt:
        return prompt + turns
    return [prompt[0], *turns] if prompt[0]["role"] == "system" != turns[0]["role"] else turns


def split_reply(messages: list[Message]) -> tuple[list[Message], str]:
    """A conversation's last turn, which must be the assistant's, and what came before it."""
    if not messages or messages[-1]["role"] != "assistant":
        raise Unusable("does not end with the assistant's reply")
    return messages[:-1], messages[-1]["content"]


def split_replies(conversations: list[list[Message]]) -> tuple[list[Message], list[str]]:
    """The prompt that whole conversations share, and the last reply of each."""
    prompts, replies = zip(*map(split_reply, conversations), strict=True)
    if any(prompt != prompts[0] for prompt in prompts):
        raise Unusable(DIFFERENT_PROMPTS)
    return prompts[0], list(replies)


def reply_text(value: Any) -> str:
    """A reply given as text, or as the assistant's message."""
    if not isinstance(value, list | dict):
        return text(value)
    before, reply = split_reply(conversation(value))
    if before:
        raise Unusable("the reply has several turns")
    return reply


def trimmed(reply: str, prompt: Prompt) -> str:
    """White space at the start of raw text is part of it. Around a chat reply it is the template's business."""
    return reply if isinstance(prompt, str) else reply.strip()


def check_prompt(prompt: Prompt) -> None:
    if not (prompt.strip() if isinstance(prompt, str) else prompt and prompt[-1]["content"]):
        raise Unusable("empty prompt")
    if not isinstance(prompt, str) and prompt[-1]["role"] != "user":
        raise Unusable("the prompt does not end with the user's turn")


def prompt_key(prompt: Prompt) -> Any:
    """A prompt in a form that can be hashed."""
    return prompt if isinstance(prompt, str) else tuple([(message["role"], message["content"]) for message in prompt])
