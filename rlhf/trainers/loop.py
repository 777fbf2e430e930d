"""The training loop that every stage shares: steps, their metrics, checkpoints and going on from one."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from accelerate.utils import set_seed
from torch import Tensor

from rlhf.console import progress, say
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.sharding import is_sharded
from rlhf.errors import UserError
from rlhf.runs import checkpoints
from rlhf.runs.writer import Stage
from rlhf.trainers import signals

WATCHED, REMEMBERED = "watcher.", "memo."


def shuffled(size: int, seed: int, start: int, length: int) -> list[int]:
    """A stretch of an endless stream of shuffled epochs. It depends on no state, so a resumed run sees the same."""
    return [int(_epoch(size, seed, at // size)[at % size]) for at in range(start, start + length)]


@lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Watcher(Protocol):
    """Looks on between steps, and may end the run. Its `state`, in JSON values, and its `tensors` are checkpointed."""

    state: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def stopped(self) -> bool: ...

    def after(self, steps: int, metrics: dict[str, float]) -> None: ...


@dataclass
class Unwatched:
    state: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    stopped: bool = False

    def after(self, steps: int, metrics: dict[str, float]) -> None:
        pass


def run_steps(
    stage: Stage,
    optimizer: Optimizer,
    steps: int,
    take_step: Callable[[int], dict[str, float]],
    state: dict[str, Any] | None = None,
    watcher: Watcher | None = None,
    memo: dict[str, Tensor] | None = None,
) -> None:
    """Take the steps that are left.

    `state`, in JSON values, and `memo` are the trainer's own, alike on all ranks. They are saved and restored in place.
    """
    state, watcher, memo = {} if state is None else state, watcher or Unwatched(), memo or {}
    place, dist = _resume(stage, optimizer, steps, state, watcher, memo), stage.dist
    first = place["step"]

    def reseed(step: int, *more: int) -> None:
        """Only users' reward functions draw from the global generators. Their state is thus known from the step."""
        set_seed(int(np.random.default_rng([optimizer.config.seed, step, dist.rank, *more]).integers(2**32)))

    @contextmanager
    def saving_on_failure(done: int, **more: Any) -> Iterator[None]:
        """A reward that fails, say, has changed no weight, so the steps before it are kept."""
        taken, before = dict(optimizer.taken), copy.deepcopy(state)
        try:
            yield
        except UserError as error:
            if done > first and optimizer.taken == taken and dist.raised_on_every_process(error):
                _save(stage, optimizer, {"step": done, "steps": steps, "state": before, **more}, watcher, memo)
                say(f"{stage.name}: saved at step {done}. The same command goes on from there.")
            raise

    with progress(stage.name, steps - first) as advance, signals.postponed() as received:
        reseed(first, 1)
        watcher.after(first, place.get("unwatched", {}))
        for step in range(first + 1, steps + 1):
            if watcher.stopped:
                break
            start = time.perf_counter()
            reseed(step)
            with saving_on_failure(step - 1):
                row = take_step(step - 1)
            stage.record("metrics", {"step": step, "seconds": time.perf_counter() - start, **row})
            reseed(step, 1)
            with saving_on_failure(step, unwatched=row):
                watcher.after(step, row)
            ending = dist.all_reduce_max(received())
            if step % optimizer.config.save_every == 0 or step == steps or watcher.stopped or ending:
                _save(stage, optimizer, {"step": step, "steps": steps, "state": state}, watcher, memo)
                if ending := dist.all_reduce_max(received()):
                    say(f"{stage.name}: saved at step {step}. The same command goes on from there.")
                    raise signals.ending(ending)
            shown = (
                ("reward", "kl", "length") if "reward" in row else [key for key in ("loss", "accuracy") if key in row]
            )
            advance("  ".join(f"{name} {row[name]:.2f}" for name in shown))
    reseed(steps + 1)


def _save(stage: Stage, optimizer: Optimizer, place: dict[str, Any], watcher: Watcher, memo: dict[str, Tensor]) -> None:
    tensors = optimizer.state() | {WATCHED + key: tensor for key, tensor in watcher.tensors.items()}
    tensors |= {REMEMBERED + key: tensor for key, tensor in memo.items()}
    stage.save_checkpoint(tensors, place | {"watcher": watcher.state})


def _resume(
    stage: Stage, optimizer: Optimizer, steps: int, state: dict[str, Any], watcher: Watcher, memo: dict[str, Tensor]
) -> dict[str, Any]:
    place: dict[str, Any] = {"step": 0, "logs": {}, "state": {}}
    if path := stage.dist.on_main_process(stage.checkpoints.find):
        tensors, place = checkpoints.read(path)
        tensors = _named(tensors, list(optimizer.named)) if place["format"] == 1 else tensors
        optimizer.restore(tensors)
        for key, tensor in memo.items():
            tensor.copy_(tensors[REMEMBERED + key])
        idle = stage.dist.rank > 0 and is_sharded(optimizer.parameters[0])  # as `gathered` leaves them
        watched = {key.removeprefix(WATCHED): t for key, t in tensors.items() if key.startswith(WATCHED)}
        watcher.tensors |= {key: t.new_empty(0) if idle else t.clone() for key, t in watched.items()}
        say(f"{stage.name}: going on from step {place['step']}.")
    if place.get("steps", steps) != steps:
        rate = optimizer.rate(next(iter(optimizer.parts)))
        say(
            f"{stage.name}: extended from {place['steps']} steps to {steps}. From here the learning rate is that of "
            f"a {steps}-step run's {optimizer.config.schedule} schedule, beginning at {rate:.3g}."
        )
    state.update(place["state"])
    watcher.state.update(place.get("watcher", {}))
    stage.dist.on_main_process(lambda: stage.rewind_logs(place["logs"]))
    return place


def _named(tensors: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """A checkpoint of format 1 has each weight's place among those that train, where later ones have its name."""

    def renamed(key: str) -> str:
        at, _, rest = key.removeprefix(WATCHED).partition(".")
        if not at.isdecimal() or int(at) >= len(names):
            return key
        return WATCHED + names[int(at)].partition(".")[2] if key.startswith(WATCHED) else f"{names[int(at)]}.{rest}"

    return {renamed(key): tensor for key, tensor in tensors.items()}
