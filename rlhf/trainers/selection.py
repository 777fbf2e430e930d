"""Keeping a stage's best checkpoint, by evaluating it as it trains."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.sharding import gather_to_cpu, is_sharded, shard_like
from rlhf.runs.writer import StageWriter

VALIDATION_ROWS = 256  # in each evaluation during training


@dataclass(kw_only=True)
class CheckpointSelector(ABC):
    """`state`, in JSON values, and `best_weights` are all that it remembers, and go into the stage's checkpoints."""

    stage: StageWriter
    parameters: Mapping[str, nn.Parameter]  # the trained weights
    steps: int  # that are planned
    state: dict[str, Any] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @abstractmethod
    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        """Also called before the first step of a run or of its resumption, with no metrics if it has seen them."""

    @property
    def stopped(self) -> bool:
        """Whether training should end early."""
        return False

    def keep(self, step: int) -> None:
        self.state["kept"] = step
        self.best_weights = {name: gather_to_cpu(parameter).clone() for name, parameter in self.parameters.items()}

    def restore(self, state: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """With sharding, only the main process holds the weights, as after `gather_to_cpu`."""
        holds = not any(map(is_sharded, self.parameters.values())) or torch.distributed.get_rank() == 0
        self.state, self.best_weights = state, {name: t if holds else t.new_empty(0) for name, t in weights.items()}

    @torch.no_grad()
    def finish(self) -> dict[str, Any]:
        """Load the best weights into the model, and return a summary."""
        for name, parameter in self.parameters.items():
            parameter.copy_(shard_like(self.best_weights[name], parameter))
        return {"kept": self.state["kept"], "planned": self.steps}


@dataclass(kw_only=True)
class LowestValidationLoss(CheckpointSelector):
    every: int
    validate: Callable[[], dict[str, float]]  # gives "loss", the same on every rank

    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        if metrics and (step % self.every == 0 or step == self.steps):
            began, row = time.perf_counter(), self.validate()
            if "best" not in self.state or row["loss"] <= self.state["best"]:
                self.state["best"] = row["loss"]
                self.keep(step)
            row = {"step": step, "seconds": time.perf_counter() - began, **row, "kept": self.state["kept"] == step}
            self.stage.log_metrics("checks", row)
