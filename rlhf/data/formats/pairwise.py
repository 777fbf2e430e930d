"""Three or more replies a row and a vote on each of several pairs of them, as in Fine-Grained RLHF's qa-feedback."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from rlhf.data.columns import named_columns
from rlhf.data.formats.base import FIRST, SECOND, Outcome, PromptReader
from rlhf.data.formats.table import Table, reply_columns, winner_columns
from rlhf.data.formats.winners import NO_VOTE, WinnerParser, names_a_side
from rlhf.data.records import Comparison, Reply
from rlhf.data.row import Malformed, Row, Sample, Unusable, label, sequence, short_repr, shown, text
from rlhf.data.source import DataSource, flag, listed
from rlhf.errors import UserError

PREDICTIONS = [f"prediction {n}" for n in range(1, 5)]
SIDES = ("the pair's first reply", "its other reply")


class Pairwise(Table):
    name = "pairwise"
    aliases = ("qa-feedback",)
    generality = 0
    settings = Table.settings - {"scores", "ranks"} | {"pairs"}

    def __init__(self, sample: Sample, source: DataSource) -> None:
        if self.recognises(sample):
            replies, values = source.replies or PREDICTIONS, source.winner_values or [1, 2, 0]
            source = replace(source, replies=replies, pairs=source.pairs or "all", winner_values=values)
        self.pairs = _pairs(source, len(reply_columns(sample, source)))
        self.sides = WinnerParser(SIDES, source)
        super().__init__(sample, replace(source, winner_values=None))
        self.has_passages = self.recognises(sample)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has(*PREDICTIONS) and isinstance(sample.get("preference"), list)

    @classmethod
    def prompt_reader(cls, sample: Sample, rows: Iterator[Row], source: DataSource) -> PromptReader:
        _, prompts = super().prompt_reader(sample, rows, source)
        return rows, (lambda row: prompts(_with_passages(row))) if cls.recognises(sample) else prompts

    def verdict_columns(self) -> tuple[list[str], list[str], list[str]]:
        winner = named_columns(self.sample, self.source, "winner") or winner_columns(self.sample)
        if len(winner) not in (1, len(self.pairs)):
            raise UserError(f"{flag('winner')} needs one column that lists {len(self.pairs)} votes, or one for each.")
        return winner, [], []

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt, replies = self.texts(_with_passages(row) if self.has_passages else row)
        values = [row.get(column) for column in self.winner]
        if len(values) != len(self.pairs) and not (values := sequence(values[0])):
            raise Unusable(NO_VOTE)
        if len(values) != len(self.pairs):
            raise Malformed(f"there are {len(self.pairs)} pairs, but the votes are {short_repr(values)}")
        for (first, second), value in zip(self.pairs, values, strict=True):
            pair = replies[first], replies[second]
            try:
                ranks = self._ranks(value, (first, second), pair, row.place)
                yield Comparison(prompt, pair, ranks, label(row.get(self.annotator)), label(row.get(self.id)))
            except Unusable as reason:
                yield reason

    def finish(self) -> None:
        self.sides.finish()
        super().finish()

    def _ranks(self, value: Any, pair: tuple[int, int], replies: Sequence[Reply], place: str) -> tuple[int, ...]:
        """A vote such as "first" is a position in the pair. Without `winner_values`, "B" names the reply column B."""
        if self.sides.given or not names_a_side(value) or re.search("first|second|left|right", str(value).lower()):
            return self.sides.ranks(value, replies, place)
        if (side := self.winners.side(value, place)) not in pair:
            raise UserError(
                f"{place}: the vote {short_repr(value)} is on the pair {shown(self.replies[n] for n in pair)}. "
                f"If it is a position in the pair, give the values for first and second with {flag('winner_values')}."
            )
        return FIRST if side == pair[0] else SECOND


def _pairs(source: DataSource, count: int) -> list[tuple[int, int]]:
    if (given := [str(pair) for pair in listed(source.pairs)]) == ["all"]:
        return list(combinations(range(count), 2))
    found = [re.fullmatch(r"(\d{1,3})-(\d{1,3})", pair) for pair in given]
    pairs = [(int(match[1]) - 1, int(match[2]) - 1) for match in found if match]
    if not 0 < len(pairs) == len(given) or any(len(set(pair) & set(range(count))) != 2 for pair in pairs):
        raise UserError(
            f"{flag('pairs')} is `all`, or pairs such as 1-2 3-4 of two different replies from 1 to {count}. "
            f"It has {shown(given) or 'nothing'}."
        )
    return pairs


def _with_passages(row: Row) -> Row:
    """qa-feedback's answers are judged against passages, each a title and then its sentences."""
    passages = [list(map(text, sequence(passage))) for passage in sequence(row.get("passages"))]
    context = "\n\n".join(f"{passage[0]}\n{' '.join(passage[1:])}" for passage in passages if passage)
    return Row({"context": context} | row.fields, row.place)
