"""The Bradley-Terry loss. Every kind of judgement is first written as weighted wins of one reply over another."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor


class Win(NamedTuple):
    winner: int
    loser: int
    weight: float
    margin: float = 0.0


def wins_of(replies: Sequence[int], ranks: Sequence[int], weight: float = 1.0, margin: float = 0.0) -> list[Win]:
    """One judgement's wins, which share its weight however many replies it ranks (Ouyang et al., 2022).

    A tie is half a win each way. A reply listed twice is not compared with itself.
    """
    shares = [
        Win(a, b, 1.0, margin) if rank_a < rank_b else Win(a, b, 0.5)
        for (a, rank_a), (b, rank_b) in permutations(zip(replies, ranks, strict=True), 2)
        if a != b and rank_a <= rank_b
    ]
    pairs = sum(win.weight for win in shares)
    return [win._replace(weight=win.weight * weight / pairs) for win in shares]


def merged(wins: Iterable[Win]) -> list[Win]:
    """Add up like wins. Opposed votes stay as wins each way, which is the cross-entropy of a soft label."""
    weights: dict[tuple[int, int, float], float] = defaultdict(float)
    for win in wins:
        weights[win.winner, win.loser, win.margin] += win.weight
    return [Win(winner, loser, weight, margin) for (winner, loser, margin), weight in weights.items()]


def preference_loss(scores: Tensor, wins: Sequence[Win]) -> Tensor:
    """The weighted sum of -log P(winner beats loser by the margin)."""
    leads, weight, margin = _leads(scores, wins)
    return (weight * torch.nn.functional.softplus(margin - leads)).sum()


def agreement(scores: Tensor, wins: Sequence[Win]) -> Tensor:
    """The weight of the wins that the scores agree with. Those that differ only by rounding count a half."""
    leads, weight, _ = _leads(scores.detach(), wins)
    return (weight * (leads.round(decimals=3).sign() + 1) / 2).sum()


def _leads(scores: Tensor, wins: Sequence[Win]) -> tuple[Tensor, Tensor, Tensor]:
    winner, loser, weight, margin = (torch.tensor(column, device=scores.device) for column in zip(*wins, strict=True))
    return scores[winner] - scores[loser], weight, margin
