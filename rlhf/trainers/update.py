"""PPO's learning from one rollout: values, advantages, and clipped steps for critic and policy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.config import PPOConfig
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.policy import Policy
from rlhf.objectives import ppo
from rlhf.trainers.critics import Critic
from rlhf.trainers.rollout import Rollout

FIGURES = {
    "policy": ("policy_loss", "clip_fraction", "entropy", "approx_kl"),
    "critic": ("value_loss", "value_clip_fraction"),
}


class Update:
    """`rewards` is [B, T], and `centres` are what each reward's scores were centred by."""

    def __init__(
        self,
        policy: Policy,
        critic: Critic,
        rollout: Rollout,
        rewards: Tensor,
        centres: Mapping[str, float],
        config: PPOConfig,
    ) -> None:
        self.policy, self.critic, self.rollout, self.rewards, self.config = policy, critic, rollout, rewards, config
        self.values = partial(critic.values, rollout, centres=centres)
        self.machine, self.mask = policy.machine, rollout.mask
        self.old_values, self.old_log_probs = torch.zeros_like(rewards), torch.zeros_like(rewards)
        # With a single step, the training passes are still the old models', and stand in for two whole passes.
        self.single = config.epochs * config.minibatches == 1
        self.sums = {part: rewards.new_zeros(len(names)) for part, names in FIGURES.items()}

    @torch.enable_grad()
    def run(self, optimizer: Optimizer, train_policy: bool) -> dict[str, float]:
        if not self.single:
            self._record_old()
        steps, advantages = [], None
        for rows in self._minibatches():
            tokens = self.machine.total(self.mask[rows].sum()).item()
            self.sums["critic"] += self._learn(self.critic, self._value_loss, rows, tokens)
            if advantages is None:
                advantages = self._advantages(range(len(self.mask)))
                spread = self.machine.total(ppo.moments(advantages[self.mask]))
                policy_loss = partial(self._policy_loss, self._for_policy())
            with torch.set_grad_enabled(train_policy):
                self.sums["policy"] += self._learn(self.policy, policy_loss, rows, tokens)
            steps.append(optimizer.step(None if train_policy else ["critic"]))
        assert advantages is not None
        return self._figures(advantages, spread) | {name: float(np.mean([s[name] for s in steps])) for name in steps[0]}

    def _learn(
        self, model: Policy | Critic, sums: Callable[[list[int]], Tensor], rows: list[int], tokens: float
    ) -> Any:
        """`sums` gives that model's FIGURES, summed over some replies' tokens. The first is its loss."""
        items = [[self.rollout.passages[row]] for row in rows]
        parts = model.over(lambda batch: sums([rows[at] for at in batch]) / tokens, items)
        return tokens * sum(means for _, means in parts)

    def _minibatches(self) -> Iterator[list[int]]:
        """This rank's rows of each step. Steps are dealt over all ranks' replies, a prompt's samples together."""
        config, places = self.config, self.rollout.places
        replies = np.arange(config.prompts_per_iteration * config.samples_per_prompt)
        for epoch in range(config.epochs):
            luck = np.random.default_rng([config.seed, self.rollout.iteration, epoch])
            order = luck.permutation(replies.reshape(config.prompts_per_iteration, -1)).flatten()
            for chosen in np.array_split(order, config.minibatches):
                yield np.flatnonzero(np.isin(places, chosen)).tolist()

    def _log_probs(self, rows: list[int]) -> Tensor:
        return self.policy.log_probs([self.rollout.passages[row] for row in rows], self.config.temperature)

    def _keep(self, table: Tensor, rows: list[int], flat: Tensor) -> None:
        table[rows] = table[rows].masked_scatter(self.mask[rows], flat.detach())

    @torch.no_grad()
    def _record_old(self) -> None:
        """From the training path, not the sampler's, whose rounding in bf16 would clip the first step."""
        items = [[passage] for passage in self.rollout.passages]
        for rows, values in self.critic.over(self.values, items):
            self._keep(self.old_values, rows, values)
        for rows, columns in self.policy.over(self._log_probs, items):
            self._keep(self.old_log_probs, rows, columns[:, 0])

    def _advantages(self, rows: Sequence[int]) -> Tensor:
        rewards, values, mask = (table[list(rows)] for table in (self.rewards, self.old_values, self.mask))
        return ppo.generalised_advantages(rewards, values, mask, self.config.gamma, self.config.gae_lambda)

    def _for_policy(self) -> Tensor:
        """Whitened advantages. A critic is slow to learn which prompts are easy, and the siblings show it at once."""
        config, rewards = self.config, self.rewards
        if config.sibling_baseline:
            missed = ppo.generalised_advantages(rewards, self.old_values, self.mask, config.gamma, 1.0)[:, 0]
            rewards = ppo.at_the_end(rewards, -ppo.mean_of_others(missed, config.samples_per_prompt), self.mask)
        advantages = ppo.generalised_advantages(rewards, self.old_values, self.mask, config.gamma, config.gae_lambda)
        return ppo.whitened(advantages, self.machine.total(ppo.moments(advantages[self.mask])))

    def _value_loss(self, rows: list[int]) -> Tensor:
        values = self.values(rows)
        if self.single:
            self._keep(self.old_values, rows, values)
        old = self.old_values[rows][self.mask[rows]]
        returns = old + self._advantages(rows)[self.mask[rows]]
        return torch.stack(ppo.value_loss(values, old, returns, self.config.value_clip)).sum(1)

    def _policy_loss(self, advantages: Tensor, rows: list[int]) -> Tensor:
        log_probs, entropy = self._log_probs(rows).unbind(1)
        if self.single:
            self._keep(self.old_log_probs, rows, log_probs)
        old = self.old_log_probs[rows][self.mask[rows]]
        losses, clipped = ppo.policy_loss(log_probs, old, advantages[rows][self.mask[rows]], self.config.clip)
        return torch.stack([losses, clipped, entropy.detach(), ppo.approximate_kl(log_probs.detach(), old)]).sum(1)

    def _figures(self, advantages: Tensor, spread: Tensor) -> dict[str, float]:
        """Means over the tokens of all ranks."""
        tokens = spread[0].item()
        means = self.machine.total(torch.cat(list(self.sums.values()))) / (tokens * self.config.epochs)
        figures = dict(zip(FIGURES["policy"] + FIGURES["critic"], means.tolist(), strict=True))
        returns = self.machine.total(ppo.moments((advantages + self.old_values)[self.mask]))
        unexplained, variance = ppo.mean_and_variance(spread)[1], ppo.mean_and_variance(returns)[1]
        gap = (self.old_log_probs - self.rollout.sampler_log_probs)[self.mask].abs().sum()
        return {
            "loss": figures["policy_loss"] + figures["value_loss"],
            **figures,
            "explained_variance": 1 - unexplained / variance if variance else 0.0,
            "sampler_gap": self.machine.total(gap).item() / tokens,
        }
