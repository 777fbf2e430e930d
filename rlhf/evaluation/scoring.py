"""A reward model on a file: each reply's score, or its accuracy on the votes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from rlhf.console import progress
from rlhf.data.formats.base import ranks_from
from rlhf.data.read import Data, read_comparisons
from rlhf.data.records import Candidates, Comparison
from rlhf.data.splits import past_common_openings, prefix_keys
from rlhf.data.tally import Tally
from rlhf.errors import UserError
from rlhf.evaluation.accuracy import Pairs, accuracy, longer_wins
from rlhf.models.lineage import seen_by
from rlhf.rewards.model import RewardModel
from rlhf.rewards.preference_groups import preference_groups

BATCH = 64  # prompts between steps of the progress bar


def scores_of(
    model: RewardModel, rows: Sequence[Candidates | Comparison], weight: float, tally: Tally
) -> list[list[float]]:
    """Each row's scores. A row's replies keep one prompt between them, if it must be shortened."""

    def sequences(row: Candidates | Comparison) -> list[Any]:
        own, shortened = model.sequences_of(row.prompt, row.replies)
        tally.shortened += shortened
        return own

    return list(_scored(model, map(sequences, rows), len(rows), weight))


def ranked(row: Candidates | Comparison, scores: Sequence[float], tie: float, judge: str) -> Comparison:
    """The model's own vote. A reply ties with the best one of its rank if it is within `tie` of it."""
    leader: dict[float, float] = {}
    best = max(scores)
    for score in sorted(scores, reverse=True):
        best = leader[score] = best if best - score <= tie else score
    ranks = ranks_from([-leader[score] for score in scores])
    return Comparison(row.prompt, row.replies, ranks, f"model:{judge}", meta={"scores": list(scores)})


def accuracy_on(model: RewardModel, data: Data, weight: float, tally: Tally) -> dict[str, Any]:
    """The reward stage's figures on a whole file; and under `held_out`, if it was trained on some, on the rest."""
    votes = read_comparisons(data, tally, chat=model.notes.get("chat", True))
    groups = list(preference_groups(votes, model.sequences_of, tally))
    scores = _scored(model, (group.sequences for group in groups), len(groups), weight)
    prefixes = [prefix_keys(group.prompt) for group in groups]
    keys = past_common_openings(prefixes)
    rows = [(key, c.replies, each, c.wins) for key, c, each in zip(keys, groups, scores, strict=True)]
    seen, pairs = seen_by(model.name), Pairs.of(rows)
    figures = accuracy(pairs, longer := longer_wins(pairs))
    if not figures["pairs"]:
        raise UserError(f"no pair of replies has a winner, so there is no accuracy: {tally}.")
    unseen = [row for row, own in zip(rows, prefixes, strict=True) if not seen.has(own, row[0])]
    if len(unseen) < len(rows):
        figures["held_out"] = accuracy(Pairs.of(unseen), longer)
    return figures


def _scored(model: RewardModel, groups: Iterator[Any], count: int, weight: float) -> Iterator[list[float]]:
    with progress("scoring", -(-count // BATCH)) as advance:
        while batch := list(islice(groups, BATCH)):
            scores = iter(model.read([sequence for group in batch for sequence in group]))
            yield from ([weight * score for score in islice(scores, len(group))] for group in batch)
            advance("")
