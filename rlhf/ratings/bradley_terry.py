"""Maximum-likelihood Bradley-Terry ratings, with a bootstrap over prompts.

evalica is not used because it takes most of a second to import, cannot rate an unbeaten model, and would read
every vote again for each resample. The tests compare the two.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from rlhf.ratings.elo import MEAN, POINTS_PER_LOGIT
from rlhf.ratings.votes import Floats, Indices, VoteTable

MAX_STEPS = 200
MAX_STEP_SIZE = 4.0  # logits
TOLERANCE = 1e-5  # logits; Newton's error after a step is about the square of that step
ROUNDING = 1e-12
MIN_TIE_WEIGHT = 1e-4  # as a fraction of a virtual tie; a weight that rounds to zero would make a rating infinite


def bradley_terry(table: VoteTable, resamples: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Ratings [models] and their bootstrap resamples [models, resamples]. The comparison graph must be connected.

    This is Rubin's Bayesian bootstrap: a prompt's weight is never zero, so no resample loses a model. Each model's
    virtual tie is resampled too; otherwise three wins out of three would look certain. For two models and one vote
    per prompt, the result is Jeffreys' interval for a proportion.
    """
    wins = table.wins()
    between_tiers = virtual_ties(wins, tiers(wins))  # all zero unless some models are unbeaten by the rest
    strengths = fit(wins + between_tiers / 2)
    ties = np.maximum(between_tiers, virtual_ties(wins, np.arange(len(wins))))
    resampled = np.empty((len(wins), resamples))
    with threadpool_limits(1, "blas"):  # on a busy machine, threads make these small solves many times slower
        for column, sampled_wins in enumerate(_resampled_wins(table, resamples, rng)):
            sampled_ties = np.maximum(rng.standard_gamma(ties / 2), MIN_TIE_WEIGHT * ties)
            resampled[:, column] = fit(sampled_wins + sampled_ties, strengths)
    return MEAN + POINTS_PER_LOGIT * strengths, MEAN + POINTS_PER_LOGIT * resampled


def fit(wins: Floats, start: Floats | None = None) -> Floats:
    """Log-strengths with a mean of zero, by Newton's method. The models must all be in one tier."""
    games = wins + wins.T
    strengths = np.zeros(len(wins)) if start is None else start
    nll = _pairwise_nll(strengths)
    for _ in range(MAX_STEPS):
        win_prob = np.exp(-nll)
        upsets = wins * win_prob.T
        curvature = games * win_prob * win_prob.T
        gradient = upsets.sum(1) - upsets.sum(0)
        # The likelihood depends only on differences, so its Hessian is singular unless the diagonal is increased.
        step = np.linalg.solve(np.diag(curvature.sum(1) * (1 + ROUNDING)) - curvature, gradient)
        step -= step.mean()
        length = np.abs(step).max()
        step *= MAX_STEP_SIZE / max(length, MAX_STEP_SIZE)
        loss = np.vdot(wins, nll)
        if length < TOLERANCE or gradient @ step < ROUNDING * loss:
            return strengths + step
        while np.vdot(wins, nll := _pairwise_nll(strengths + step)) > loss:
            step /= 2
        strengths = strengths + step
    raise AssertionError("Newton's method did not converge on a concave likelihood")


def tiers(wins: Floats) -> Indices:
    """Label the strongly connected components (tiers) of the graph whose edges are wins and ties.

    The likelihood has a finite maximum only if there is one tier (Ford, 1957).
    """
    return connected_components(wins > 0, connection="strong")[1]


def virtual_ties(wins: Floats, labels: Indices) -> Floats:
    """A prior [models, models]: about one tie for each labelled group, spread over its games against the others."""
    games = (wins + wins.T) * (labels[:, None] != labels)
    total = np.bincount(labels, games.sum(1))[labels]
    return np.divide(games, np.minimum.outer(total, total), out=np.zeros_like(games), where=games > 0)


def _pairwise_nll(strengths: Floats) -> Floats:
    """[models, models]: -log P(the row's model beats the column's)."""
    deficit = strengths - strengths[:, None]
    return np.maximum(deficit, 0) + np.log1p(np.exp(-np.abs(deficit)))  # as np.logaddexp, which is not vectorised


def _resampled_wins(table: VoteTable, resamples: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Matrices of wins, each with an exponential weight drawn for every prompt."""
    models = len(table.names)
    forward, backward = table.first * models + table.second, table.second * models + table.first
    # Single-vote prompts with the same result share one draw, since a sum of n exponentials is Gamma(n). An arena
    # log, where every vote has its own prompt, then needs one draw per distinct result rather than one per vote.
    alone = np.bincount(table.prompt)[table.prompt] == 1
    kind = np.where(alone, table.prompts + forward, table.prompt)
    for column in (table.score, table.weight):
        values, codes = np.unique(np.where(alone, column, 0), return_inverse=True)
        kind = np.unique(kind * len(values) + codes, return_inverse=True)[1]
    shape = np.maximum(np.bincount(kind, alone), 1)
    weight = table.weight / shape[kind]
    win_weights = np.concatenate([weight * table.score, weight * (1 - table.score)])
    cells = np.concatenate([forward, backward])
    wins_by_kind = csr_array((win_weights, (np.tile(kind, 2), cells)), shape=(len(shape), models**2))
    wins_by_kind.eliminate_zeros()
    to_cells = wins_by_kind.T
    for _ in range(resamples):
        yield (to_cells @ rng.standard_gamma(shape)).reshape(models, models)
