"""Writing a stage's folder: claiming it, and adding its logs, checkpoints, model and summary."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from rlhf.atomic import flush, replacing, temp_path
from rlhf.errors import UserError, is_write_failure
from rlhf.jsonvalues import strict, write_json
from rlhf.runs.checkpoints import Checkpoint
from rlhf.runs.fingerprint import changes, length_key, why_not_extended
from rlhf.runs.folder import LOGS, StageFolder
from rlhf.runs.migrations import SETTINGS_FORMAT


class StageWriter(StageFolder):
    """Only the main process writes. Every rank reads, so several machines need a shared folder."""

    def __init__(self, name: str, folder: Path, on_main_process: Callable[[Callable], Any] = lambda f: f()) -> None:
        super().__init__(folder)
        self.name, self.on_main_process = name, on_main_process
        self.track: Callable[[Mapping[str, Any], int], None] = lambda metrics, step: None  # sends them to trackers

    @contextmanager
    def claimed(self, fingerprint: dict[str, Any]) -> Iterator[None]:
        """Lock the folder, which must be new or belong to a run with the same fingerprint."""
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
        others = set(self.folder.glob("*")) - {self.folder / ".lock", temp_path(self.settings_file), self.inputs}
        if self.folder.is_file() or (others and not self.kind):
            raise UserError(f"{self.folder} holds files that are not a run's; choose another output.")

    def _claim(self, held: ExitStack, fingerprint: dict[str, Any]) -> None:
        self.check_owned()
        held.enter_context(self.locked())
        if self.settings_file.exists() and self.kind != self.name:
            raise UserError(f"{self.folder} does not hold a {self.name} stage; choose another output.")
        if not self.settings_if_begun():
            header = {"format": SETTINGS_FORMAT, "stage": self.name, "round": self.round}
            write_json(self.settings_file, header | fingerprint)
        elif changed := changes(self.settings(), fingerprint):
            ways = f"`--from {self.name}` to the command to archive this stage and the later ones, and redo them."
            if not why_not_extended(self.name, self, fingerprint):
                ways += f" To train further from where it ended, add `--extend {self.name}` instead."
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(changed)}.\nChoose another output, or add {ways}"
            )

    def extend(self, source: StageFolder) -> None:
        """Begin where a finished stage ended, unless this one has begun. The checkpoint is copied last."""

        def copy() -> None:
            if not (self.finished or self.checkpoints.paths):
                for log in source.folder.glob("*.jsonl"):
                    shutil.copyfile(log, self.folder / log.name)
                stored = source.settings()
                length = length_key(stored["config"])
                origin = {"extends": {length: stored["config"][length]}, "format": stored["format"]}
                write_json(self.settings_file, self.settings() | origin)
                with replacing(self.checkpoints.newest) as temporary:
                    shutil.copyfile(source.checkpoints.newest, temporary)

        self._write(copy)

    def log_metrics(self, log: str, row: Mapping[str, Any]) -> None:
        """Add a row, which has a `step`, to a log and to the trackers."""
        self.append(log, [row])
        prefix = "" if log == "metrics" else f"{log}/"
        self.track({prefix + name: value for name, value in row.items() if name != "step"}, row["step"])

    def append(self, log: str, rows: Iterable[Mapping[str, Any]]) -> None:
        def add() -> None:
            with self.log_file(log).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(strict(row), ensure_ascii=False) + "\n" for row in rows)

        self._write(add)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        def save() -> None:
            sizes = {path.name: flush(path).stat().st_size for path in self.folder.glob("*.jsonl")}
            self.checkpoints.save(checkpoint._replace(log_sizes=sizes))

        self._write(save)

    def truncate_logs(self, sizes: Mapping[str, int]) -> None:
        """Remove the rows of steps that will be run again."""

        def truncate() -> None:
            for path in filter(Path.exists, map(self.log_file, LOGS)):
                os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))

        self._write(truncate)

    def save_model(self, write: Callable[[Path], None]) -> None:
        self._write(lambda: shutil.rmtree(self.model, ignore_errors=True))  # left by a run that died before its summary
        self._write(lambda: write(self.model))

    def finish(self, summary: dict[str, Any], trained_on: np.ndarray) -> None:
        """The summary marks the stage as finished, so it is written last."""

        def write() -> None:
            for path in self.model.iterdir():
                flush(path)
            np.save(self.trained_on_file, np.unique(trained_on))
            if self.checkpoints.newest.exists():  # which stays, for an extension
                self.checkpoints.previous.unlink(missing_ok=True)
            write_json(self.summary_file, summary)

        self._write(write)

    def _write(self, action: Callable[[], Any]) -> None:
        def write() -> None:
            try:
                action()
            except Exception as error:
                if not is_write_failure(error):
                    raise
                raise UserError(
                    f"cannot write to {self.folder}: {error}\n"
                    "When that is fixed, the same command resumes from the last checkpoint."
                ) from error

        self.on_main_process(write)
