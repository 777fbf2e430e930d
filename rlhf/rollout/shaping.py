"""Reward shaping: from an episode's scores and log-probabilities to its reward at each token."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlhf.rewards.scorer import Scorer, weighted_sum
from rlhf.rollout.episode import Episode


def shape_rewards(
    episode: Episode,
    scorers: Sequence[Scorer],
    first_means: Mapping[str, float],
    unfinished_penalty: float,
    kl_coefficient: float,
) -> Episode:
    """
    outcome_reward = sum(weight * (score - mean)) - unfinished_penalty * [cut off]
    kl_penalty[t]  = kl_coefficient * (log policy(token t) - log reference(token t))    (Ziegler et al., 2019)
    rewards[t]     = -kl_penalty[t] + outcome_reward * [t is last]

    Each scorer's mean is from the run's first rollout, so no reward's offset matters.
    """
    outcome_reward = np.float32(weighted_sum(scorers, episode.scores)) - weighted_sum(scorers, first_means)
    outcome_reward -= unfinished_penalty * (not episode.finished)
    kl_penalty = kl_coefficient * (episode.policy_log_probs - episode.reference_log_probs)
    rewards = -kl_penalty
    rewards[-1] += outcome_reward
    return replace(episode, outcome_reward=float(outcome_reward), kl_penalty=kl_penalty, rewards=rewards)
