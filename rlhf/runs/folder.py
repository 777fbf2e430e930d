"""The layout of a run's folder, and reading a stage from it, finished or not."""

import json
import math
import os
import re
from datetime import date
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlhf.errors import UserError
from rlhf.jsonvalues import check_format, write_json
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.migrations import METHODS_FORMAT, SETTINGS_FORMAT, upgrade_settings
from rlhf.stages import STAGES

REPORT, METHODS, ARCHIVE = "report.html", "methods.json", "earlier"  # in a run, beside a folder for each stage
LOGS = ("metrics", "checks", "samples", "held_out", "departures")  # in a stage, each as NAME.jsonl

type LogRow = dict[str, Any]


class StageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings_file = folder / "settings.json"  # its fingerprint, written first
        self.summary_file = folder / "summary.json"  # its result, written last
        self.model = folder / "model"
        self.checkpoints = Checkpoints(folder)
        self.trained_on_file = folder / "trained_on.npy"
        self.inputs = folder / "inputs"  # copies of models that were passed in already loaded
        self.trackers = folder / "trackers"

    @classmethod
    def holding(cls, model: Path) -> Self:
        """From its model's folder, or from its own."""
        return cls(model.parent if model.name == "model" else model)

    @property
    def kind(self) -> str | None:
        """Which stage this is, if the folder holds one."""
        kind = self.settings().get("stage") if self.settings_file.is_file() else None
        return kind if kind in list(STAGES) else None

    @property
    def run(self) -> Path:
        """The folder of its run, also after it has been archived."""
        archived = self.folder.parent.name.isdecimal() and self.folder.parent.parent.name == ARCHIVE
        return self.folder.parents[2] if archived else self.folder.parent

    def versions(self, name: str) -> list["StageFolder"]:
        """Its run's stages of that name, from the first that was archived to the present one."""
        archived = (path for path in self.run.glob(f"{ARCHIVE}/*/{name}") if path.parent.name.isdecimal())
        return list(map(StageFolder, [*sorted(archived, key=lambda path: int(path.parent.name)), self.run / name]))

    def in_neighbouring_runs(self) -> list["StageFolder"]:
        """The other finished stages, archived or not, of its run and of the runs beside it."""
        runs = self.run.parent
        stages = (StageFolder(path.parent) for path in (*runs.glob("*/*/model"), *runs.glob(f"*/{ARCHIVE}/*/*/model")))
        return [stage for stage in stages if stage.folder != self.folder and stage.finished]

    @property
    def round(self) -> int:
        """1, or more if it replaced an earlier stage."""
        if self.kind and (stored := self.settings().get("round")):
            return stored
        before = list(takewhile(lambda stage: stage.folder != self.folder, self.versions(self.folder.name)))
        return before[-1].round + 1 if before else 1

    @property
    def short_name(self) -> str:
        """Such as `support/ppo`. The stage that replaces it is `support/ppo.2`. Archiving changes neither name."""
        return f"{self.run.name}/{self.folder.name}" + (f".{self.round}" if self.kind and self.round > 1 else "")

    @property
    def finished(self) -> bool:
        return self.summary_file.exists()

    @property
    def has_begun(self) -> bool:
        """A stage that failed before its first step holds no work that another run could be mixed with."""
        metrics = self.log_file("metrics")
        return self.finished or bool(self.checkpoints.paths) or (metrics.exists() and metrics.stat().st_size > 0)

    @property
    def seconds(self) -> float:
        """The summary's time covers only the last attempt, and the steps' times leave out all that is around them."""
        steps = sum(row["seconds"] for log in ("metrics", "checks") for row in self.rows(log))
        return max(steps, self.summary()["seconds"] if self.finished else 0)

    @property
    def template_date(self) -> str | None:
        """The date that its chat templates print, once it has begun."""
        if not (self.kind and self.has_begun):
            return None
        began = date.fromtimestamp(self.settings_file.stat().st_mtime)
        return self.settings()["config"].get("template_date") or began.isoformat()

    def settings_if_begun(self) -> dict[str, Any]:
        return self.settings() if self.kind and self.has_begun else {}

    def settings(self) -> dict[str, Any]:
        check_format(settings := read_stored(self.settings_file), SETTINGS_FORMAT, self.folder)
        return upgrade_settings(settings)

    def summary(self) -> dict[str, Any]:
        return read_stored(self.summary_file)

    def log_file(self, log: str) -> Path:
        assert log in LOGS
        return self.folder / f"{log}.jsonl"

    def rows(self, log: str) -> list[LogRow]:
        """A log's complete lines: the last may still be being written."""
        path = self.log_file(log)
        return [read_stored(path, line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def trained_on(self) -> set[int]:
        """The keys of the prompts that a finished stage's model learnt from."""
        return set(np.load(self.trained_on_file).tolist())


def read_stored(path: Path, line: bytes | None = None) -> Any:
    try:
        return json.loads(path.read_bytes() if line is None else line)
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def check_replaceable(path: Path) -> None:
    """A report, or a comparison of methods, may replace only another."""
    if path.exists():
        start = path.read_bytes()[:2000] if path.is_file() else b""
        if not re.search(rb": training report</title>|\"digest\": \"\w+\",\s+\"stages\"", start):
            raise UserError(
                f"{path} was not written by rlhf, and would be replaced. Move it, or choose another output."
            )


def folders_of(run: Path, kind: str) -> list[Path]:
    """The folders of one kind of stage: `reward`, and then an ensemble's `reward-2` and so on."""
    numbered = (path for path in run.glob(f"{kind}-*") if kind == "reward" and path.name.partition("-")[2].isdecimal())
    members = sorted((path for path in numbered if StageFolder(path).kind == kind), key=lambda p: (len(p.name), p.name))
    return [run / kind, *members]


def stages_in(run: Path) -> dict[str, StageFolder]:
    """The stages of a run's folder, in order; or the one stage whose folder this is."""
    if kind := (own := StageFolder(run)).kind:
        return {kind: own}
    stages = (StageFolder(folder) for kind in STAGES for folder in folders_of(run, kind))
    return {stage.folder.name: stage for stage in stages if stage.kind}


def stages_behind(model: str | os.PathLike) -> dict[str, StageFolder]:
    """The finished stages of a model's run up to its own, which is last; none for a model from elsewhere."""
    own = StageFolder(Path(model).parent)
    if not (Path(model).is_absolute() and Path(model) == own.model and own.finished and own.kind):
        return {}
    # An archived stage ran beside the first version of each earlier stage that had not been archived before it.
    age = int(own.folder.parent.name) if own.folder.parent != own.run else math.inf
    earlier = {
        kind: next(v for v in own.versions(kind) if v.folder.parent == own.run or int(v.folder.parent.name) >= age)
        for kind in takewhile(own.kind.__ne__, STAGES)
    }
    return {kind: stage for kind, stage in earlier.items() if stage.finished and stage.kind == kind} | {own.kind: own}


def write_methods(run: Path, digest: str, results: dict[str, Any]) -> dict[str, Any]:
    write_json(run / METHODS, methods := {"format": METHODS_FORMAT, "digest": digest, "stages": _stamps(run)} | results)
    return methods


def stored_methods(run: Path) -> dict[str, Any] | None:
    """The run's comparison of its methods, unless a stage has changed since."""
    if not (run / METHODS).is_file():
        return None
    check_format(methods := read_stored(run / METHODS), METHODS_FORMAT, run / METHODS)
    return methods if methods["stages"] == _stamps(run) else None


def _stamps(run: Path) -> dict[str, float | None]:
    """Tells each stage from one that replaces it, since no two take exactly the same time."""
    return {name: stage.summary()["seconds"] if stage.finished else None for name, stage in stages_in(run).items()}
