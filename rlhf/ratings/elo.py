"""The Elo scale, and Elo's sequential ratings, which depend on the order of the votes."""

import math

import numpy as np

from rlhf.ratings.votes import Floats, VoteTable

MEAN = 1000.0
POINTS_PER_LOGIT = 400 / math.log(10)  # 400 points are odds of ten to one
SPARE_DRAWS = 2**20


def elo(table: VoteTable, k: float, resamples: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Ratings [models], and their Bayesian bootstrap over prompts [models, resamples].

    The order of the votes is kept in every resample. All resamples advance together, one vote at a time.
    """
    # A weight for every prompt in every resample would not fit in memory, so each prompt reads its own window of one
    # long array of draws. The windows start at different offsets, so within a resample the weights are independent.
    draws = rng.standard_exponential(table.prompts + SPARE_DRAWS + resamples)
    starts = rng.choice(table.prompts + SPARE_DRAWS, table.prompts, replace=False)[table.prompt]
    ratings = [MEAN] * len(table.names)
    resampled = np.full((len(table.names), resamples), MEAN)
    rows = list(resampled)
    columns = (table.first, table.second, table.score, k * table.weight, starts)
    for first, second, score, step, start in zip(*(column.tolist() for column in columns), strict=True):
        change = step * float(_prediction_error(score, ratings[first] - ratings[second]))
        ratings[first] += change
        ratings[second] -= change
        changes = step * draws[start : start + resamples] * _prediction_error(score, rows[first] - rows[second])
        rows[first] += changes
        rows[second] -= changes
    return np.array(ratings), resampled


def _prediction_error(score: float, lead: float | Floats) -> float | Floats:
    """The actual score minus the expected score. The logistic function is written with tanh, which cannot overflow."""
    return score - 0.5 - 0.5 * np.tanh(lead * (0.5 / POINTS_PER_LOGIT))
