"""Inter-annotator agreement. A unit is a pair of replies. A verdict is 0 (first wins), 1 (tie) or 2 (second wins)."""

import numpy as np
from numpy.typing import NDArray

VERDICTS = 3


def verdict_counts(units: NDArray, verdicts: NDArray) -> NDArray:
    """How often each unit got each verdict: [units, 3]."""
    size = (int(units.max(initial=-1)) + 1) * VERDICTS
    return np.bincount(units * VERDICTS + verdicts, minlength=size).reshape(-1, VERDICTS)


def krippendorff_alpha(counts: NDArray, *, sides_are_arbitrary: bool = False) -> float | None:
    """Nominal alpha: 1 is full agreement, and 0 is chance. None if no unit has two votes or all votes are alike.

    evalica's version needs a dense labellers-by-units table and takes a second to import; this needs only counts.
    If a file always lists the winner first, the expected chance agreement would be nearly 1. `sides_are_arbitrary`
    corrects for that by treating both sides as equally likely.
    """
    counts = counts[counts.sum(axis=1) > 1].astype(float)
    votes, totals = counts.sum(axis=1), counts.sum(axis=0)
    if sides_are_arbitrary:
        totals = (totals + totals[::-1]) / 2
    observed = ((votes**2 - (counts**2).sum(axis=1)) / (votes - 1)).sum()
    expected = totals.sum() ** 2 - (totals**2).sum()
    return float(1 - (totals.sum() - 1) * observed / expected) if expected else None


def agreement_with_others(units: NDArray, verdicts: NDArray, labellers: NDArray) -> tuple[NDArray, NDArray]:
    """For each labeller, the mean fraction of other votes on a unit that match theirs, and the number of units."""
    counts = verdict_counts(units, verdicts)
    others = counts.sum(axis=1)[units] - 1
    shared = others > 0
    matching = (counts[units, verdicts][shared] - 1) / others[shared]
    judged = np.bincount(labellers[shared])
    return np.bincount(labellers[shared], weights=matching) / np.maximum(judged, 1), judged
