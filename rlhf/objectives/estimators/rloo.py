"""Leave-one-out (Ahmadian et al., 2024): a reply's whole return, less the mean of its prompt's other replies'."""

from torch import Tensor

from rlhf.config import PPOConfig
from rlhf.objectives.estimators import Episodes
from rlhf.objectives.ppo import mean_of_others

USES_CRITIC = False


def advantages(episodes: Episodes, config: PPOConfig) -> Tensor:
    returns = episodes.rewards.sum(1)
    return (returns - mean_of_others(returns, config.samples_per_prompt))[:, None] * episodes.mask
