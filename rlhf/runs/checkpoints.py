"""A stage's two newest checkpoints. Each is one safetensors file of unsharded tensors, for any number of ranks."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from rlhf.atomic import replacing
from rlhf.console import say
from rlhf.errors import UserError
from rlhf.jsonvalues import check_format
from rlhf.runs.migrations import CHECKPOINT_FORMAT, name_tensors

GUARD_PREFIX, CACHE_PREFIX = "watcher.", "memo."  # in the file; "watcher" and "unwatched" are the guard's keys there


class Checkpoint(NamedTuple):
    """All that resuming needs. The data order and the sampling are functions of the step, so no RNG state is kept."""

    step: int  # steps taken
    steps: int  # steps planned
    weights_and_adam: dict[str, np.ndarray]  # each trained weight and its moments, step counts, any loss scale
    state: dict[str, Any]  # the trainer's: for PPO, the KL coefficient and each reward's first mean
    cache: dict[str, np.ndarray]  # DPO's reference log-probabilities
    selector_state: dict[str, Any]  # the best evaluation so far; for a guard, also its first and any symptoms
    best_weights: dict[str, np.ndarray]  # the trained weights at that evaluation
    pending_metrics: dict[str, float]  # the last step's metrics, if its evaluation is still due
    log_sizes: dict[str, int]  # in bytes, to which the logs are truncated on resuming


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.newest, self.previous = folder / "checkpoint.safetensors", folder / "checkpoint.previous.safetensors"

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.newest, self.previous) if path.exists()]

    def save(self, checkpoint: Checkpoint) -> None:
        step, steps, tensors, state, cache, selector_state, best_weights, pending_metrics, log_sizes = checkpoint
        tensors = tensors | {GUARD_PREFIX + key: tensor for key, tensor in best_weights.items()}
        tensors |= {CACHE_PREFIX + key: tensor for key, tensor in cache.items()}
        progress = {"format": CHECKPOINT_FORMAT, "step": step, "steps": steps, "state": state, "logs": log_sizes}
        text = json.dumps(progress | {"watcher": selector_state, "unwatched": pending_metrics})
        for leftover in self.newest.parent.glob(".tmp*"):  # safetensors' own, from a save that was killed
            leftover.unlink()
        with replacing(self.newest) as temporary:
            save_file(tensors, temporary, {"rlhf": text, "crc32": _checksum(tensors, text)})
            if self.newest.exists():
                self.newest.replace(self.previous)

    def find(self) -> Path | None:
        """The newest intact one. A damaged newer one is renamed, so that it never displaces a good one."""
        paths = self.paths
        intact = next(filter(_is_intact, paths), None)
        if paths and not intact:
            names = " and ".join(map(str, paths))
            raise UserError(f"there is no intact checkpoint, only the damaged {names}. Delete that to begin again.")
        if intact and intact != paths[0]:
            say(f"{paths[0]} is damaged, so the checkpoint before it is used.", "yellow")
            paths[0].replace(paths[0].with_suffix(".damaged"))
        return intact


def read_checkpoint(path: Path, parameter_names: list[str]) -> Checkpoint:
    check_format(progress := json.loads(_metadata(path)["rlhf"]), CHECKPOINT_FORMAT, path)
    tensors = load_file(path)
    tensors = name_tensors(tensors, parameter_names, GUARD_PREFIX) if progress["format"] == 1 else tensors

    def take(prefix: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}

    return Checkpoint(
        step=progress["step"],
        steps=progress["steps"],
        state=progress["state"],
        cache=take(CACHE_PREFIX),
        selector_state=progress["watcher"],
        best_weights=take(GUARD_PREFIX),
        weights_and_adam=tensors,
        pending_metrics=progress.get("unwatched", {}),
        log_sizes=progress["logs"],
    )


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _is_intact(path: Path) -> bool:
    try:
        metadata = _metadata(path)
        return metadata["crc32"] == _checksum(load_file(path), metadata["rlhf"])
    except (SafetensorError, KeyError):
        return False


def _checksum(tensors: Mapping[str, np.ndarray], text: str) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].data, zlib.crc32(name.encode(), total))
    return str(total)
