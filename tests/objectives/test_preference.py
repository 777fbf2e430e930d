import math

import pytest
import torch

from rlhf.objectives.preference import merged, preference_loss, wins_of


def nll(difference):
    return math.log(1 + math.exp(-difference))


def loss(scores, wins):
    return preference_loss(torch.tensor(scores), wins).item()


def test_a_pair_with_a_weight_and_a_margin():
    assert loss([0.5, 2.0], wins_of([0, 1], [2, 1])) == pytest.approx(nll(1.5))
    assert loss([0.5, 2.0], wins_of([0, 1], [2, 1], weight=3, margin=1)) == pytest.approx(3 * nll(0.5))


def test_a_tie_is_half_a_win_each_way_and_has_no_margin():
    assert loss([1.0, 0.0], wins_of([0, 1], [1, 1], margin=2)) == pytest.approx((nll(1) + nll(-1)) / 2)


def test_a_ranking_weighs_as_much_as_a_pair():
    by_hand = (nll(2) + nll(-1) + (nll(3) + nll(-3)) / 2) / 3
    assert loss([0.0, 2.0, 3.0], wins_of([0, 1, 2], [2, 1, 2])) == pytest.approx(by_hand)
    assert sum(win.weight for win in wins_of(range(6), [1, 2, 2, 3, 4, 5])) == pytest.approx(1)


def test_a_reply_listed_twice_does_not_meet_itself():
    assert merged(wins_of([0, 0, 1], [1, 2, 3])) == wins_of([0, 1], [1, 2])


def test_split_votes_are_best_fitted_by_their_log_odds():
    wins = merged(win for ranks in ([1, 2], [1, 2], [1, 2], [2, 1]) for win in wins_of([0, 1], ranks))
    scores = torch.tensor([math.log(3), 0.0], requires_grad=True)
    preference_loss(scores, wins).backward()
    assert len(wins) == 2
    assert scores.grad.abs().max() < 1e-6
