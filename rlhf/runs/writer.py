"""A stage's folder: whose it is, how far it has come, and what it produced."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from rlhf.atomic import draft_of, flush, replacing
from rlhf.runs.fingerprint import changes, length_key, why_not_extended
from rlhf.runs.checkpoints import Checkpoints
from rlhf.engine.distributed import DistributedContext
from rlhf.trainers.trackers import Log, tracking
from rlhf.errors import UserError, is_write_failure
from rlhf.jsonvalues import strict, write_json
from rlhf.runs.folder import FORMAT, StageFolder

INPUTS = "inputs"  # where models that were passed in loaded are kept
LOGS = ("metrics", "checks", "samples", "held_out", "departures")


class Stage(StageFolder):
    """Only the first rank writes. Every rank reads, so several machines need a folder that they share."""

    def __init__(self, name: str, folder: Path, dist: DistributedContext) -> None:
        super().__init__(folder)
        self.name, self.dist = name, dist
        self.checkpoints = Checkpoints(folder)
        self._log: Log = lambda row, step: None

    @contextmanager
    def claimed(self, fingerprint: dict[str, Any]) -> Iterator[None]:
        """Hold the folder, which must be new or belong to a run of the same `config` and `inputs`."""
        with ExitStack() as held:
            self._write(lambda: self._claim(held, fingerprint))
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

    def check_owned(self) -> None:
        path = self.folder / "settings.json"
        others = {each.name for each in self.folder.glob("*")} - {".lock", draft_of(path).name, INPUTS}
        if self.folder.is_file() or (others and not self.kind):
            raise UserError(f"{self.folder} holds files that are not a run's; choose another output.")

    def _claim(self, held: ExitStack, fingerprint: dict[str, Any]) -> None:
        path = self.folder / "settings.json"
        self.check_owned()
        held.enter_context(self.locked())
        if path.exists() and self.settings().get("stage") != self.name:
            raise UserError(f"{self.folder} does not hold a {self.name} stage; choose another output.")
        if not path.exists() or not self.has_begun:
            write_json(path, {"format": FORMAT, "stage": self.name, "round": self.round, **fingerprint})
        elif changed := changes(self.settings(), fingerprint):
            ways = f"`--from {self.name}` to the command to set this stage and the later ones aside and redo them."
            if not why_not_extended(self.name, self, fingerprint):
                ways += f" To train on from where it ended, add `--extend {self.name}` instead."
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(changed)}.\nChoose another output, or add {ways}"
            )

    def take_over(self, source: StageFolder) -> None:
        """Begin where a finished stage ended, unless this one has begun. The checkpoint comes last, and whole."""

        def copy() -> None:
            if not (self.finished or self.checkpoints.paths):
                for log in source.folder.glob("*.jsonl"):
                    shutil.copyfile(log, self.folder / log.name)
                stored = source.settings()
                length = length_key(stored["config"])
                origin = {"extends": {length: stored["config"][length]}, "format": stored["format"]}
                write_json(self.folder / "settings.json", self.settings() | origin)
                with replacing(self.checkpoints.newest) as draft:
                    shutil.copyfile(Checkpoints(source.folder).newest, draft)

        self._write(copy)

    def _write(self, action: Callable[[], Any]) -> None:
        def write() -> None:
            try:
                action()
            except Exception as error:
                if not is_write_failure(error):
                    raise
                raise UserError(
                    f"cannot write to {self.folder}: {error}\n"
                    "When that is mended, the same command goes on from the last checkpoint."
                ) from error

        self.dist.on_main_process(write)

    @contextmanager
    def tracked(self, trackers: Sequence[str]) -> Iterator[None]:
        """Within this, what is recorded also reaches these trackers."""
        with tracking(trackers, self.folder, self.settings()["config"], self.dist.device.type == "cpu") as self._log:
            yield

    def record(self, log: str, row: Mapping[str, Any]) -> None:
        """Add a row of figures, which has a `step`, to metrics.jsonl or another log."""
        self.append(f"{log}.jsonl", [row])
        prefix = "" if log == "metrics" else f"{log}/"
        self._log({prefix + name: value for name, value in row.items() if name != "step"}, row["step"])

    def append(self, file: str, rows: Iterable[Mapping[str, Any]]) -> None:
        def add() -> None:
            with (self.folder / file).open("a", encoding="utf-8") as log:
                log.writelines(json.dumps(strict(row), ensure_ascii=False) + "\n" for row in rows)

        self._write(add)

    def save_checkpoint(self, tensors: dict[str, Tensor], place: dict[str, Any]) -> None:
        def save() -> None:
            sizes = {path.name: flush(path).stat().st_size for path in self.folder.glob("*.jsonl")}
            self.checkpoints.save(tensors, place | {"logs": sizes})

        self._write(save)

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Take back the rows of steps that will be run again."""
        for name in (f"{log}.jsonl" for log in LOGS):
            if (path := self.folder / name).exists():
                os.truncate(path, min(sizes.get(name, 0), path.stat().st_size))

    def save_model(self, write: Callable[[Path], None]) -> None:
        def save() -> None:
            shutil.rmtree(self.model, ignore_errors=True)  # left by a run that died before its summary
            write(self.model)

        self._write(save)

    def add_to_model(self, write: Callable[[Path], None]) -> None:
        self._write(lambda: write(self.model))

    def finish(self, summary: dict[str, Any], trained_on: np.ndarray) -> None:
        """The summary marks the stage as finished, so it is written last."""

        def write() -> None:
            for path in self.model.iterdir():
                flush(path)
            np.save(self.folder / "trained_on.npy", np.unique(trained_on))
            if self.checkpoints.newest.exists():  # which stays, for an extension
                self.checkpoints.previous.unlink(missing_ok=True)
            write_json(self.folder / "summary.json", summary)

        self._write(write)
