"""A stage's folder: whose it is, how far it has come, and what it produced."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from rlhf.atomic import draft_of, replacing
from rlhf.engine.machine import Machine
from rlhf.engine.trackers import Log, tracking
from rlhf.errors import UserError
from rlhf.stored import FORMAT, StoredStage

INPUTS = "inputs"  # where models that were passed in loaded are kept
# Settings that change how a stage runs, and not what it learns.
HARMLESS = (
    "save_every",
    "micro_batch_tokens",
    "activation_checkpointing",
    "require_useful_reward",
    "trackers",
    "cuda_graphs",
)
LOGS = ("metrics", "checks", "samples", "held_out", "departures")


def digest(rows: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for row in rows:
        hasher.update(json.dumps(row, default=str).encode())
    return hasher.hexdigest()[:16]


def strict(value: Any) -> Any:
    """The value with null for NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(strict(value), indent=2) + "\n")


class Stage(StoredStage):
    """Only the first rank writes. Every rank reads, so several machines need a folder that they share."""

    def __init__(self, name: str, folder: Path, machine: Machine) -> None:
        super().__init__(folder)
        self.name, self.machine = name, machine
        self.checkpoint = folder / "checkpoint.safetensors"
        self._log: Log = lambda row, step: None

    @contextmanager
    def claimed(self, settings: dict[str, Any], inputs: dict[str, Any], data: dict[str, Any]) -> Iterator[None]:
        """Hold the folder, which must be new or belong to a run of the same settings and inputs.

        `data`, the account of the rows, is kept for the report of an unfinished stage.
        """
        fingerprint = json.loads(json.dumps({"config": settings, "inputs": inputs, "data": data}))
        with ExitStack() as held:
            self.machine.once(lambda: self._claim(held, fingerprint))
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / ".lock", blocking=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"another run is writing to {self.folder}; wait for it or choose another output.") from None
        except OSError as error:
            raise UserError(f"cannot write to {self.folder}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def _claim(self, held: ExitStack, fingerprint: dict[str, Any]) -> None:
        path = self.folder / "settings.json"
        if not path.exists() and {p.name for p in self.folder.glob("*")} - {".lock", draft_of(path).name, INPUTS}:
            raise UserError(f"{self.folder} holds files that are not a run's; choose another output.")
        held.enter_context(self.locked())
        if path.exists() and self.settings().get("stage") != self.name:
            raise UserError(f"{self.folder} does not hold a {self.name} stage; choose another output.")
        # A stage that failed before its first step has nothing to mix with.
        if not path.exists() or not (self.finished or self.checkpoint.exists() or self._has_rows()):
            _write_json(path, {"format": FORMAT, "stage": self.name, **fingerprint})
        elif changes := self._changes(self.settings(), fingerprint):
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(changes)}.\nChoose another output, or add "
                f"`--from {self.name}` to the command to set this stage and the later ones aside and redo them."
            )

    def _has_rows(self) -> bool:
        metrics = self.folder / "metrics.jsonl"
        return metrics.exists() and metrics.stat().st_size > 0

    def _changes(self, stored: dict[str, Any], fingerprint: dict[str, Any]) -> list[str]:
        # A setting that the stored run does not know came with a later release, and is no change.
        settings = [
            f"{key} was {json.dumps(before)} and is now {json.dumps(now)}"
            for key, now in fingerprint["config"].items()
            if key not in HARMLESS and (before := stored["config"].get(key, now)) != now
        ]
        inputs = [key for key, now in fingerprint["inputs"].items() if stored["inputs"].get(key, now) != now]
        return settings + [f"the {key} changed" for key in inputs]

    @contextmanager
    def tracked(self, trackers: Sequence[str]) -> Iterator[None]:
        """Within this, what is recorded also reaches these trackers."""
        with tracking(trackers, self.folder, self.settings()["config"], self.machine.device.type == "cpu") as self._log:
            yield

    def record(self, log: str, row: Mapping[str, Any]) -> None:
        """Add a row of figures, which has a `step`, to metrics.jsonl or another log."""
        self.append(f"{log}.jsonl", [row])
        prefix = "" if log == "metrics" else f"{log}/"
        self._log({prefix + name: value for name, value in row.items() if name != "step"}, row["step"])

    def append(self, file: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.machine.rank == 0:
            with (self.folder / file).open("a", encoding="utf-8") as log:
                log.writelines(json.dumps(strict(row), ensure_ascii=False) + "\n" for row in rows)

    def log_sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.folder.glob("*.jsonl")}

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Take back the rows of steps that will be run again."""
        for name in (f"{log}.jsonl" for log in LOGS):
            if (path := self.folder / name).exists():
                os.truncate(path, min(sizes.get(name, 0), path.stat().st_size))

    def save_model(self, write: Callable[[Path], None]) -> None:
        def save() -> None:
            shutil.rmtree(self.model, ignore_errors=True)  # left by a run that died before its summary
            write(self.model)

        self.machine.once(save)

    def finish(self, summary: dict[str, Any], trained_on: np.ndarray) -> None:
        """The summary marks the stage as finished, so it is written last."""

        def write() -> None:
            np.save(self.folder / "trained_on.npy", np.unique(trained_on))
            _write_json(self.folder / "summary.json", summary)
            self.checkpoint.unlink(missing_ok=True)

        self.machine.once(write)
