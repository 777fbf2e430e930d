"""How well a reward model's scores agree with held-out votes, and the temperature that makes them probabilities."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit

from rlhf.data.encoding import TokenSequence
from rlhf.data.splits import conversation_keys
from rlhf.engine.distributed import DistributedContext
from rlhf.evaluation.intervals import credit, mean_interval, share_interval
from rlhf.rewards.preference_groups import PreferenceGroup

BINS = np.linspace(0.5, 1, 6)
TEMPERATURES = (0.1, 100.0)


@dataclass(frozen=True)
class Pairs:
    """Each two replies that were compared, with the votes on them merged."""

    prompts: np.ndarray  # the split key of each pair's prompt
    scores: np.ndarray  # the first reply's minus the second's
    lengths: np.ndarray  # the same, in characters
    shares: np.ndarray  # the first reply's fraction of the votes
    weights: np.ndarray

    @classmethod
    def of(cls, scored: Iterable[tuple[int, PreferenceGroup, Sequence[float]]]) -> "Pairs":
        """From each group's conversation key, the group, and its replies' scores."""
        prompts, rows = [], []
        for prompt, group, scores in scored:
            replies, wins = [reply.shown for reply in group.replies], group.wins
            votes: dict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
            for winner, loser, weight, _ in wins:
                votes[min(winner, loser), max(winner, loser)][winner > loser] += weight
            for (a, b), (first, second) in votes.items():
                prompts.append(prompt)
                total = first + second
                rows.append((scores[a] - scores[b], len(replies[a]) - len(replies[b]), first / total, total))
        return cls(np.array(prompts, dtype=np.uint64), *np.array(rows, dtype=float).reshape(-1, 4).T)

    def scaled(self, temperature: float) -> "Pairs":
        return replace(self, scores=self.scores / temperature)

    @property
    def decided(self) -> np.ndarray:
        return ~np.isclose(self.shares, 0.5)

    def correct(self, differences: np.ndarray) -> np.ndarray:
        """Credit on each pair that has a winner, for a rule that prefers the first reply by these differences."""
        return credit(differences * np.sign(self.shares - 0.5))[self.decided]

    def log_loss(self) -> float:
        losses = self.shares * np.logaddexp(0, -self.scores) + (1 - self.shares) * np.logaddexp(0, self.scores)
        return float(np.average(losses, weights=self.weights))


def fitted_temperature(pairs: Pairs) -> float:
    """The temperature of least log loss, with two guards that matter only for few pairs.

    Platt's smoothed targets keep it from 0 when every pair is right, and a log-normal prior keeps a few unlucky
    pairs from flattening a good model's scores.
    """
    if not len(pairs.scores):
        return 1.0
    smoothing = 1 / (len(pairs.scores) + 2)
    smoothed = replace(pairs, shares=pairs.shares * (1 - 2 * smoothing) + smoothing)

    def cost(log_temperature: float) -> float:
        return len(pairs.scores) * smoothed.scaled(np.exp(log_temperature)).log_loss() + log_temperature**2 / 2

    best = minimize_scalar(cost, bounds=np.log(TEMPERATURES))
    return float(np.exp(best.x))


def longer_wins(pairs: Pairs) -> bool:
    return bool((pairs.correct(pairs.lengths) - 0.5).sum() >= 0)


def favours_longer(train: Sequence[PreferenceGroup]) -> bool:
    return longer_wins(Pairs.of((0, group, [0.0] * len(group.replies)) for group in train))


def scored_groups(
    groups: Sequence[PreferenceGroup], score: Callable[[list[TokenSequence]], Iterable[Any]], dist: DistributedContext
) -> list[tuple[int, PreferenceGroup, list[float]]]:
    """What `Pairs.of` takes. Each rank scores a slice, and every rank gets all."""
    mine = dist.local_slice(groups)
    outputs = iter(score([sequence for group in mine for sequence in group.sequences]))
    scores = dist.all_gather([[output.item() for output in islice(outputs, len(group.sequences))] for group in mine])
    return list(zip(conversation_keys(group.prompt for group in groups), groups, scores, strict=True))


def validation_metrics(pairs: Pairs) -> dict[str, float]:
    correct = pairs.correct(pairs.scores)
    return {"loss": pairs.log_loss()} | ({"accuracy": float(correct.mean())} if len(correct) else {})


def accuracy(pairs: Pairs, longer: bool) -> dict[str, Any]:
    """Accuracy on the pairs that have a winner, beside the rule that the longer (or shorter) reply wins."""
    if not pairs.decided.any():
        return {"pairs": 0}
    prompts = pairs.prompts[pairs.decided].tolist()
    right, by_length = pairs.correct(pairs.scores), pairs.correct(pairs.lengths if longer else -pairs.lengths)
    share, lead = share_interval(right, prompts), mean_interval(right - by_length, prompts)
    return {
        "pairs": len(right),
        "accuracy": share.mean,
        "low": share.low,
        "high": share.high,
        "tie_rate": float(np.mean(right == 0.5)),
        "length_rule": "longer" if longer else "shorter",
        "length_baseline": float(by_length.mean()),
        "lead_low": max(lead.low, -1.0),
        "lead_high": min(lead.high, 1.0),
        "log_loss": pairs.log_loss(),
        **_calibration(pairs),
        "length_bias": _length_bias(pairs),
    }


def _calibration(pairs: Pairs) -> dict[str, Any]:
    """In bins of confidence, the model's confidence in its preferred reply, and that reply's share of the votes."""
    confidence = expit(np.abs(pairs.scores))
    observed = 0.5 + np.sign(pairs.scores) * (pairs.shares - 0.5)
    bin_of = np.digitize(confidence, BINS[1:-1])
    bins = [
        {"confidence": float(confidence[at].mean()), "observed": float(observed[at].mean()), "pairs": int(at.sum())}
        for at in (bin_of == each for each in np.unique(bin_of))
    ]
    error = sum(abs(row["confidence"] - row["observed"]) * row["pairs"] for row in bins) / len(bin_of)
    return {"calibration_error": error, "calibration": bins}


def _length_bias(pairs: Pairs) -> list[dict[str, float]]:
    """By quartile of the gap in length, how often the model and the votes prefer the longer reply."""
    gaps, longer = np.abs(pairs.lengths), np.sign(pairs.lengths)
    model, votes = credit(longer * pairs.scores), 0.5 + longer * (pairs.shares - 0.5)
    unequal = np.argsort(gaps, kind="stable")[np.count_nonzero(gaps == 0) :]
    return [
        {"gap": float(np.median(gaps[at])), "model": model[at].mean(), "votes": votes[at].mean(), "pairs": len(at)}
        for at in np.array_split(unequal, 4)
        if len(at)
    ]
