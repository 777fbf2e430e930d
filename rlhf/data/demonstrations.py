"""Questions and answers, conversations and plain text, as replies to imitate or as prompts alone."""

from collections.abc import Iterator
from functools import lru_cache

from rlhf.data import names
from rlhf.data.columns import PromptColumns, no_column, reply_column
from rlhf.data.feedback import Feedback
from rlhf.data.messages import (
    as_context,
    check_prompt,
    continued,
    conversation,
    is_conversation,
    is_cut_off,
    reply_of,
    split_reply,
)
from rlhf.data.records import Demonstration, Message, Prompt, Reply
from rlhf.data.row import Malformed, Row, Sample, Unusable, is_blank, plain, shown, text
from rlhf.data.source import DataSource
from rlhf.data.turn_lists import conversation_in, has_turn_lists


class Questions:
    """The Q&A layout of one file."""

    def __init__(self, sample: Sample, source: DataSource) -> None:
        self.sample, self.source = sample, source
        # Chat data sets often repeat the first question in a column of its own.
        self.conversation = None if source.prompt or source.reply else sample.column(*names.CONVERSATION)
        self.columns = PromptColumns(sample, source, [self.conversation] if self.conversation else None)
        self.replies: dict[tuple[str, ...], str | None] = {}
        self.feedback, self.turn_lists = Feedback(sample, source), has_turn_lists(sample)

    def demonstrations(self, row: Row) -> Iterator[Demonstration]:
        prompt, reply = self._parts(row, column := self._reply_column(row))
        if not reply.shown.strip():
            raise Unusable("empty reply")
        if str(row.get("weight")).strip() in ("0", "0.0"):
            raise Unusable("weight 0")
        if prompt or self.source.feedback:  # beside plain text, a label is the text's class
            self.feedback.check(row, [*self.columns.columns, column])
        yield Demonstration.of(prompt, reply, is_cut_off(row))

    def prompts(self, row: Row) -> Iterator[Prompt]:
        if not self.columns.columns:
            raise no_column(self.sample, "prompt")
        prompt = self.columns.read(row)
        while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        check_prompt(prompt)
        yield prompt

    def _parts(self, row: Row, column: str | None) -> tuple[Prompt, Reply]:
        main = self.columns.columns
        value = None if column is None else row.need(column)
        prompt: Prompt
        if column and self.turn_lists:
            prompt, reply = _last_learnt(conversation_in(row, column))
        elif isinstance(value, list | dict):
            prompt, reply = _last_learnt(continued(self._context(row) if main else [], conversation(value)))
        elif self._is_plain_text(column):
            return "", Reply(text(row.need(column or main[0])))
        elif not main:
            raise no_column(self.sample, "prompt")
        elif column is None:
            prompt, reply = _last_learnt(self._whole(self.columns.read(row), row))
        else:
            prompt = self._context(row)
            if self.source.reply and isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
                prompt.pop()  # the named column takes the place of the conversation's own reply
            reply = reply_of(value, prompt)
        check_prompt(prompt)
        return prompt, reply

    def _context(self, row: Row) -> Prompt:
        """The prompt beside a completion, which alone is learnt. Alpaca's `history` is there to be learnt too."""
        prompt = self.columns.read(row)
        return prompt if isinstance(prompt, str) or len(prompt) < 2 or row.has("history") else as_context(prompt)

    def _is_plain_text(self, column: str | None) -> bool:
        """Answers whose questions are under an unknown name must not pass for plain text."""
        main = self.columns.columns
        if column is None or main == [column]:
            return [plain(name) for name in main] == ["text"]
        return not main and not self.source.is_chat and bool(self.source.reply)

    def _whole(self, prompt: Prompt, row: Row) -> list[Message]:
        """A conversation that holds its own reply, without any last question that got none."""
        if isinstance(prompt, list) and (self.conversation or any(turn["role"] == "assistant" for turn in prompt)):
            while prompt and prompt[-1]["role"] != "assistant":
                prompt.pop()
            return prompt
        if self._reply_column(self.sample) is None:
            raise no_column(self.sample, "reply")
        raise Malformed(f"the reply is missing; the row has {shown(row.fields)}")

    def _reply_column(self, row: Row) -> str | None:
        if self.conversation and self._has_own_reply(row):
            return None
        if (key := tuple(row.fields)) not in self.replies:
            self.replies[key] = reply_column(self.sample if self.source.reply else row, self.source)
        column = self.replies[key]
        return None if self.conversation and is_blank(row.get(column)) else column

    def _has_own_reply(self, row: Row) -> bool:
        """Beside a whole conversation, an `answer` is the short reference answer, and not one more turn."""
        beside = [value for column in _like_replies(tuple(row.fields)) if not is_blank(value := row.fields[column])]
        if not beside or any(map(is_conversation, beside)):
            return False
        return [message["role"] for message in conversation(row.get(self.conversation))[-1:]] == ["assistant"]


@lru_cache(maxsize=256)
def _like_replies(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if plain(column) in names.REPLY]


def _last_learnt(messages: list[Message]) -> tuple[list[Message], Reply]:
    """The last turn to imitate, and what came before it."""
    split_reply(messages)
    learnt = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
    if not learnt:
        raise Unusable("every reply has weight 0")
    return messages[: learnt[-1]], Reply.of(messages[learnt[-1]])
