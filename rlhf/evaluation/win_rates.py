"""How often one model's replies beat another's, both raw and controlled for length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import expit

from rlhf.evaluation.intervals import Interval, share_interval

RESAMPLES, RESAMPLED_CELLS = 1000, 1 << 21
RIDGE = 0.01  # only keeps a fit finite where length decides every pair
OVERLAP, ENOUGH = 0.2, 25  # either side of equal length needs that fraction of the pairs, or that many


@dataclass(frozen=True)
class WinRate:
    """Win rates from 0 to 1, with 95% intervals over prompts. A tie counts a half."""

    pairs: int
    win_rate: float
    low: float
    high: float
    controlled_win_rate: float | None  # None where one model's replies are nearly always the longer
    controlled_low: float | None
    controlled_high: float | None


def win_rate(shares: np.ndarray, ours: Sequence[str], theirs: Sequence[str], keys: Sequence[int]) -> WinRate:
    """`shares` are 1 where our reply won, and NaN where there is no verdict. `keys` are the conversations'."""
    judged = ~np.isnan(shares)
    outcomes, prompts = np.array(shares, dtype=float)[judged], list(compress(keys, judged))
    gaps = np.array([len(a) - len(b) for a, b in zip(ours, theirs, strict=True)], dtype=float)[judged]
    plain = share_interval(outcomes, prompts)
    controlled = _length_controlled(outcomes, gaps, prompts, plain) or (None, None, None)
    return WinRate(len(outcomes), *plain, *controlled)


def _length_controlled(
    outcomes: np.ndarray, gaps: np.ndarray, prompts: Sequence[int], plain: Interval
) -> Interval | None:
    """Regress the outcome on the gap in length, and read the fit where there is none (Dubois et al., 2024).

    Their term for each prompt's difficulty needs many models' verdicts, and is left out.
    """
    if not gaps.any():
        return plain
    if min((gaps >= 0).sum(), (gaps <= 0).sum()) < min(OVERLAP * len(gaps), ENOUGH):
        return None
    feature = np.tanh(gaps / np.sqrt(np.mean(gaps**2)))
    unique, prompt = np.unique(np.array(prompts, dtype=np.uint64), return_inverse=True)
    rng, count = np.random.default_rng(0), len(unique)
    chunks = np.array_split(range(RESAMPLES), min(RESAMPLES * len(gaps) // RESAMPLED_CELLS + 1, RESAMPLES))
    draws = (rng.multinomial(count, np.full(count, 1 / count), len(chunk))[:, prompt] for chunk in chunks)
    low, high = np.quantile(np.concatenate([_fitted(outcomes, feature, each) for each in draws]), [0.025, 0.975])
    share = float(_fitted(outcomes, feature, np.ones((1, len(gaps))))[0])
    # The bootstrap has no spread where every pair has the same outcome, so widen it to the plain interval.
    lowest = min(float(low), share - (plain.mean - plain.low))
    highest = max(float(high), share + (plain.high - plain.mean))
    return Interval(share, max(lowest, 0.0), min(highest, 1.0))


def _fitted(outcomes: np.ndarray, feature: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The win rate at a feature of 0, from a logistic regression for each row of weights, by Newton's method."""
    inputs = np.stack([np.ones_like(feature), feature], 1)  # [pairs, 2]
    products = (inputs[:, :, None] * inputs[:, None]).reshape(-1, 4)
    fits = np.zeros((len(weights), 2))
    for _ in range(50):
        expected = expit(fits @ inputs.T)  # [rows, pairs]
        gradients = (weights * (outcomes - expected)) @ inputs - RIDGE * fits
        hessians = ((weights * expected * (1 - expected)) @ products).reshape(-1, 2, 2) + RIDGE * np.eye(2)
        steps = np.linalg.solve(hessians, gradients[..., None])[..., 0]
        fits += steps
        if np.abs(steps).max() < 1e-6:
            break
    return expit(fits[:, 0])
