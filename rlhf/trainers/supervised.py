"""Epochs over fixed data, as SFT, the reward model and DPO all take them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rlhf.config import SupervisedConfig
from rlhf.data.encoding import TokenSequence
from rlhf.engine.network import Network
from rlhf.engine.optimizer import Optimizer, ParameterGroup
from rlhf.runs.writer import Stage
from rlhf.trainers.loop import run_steps, shuffled


class HasPassages(Protocol):
    @property
    def sequences(self) -> Sequence[TokenSequence]: ...


@dataclass(frozen=True)
class Objective[Item: HasPassages]:
    """Sums over a micro-batch are divided by the whole step's `divisor`, so how a step is cut cannot matter."""

    sums: Callable[[list[Item], list[int]], Tensor]  # of items, and their places in the data
    divisor: Callable[[list[Item]], float]
    names: tuple[str, ...] = ("loss",)  # of the sums; the first is minimised
    prepare: Callable[[list[Item], list[int]], None] | None = None  # sees each rank's part of a step first
    memo: dict[str, Tensor] | None = None  # what that has worked out, for the checkpoints


def fit[Item: HasPassages](
    network: Network, items: Sequence[Item], objective: Objective[Item], config: SupervisedConfig, stage: Stage
) -> None:
    dist, total = network.dist, math.ceil(config.epochs * len(items))
    steps = math.ceil(total / config.batch_size)
    part = ParameterGroup(network.named_parameters, config.peak_learning_rate, steps, network.loss_scale)
    optimizer = Optimizer(dist, config, {"model": part})
    state: dict[str, int] = {}

    def step(at: int) -> dict[str, float]:
        # Rows that a short last step left out go into an extension's first.
        start, end = state.get("rows", at * config.batch_size), min((at + 1) * config.batch_size, total)
        chosen = shuffled(len(items), config.seed, start, end - start)
        batch = [items[place] for place in chosen]
        lengths, size = [tokens_in(item) for item in batch], objective.divisor(batch)
        share = dist.balanced_indices(lengths)
        mine, places = [batch[i] for i in share], [chosen[i] for i in share]
        if objective.prepare:
            objective.prepare(mine, places)
        parts = network.run_micro_batches(
            lambda rows: objective.sums([mine[i] for i in rows], [places[i] for i in rows]) / size,
            [item.sequences for item in mine],
        )
        means = sum((part for _, part in parts), torch.zeros(len(objective.names), device=dist.device))
        figures, state["rows"] = dict(zip(objective.names, dist.all_reduce(means).tolist(), strict=True)), end
        return {"tokens": sum(lengths), **figures, **optimizer.step()}

    run_steps(stage, optimizer, steps, step, state, memo=objective.memo)


def sequences_of(items: Sequence[HasPassages]) -> list[TokenSequence]:
    return [sequence for item in items for sequence in item.sequences]


def tokens_in(item: HasPassages) -> int:
    return sum(len(sequence.ids) for sequence in item.sequences)
