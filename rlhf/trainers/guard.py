"""The guard against reward hacking: evaluate the policy as it trains, keep the best healthy one, stop a collapse."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.config import Guard, PPOConfig, out_of_patience
from rlhf.console import say
from rlhf.data.splits import Splits
from rlhf.engine.sharding import gather_to_cpu, is_sharded, shard_like
from rlhf.evaluation.health import significant_change, symptoms, with_disagreement
from rlhf.evaluation.metrics import columns_of, means_of
from rlhf.rollout.episode import Episode
from rlhf.runs.writer import StageWriter

KL_STRIDE = 0.1  # nats per token: a policy that has moved this far is evaluated at once, since a collapse can be quick
EARLY_CHECKS = (1, 2, 4)  # of the policy's iterations, because Adam's first steps are its largest
MIN_PROMPTS = 32


def guard_prompts[T](splits: Splits[T], limits: Guard) -> list[T]:
    """A prompt for each reply. If there are fewer than 32 validation prompts, training prompts fill the gap."""
    missing = max(min(MIN_PROMPTS, limits.replies) - len(splits.validation), 0)
    pool = [*splits.validation[: limits.replies], *splits.train[:missing]]
    return [pool[n % len(pool)] for n in range(limits.replies)]


@dataclass
class RewardHackingGuard:
    """`state` and `best_weights` are all that it remembers, and go into the stage's checkpoints."""

    limits: Guard
    config: PPOConfig
    stage: StageWriter
    parameters: Mapping[str, nn.Parameter]  # the policy's trained weights
    evaluate: Callable[[], list[Episode]]  # the same prompts and seeds at every call, and the same result on every rank
    unfinished_penalty: float
    state: dict[str, Any] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def stopped(self) -> bool:
        state = self.state
        return bool(state) and out_of_patience(state["checked"], state["ill_since"], self.limits.patience)

    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        """Also call it before the first step, with 0 and no metrics."""
        kl_per_token = metrics["kl"] / metrics["length"] if metrics else 0.0
        if step == 0 or (self.state and metrics and self._is_due(step, kl_per_token)):
            self._check(step, kl_per_token)

    def _is_due(self, step: int, kl_per_token: float) -> bool:
        state, limits = self.state, self.limits
        if step == self.config.iterations:
            return True
        if step <= self.config.critic_only_iterations:
            return False
        if state["ill_since"] is not None:
            return step - state["checked"] >= min(limits.every, limits.patience)
        if step - self.config.critic_only_iterations in EARLY_CHECKS or kl_per_token >= state["moved"] + KL_STRIDE:
            return True
        return step == limits.every or step - state["checked"] >= limits.every

    def _check(self, step: int, kl_per_token: float) -> None:
        began, state, now = time.perf_counter(), self.state, columns_of(self.evaluate())
        now["earned"] = (now["reward"] - self.unfinished_penalty * (1 - np.array(now["finished"]))).tolist()
        now = with_disagreement(now, state.get("start", now))
        means = means_of(now)
        if not state:
            state |= {"start": now, "peak": now, "best": None, "gained": False, "ill_since": None}
            self._keep(step)
        found = symptoms(now, state["start"], state["peak"], self.limits, self.config.kl.target)
        if found and state["ill_since"] is None:
            say(f"ppo: at iteration {step}, {'; '.join(found.values())}.", "yellow")
            state |= {"ill_since": step, "first_symptoms": found}
        if not found:
            if state["ill_since"] is not None:
                say(f"ppo: at iteration {step}, the policy is healthy again.")
            state["ill_since"] = None
            self._keep_if_best(step, now, means)
        state |= {"checked": step, "symptoms": found, "moved": max(kl_per_token, means["kl"] / means["length"])}
        row = {"step": step, "seconds": time.perf_counter() - began, **means, "kept": state["kept"] == step}
        self.stage.log_metrics("checks", row | {"symptoms": list(found.values())})

    def _keep_if_best(self, step: int, now: dict[str, list[float]], means: dict[str, float]) -> None:
        """Keep a healthy policy with the highest penalised reward so far, unless it is clearly worse than the start."""
        state = self.state
        if "judge" in now and means["judge"] > np.nanmean(state["peak"]["judge"]):
            state["peak"] = now
        change = significant_change(now, state["start"], "earned", 0.95)
        if now is not state["start"] and change >= 0 and (state["best"] is None or means["earned"] >= state["best"]):
            state |= {"best": means["earned"], "gained": change > 0}
            self._keep(step)

    def _keep(self, step: int) -> None:
        self.state["kept"] = step
        self.best_weights = {name: gather_to_cpu(parameter).clone() for name, parameter in self.parameters.items()}

    def restore(self, state: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """With sharding, only the main process holds the weights, as after `gather_to_cpu`."""
        holds = not any(map(is_sharded, self.parameters.values())) or torch.distributed.get_rank() == 0
        self.state, self.best_weights = state, {name: t if holds else t.new_empty(0) for name, t in weights.items()}

    @torch.no_grad()
    def finish(self) -> dict[str, Any]:
        """Load the best weights into the policy, and return a summary."""
        for name, parameter in self.parameters.items():
            parameter.copy_(shard_like(self.best_weights[name], parameter))
        state = self.state
        return {
            "iterations": state["checked"],
            "planned": self.config.iterations,
            "stopped": self.stopped and state["checked"] < self.config.iterations,
            "ill_since": state["ill_since"],
            "symptoms": state["symptoms"] and state["first_symptoms"] | state["symptoms"],
            "kept": state["kept"],
            "gained": state["gained"],
        }
