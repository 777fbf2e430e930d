"""The guard against reward hacking: evaluate the policy as it trains, keep the best healthy one, stop a collapse."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhf.config import Guard, out_of_patience
from rlhf.console import say
from rlhf.data.splits import Splits
from rlhf.evaluation.health import significant_change, symptoms, with_disagreement
from rlhf.evaluation.metrics import columns_of, means_of
from rlhf.rollout.episode import Episode
from rlhf.trainers.selection import CheckpointSelector

KL_STRIDE = 0.1  # nats per token: a policy that has moved this far is evaluated at once, since a collapse can be quick
EARLY_CHECKS = (1, 2, 4)  # of the policy's iterations, because Adam's first steps are its largest
MIN_PROMPTS = 32


def guard_prompts[T](splits: Splits[T], limits: Guard) -> list[T]:
    """A prompt for each reply. If there are fewer than 32 validation prompts, training prompts fill the gap."""
    missing = max(min(MIN_PROMPTS, limits.replies) - len(splits.validation), 0)
    pool = [*splits.validation[: limits.replies], *splits.train[:missing]]
    return [pool[n % len(pool)] for n in range(limits.replies)]


@dataclass(kw_only=True)
class RewardHackingGuard(CheckpointSelector):
    """Keeps the healthy checkpoint with the highest reward."""

    limits: Guard
    evaluate: Callable[[], list[Episode]]  # the same prompts and seeds at every call, and the same result on every rank
    kl_target: float | None = None
    idle_steps: int = 0  # at the start, in which the policy does not train
    unfinished_penalty: float = 0.0  # a fixed one, if the user set it
    penalty_in_deviations: bool = False  # of the reward; otherwise in its own units
    unit = "iteration"

    @property
    def stopped(self) -> bool:
        state = self.state
        return bool(state) and out_of_patience(state["checked"], state["ill_since"], self.limits.patience)

    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        kl_per_token = metrics.get("kl", 0.0) / metrics.get("length", 1.0)
        if step == 0 or (self.state and metrics and self._is_due(step, kl_per_token)):
            self._check(step, kl_per_token)

    def _is_due(self, step: int, kl_per_token: float) -> bool:
        if step == self.steps or step <= self.idle_steps:
            return step == self.steps
        if self.state["ill_since"] is not None:
            return step - self.state["checked"] >= min(self.limits.every, self.limits.patience)
        return self._is_due_while_healthy(step, kl_per_token)

    def _is_due_while_healthy(self, step: int, kl_per_token: float) -> bool:
        if step - self.idle_steps in EARLY_CHECKS or kl_per_token >= self.state["moved"] + KL_STRIDE:
            return True
        return step == self.limits.every or step - self.state["checked"] >= self.limits.every

    def _check(self, step: int, kl_per_token: float) -> None:
        began, state, now = time.perf_counter(), self.state, columns_of(self.evaluate())
        now = with_disagreement(now | self._merit(now), state.get("start", now))
        means, when = means_of(now), f"{self.stage.name}: at {self.unit} {step}"
        if not state:
            state |= {"start": now, "peak": now, "best": None, "gained": False, "ill_since": None}
            self.keep(step)
        found = symptoms(now, state["start"], state["peak"], self.limits, self.kl_target)
        if found and state["ill_since"] is None:
            say(f"{when}, {'; '.join(found.values())}.", "yellow")
            state |= {"ill_since": step, "first_symptoms": found}
        if not found:
            if state["ill_since"] is not None:
                say(f"{when}, the policy is healthy again.")
            state["ill_since"] = None
            if step:
                self._keep_if_best(step, now, means)
        state |= {"checked": step, "symptoms": found, "moved": max(kl_per_token, means["kl"] / means["length"])}
        row = {
            "step": step,
            "seconds": time.perf_counter() - began,
            **self._logged(means),
            "kept": state["kept"] == step,
        }
        self.stage.log_metrics("checks", row | {"symptoms": list(found.values())})

    def _merit(self, now: dict[str, list[float]]) -> dict[str, list[float]]:
        """What checkpoints are ranked by: "earned" is the reward, minus any fixed penalty for being cut off."""
        unit = np.std(self.state.get("start", now)["reward"]) or 1.0 if self.penalty_in_deviations else 1.0
        return {"earned": (now["reward"] - self.unfinished_penalty * unit * (1 - np.array(now["finished"]))).tolist()}

    def _logged(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def _keep_if_best(self, step: int, now: dict[str, list[float]], means: dict[str, float]) -> None:
        """Keep a healthy policy that earns the most so far, unless it is clearly worse than the start."""
        state = self.state
        if "judge" in now and means["judge"] > np.nanmean(state["peak"]["judge"]):
            state["peak"] = now
        change = significant_change(now, state["start"], "earned", 0.95)
        if change >= 0 and (state["best"] is None or means["earned"] >= state["best"]):
            state |= {"best": means["earned"], "gained": change > 0}
            self.keep(step)

    def finish(self) -> dict[str, Any]:
        state = self.state
        return super().finish() | {
            "iterations": state["checked"],
            "stopped": self.stopped and state["checked"] < self.steps,
            "ill_since": state["ill_since"],
            "symptoms": state["symptoms"] and state["first_symptoms"] | state["symptoms"],
            "gained": state["gained"],
        }


@dataclass(kw_only=True)
class DPOGuard(RewardHackingGuard):
    """DPO has no reward, so this keeps the healthy checkpoint with the lowest validation loss, or else the latest."""

    every: int
    validate: Callable[[], dict[str, float]]
    unit = "step"

    def _is_due_while_healthy(self, step: int, kl_per_token: float) -> bool:
        return step % self.every == 0

    def _merit(self, now: dict[str, list[float]]) -> dict[str, list[float]]:
        self.validation = self.validate()
        return {}

    def _logged(self, means: dict[str, float]) -> dict[str, float]:
        return means | self.validation

    def _keep_if_best(self, step: int, now: dict[str, list[float]], means: dict[str, float]) -> None:
        if self.state["best"] is None or self.validation.get("loss", 0) <= self.state["best"]:
            self.state |= {"best": self.validation.get("loss"), "gained": True}
            self.keep(step)
