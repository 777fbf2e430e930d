"""Votes from files: battle logs, and any comparisons whose replies name their models."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from rlhf.data.read import SAMPLE_ROWS, parse_rows, read_comparisons
from rlhf.data.row import Sample
from rlhf.data.rows import as_source, rows
from rlhf.data.source import DataSource, listed
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.ratings.battles import BattleLog, is_battle_log
from rlhf.ratings.votes import Vote, votes_in


def read_votes(data: str | os.PathLike[str] | DataSource, tally: Tally | None = None) -> Iterator[Vote]:
    """The votes in the files' order. Each file may have a layout of its own."""
    source, tally = as_source(data), Tally() if tally is None else tally
    for path in listed(source.path):
        yield from _file_votes(replace(source, path=path), tally)
    if not tally.kept:
        raise UserError(
            f"{', '.join(listed(source.path))}: no vote is between two named models ({tally}). "
            "Each reply needs a `model`; name a table's columns of models with --models FIRST SECOND."
        )


def _file_votes(source: DataSource, tally: Tally) -> Iterator[Vote]:
    top = list(islice(rows(source), SAMPLE_ROWS))
    if top and is_battle_log(sample := Sample.of(top), source):
        log = BattleLog(sample, source)
        yield from parse_rows(rows(source, tally), log.votes, source, tally)
        log.finish()
    else:
        # A reward model learns nothing from two replies that are the same, but a rating does.
        yield from votes_in(read_comparisons(source, tally, keep_all=True), tally)
