"""Epochs over fixed data, as SFT and the reward model both take them."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rlhf.config import SupervisedConfig
from rlhf.data.encoding import Passage
from rlhf.engine.lanes import backward
from rlhf.engine.loop import run_steps, shuffled
from rlhf.engine.network import Network
from rlhf.engine.optimizer import Optimizer, Part
from rlhf.engine.stage import Stage


class HasPassages(Protocol):
    @property
    def passages(self) -> Sequence[Passage]: ...


Item = TypeVar("Item", bound=HasPassages)


def fit(
    network: Network,
    items: Sequence[Item],
    loss: Callable[[list[Item]], Tensor],
    divisor: Callable[[list[Item]], float],
    config: SupervisedConfig,
    stage: Stage,
) -> None:
    """Minimise `loss`, a sum over a micro-batch, over `divisor` of the whole step: how a step is cut cannot matter."""
    machine, total = network.machine, math.ceil(config.epochs * len(items))
    steps = math.ceil(total / config.batch_size)
    optimizer = Optimizer(machine, config, {"model": Part(network.parameters(), config.peak_rate, steps)})

    def step(at: int) -> dict[str, float]:
        start = at * config.batch_size
        batch = [items[i] for i in shuffled(len(items), config.seed, start, min(config.batch_size, total - start))]
        mine, size = machine.share(batch), divisor(batch)
        batches = [[mine[i] for i in indices] for indices in network.micro_batches([item.passages for item in mine])]
        parts = backward(network.lanes, lambda each: loss(each)[None] / size, batches, optimizer.parameters)
        mean = sum(parts, torch.zeros(1, device=machine.device))
        tokens = sum(len(passage.ids) for item in batch for passage in item.passages)
        return {"tokens": tokens, "loss": machine.total(mean).item(), **optimizer.step()}

    run_steps(stage, optimizer, steps, step)


def passages_of(items: Sequence[HasPassages]) -> list[Passage]:
    return [passage for item in items for passage in item.passages]
