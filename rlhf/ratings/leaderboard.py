"""Turn votes into a leaderboard, with confidence intervals and warnings about the data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse.csgraph import connected_components

from rlhf.data.row import plain
from rlhf.errors import UserError
from rlhf.ratings.bradley_terry import bradley_terry, tiers
from rlhf.ratings.elo import elo
from rlhf.ratings.votes import Floats, Vote, VoteTable
from rlhf.validation import Validated, bounded

LEVEL = 0.95
FEW_PROMPTS = 30
MIN_RESAMPLES, MAX_RESAMPLES = 40, 10_000  # fewer than 40 leave no resample beyond either end of the interval
NAMES_SHOWN = 4


@dataclass(frozen=True)
class RatingConfig(Validated):
    """How to rate.

    Args:
        method: bt fits Bradley-Terry to all votes at once; elo updates after each vote, so their order matters.
        k: Elo's step: the most points that one vote moves.
        resamples: How many resamples of the prompts the intervals come from.
        seed: Seeds the resampling. The ratings themselves do not depend on it.
        largest_group: If some groups of models never met, rate the largest and leave out the rest.
    """

    method: Literal["bt", "elo"] = "bt"
    k: float = bounded(4.0, gt=0)
    resamples: int = bounded(1000, ge=MIN_RESAMPLES, le=MAX_RESAMPLES)
    seed: int = bounded(0, ge=0)
    largest_group: bool = False


@dataclass(frozen=True)
class Rating:
    name: str
    rating: float
    low: float
    high: float
    votes: int


@dataclass(frozen=True)
class Leaderboard:
    ratings: list[Rating]  # best first
    resampled: Floats  # [models, resamples], in the order of `ratings`, for intervals on differences
    method: str
    votes: int
    prompts: int
    notes: list[str]

    @property
    def title(self) -> str:
        method = "Bradley-Terry" if self.method == "bt" else "Sequential Elo"
        return f"{method} ratings from {self.votes:,} vote{'s' * (self.votes != 1)}"


def rate(votes: Iterable[Vote], config: RatingConfig | None = None) -> Leaderboard:
    """Ratings on the Elo scale, with a mean of 1000 and 95% intervals resampled by prompt."""
    config = config or RatingConfig()
    table = VoteTable.of(votes)
    if not len(table):
        raise UserError("there is no vote between two different models, so there is nothing to rate.")
    table, notes = _connected(table, config.largest_group)
    rng = np.random.default_rng(config.seed)
    if config.method == "bt":
        points, resampled = bradley_terry(table, config.resamples, rng)
        notes += _unbeaten(table)
    else:
        points, resampled = elo(table, config.k, config.resamples, rng)
    notes += _warnings(table)
    low, high = np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=1)
    columns = (points, np.minimum(low, points), np.maximum(high, points), table.counts())
    ratings = list(map(Rating, table.names, *(column.tolist() for column in columns)))
    order = np.argsort(-points, kind="stable")
    return Leaderboard([ratings[i] for i in order], resampled[order], config.method, len(table), table.prompts, notes)


def _connected(table: VoteTable, take_largest: bool) -> tuple[VoteTable, list[str]]:
    """Require a connected comparison graph, since ratings from groups that never met are not comparable."""
    count, labels = connected_components(table.wins() > 0, directed=False)
    if count == 1:
        return table, []
    by_size = np.argsort(-np.bincount(labels), kind="stable")
    if not take_largest:
        groups = "".join(f"\n  {_listed(table, labels == label)}" for label in by_size[:NAMES_SHOWN])
        raise UserError(
            f"the models fall into {count} groups that never met, so their ratings cannot be compared:{groups}\n"
            "Add votes between the groups, or rate the largest alone with --largest-group."
        )
    largest = labels == by_size[0]
    return table.among(largest), [f"Left out, as they never met the largest group: {_listed(table, ~largest)}."]


def _unbeaten(table: VoteTable) -> list[str]:
    wins = table.wins()
    labels = tiers(wins)
    if not labels.any():
        return []
    across = wins * (labels[:, None] != labels)
    never_lost, never_won = (np.bincount(labels, across.sum(axis))[labels] == 0 for axis in (0, 1))
    return [
        f"Never lost to the rest: {_listed(table, never_lost)}. Never beat the rest: {_listed(table, never_won)}. "
        "The votes put no limit on such a gap, so it is counted with one added tie."
    ]


def _warnings(table: VoteTable) -> Iterator[str]:
    if not table.has_prompts:
        yield "The votes name no prompts, so the intervals take them as independent. If they are not, see --prompt."
    elif table.prompts < FEW_PROMPTS:
        yield f"With fewer than {FEW_PROMPTS} prompts (here {table.prompts}), the intervals may be too narrow."
    spellings: dict[str, str] = {}
    for name in table.names:
        if (other := spellings.setdefault(plain(name), name)) != name:
            yield f"{other!r} and {name!r} are rated apart. If they are one model, spell them alike."


def _listed(table: VoteTable, chosen: np.ndarray) -> str:
    names = [table.names[i] for i in np.flatnonzero(chosen)]
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
