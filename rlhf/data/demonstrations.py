"""Read questions and answers, conversations and plain text, either as SFT demonstrations or as prompts."""

from collections.abc import Iterator
from functools import lru_cache

from rlhf.data import names
from rlhf.data.columns import PromptColumns, no_column, reply_column
from rlhf.data.feedback import Feedback
from rlhf.data.messages import (
    check_prompt,
    conversation,
    is_conversation,
    is_cut_off,
    join_turns,
    mask_assistant_turns,
    reply_of,
    split_reply,
)
from rlhf.data.records import Demonstration, Message, Prompt, Reply
from rlhf.data.row import Malformed, Row, Sample, Unusable, is_blank, plain, shown, text
from rlhf.data.source import DataSource
from rlhf.data.turn_lists import conversation_in, has_turn_lists


class DemonstrationReader:
    """Reads the rows of one file that holds no preference labels."""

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
        if prompt or self.source.feedback:  # in plain text with no prompt, a label is a class rather than feedback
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
            prompt, reply = _split_last_trained(conversation_in(row, column))
        elif isinstance(value, list | dict):
            prompt, reply = _split_last_trained(join_turns(self._context(row) if main else [], conversation(value)))
        elif self._is_plain_text(column):
            return "", Reply(text(row.need(column or main[0])))
        elif not main:
            raise no_column(self.sample, "prompt")
        elif column is None:
            prompt, reply = _split_last_trained(self._through_last_reply(self.columns.read(row), row))
        else:
            prompt = self._context(row)
            if self.source.reply and isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
                prompt.pop()  # the named column replaces the conversation's last reply
            reply = reply_of(value, prompt)
        check_prompt(prompt)
        return prompt, reply

    def _context(self, row: Row) -> Prompt:
        """The prompt of a prompt-completion row. Its assistant turns get no loss, except in Alpaca's `history`."""
        prompt = self.columns.read(row)
        return (
            prompt if isinstance(prompt, str) or len(prompt) < 2 or row.has("history") else mask_assistant_turns(prompt)
        )

    def _is_plain_text(self, column: str | None) -> bool:
        """A reply column alone is not enough: the prompts may be in a column whose name is not recognised."""
        main = self.columns.columns
        if column is None or main == [column]:
            return [plain(name) for name in main] == ["text"]
        return not main and not self.source.is_chat and bool(self.source.reply)

    def _through_last_reply(self, prompt: Prompt, row: Row) -> list[Message]:
        """A conversation that includes its reply, without any unanswered turns at the end."""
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
        """Whether the conversation ends with a reply. If so, an `answer` column is a reference answer, not a turn."""
        answers = [value for column in _reply_like(tuple(row.fields)) if not is_blank(value := row.fields[column])]
        if not answers or any(map(is_conversation, answers)):
            return False
        return [message["role"] for message in conversation(row.get(self.conversation))[-1:]] == ["assistant"]


@lru_cache(maxsize=256)
def _reply_like(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if plain(column) in names.REPLY]


def _split_last_trained(messages: list[Message]) -> tuple[list[Message], Reply]:
    """Split at the last assistant turn that gets loss, into the prompt before it and that reply."""
    split_reply(messages)  # raises unless the conversation ends with a reply
    trained = [i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight", 1)]
    if not trained:
        raise Unusable("every reply has weight 0")
    return messages[: trained[-1]], Reply.of(messages[trained[-1]])
