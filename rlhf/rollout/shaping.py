"""Reward shaping: from an episode's scores and log-probabilities to its reward at each token."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlhf.config import PPOConfig
from rlhf.rewards.scorer import Scorer, weighted_sum
from rlhf.rollout.collect import Rollout
from rlhf.rollout.episode import Episode

SCALE_ROLLOUTS = 4  # the first ones in which the reward varies fix its scale
EXCESS_PENALTY = 4.0  # reward lost by a cut-off reply, times the rise in their fraction since the first rollout
BINDING_LIMIT = 0.1  # if more of the first rollout is cut off, the limit is too low for normal replies


class Shaping(NamedTuple):
    scorers: Sequence[Scorer]
    first_means: Mapping[str, float]  # of each scorer, by its key, in the run's first rollout
    scale: float
    unfinished_penalty: float
    kl_coefficient: float


def shape_rewards(episode: Episode, shaping: Shaping) -> Episode:
    """
    outcome_reward = sum(weight * (score - first_mean)) / scale - unfinished_penalty * [cut off]
    kl_penalty[t]  = kl_coefficient * (log policy(token t) - log reference(token t))    (Ziegler et al., 2019)
    rewards[t]     = -kl_penalty[t] + outcome_reward * [t is last]
    """
    scorers, first_means, scale, unfinished_penalty, kl_coefficient = shaping
    outcome_reward = (weighted_sum(scorers, episode.scores) - weighted_sum(scorers, first_means)) / scale
    outcome_reward -= unfinished_penalty * (not episode.finished)
    kl_penalty = kl_coefficient * (episode.policy_log_probs - episode.reference_log_probs)
    rewards = -kl_penalty
    rewards[-1] += outcome_reward
    return replace(episode, outcome_reward=outcome_reward, kl_penalty=kl_penalty, rewards=rewards)


def shaping_for(
    rollout: Rollout, metrics: Mapping[str, float], state: dict[str, Any], config: PPOConfig, chat: bool
) -> Shaping:
    """What must be remembered from the first rollouts goes into `state`, and so into the checkpoints."""
    scorers = rollout.scorers
    state["centres"] = state["centres"] or {scorer.name: metrics[f"reward/{scorer.name}"] for scorer in scorers}
    first_means = {scorer.key: state["centres"][scorer.name] for scorer in scorers}
    scale = _reward_scale(rollout, state, config) if config.normalize_rewards else 1.0
    penalty = config.unfinished_penalty
    if penalty is None:
        first, now = state.setdefault("first_unfinished", metrics["unfinished"]), metrics["unfinished"]
        penalty = _length_neutral_penalty(rollout, first, now, scale, config) if chat else 0.0
    return Shaping(scorers, first_means, scale, penalty, state["kl_coefficient"])


def _reward_scale(rollout: Rollout, state: dict[str, Any], config: PPOConfig) -> float:
    """The reward's standard deviation among the replies to one prompt, pooled over the first rollouts."""
    squares, degrees, rollouts = state.get("spread", (0.0, 0, 0))
    if rollouts < SCALE_ROLLOUTS:
        rewards = [weighted_sum(rollout.scorers, episode.scores) for episode in rollout.episodes]
        new_squares, new_degrees = _covariation(rollout, rewards, rewards, config)
        squares, degrees = squares + new_squares, degrees + new_degrees
        state["spread"] = [squares, degrees, rollouts + (new_squares > 0)]
    return (squares / degrees) ** 0.5 if squares else 1.0


def _length_neutral_penalty(rollout: Rollout, first: float, now: float, scale: float, config: PPOConfig) -> float:
    """A penalty under which the token limit neither shortens replies nor lets them grow past it.

    It cancels what reward models add to a reply for being cut off. If the limit cuts off normal replies, it also
    cancels what they take away. Beyond that, it applies only while more replies are cut off than at first.
    """
    models = [scorer for scorer in rollout.scorers if scorer.models]
    rewards = [weighted_sum(models, episode.scores) / scale for episode in rollout.episodes]
    cut_off = [float(not episode.finished) for episode in rollout.episodes]
    (covariation, _), (variation, _) = (_covariation(rollout, cut_off, each, config) for each in (rewards, cut_off))
    gap = covariation / variation if variation else 0.0
    return (gap if gap > 0 or first > BINDING_LIMIT else 0.0) + EXCESS_PENALTY * max(now - first, 0.0)


def _covariation(rollout: Rollout, x: Sequence[float], y: Sequence[float], config: PPOConfig) -> tuple[float, int]:
    """Over all ranks, the sum of (x - mean x)(y - mean y) and its degrees of freedom.

    The means are each group's own. With one sample per prompt, they are the whole rollout's.
    """
    rows = [(episode.group, a, b) for episode, a, b in zip(rollout.episodes, x, y, strict=True)]
    table = np.concatenate(rollout.dist.all_gather([rows])).T
    labels = table[0] * (config.samples_per_prompt > 1)
    groups = [table[1:, labels == label] for label in np.unique(labels)]
    # Subtracting a group's first value makes equal ones exactly 0, which their rounded mean would not.
    deviations = [(shifted := group - group[:, :1]) - shifted.mean(1, keepdims=True) for group in groups]
    return float(sum(each[0] @ each[1] for each in deviations)), table.shape[1] - len(groups)
