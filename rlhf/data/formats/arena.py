"""Chatbot Arena's two layouts."""

from collections.abc import Iterator
from dataclasses import replace

from rlhf.data.formats.base import Format, Outcome, PromptReader, replies_to
from rlhf.data.formats.table import Table
from rlhf.data.formats.winners import NO_VOTE, WinnerParser
from rlhf.data.messages import as_prompt, conversation, split_replies
from rlhf.data.records import Comparison, Message, Prompt, Reply
from rlhf.data.row import Row, Sample, Unusable, label, number
from rlhf.data.source import DataSource
from rlhf.data.turn_lists import conversation_in, first_question, has_turn_lists

MODELS = ("model_a", "model_b")
CONVERSATIONS = ("conversation_a", "conversation_b")


class Arena(Format):
    """Chatbot Arena: two models' conversations and a winner."""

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


WINS, TIED = ["winner_model_a", "winner_model_b"], "winner_tie"


class Arena55k(Table):
    """Arena 55k: a table whose cells list the turns, with a column of 1 and 0 for each outcome."""

    name = "arena-55k"
    aliases = ()
    generality = 0

    def __init__(self, sample: Sample, source: DataSource) -> None:
        if sample.has(*WINS) and not (source.winner or source.scores or source.ranks):
            source = replace(source, scores=WINS)
        super().__init__(sample, source)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return has_turn_lists(sample)

    @classmethod
    def prompt_reader(cls, sample: Sample, rows: Iterator[Row], source: DataSource) -> PromptReader:
        return rows, lambda row: [as_prompt(first_question(row), source.is_chat)]

    def votes(self, row: Row) -> Iterator[Outcome]:
        if all(number(row.get(column)) == 0 for column in (*WINS, TIED)):
            raise Unusable(NO_VOTE)
        return super().votes(row)

    def texts(self, row: Row) -> tuple[Prompt, tuple[Reply, ...]]:
        prompt, texts = split_replies([conversation_in(row, column) for column in self.replies])
        return prompt, replies_to(prompt, texts, [row.get(column) for column in self.models])
