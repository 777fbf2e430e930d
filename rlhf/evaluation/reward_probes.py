"""Probing a reward model for the holes that a policy finds: spoiled replies, and length."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.engine.distributed import DistributedContext
from rlhf.evaluation.accuracy import Pairs, scored_groups
from rlhf.evaluation.intervals import credit, share_interval
from rlhf.rewards.negatives import encode_negatives, negatives, preferred
from rlhf.rewards.preference_groups import PreferenceGroup


def against_negatives(
    groups: Sequence[PreferenceGroup],
    encoder: Encoder,
    score: Callable[[list[TokenSequence]], Iterable[Any]],
    dist: DistributedContext,
) -> dict[str, dict[str, float]]:
    """For each kind of synthetic negative, how often the preferred reply scores above it."""
    kinds, probes = [], []
    for index, group in enumerate(groups):
        if sequences := encode_negatives(group, negatives(groups, index, seed=0), encoder):
            kinds.append(list(sequences))
            probes.append(replace(group, sequences=[group.sequences[preferred(group) or 0], *sequences.values()]))
    outcomes: dict[str, list[tuple[float, int]]] = {}
    for names, (key, _, (real, *spoiled)) in zip(kinds, scored_groups(probes, score, dist), strict=True):
        for kind, each in zip(names, spoiled, strict=True):
            outcomes.setdefault(kind, []).append((float(credit(real - each)), key))
    intervals = {
        kind: share_interval(np.array([w for w, _ in rows]), [key for _, key in rows])
        for kind, rows in outcomes.items()
    }
    return {
        kind: {"accuracy": mean, "low": low, "high": high, "pairs": len(outcomes[kind])}
        for kind, (mean, low, high) in intervals.items()
    }


def explained_by_length(pairs: Pairs) -> float | None:
    """The fraction of the variance in two replies' score difference that their difference in length explains."""
    lengths = np.sign(pairs.lengths) * np.sqrt(np.abs(pairs.lengths))  # so that a few huge gaps do not decide it
    variances = (lengths @ lengths) * (pairs.scores @ pairs.scores)
    return float((lengths @ pairs.scores) ** 2 / variances) if variances else None
