"""PPO's learning from one rollout: values, advantages, and clipped steps for critic and policy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.config import PPOConfig
from rlhf.engine.network import Examples
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.policy import Policy
from rlhf.objectives import ppo
from rlhf.objectives.estimators import Episodes, estimator_of
from rlhf.rollout.collect import Rollout
from rlhf.trainers.critics import Critic
from rlhf.trainers.imitation import Example, summed_loss, tokens_read
from rlhf.trainers.pretraining import Pretraining
from rlhf.trainers.supervised import tokens_in

POLICY_FIGURES = ("policy_loss", "clip_fraction", "entropy", "approx_kl")
CRITIC_FIGURES = ("value_loss", "value_clip_fraction")


@dataclass(frozen=True)
class Roles:
    policy: Policy
    reference: Policy
    critic: Critic | None
    optimizer: Optimizer


class Update:
    """`scores` [B] and `costs` [B, T] are as in `Episodes`. `centres` are what each reward's scores were centred by."""

    def __init__(
        self,
        roles: Roles,
        rollout: Rollout,
        scores: Tensor,
        costs: Tensor,
        centres: Mapping[str, float],
        config: PPOConfig,
    ) -> None:
        self.policy, self.critic, self.optimizer = roles.policy, roles.critic, roles.optimizer
        self.rollout, self.centres, self.config = rollout, centres, config
        self.dist, self.mask = self.policy.dist, rollout.mask
        self.old_values, self.old_log_probs = torch.zeros_like(costs), torch.zeros_like(costs)
        self.episodes = Episodes(scores, costs, self.old_values, self.mask, self.dist.all_reduce)
        self.rewards = self.episodes.rewards
        # With a single step, the training passes are still the old models', and stand in for two whole passes.
        self.single = config.epochs * config.minibatches == 1
        self.policy_sums, self.critic_sums = costs.new_zeros(len(POLICY_FIGURES)), costs.new_zeros(len(CRITIC_FIGURES))

    @torch.enable_grad()
    def run(self, train_policy: bool, mix: Pretraining | None) -> dict[str, float]:
        if not self.single:
            self._record_old()
        steps, advantages, config = [], None, self.config
        for step, rows in enumerate(self._minibatches(), self.rollout.iteration * config.epochs * config.minibatches):
            tokens = self.dist.all_reduce(self.mask[rows].sum()).item()
            if self.critic:
                self._critic_pass(self.critic, rows, tokens)
            if advantages is None:  # by now the old values are known
                advantages = estimator_of(config).advantages(self.episodes, config)
            with torch.set_grad_enabled(train_policy):
                mixed = self._policy_pass(advantages, rows, tokens, mix.batch(step) if mix else [])
            steps.append(mixed | self.optimizer.step(None if train_policy else ["critic"]))
        figures = self._figures() | {name: float(np.mean([step[name] for step in steps])) for name in steps[0]}
        losses = [figures["policy_loss"], figures.get("value_loss", 0)]
        return {"loss": sum(losses) + config.pretrain_weight * figures.get("pretrain_loss", 0), **figures}

    def _critic_pass(self, critic: Critic, rows: list[int], tokens: float) -> None:
        parts = critic.run_micro_batches(
            lambda batch: self._value_loss(critic, [rows[at] for at in batch]) / tokens, self._items(rows)
        )
        self.critic_sums += tokens * sum(means for _, means in parts)

    def _policy_pass(
        self, advantages: Tensor, rows: list[int], tokens: float, texts: list[Example]
    ) -> dict[str, float]:
        """`texts` are all ranks' rows of the pretraining mix. Each loss is a mean over its own tokens."""
        mine, size = (
            [texts[at] for at in self.dist.balanced_indices(list(map(tokens_in, texts)))],
            tokens_read(texts),
        )

        def work(batch: list[int]) -> Tensor:
            if batch[0] < len(rows):
                return self._policy_loss(advantages, [rows[at] for at in batch]) / tokens
            loss = summed_loss(self.policy, [mine[at - len(rows)] for at in batch]) / size
            return torch.stack([self.config.pretrain_weight * loss, loss])

        parts = self.policy.run_micro_batches(work, self._items(rows), [each.sequences for each in mine])
        self.policy_sums += tokens * sum(means for batch, means in parts if batch[0] < len(rows))
        loss = sum((means[1] for batch, means in parts if batch[0] >= len(rows)), self.rewards.new_zeros(()))
        return {"pretrain_loss": self.dist.all_reduce(loss).item()} if texts else {}

    def _items(self, rows: Sequence[int]) -> Examples:
        return [[self.rollout.sequences[row]] for row in rows]

    def _minibatches(self) -> Iterator[list[int]]:
        """This rank's rows of each step. Steps are dealt over all ranks' replies, a prompt's samples together."""
        config, places = self.config, self.rollout.places
        replies = np.arange(config.prompts_per_iteration * config.samples_per_prompt)
        for epoch in range(config.epochs):
            rng = np.random.default_rng([config.seed, self.rollout.iteration, epoch])
            order = rng.permutation(replies.reshape(config.prompts_per_iteration, -1)).flatten()
            for chosen in np.array_split(order, config.minibatches):
                yield np.flatnonzero(np.isin(places, chosen)).tolist()

    def _log_probs(self, rows: list[int]) -> Tensor:
        return self.policy.log_probs([self.rollout.sequences[row] for row in rows], self.config.temperature)

    def _keep(self, table: Tensor, rows: list[int], flat: Tensor) -> None:
        table[rows] = table[rows].masked_scatter(self.mask[rows], flat.detach())

    @torch.no_grad()
    def _record_old(self) -> None:
        """From the training path, not the sampler's, whose rounding in bf16 would clip the first step."""
        items = self._items(range(len(self.mask)))
        if critic := self.critic:
            for rows, values in critic.run_micro_batches(
                lambda rows: critic.values(self.rollout, rows, self.centres), items
            ):
                self._keep(self.old_values, rows, values)
        for rows, columns in self.policy.run_micro_batches(self._log_probs, items):
            self._keep(self.old_log_probs, rows, columns[:, 0])

    def _surprises(self, rows: Sequence[int]) -> Tensor:
        """What the critic's targets exceed its old values by."""
        rewards, values, mask = (table[list(rows)] for table in (self.rewards, self.old_values, self.mask))
        return ppo.generalised_advantages(rewards, values, mask, self.config.gamma, self.config.gae_lambda)[mask]

    def _value_loss(self, critic: Critic, rows: list[int]) -> Tensor:
        values = critic.values(self.rollout, rows, self.centres)
        if self.single:
            self._keep(self.old_values, rows, values)
        old = self.old_values[rows][self.mask[rows]]
        return torch.stack(ppo.value_loss(values, old, old + self._surprises(rows), self.config.value_clip)).sum(1)

    def _policy_loss(self, advantages: Tensor, rows: list[int]) -> Tensor:
        log_probs, entropy = self._log_probs(rows).unbind(1)
        if self.single:
            self._keep(self.old_log_probs, rows, log_probs)
        old = self.old_log_probs[rows][self.mask[rows]]
        losses, clipped = ppo.policy_loss(log_probs, old, advantages[rows][self.mask[rows]], self.config.clip)
        return torch.stack([losses, clipped, entropy.detach(), ppo.approximate_kl(log_probs.detach(), old)]).sum(1)

    def _figures(self) -> dict[str, float]:
        """Means over the tokens of all ranks."""
        total = self.dist.all_reduce
        tokens, gap = total(self.mask.sum()).item(), self.old_log_probs - self.rollout.sampler_log_probs
        names, sums = (
            POLICY_FIGURES + CRITIC_FIGURES * bool(self.critic),
            torch.cat([self.policy_sums, self.critic_sums]),
        )
        figures = dict(zip(names, (total(sums) / (tokens * self.config.epochs)).tolist(), strict=False))
        if self.critic:
            surprises = self._surprises(range(len(self.mask)))
            unexplained, variance = (
                ppo.mean_and_variance(total(ppo.moments(each)))[1]
                for each in (surprises, surprises + self.old_values[self.mask])
            )
            figures["explained_variance"] = 1 - unexplained / variance if variance else 0.0
        return figures | {"sampler_gap": total(gap[self.mask].abs().sum()).item() / tokens}
