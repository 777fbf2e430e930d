import pytest
import torch

from rlhf import PPOConfig, UserError
from rlhf.objectives.advantages import EpisodeBatch, estimator_for, gae, generalised_advantages, leave_one_out_mean
from tests.rollout.test_shaping import shaped_rewards

MASK = torch.tensor([[1, 1], [1, 0], [1, 1]] * 2).bool()


def episode_batch(scores, kl_penalty, values, mask):
    """Groups of three, with each score added at its reply's last token."""
    rewards = -kl_penalty
    rewards[range(len(mask)), mask.sum(1) - 1] += scores
    return EpisodeBatch(rewards, scores, kl_penalty, values, mask, [3] * (len(mask) // 3))


def advantages(estimator, scores, penalties):
    config = PPOConfig(critic="none", estimator=estimator, samples_per_prompt=3)
    kl_penalty = torch.tensor(penalties)[:, None] * MASK / MASK.sum(1, keepdim=True)
    batch = episode_batch(torch.tensor(scores), kl_penalty, 0 * kl_penalty, MASK)
    found = estimator_for(config)(batch, config, lambda x: x)
    assert torch.equal(found, found[:, :1] * MASK)
    return found[:, 0].tolist()


def test_leave_one_out_by_hand():
    found = advantages(None, [1.0, 2.0, 6.0, 100.0, 100.0, 100.0], [0.0, 0.0, 0.0, 0.2, 0.0, 0.0])
    assert found == pytest.approx([-3, -1.5, 4.5, -0.2, 0.1, 0.1], abs=1e-4)


def test_group_normalising_by_hand_leaves_the_kl_of_equal_scores_small():
    found = advantages("grpo", [0.0, 10.0, 20.0, 0.1, 0.1, 0.1], [0.0, 0.0, 0.0, 0.002, 0.0, 0.0])
    assert found == pytest.approx([-1, 0, 1, -0.002, 0.001, 0.001], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": "grpo"}, "set critic to none"),
        ({"estimator": "gae", "critic": "none"}, "head or separate"),
        ({"critic": "none", "samples_per_prompt": 1}, "samples_per_prompt"),
    ],
)
def test_an_estimator_that_does_not_suit_the_critic_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        estimator_for(PPOConfig(**settings))


def ragged(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 20, (6,))
    return torch.arange(lengths.max()) < lengths[:, None], lengths


@pytest.mark.parametrize("seed", range(10))
def test_advantages_match_a_loop_whatever_is_in_the_padding(seed):
    mask, lengths = ragged(seed)
    gamma, decay = torch.rand(2).tolist()
    rewards, values = torch.randn(2, *mask.shape).masked_fill(~mask, torch.nan)
    found = generalised_advantages(rewards, values, mask, gamma, decay)
    for row, length in enumerate(lengths):
        running = following = 0.0
        for t in reversed(range(length)):
            running = rewards[row, t] + gamma * following - values[row, t] + gamma * decay * running
            following = values[row, t]
            assert found[row, t].item() == pytest.approx(running.item(), abs=1e-5)
    assert not found[~mask].any()


def test_without_discount_or_kl_every_return_is_the_score():
    mask, _ = ragged(0)
    scores, values = torch.randn(len(mask)), torch.randn(mask.shape)
    rewards = shaped_rewards(torch.randn(mask.shape), mask, scores, 0.0)
    returns = generalised_advantages(rewards, values, mask, 1.0, 1.0) + values
    torch.testing.assert_close(returns[mask], scores[:, None].expand_as(mask)[mask])


@pytest.mark.parametrize("rewards", [[3.0], [2.0, 2.0]])
def test_whitening_one_value_or_equal_ones_gives_zeros(rewards):
    rewards = torch.tensor(rewards)[:, None]
    batch = EpisodeBatch(rewards, rewards[:, 0], 0 * rewards, 0 * rewards, rewards > 0, [1] * len(rewards))
    assert not gae(batch, PPOConfig(sibling_baseline=False), lambda x: x).any()


def test_the_mean_of_a_replys_siblings_leaves_it_out():
    values = torch.tensor([1.0, 2.0, 6.0, 0.0, 0.0, 3.0])
    assert leave_one_out_mean(values, [3, 3]).tolist() == [4, 3.5, 1.5, 1.5, 1.5, 0]
    assert not leave_one_out_mean(values, [1] * 6).any()
