"""Collecting a rollout: sample episodes, score them, and compute their log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.config import PPOConfig
from rlhf.data.encoding import EncodedPrompt
from rlhf.data.records import Prompt
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import HIDDEN, LOG_PROB, Policy
from rlhf.rewards.scorer import Scorer, weighted_sum
from rlhf.rewards.sources.model import ModelScorer
from rlhf.rollout.episode import Episode
from rlhf.rollout.sampler import Sampler, SamplingParams, Stream, add_policy_log_probs, sample_episodes


@dataclass(frozen=True)
class Rollout:
    """This rank's episodes of one iteration. Those of one prompt are adjacent."""

    iteration: int
    episodes: list[Episode]
    scorers: Sequence[Scorer]
    shortened: int  # scores for which a reward model had to truncate the text
    dist: DistributedContext

    @property
    def prompts(self) -> list[Prompt]:
        return [episode.prompt for episode in self.episodes]

    @property
    def replies(self) -> list[str]:
        return [episode.reply.text for episode in self.episodes]

    @property
    def scores(self) -> Tensor:
        """[B]: the weighted sum of the rewards, before shaping."""
        sums = [weighted_sum(self.scorers, episode.scores) for episode in self.episodes]
        return torch.tensor(sums, dtype=torch.float32, device=self.dist.device)

    @property
    def finished(self) -> Tensor:
        return torch.tensor([episode.finished for episode in self.episodes], device=self.dist.device)

    @cached_property
    def log_ratios(self) -> Tensor:
        """[B, T]: summed over an episode, an estimate of its KL from the reference."""
        return self.padded([episode.policy_log_probs - episode.reference_log_probs for episode in self.episodes])

    def padded(self, rows: Sequence[Any]) -> Tensor:
        """[B, T], from an array [T] for each episode."""
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True).to(self.dist.device)

    def metrics(self) -> dict[str, float]:
        """Means over the episodes of all ranks, and their total of tokens."""
        episodes = self.episodes
        sums: dict[str, Any] = {
            "tokens": sum(len(episode.ids) for episode in episodes),
            "reward": self.scores.sum(),
            "kl": self.log_ratios.sum(),
            "length": sum(episode.loss_mask.sum() for episode in episodes),
            "unfinished": sum(not episode.finished for episode in episodes),
            "empty": sum(not episode.reply.shown.strip() for episode in episodes),
            "shortened": self.shortened,
            **{f"reward/{s.name}": np.sum([episode.scores[s.key] for episode in episodes]) for s in self.scorers},
        }
        local = torch.tensor([len(episodes), *map(float, sums.values())], dtype=torch.float64)
        count, *totals = self.dist.all_reduce(local).tolist()
        return {name: total / count for name, total in zip(sums, totals, strict=True)} | {"tokens": int(totals[0])}

    def records(self) -> list[dict[str, Any]]:
        """The first episode of each prompt, for the log."""
        records: dict[int, dict[str, Any]] = {}
        for episode, score, kl in zip(
            self.episodes, self.scores.tolist(), self.log_ratios.sum(1).tolist(), strict=True
        ):
            metrics = {"reward": score, "kl": kl, "length": int(episode.loss_mask.sum())}
            records.setdefault(episode.group, {"prompt": episode.prompt, **episode.record(), **metrics})
        return list(records.values())


def collect_rollout(
    sampler: Sampler,
    reference: Policy,
    scorers: Sequence[Scorer],
    hidden_states_from: ModelScorer | Policy | None,
    prompts: Sequence[EncodedPrompt],
    iteration: int,
    config: PPOConfig,
) -> Rollout:
    """For this rank's share of the prompts. A value head reads the hidden states of a reward model or the reference."""
    dist, params = reference.dist, SamplingParams(config.reply_limit, config.temperature, config.samples_per_prompt)
    mine = dist.balanced_indices([len(prompt.ids) + params.samples * params.max_new_tokens for prompt in prompts])
    seed = config.seed, Stream.TRAINING, iteration
    shortened_before = _shortened(scorers)

    episodes = sample_episodes(sampler, {group: prompts[group] for group in mine}, seed, params)
    episodes = _add_reference_log_probs(episodes, reference, config.temperature, hidden_states_from is reference)
    for scorer in scorers:
        episodes = _add_scores(episodes, scorer, hidden_states_from is scorer)
    episodes = add_policy_log_probs(episodes, sampler, config.temperature)
    return Rollout(iteration, episodes, scorers, _shortened(scorers) - shortened_before, dist)


def _add_reference_log_probs(
    episodes: list[Episode], reference: Policy, temperature: float, states: bool
) -> list[Episode]:
    outputs = reference.log_probs_of([episode.sequence for episode in episodes], temperature, states)
    return [
        replace(
            episode,
            reference_log_probs=out[:, LOG_PROB].cpu().numpy(),
            hidden_states=out[:, HIDDEN] if states else None,
        )
        for episode, out in zip(episodes, outputs, strict=True)
    ]


def _add_scores(episodes: list[Episode], scorer: Scorer, states: bool) -> list[Episode]:
    if states and isinstance(scorer, ModelScorer):
        prompts, replies, sequences = zip(*((e.prompt, e.reply, e.sequence) for e in episodes), strict=True)
        numbers, hidden_states = scorer.model.scores_and_hidden_states(prompts, replies, sequences)
        episodes = [replace(e, hidden_states=each) for e, each in zip(episodes, hidden_states, strict=True)]
        scores = scorer.validated(numbers, episodes)
    else:
        scores = scorer(episodes)
    return [replace(e, scores={**e.scores, scorer.key: s}) for e, s in zip(episodes, scores.tolist(), strict=True)]


def _shortened(scorers: Sequence[Scorer]) -> int:
    return sum(model.shortened for scorer in scorers for model in scorer.models)
