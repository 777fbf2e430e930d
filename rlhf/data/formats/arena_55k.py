"""Arena 55k: a table whose cells list the turns, with a column of 1 and 0 for each outcome."""

from collections.abc import Iterator
from dataclasses import replace

from rlhf.data.formats.base import Outcome, PromptReader, replies_to
from rlhf.data.formats.table import Table
from rlhf.data.formats.winners import NO_VOTE
from rlhf.data.messages import as_prompt, split_replies
from rlhf.data.records import Prompt, Reply
from rlhf.data.row import Row, Sample, Unusable, number
from rlhf.data.source import DataSource
from rlhf.data.turn_lists import conversation_in, first_question, has_turn_lists

WINS, TIED = ["winner_model_a", "winner_model_b"], "winner_tie"


class Arena55k(Table):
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
