"""Chatbot Arena: two models' conversations and a winner."""

from collections.abc import Iterator

from rlhf.data.formats.base import Format, Outcome, replies_to
from rlhf.data.formats.winners import WinnerParser
from rlhf.data.messages import conversation, split_replies
from rlhf.data.records import Comparison, Message
from rlhf.data.row import Row, Sample, label, number
from rlhf.data.source import DataSource

MODELS = ("model_a", "model_b")
CONVERSATIONS = ("conversation_a", "conversation_b")


class Arena(Format):
    name = "arena"
    aliases = ("chatbot-arena",)
    settings = frozenset({"winner_values"})

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.winners = WinnerParser(MODELS, source)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has(*CONVERSATIONS, "winner")

    def votes(self, row: Row) -> Iterator[Outcome]:
        # A vote on a multi-turn battle compares two different histories, so `split_replies` drops it.
        turns = number(row.get("turn"))
        prompt, texts = split_replies([_judged_part(conversation(row.need(side)), turns) for side in CONVERSATIONS])
        replies = replies_to(prompt, texts, [row.get(model) for model in MODELS])
        ranks = self.winners.ranks(row.need("winner"), replies, row.place)
        yield Comparison(
            prompt, replies, ranks, label(row.get("judge")), label(row.get(row.column("question_id", "id")))
        )

    def finish(self) -> None:
        self.winners.finish()


def _judged_part(messages: list[Message], turns: float | None) -> list[Message]:
    """Keep the first `turns` turns. MT-Bench stores both turns of a conversation even for a vote on the first."""
    ends = [n + 1 for n, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: ends[int(turns) - 1]] if turns and 1 <= turns <= len(ends) else messages
