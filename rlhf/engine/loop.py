"""The training loop that every stage shares: steps, their metrics, checkpoints and going on from one."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlhf.atomic import replacing
from rlhf.console import progress, say
from rlhf.engine.optimizer import Optimizer
from rlhf.engine.stage import Stage
from rlhf.errors import UserError
from rlhf.stored import FORMAT

WATCHED = "watcher."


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
) -> None:
    """Take the steps that are left. `state` is the trainer's own, in JSON values; it is saved and restored in place."""
    state, watcher = {} if state is None else state, watcher or Unwatched()
    first = _resume(stage, optimizer, state, watcher)
    with progress(stage.name, steps - first) as advance:
        watcher.after(first, {})
        for step in range(first, steps):
            if watcher.stopped:
                break
            start = time.perf_counter()
            row = take_step(step)
            stage.record("metrics", {"step": step + 1, "seconds": time.perf_counter() - start, **row})
            watcher.after(step + 1, row)
            if (step + 1) % optimizer.config.save_every == 0 or step + 1 == steps or watcher.stopped:
                stage.machine.once(partial(_save, stage, optimizer, {"step": step + 1, "state": state}, watcher))
            shown = ("reward", "kl", "length") if "reward" in row else ("loss",)
            advance("  ".join(f"{name} {row[name]:.2f}" for name in shown))


def _save(stage: Stage, optimizer: Optimizer, place: dict[str, Any], watcher: Watcher) -> None:
    metadata = {"rlhf": json.dumps({"format": FORMAT, "logs": stage.log_sizes(), "watcher": watcher.state, **place})}
    watched = {WATCHED + key: tensor for key, tensor in watcher.tensors.items()}
    with replacing(stage.checkpoint) as draft:
        save_file(optimizer.state() | watched, draft, metadata)


def _resume(stage: Stage, optimizer: Optimizer, state: dict[str, Any], watcher: Watcher) -> int:
    place: dict[str, Any] = {"step": 0, "logs": {}, "state": {}}
    if stage.checkpoint.exists():
        try:
            with safe_open(stage.checkpoint, "pt") as file:
                place = json.loads(file.metadata()["rlhf"])
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{stage.checkpoint} is damaged ({error}); delete it to begin the stage again.") from error
        optimizer.restore(tensors)
        watcher.tensors |= {
            key.removeprefix(WATCHED): t.clone() for key, t in tensors.items() if key.startswith(WATCHED)
        }
        say(f"{stage.name}: going on from step {place['step']}.")
    state.update(place["state"])
    watcher.state.update(place.get("watcher", {}))
    stage.machine.once(lambda: stage.rewind_logs(place["logs"]))
    return place["step"]
