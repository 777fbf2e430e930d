"""ms-swift: a demonstration, whose reply is the chosen one, with `rejected_response` or `rejected_messages`."""

from collections.abc import Iterator

from rlhf.data import names
from rlhf.data.columns import PromptColumns, no_column, reply_column
from rlhf.data.formats.base import FIRST, Format, Outcome, cell_replies, weight_and_margin
from rlhf.data.messages import DIFFERENT_PROMPTS, conversation, is_conversation, join_turns, split_reply
from rlhf.data.records import Comparison
from rlhf.data.row import Row, Sample, Unusable, is_blank, label
from rlhf.data.source import DataSource

RESPONSE, MESSAGES = "rejected_response", "rejected_messages"


class Swift(Format):
    name = "ms-swift"
    aliases = ("swift",)
    generality = 2
    settings = frozenset({"prompt", "system"})

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        whole = None if source.prompt else sample.column(*names.CONVERSATION)
        self.prompt = PromptColumns(sample, source, [whole] if whole else None)
        self.reply = reply_column(sample, source)
        if not self.prompt.columns:
            raise no_column(sample, "prompt")

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return bool(sample.column(RESPONSE, MESSAGES) and sample.column(*names.CONVERSATION, *names.REPLY))

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt, chosen = self.prompt.read(row), row.get(self.reply)
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt, chosen = split_reply(prompt)
        rejected = row.get(RESPONSE) if is_blank(row.get(MESSAGES) or None) else row.get(MESSAGES)
        if is_conversation(rejected):
            before, rejected = split_reply(join_turns(prompt, conversation(rejected)))
            if before != prompt:
                raise Unusable(DIFFERENT_PROMPTS)
        replies = cell_replies(prompt, [chosen, rejected])
        yield Comparison(prompt, replies, FIRST, None, label(row.get("id")), *weight_and_margin(row))
