"""The guard against reward hacking: check the policy as it trains, keep the best healthy one, and stop a collapse."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.config import Guard, PPOConfig, out_of_patience
from rlhf.console import say
from rlhf.data.splits import Splits
from rlhf.engine.sharding import gathered, placed_like
from rlhf.evaluation.health import clear_change, symptoms, with_disagreement
from rlhf.evaluation.metrics import Measured, columns_of, means_of
from rlhf.runs.writer import Stage

KL_STRIDE = 0.1  # nats a token: a policy that has moved this far is checked at once, since a collapse can be quick
EARLY_CHECKS = (1, 2, 4)  # of the policy's iterations: Adam's first steps are its largest
FEWEST_PROMPTS = 32


def watched_prompts[T](splits: Splits[T], limits: Guard) -> list[T]:
    """A prompt for each reply of a check. Training prompts make up for too few validation ones."""
    missing = max(min(FEWEST_PROMPTS, limits.replies) - len(splits.validation), 0)
    pool = [*splits.validation[: limits.replies], *splits.train[:missing]]
    return [pool[at % len(pool)] for at in range(limits.replies)]


class GuardWatcher:
    """`answer()` gives the policy's rows on the same prompts with the same luck each time, alike on every rank.

    `state` and `tensors` are all that it remembers, and go into the stage's checkpoints.
    """

    def __init__(
        self,
        limits: Guard,
        config: PPOConfig,
        stage: Stage,
        parameters: Mapping[str, nn.Parameter],
        answer: Callable[[], list[Measured]],
        unfinished_penalty: float,
    ) -> None:
        self.limits, self.config, self.stage, self.parameters = limits, config, stage, parameters
        self.answer, self.unfinished_penalty = answer, unfinished_penalty
        self.state: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}  # the kept policy's trained weights

    @property
    def stopped(self) -> bool:
        state = self.state
        return bool(state) and out_of_patience(state["checked"], state["ill_since"], self.limits.patience)

    def after(self, steps: int, metrics: dict[str, float]) -> None:
        """Called with the number of steps taken: once before the first, with no metrics, and then after each."""
        moved = metrics["kl"] / metrics["length"] if metrics else 0.0
        if steps == 0 or (self.state and metrics and self._due(steps, moved)):
            self._check(steps, moved)

    def _due(self, steps: int, moved: float) -> bool:
        state, limits = self.state, self.limits
        if steps == self.config.iterations:
            return True
        if steps <= self.config.warmup_iterations:
            return False
        if state["ill_since"] is not None:
            return steps - state["checked"] >= min(limits.every, limits.patience)
        if steps - self.config.warmup_iterations in EARLY_CHECKS or moved >= state["moved"] + KL_STRIDE:
            return True
        return steps == limits.every or steps - state["checked"] >= limits.every

    def _check(self, steps: int, moved: float) -> None:
        began, state, now = time.perf_counter(), self.state, columns_of(self.answer())
        now["earned"] = (now["reward"] - self.unfinished_penalty * (1 - np.array(now["finished"]))).tolist()
        now = with_disagreement(now, state.get("start", now))
        means = means_of(now)
        if not state:
            state |= {"start": now, "peak": now, "best": None, "gained": False, "ill_since": None}
            self._keep(steps)
        found = symptoms(now, state["start"], state["peak"], self.limits, self.config.kl.target)
        if found and state["ill_since"] is None:
            say(f"ppo: at iteration {steps}, {'; '.join(found.values())}.", "yellow")
            state |= {"ill_since": steps, "first_symptoms": found}
        if not found:
            if state["ill_since"] is not None:
                say(f"ppo: at iteration {steps}, the policy is healthy again.")
            state["ill_since"] = None
            self._consider(steps, now, means)
        state |= {"checked": steps, "symptoms": found, "moved": max(moved, means["kl"] / means["length"])}
        row = {"step": steps, "seconds": time.perf_counter() - began, **means, "kept": state["kept"] == steps}
        self.stage.record("checks", row | {"symptoms": list(found.values())})

    def _consider(self, steps: int, now: dict[str, list[float]], means: dict[str, float]) -> None:
        """Keep a healthy policy that earns the most so far, unless it is clearly worse than the start."""
        state = self.state
        if "judge" in now and means["judge"] > np.mean(state["peak"]["judge"]):
            state["peak"] = now
        change = clear_change(now, state["start"], "earned", 0.95)
        if now is not state["start"] and change >= 0 and (state["best"] is None or means["earned"] >= state["best"]):
            state |= {"best": means["earned"], "gained": change > 0}
            self._keep(steps)

    def _keep(self, steps: int) -> None:
        self.state["kept"] = steps
        for name, parameter in self.parameters.items():
            self.tensors[name] = gathered(parameter).clone()

    @torch.no_grad()
    def finish(self) -> dict[str, Any]:
        """Put the kept weights back into the policy, and say what happened."""
        for name, parameter in self.parameters.items():
            parameter.copy_(placed_like(self.tensors[name], parameter))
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
