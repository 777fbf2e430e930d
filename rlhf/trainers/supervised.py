"""Epochs over fixed data, as SFT and the reward model both take them."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rlhf.config import SupervisedConfig
from rlhf.data.encoding import Passage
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

    state: dict[str, int] = {}

    def step(at: int) -> dict[str, float]:
        # Rows that a short last step left out go into an extension's first.
        start, end = state.get("rows", at * config.batch_size), min((at + 1) * config.batch_size, total)
        batch = [items[i] for i in shuffled(len(items), config.seed, start, end - start)]
        lengths = [sum(len(passage.ids) for passage in item.passages) for item in batch]
        mine, size = [batch[i] for i in machine.balanced(lengths)], divisor(batch)
        parts = network.over(lambda rows: loss([mine[i] for i in rows])[None] / size, [item.passages for item in mine])
        mean, state["rows"] = sum((part for _, part in parts), torch.zeros(1, device=machine.device)), end
        return {"tokens": sum(lengths), "loss": machine.total(mean).item(), **optimizer.step()}

    run_steps(stage, optimizer, steps, step, state)


def passages_of(items: Sequence[HasPassages]) -> list[Passage]:
    return [passage for item in items for passage in item.passages]
