"""PPO's update from one rollout: values, advantages, and clipped steps for the critic and the policy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rlhf.config import PPOConfig
from rlhf.engine.network import Examples
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.policy import LOG_PROB, Policy
from rlhf.objectives.advantages import EpisodeBatch, Estimator, generalised_advantages, mean_and_variance
from rlhf.objectives.ppo import approximate_kl, policy_loss, value_loss
from rlhf.rollout.collect import Rollout
from rlhf.rollout.sampler import Sampler
from rlhf.rollout.shaping import Shaping
from rlhf.trainers.critic import Critic
from rlhf.trainers.datasets import Example
from rlhf.trainers.pretraining import PretrainingMix
from rlhf.trainers.sft import loss_tokens, summed_loss
from rlhf.trainers.supervised import tokens_in

POLICY_METRICS = ("policy_loss", "clip_fraction", "entropy", "approx_kl")
CRITIC_METRICS = ("value_loss", "value_clip_fraction")


@dataclass(frozen=True)
class PPOModels:
    policy: Policy
    sampler: Sampler
    reference: Policy
    critic: Critic | None
    optimizer: Optimizer


class PPOUpdate:
    """The rollout's rewards must be shaped. Throughout, `rows` are indices of its episodes."""

    def __init__(self, models: PPOModels, rollout: Rollout, shaping: Shaping, config: PPOConfig) -> None:
        self.policy, self.critic, self.optimizer, self.dist = (
            models.policy,
            models.critic,
            models.optimizer,
            rollout.dist,
        )
        self.rollout, self.episodes, self.shaping, self.config = rollout, rollout.episodes, shaping, config
        rewards = rollout.padded([episode.rewards for episode in self.episodes])
        self.completion_mask = rollout.padded([np.ones(len(episode.rewards), bool) for episode in self.episodes])
        self.old_values, self.old_log_probs = torch.zeros_like(rewards), torch.zeros_like(rewards)
        self.batch = EpisodeBatch(
            rewards=rewards,
            outcome_reward=rewards.new_tensor([episode.outcome_reward for episode in self.episodes]),
            kl_penalty=rollout.padded([episode.kl_penalty for episode in self.episodes]),
            values=self.old_values,  # filled in before the advantages are estimated
            completion_mask=self.completion_mask,
            group_sizes=[len(list(group)) for _, group in groupby(self.episodes, lambda episode: episode.group)],
        )
        # In a single step the models are still the old ones, so its forward passes give the old values and log-probs.
        self.single_step = config.epochs * config.minibatches == 1
        self.policy_sums, self.critic_sums = (rewards.new_zeros(len(each)) for each in (POLICY_METRICS, CRITIC_METRICS))

    @torch.enable_grad()
    def run(self, estimator: Estimator, train_policy: bool, mix: PretrainingMix | None) -> dict[str, float]:
        config, steps = self.config, []
        if not self.single_step:
            self._compute_old_values_and_log_probs()
        elif self.critic:
            self._critic_backward(self.critic, list(range(len(self.episodes))))  # which also fills in the old values
        advantages = estimator(self.batch, config, self.dist.all_reduce)
        for step, rows in enumerate(self._minibatches(), self.rollout.iteration * config.epochs * config.minibatches):
            if self.critic and not self.single_step:
                self._critic_backward(self.critic, rows)
            with torch.set_grad_enabled(train_policy):
                mix_metrics = self._policy_backward(advantages, rows, mix.batch(step) if mix else [])
            steps.append(mix_metrics | self.optimizer.step(None if train_policy else ["critic"]))
        metrics = self._metrics() | {name: float(np.mean([step[name] for step in steps])) for name in steps[0]}
        loss = metrics["policy_loss"] + metrics.get("value_loss", 0)
        return {"loss": loss + config.pretrain_weight * metrics.get("pretrain_loss", 0), **metrics}

    def _policy_loss(self, advantages: Tensor, rows: list[int]) -> Tensor:
        """The sums of `POLICY_METRICS` over these rows' tokens."""
        log_probs, entropy = self._log_probs(rows).unbind(1)
        if self.single_step:
            self._store(self.old_log_probs, rows, log_probs)
        old = self._flat(self.old_log_probs, rows)
        losses, clipped = policy_loss(log_probs, old, self._flat(advantages, rows), self.config.clip)
        return torch.stack([losses, clipped, entropy.detach(), approximate_kl(log_probs.detach(), old)]).sum(1)

    def _value_loss(self, critic: Critic, rows: list[int]) -> Tensor:
        """The sums of `CRITIC_METRICS` over these rows' tokens."""
        values = self._values(critic, rows)
        if self.single_step:
            self._store(self.old_values, rows, values)
        old = self._flat(self.old_values, rows)
        returns = old + self._raw_advantages(rows)
        return torch.stack(value_loss(values, old, returns, self.config.value_clip)).sum(1)

    def _raw_advantages(self, rows: list[int]) -> Tensor:
        """GAE before any baseline or whitening."""
        rewards, values, mask = self.batch.rewards[rows], self.old_values[rows], self.completion_mask[rows]
        return generalised_advantages(rewards, values, mask, self.config.gamma, self.config.gae_lambda)[mask]

    def _critic_backward(self, critic: Critic, rows: list[int]) -> None:
        tokens = self._tokens(rows)
        results = critic.run_micro_batches(
            lambda batch: self._value_loss(critic, [rows[i] for i in batch]) / tokens, self._examples(rows)
        )
        self.critic_sums += tokens * sum(means for _, means in results)

    def _policy_backward(self, advantages: Tensor, rows: list[int], pretraining: list[Example]) -> dict[str, float]:
        """`pretraining` is all ranks' batch of the mix. In a micro-batch, its indices follow the episodes'."""
        texts = [pretraining[i] for i in self.dist.balanced_indices(list(map(tokens_in, pretraining)))]
        tokens, mix_tokens = self._tokens(rows), loss_tokens(pretraining)

        def loss(batch: list[int]) -> Tensor:
            if batch[0] < len(rows):
                return self._policy_loss(advantages, [rows[i] for i in batch]) / tokens
            mix_loss = summed_loss(self.policy, [texts[i - len(rows)] for i in batch]) / mix_tokens
            return torch.stack([self.config.pretrain_weight * mix_loss, mix_loss])

        results = self.policy.run_micro_batches(loss, self._examples(rows), [text.sequences for text in texts])
        self.policy_sums += tokens * sum(means for batch, means in results if batch[0] < len(rows))
        mix_loss = sum((means[1] for batch, means in results if batch[0] >= len(rows)), self.old_values.new_zeros(()))
        return {"pretrain_loss": self.dist.all_reduce(mix_loss).item()} if pretraining else {}

    @torch.no_grad()
    def _compute_old_values_and_log_probs(self) -> None:
        """In the micro-batches that training uses, so that even in half precision the first step's ratio is 1."""
        examples = self._examples(range(len(self.episodes)))
        if critic := self.critic:
            for rows, values in critic.run_micro_batches(lambda rows: self._values(critic, rows), examples):
                self._store(self.old_values, rows, values)
        for rows, outputs in self.policy.run_micro_batches(self._log_probs, examples):
            self._store(self.old_log_probs, rows, outputs[:, LOG_PROB])

    def _minibatches(self) -> Iterator[list[int]]:
        """This rank's rows of each optimiser step. All ranks' groups are shuffled, and their episodes cut evenly."""
        config, groups = self.config, [episode.group for episode in self.episodes]
        sizes = self.dist.all_reduce(torch.tensor(np.bincount(groups, minlength=config.prompts_per_iteration)))
        for epoch in range(config.epochs):
            order = np.random.default_rng([config.seed, self.rollout.iteration, epoch]).permutation(len(sizes))
            shuffled = [(group, sample) for group in order.tolist() for sample in range(sizes[group])]
            for minibatch in np.array_split(shuffled, config.minibatches):
                yield sorted(groups.index(group) + sample for group, sample in minibatch.tolist() if group in groups)

    def _tokens(self, rows: list[int]) -> float:
        """In the step, over all ranks. Each loss is a mean over these."""
        return self.dist.all_reduce(self.completion_mask[rows].sum()).item()

    def _examples(self, rows: Sequence[int]) -> Examples:
        return [[self.episodes[row].sequence] for row in rows]

    def _log_probs(self, rows: list[int]) -> Tensor:
        return self.policy.log_probs([self.episodes[row].sequence for row in rows], self.config.temperature)

    def _values(self, critic: Critic, rows: list[int]) -> Tensor:
        return critic.values([self.episodes[row] for row in rows], self.shaping)

    def _flat(self, padded: Tensor, rows: list[int]) -> Tensor:
        return padded[rows][self.completion_mask[rows]]

    def _store(self, padded: Tensor, rows: list[int], flat: Tensor) -> None:
        padded[rows] = padded[rows].masked_scatter(self.completion_mask[rows], flat.detach())

    def _metrics(self) -> dict[str, float]:
        """Means over the tokens of all ranks."""
        all_reduce, mask = self.dist.all_reduce, self.completion_mask
        tokens, sums = all_reduce(mask.sum()).item(), all_reduce(torch.cat([self.policy_sums, self.critic_sums]))
        names = POLICY_METRICS + CRITIC_METRICS * bool(self.critic)
        metrics = dict(zip(names, (sums / (tokens * self.config.epochs)).tolist(), strict=False))
        if self.critic:
            errors = self._raw_advantages(list(range(len(mask))))
            _, unexplained = mean_and_variance(errors, all_reduce)
            _, variance = mean_and_variance(errors + self.old_values[mask], all_reduce)
            metrics["explained_variance"] = 1 - unexplained / variance if variance else 0.0
        gaps = self.old_log_probs - self.rollout.padded([episode.sampler_log_probs for episode in self.episodes])
        return metrics | {"sampler_gap": all_reduce(gaps[mask].abs().sum()).item() / tokens}
