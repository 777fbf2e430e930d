"""The records that training stages read: prompts, demonstrations and comparisons."""

import json
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from rlhf.data.tools import calls_as_text

type ToolCalls = tuple[dict[str, Any], ...]  # each {"type": "function", "function": {"name": ..., "arguments": {...}}}


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    name: NotRequired[str]  # in a tool turn, the tool that returned this result
    tool_call_id: NotRequired[str]
    weight: NotRequired[int]  # 0 masks an assistant turn out of the loss
    cut_off: NotRequired[bool]  # as in `Reply`; only messages from files have it
    tools: NotRequired[list[dict[str, Any]]]  # the conversation's tool schemas, on its first message


# A string is raw text to continue. A list is a conversation, in which the assistant speaks next.
type Prompt = str | list[Message]


@dataclass(frozen=True, slots=True)
class PromptRow:
    """A prompt, with the other columns of its row that reward functions need."""

    prompt: Prompt
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Demonstration:
    """An SFT example. Assistant turns in the prompt get loss too. For plain text, the prompt is ""."""

    prompt: Prompt
    reply: str
    cut_off: bool = False  # the reply is truncated, so it gets no EOS token
    reasoning: str = ""
    tool_calls: ToolCalls = ()

    @classmethod
    def of(cls, prompt: Prompt, reply: "Reply", cut_off: bool = False) -> "Demonstration":
        return cls(prompt, reply.text, cut_off or reply.cut_off, reply.reasoning, reply.tool_calls)

    @property
    def whole_reply(self) -> "Reply":
        return Reply(self.reply, None, self.reasoning, self.tool_calls, self.cut_off)


@dataclass(frozen=True, slots=True)
class Reply:
    """A completion. `text` is the answer only, without reasoning or tool calls."""

    text: str
    model: str | None = None
    reasoning: str = ""
    tool_calls: ToolCalls = ()
    cut_off: bool = False  # it was truncated at the token limit, so it gets no EOS token
    # Set only on a fresh sample, for TRL's reward functions: the token ids, and their text without special tokens.
    ids: tuple[int, ...] = field(default=(), compare=False, repr=False)
    decoded: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, message: Message) -> "Reply":
        reasoning, calls = message.get("reasoning_content", ""), tuple(message.get("tool_calls", ()))
        return cls(message["content"], None, reasoning, calls, message.get("cut_off", False))

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = list(self.tool_calls)
        return message

    @property
    def stored_message(self) -> Message:
        return {**self.message, "cut_off": True} if self.cut_off else self.message

    @property
    def fields(self) -> dict[str, Any]:
        """The reasoning and tool calls as they are stored, omitting whichever is empty."""
        fields = {"reasoning": self.reasoning, "tool_calls": list(self.tool_calls)}
        return {name: value for name, value in fields.items() if value}

    @property
    def shown(self) -> str:
        """The answer and any tool calls, as text for a person or a judge."""
        return "\n".join(filter(None, [self.text, *calls_as_text(self.tool_calls)])) if self.tool_calls else self.text

    @property
    def key(self) -> Any:
        """A hashable key that is equal for replies with the same content, whichever model wrote them."""
        return (self.text, json.dumps(self.fields)) if self.reasoning or self.tool_calls else self.text


@dataclass(frozen=True, slots=True)
class Candidates:
    """Replies to one prompt that nobody has judged yet."""

    prompt: Prompt
    replies: tuple[Reply, ...]


@dataclass(frozen=True, slots=True)
class Comparison:
    """One judgement of two or more replies. Rank 1 is best, and equal ranks are a tie."""

    prompt: Prompt
    replies: tuple[Reply, ...]
    ranks: tuple[int, ...]
    annotator: str | None = None
    id: str | None = None
    weight: float = 1.0
    margin: float = 0.0
    meta: Any = None


def replies_of(record: Any) -> tuple[Reply, ...]:
    """The replies in a record of any kind. A `PromptRow` has none."""
    return (record.whole_reply,) if isinstance(record, Demonstration) else getattr(record, "replies", ())
