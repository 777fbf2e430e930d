"""Epochs over a fixed data set, for SFT, the reward model and DPO."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlhf.config import SupervisedConfig
from rlhf.data.encoding import TokenSequence
from rlhf.data.splits import Splits
from rlhf.engine.network import Network
from rlhf.engine.optimizer import Optimizer, ParameterGroup
from rlhf.rewards.negatives import WithNegatives
from rlhf.rewards.preference_groups import PreferenceGroup
from rlhf.runs.writer import StageWriter
from rlhf.trainers.datasets import Example
from rlhf.trainers.loop import TrainingLoop, shuffled
from rlhf.trainers.selection import VALIDATION_ROWS, CheckpointSelector, LowestValidationLoss

type HasSequences = Example | PreferenceGroup


@dataclass(frozen=True)
class Objective[Item: HasSequences]:
    """A micro-batch's sums are divided by the whole batch's `normaliser`, so how a batch is split cannot matter."""

    sums: Callable[[list[Item], list[int]], Tensor]  # from items, and their indices in the data
    normaliser: Callable[[list[Item]], float]
    names: tuple[str, ...] = ("loss",)  # of the sums; the first is minimised
    before_step: Callable[[list[Item], list[int]], None] | None = None  # sees this rank's part of the batch first
    cache: dict[str, Tensor] = field(default_factory=dict)  # what that has computed, for the checkpoints


def fit[Item: HasSequences](
    network: Network,
    items: Sequence[Item] | WithNegatives,
    objective: Objective[Item],
    config: SupervisedConfig,
    stage: StageWriter,
    selector: CheckpointSelector | None,
) -> dict[str, Any] | None:
    """Train, and leave the selector's best checkpoint in the network. Return its summary."""
    dist, total_rows, steps = network.dist, math.ceil(config.epochs * len(items)), config.steps_for(len(items))
    group = ParameterGroup(network, config.peak_learning_rate, steps)
    optimizer = Optimizer(dist, config, {"model": group})
    state: dict[str, int] = {}

    def take_step(step: int) -> dict[str, float]:
        # Rows that a short last step left out go into an extension's first step.
        start, end = state.get("rows", step * config.batch_size), min((step + 1) * config.batch_size, total_rows)
        indices = shuffled(len(items), config.seed, start, end - start)
        batch: list[Any] = [items[index] for index in indices]
        lengths, normaliser = list(map(tokens_in, batch)), objective.normaliser(batch)
        local = dist.balanced_indices(lengths)
        mine, indices = [batch[i] for i in local], [indices[i] for i in local]
        if objective.before_step:
            objective.before_step(mine, indices)
        results = network.run_micro_batches(
            lambda rows: objective.sums([mine[i] for i in rows], [indices[i] for i in rows]) / normaliser,
            [item.sequences for item in mine],
        )
        means = sum((result for _, result in results), torch.zeros(len(objective.names), device=dist.device))
        metrics, state["rows"] = dict(zip(objective.names, dist.all_reduce(means).tolist(), strict=True)), end
        return {"tokens": sum(lengths), **metrics, **optimizer.step()}

    TrainingLoop(stage, optimizer, steps, state, objective.cache, selector).run(take_step, shown=objective.names)
    return selector.finish() if selector else None


def lowest_loss(
    network: Network, splits: Splits, config: SupervisedConfig, stage: StageWriter, validate: Callable[[Any], dict]
) -> CheckpointSelector | None:
    """A selector by `validate(rows)["loss"]`, unless there would be only one checkpoint to choose from."""
    steps, rows = config.steps_for(len(splits.train)), splits.validation[:VALIDATION_ROWS]
    if not rows or (every := config.steps_between_validations(steps)) >= steps:
        return None
    weights = network.named_parameters
    return LowestValidationLoss(
        stage=stage, parameters=weights, steps=steps, every=every, validate=lambda: validate(rows)
    )


def sequences_of(items: Sequence[HasSequences]) -> list[TokenSequence]:
    return [sequence for item in items for sequence in item.sequences]


def tokens_in(item: HasSequences) -> int:
    return sum(len(sequence.ids) for sequence in item.sequences)
