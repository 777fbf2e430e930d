"""Reading `--votes` files, keeping what a rating does not need: who voted, and on which replies."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple, Self

from rlhf.data import names
from rlhf.data.read import SAMPLE_ROWS, parse_rows, read_comparisons
from rlhf.data.row import Row, Sample, Unusable, label
from rlhf.data.rows import as_source, rows
from rlhf.data.source import DataSource, listed
from rlhf.data.tally import Tally
from rlhf.ratings.battles import BattleLog, is_battle_log
from rlhf.ratings.votes import Vote, votes_in


class AnnotatedVote(NamedTuple):
    vote: Vote
    annotator: str | None
    replies: tuple[str, str] | None  # the first model's and the second's; a battle log has none

    @property
    def by_model(self) -> bool:
        return (self.annotator or "").strip().lower().startswith("model:")


@dataclass(frozen=True)
class VotesFile:
    name: str
    votes: list[AnnotatedVote]
    tally: Tally

    @classmethod
    def read(cls, path: str | os.PathLike) -> Self:
        source, tally = as_source(path), Tally()
        votes = (vote for file in listed(source.path) for vote in _read(replace(source, path=file), tally))
        return cls(Path(path).name, [each for each in votes if each.vote.weight], tally)


def _read(source: DataSource, tally: Tally) -> Iterator[AnnotatedVote]:
    top = list(islice(rows(source), SAMPLE_ROWS))
    if top and is_battle_log(sample := Sample.of(top), source):
        return _from_battle_log(sample, source, tally)
    return _from_comparisons(source, tally)


def _from_battle_log(sample: Sample, source: DataSource, tally: Tally) -> Iterator[AnnotatedVote]:
    log = BattleLog(sample, source)

    def votes(row: Row) -> Iterator[AnnotatedVote | Unusable]:
        annotator = label(row.get(row.column(*names.ANNOTATOR)))
        for vote in log.votes(row):
            yield vote if isinstance(vote, Unusable) else AnnotatedVote(vote, annotator, None)

    yield from parse_rows(rows(source, tally), votes, source, tally)
    log.finish()


def _from_comparisons(source: DataSource, tally: Tally) -> Iterator[AnnotatedVote]:
    for comparison in read_comparisons(source, tally, keep_all=True):
        named = combinations([reply for reply in comparison.replies if reply.model], 2)
        texts = [(first.shown, second.shown) for first, second in named if first.model != second.model]
        for vote, replies in zip(list(votes_in([comparison], tally)), texts, strict=True):
            yield AnnotatedVote(vote, comparison.annotator, replies)
