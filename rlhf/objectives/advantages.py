"""Advantage estimators: GAE, RLOO and GRPO. Each gives [B, T], with nothing outside `completion_mask` affecting it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.config import PPOConfig, estimator_name
from rlhf.errors import UserError

type AllReduce = Callable[[Tensor], Tensor]  # sums over all ranks
type Estimator = Callable[[EpisodeBatch, PPOConfig, AllReduce], Tensor]


class EpisodeBatch(NamedTuple):
    """One rank's episodes as tensors. A row holds only the policy's own tokens, and is padded on the right."""

    rewards: Tensor  # [B, T] -kl_penalty, plus the outcome reward at the last token
    outcome_reward: Tensor  # [B]
    kl_penalty: Tensor  # [B, T]
    values: Tensor  # [B, T] the critic's, before each token is chosen; or 0
    completion_mask: Tensor  # [B, T]
    group_sizes: Sequence[int]  # a group is the adjacent rows that answer one prompt


def gae(batch: EpisodeBatch, config: PPOConfig, all_reduce: AllReduce) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), whitened over all ranks' tokens."""
    mask = batch.completion_mask
    advantages = generalised_advantages(batch.rewards, batch.values, mask, config.gamma, config.gae_lambda)
    if config.sibling_baseline:
        # A critic is slow to learn which prompts are easy, and the prompt's other samples show it at once. The baseline
        # does not depend on this episode's tokens, so the expected gradient is unchanged.
        baseline = leave_one_out_mean(advantages.sum(1) / mask.sum(1), batch.group_sizes)
        advantages = advantages - baseline[:, None] * mask
    mean, variance = mean_and_variance(advantages[mask], all_reduce)
    return (advantages - mean) / (variance + 1e-8) ** 0.5


def rloo(batch: EpisodeBatch, config: PPOConfig, all_reduce: AllReduce) -> Tensor:
    """REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024)."""
    returns = batch.rewards.sum(1)
    return (returns - leave_one_out_mean(returns, batch.group_sizes))[:, None] * batch.completion_mask


def grpo(batch: EpisodeBatch, config: PPOConfig, all_reduce: AllReduce) -> Tensor:
    """Outcome rewards normalised within each group (Shao et al., 2024).

    The paper adds a KL estimate to the loss, whose gradient is biased. Here the KL stays a penalty, outside the
    normalisation, which in a group of equal rewards would blow its rounding error up into a signal.
    """
    # Subtracting the first reward makes equal ones exactly 0, which their rounded mean would not.
    groups = [rewards - rewards[0] for rewards in batch.outcome_reward.split(list(batch.group_sizes))]
    normalised = torch.cat([(each - each.mean()) / (each.std().nan_to_num() + 1e-4) for each in groups])
    kl_penalty = batch.kl_penalty.sum(1)
    return (normalised - kl_penalty + leave_one_out_mean(kl_penalty, batch.group_sizes))[
        :, None
    ] * batch.completion_mask


ESTIMATORS = {"gae": gae, "rloo": rloo, "grpo": grpo}
USE_A_CRITIC = ("gae",)


def estimator_for(config: PPOConfig) -> Estimator:
    name, has_critic = estimator_name(config.critic, config.estimator), config.critic != "none"
    if has_critic != (name in USE_A_CRITIC):
        suitable = "none" if has_critic else "head or separate"
        raise UserError(f"the estimator {name} does not go with `critic: {config.critic}`; set critic to {suitable}.")
    if not has_critic and config.samples_per_prompt < 2:
        raise UserError("without a critic, a reply's baseline is its prompt's others: raise samples_per_prompt to 2.")
    return ESTIMATORS[name]


def generalised_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """A[t] = delta[t] + gamma * lambda * A[t + 1], where delta[t] = r[t] + gamma * V[t + 1] - V[t] and V[end] = 0."""
    values = torch.where(mask, values, 0.0)
    advantages = torch.where(mask, rewards + gamma * pad(values[:, 1:], (0, 1)) - values, 0.0)  # the deltas
    # A scan by doubling: after each pass, every token has summed twice as many of the deltas ahead of it.
    span = 1
    while span < advantages.shape[1]:
        advantages = advantages + (gamma * gae_lambda) ** span * pad(advantages[:, span:], (0, span))
        span *= 2
    return advantages


def leave_one_out_mean(values: Tensor, group_sizes: Sequence[int]) -> Tensor:
    """For each episode, the mean over the others of its group, or 0 if there are none (Kool et al., 2019)."""
    return torch.cat([(group.sum() - group) / max(len(group) - 1, 1) for group in values.split(list(group_sizes))])


def mean_and_variance(values: Tensor, all_reduce: AllReduce) -> tuple[float, float]:
    """Over all ranks, from the count, the sum and the sum of squares."""
    values = values.cpu().double()
    moments = torch.stack([values.new_tensor(values.numel()), values.sum(), values.square().sum()])
    count, total, squares = all_reduce(moments).tolist()
    return total / count, max(squares / count - (total / count) ** 2, 0.0)
