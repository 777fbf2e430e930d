import pytest
import torch
from rlhf.objectives.estimators import Episodes, estimator_of

from rlhf import PPOConfig, UserError

MASK = torch.tensor([[1, 1], [1, 0], [1, 1]] * 2).bool()


def advantages(estimator, scores, costs):
    config = PPOConfig(critic="none", estimator=estimator, samples_per_prompt=3)
    costs = torch.tensor(costs)[:, None] * MASK / MASK.sum(1, keepdim=True)
    found = estimator_of(config).advantages(Episodes(torch.tensor(scores), costs, 0 * costs, MASK, lambda x: x), config)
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
        estimator_of(PPOConfig(**settings))
