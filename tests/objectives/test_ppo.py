import pytest
import torch

from rlhf.objectives import ppo


def ragged(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 20, (6,))
    return torch.arange(lengths.max()) < lengths[:, None], lengths


@pytest.mark.parametrize("seed", range(10))
def test_advantages_match_a_loop_whatever_is_in_the_padding(seed):
    mask, lengths = ragged(seed)
    gamma, decay = torch.rand(2).tolist()
    rewards, values = torch.randn(2, *mask.shape).masked_fill(~mask, torch.nan)
    advantages = ppo.generalised_advantages(rewards, values, mask, gamma, decay)
    for row, length in enumerate(lengths):
        running = following = 0.0
        for t in reversed(range(length)):
            running = rewards[row, t] + gamma * following - values[row, t] + gamma * decay * running
            following = values[row, t]
            assert advantages[row, t].item() == pytest.approx(running.item(), abs=1e-5)
    assert not advantages[~mask].any()


def test_without_discount_or_kl_every_return_is_the_score():
    mask, _ = ragged(0)
    scores, values = torch.randn(len(mask)), torch.randn(mask.shape)
    rewards = ppo.at_the_end(-ppo.kl_costs(torch.randn(mask.shape), mask, 0.0), scores, mask)
    returns = ppo.generalised_advantages(rewards, values, mask, 1.0, 1.0) + values
    torch.testing.assert_close(returns[mask], scores[:, None].expand_as(mask)[mask])


def test_the_score_lands_on_the_last_token():
    mask = torch.tensor([[True, True, False]])
    rewards = ppo.at_the_end(
        -ppo.kl_costs(torch.tensor([[1.0, -2.0, torch.nan]]), mask, 0.5), torch.tensor([5.0]), mask
    )
    assert rewards.tolist() == [[-0.5, 6.0, 0.0]]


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


@pytest.mark.parametrize("values", [[3.0], [2.0, 2.0]])
def test_whitening_one_value_or_equal_ones_gives_zeros(values):
    values = torch.tensor(values)
    assert not ppo.whitened(values, ppo.moments(values)).any()


def test_the_coefficient_moves_towards_the_target_by_a_bounded_step():
    assert [ppo.adapted_coefficient(1.0, kl, 5.0) for kl in (0, 5, 5.5, 500)] == pytest.approx([0.9, 1, 1.05, 1.1])


def test_the_mean_of_a_replys_siblings_leaves_it_out():
    values = torch.tensor([1.0, 2.0, 6.0, 0.0, 0.0, 3.0])
    assert ppo.mean_of_others(values, 3).tolist() == [4, 3.5, 1.5, 1.5, 1.5, 0]
    assert not ppo.mean_of_others(values, 1).any()
