"""How far labellers agree. A unit is one pair of replies, and a verdict is 0 (the first), 1 (a tie) or 2."""

import numpy as np
from numpy.typing import NDArray

VERDICTS = 3


def verdict_counts(units: NDArray, verdicts: NDArray) -> NDArray:
    """How often each unit got each verdict: [units, 3]."""
    size = (int(units.max(initial=-1)) + 1) * VERDICTS
    return np.bincount(units * VERDICTS + verdicts, minlength=size).reshape(-1, VERDICTS)


def krippendorff_alpha(counts: NDArray, *, sides_are_arbitrary: bool = False) -> float | None:
    """Nominal alpha: 1 is full agreement, and 0 is chance. None if no unit has two votes or all votes are alike.

    evalica's takes a dense table of labellers by units, and a second to import; this needs only the counts.
    Where a file always lists the winner first, position would pass for the labellers' habit and make chance
    agreement nearly total: `sides_are_arbitrary` makes either side equally likely instead.
    """
    counts = counts[counts.sum(axis=1) > 1].astype(float)
    votes, totals = counts.sum(axis=1), counts.sum(axis=0)
    if sides_are_arbitrary:
        totals = (totals + totals[::-1]) / 2
    observed = ((votes**2 - (counts**2).sum(axis=1)) / (votes - 1)).sum()
    expected = totals.sum() ** 2 - (totals**2).sum()
    return float(1 - (totals.sum() - 1) * observed / expected) if expected else None


def agreement_with_others(units: NDArray, verdicts: NDArray, labellers: NDArray) -> tuple[NDArray, NDArray]:
    """For each labeller: the mean share of the other votes on a unit that match theirs, and over how many units."""
    counts = verdict_counts(units, verdicts)
    others = counts.sum(axis=1)[units] - 1
    shared = others > 0
    matching = (counts[units, verdicts][shared] - 1) / others[shared]
    judged = np.bincount(labellers[shared])
    return np.bincount(labellers[shared], weights=matching) / np.maximum(judged, 1), judged
