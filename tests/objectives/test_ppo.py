import pytest
import torch

from rlhf.objectives import ppo


def test_clipping_by_hand():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    losses, clipped = ppo.policy_loss(ratios.log(), torch.zeros(4), advantages, 0.2)
    assert losses.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert clipped.tolist() == [True, False, False, True]
    losses, clipped = ppo.value_loss(torch.ones(2), torch.zeros(2), torch.tensor([1.0, -1.0]), 0.2)
    assert losses.tolist() == pytest.approx([0.32, 2.0])
    assert clipped.tolist() == [True, False]


def test_a_huge_log_ratio_has_finite_gradients():
    log_probs = torch.tensor([100.0, -100.0, 100.0], requires_grad=True)
    ppo.policy_loss(log_probs, torch.zeros(3), torch.tensor([-1.0, 1.0, 1.0]), 0.2)[0].sum().backward()
    assert log_probs.grad.isfinite().all()


def test_the_coefficient_moves_towards_the_target_by_a_bounded_step():
    assert [ppo.adapt_kl_coefficient(1.0, kl, 5.0) for kl in (0, 5, 5.5, 500)] == pytest.approx([0.9, 1, 1.05, 1.1])
