"""Bradley-Terry strengths by maximum likelihood, and their bootstrap by prompt.

The fit is not evalica's, which takes most of a second to import, has no answer for an unbeaten model, and would read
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
LONGEST_STEP = 4.0  # logits
TOLERANCE = 1e-5  # logits; Newton's error after a step is about the square of that step
ROUNDING = 1e-12
LEAST_DRAW = 1e-4  # of a virtual tie; draws that round to zero would leave a resample without a finite answer


def bradley_terry(table: VoteTable, resamples: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Ratings [models] of a connected field, and the same under random weights for the prompts [models, resamples].

    This is Rubin's Bayesian bootstrap: a prompt's weight is never zero, so no resample loses a model. Each model's
    virtual tie is resampled too, or three wins out of three would look certain. For two models and one vote a prompt,
    the result is Jeffreys' interval for a proportion.
    """
    wins = table.wins()
    between_tiers = virtual_ties(wins, tiers(wins))  # all zero unless some models are unbeaten by the rest
    strengths = fit(wins + between_tiers / 2)
    ties = np.maximum(between_tiers, virtual_ties(wins, np.arange(len(wins))))
    resampled = np.empty((len(wins), resamples))
    with threadpool_limits(1, "blas"):  # on a busy machine, threads make these small solves many times slower
        for column, drawn in enumerate(_resampled_wins(table, resamples, rng)):
            resampled[:, column] = fit(drawn + np.maximum(rng.standard_gamma(ties / 2), LEAST_DRAW * ties), strengths)
    return MEAN + POINTS_PER_LOGIT * strengths, MEAN + POINTS_PER_LOGIT * resampled


def fit(wins: Floats, start: Floats | None = None) -> Floats:
    """Log-strengths with a mean of zero, by Newton's method. The models must all be in one tier."""
    games = wins + wins.T
    strengths = np.zeros(len(wins)) if start is None else start
    surprisal = _surprisal(strengths)
    for _ in range(MAX_STEPS):
        chance = np.exp(-surprisal)
        upsets = wins * chance.T
        curvature = games * chance * chance.T
        gradient = upsets.sum(1) - upsets.sum(0)
        # The likelihood knows only differences, so its Hessian is singular without the slightly heavier diagonal.
        step = np.linalg.solve(np.diag(curvature.sum(1) * (1 + ROUNDING)) - curvature, gradient)
        step -= step.mean()
        length = np.abs(step).max()
        step *= LONGEST_STEP / max(length, LONGEST_STEP)
        loss = np.vdot(wins, surprisal)
        if length < TOLERANCE or gradient @ step < ROUNDING * loss:
            return strengths + step
        while np.vdot(wins, surprisal := _surprisal(strengths + step)) > loss:
            step /= 2
        strengths = strengths + step
    raise AssertionError("Newton's method did not converge on a concave likelihood")


def tiers(wins: Floats) -> Indices:
    """A label for each model, shared by those that reach each other through chains of wins or ties.

    The likelihood has a finite maximum only if there is one tier (Ford, 1957).
    """
    return connected_components(wins > 0, connection="strong")[1]


def virtual_ties(wins: Floats, labels: Indices) -> Floats:
    """[models, models]: about one tie for each labelled set, spread over its games against the other sets."""
    games = (wins + wins.T) * (labels[:, None] != labels)
    total = np.bincount(labels, games.sum(1))[labels]
    return np.divide(games, np.minimum.outer(total, total), out=np.zeros_like(games), where=games > 0)


def _surprisal(strengths: Floats) -> Floats:
    """[models, models]: minus the log of the chance that the row beats the column."""
    deficit = strengths - strengths[:, None]
    return np.maximum(deficit, 0) + np.log1p(np.exp(-np.abs(deficit)))  # as np.logaddexp, which is not vectorised


def _resampled_wins(table: VoteTable, resamples: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Matrices of wins, each with an exponential weight drawn for every prompt."""
    models = len(table.names)
    forward, backward = table.first * models + table.second, table.second * models + table.first
    # Prompts that hold one and the same vote share a draw, as a sum of n exponentials is a gamma of shape n. An
    # arena's log, with a new prompt for each vote, then costs a draw for each kind of result and not for each vote.
    alone = np.bincount(table.prompt)[table.prompt] == 1
    kind = np.where(alone, table.prompts + forward, table.prompt)
    for column in (table.score, table.weight):
        values, codes = np.unique(np.where(alone, column, 0), return_inverse=True)
        kind = np.unique(kind * len(values) + codes, return_inverse=True)[1]
    shape = np.maximum(np.bincount(kind, alone), 1)
    weight = table.weight / shape[kind]
    shares = np.concatenate([weight * table.score, weight * (1 - table.score)])
    cells = np.concatenate([forward, backward])
    wins_by_kind = csr_array((shares, (np.tile(kind, 2), cells)), shape=(len(shape), models**2))
    wins_by_kind.eliminate_zeros()
    to_cells = wins_by_kind.T
    for _ in range(resamples):
        yield (to_cells @ rng.standard_gamma(shape)).reshape(models, models)
