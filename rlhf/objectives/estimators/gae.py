"""Generalised advantage estimation (Schulman et al., 2016), whitened over the rollout."""

from torch import Tensor

from rlhf.config import PPOConfig
from rlhf.objectives.estimators import Episodes
from rlhf.objectives.ppo import at_the_end, generalised_advantages, mean_of_others, moments, whitened

USES_CRITIC = True


def advantages(episodes: Episodes, config: PPOConfig) -> Tensor:
    rewards, values, mask = episodes.rewards, episodes.values, episodes.mask
    if config.sibling_baseline:  # a critic is slow to learn which prompts are easy, and the siblings show it at once
        missed = generalised_advantages(rewards, values, mask, config.gamma, 1.0)[:, 0]
        rewards = at_the_end(rewards, -mean_of_others(missed, config.samples_per_prompt), mask)
    found = generalised_advantages(rewards, values, mask, config.gamma, config.gae_lambda)
    return whitened(found, episodes.total(moments(found[mask])))
