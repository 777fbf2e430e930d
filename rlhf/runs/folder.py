"""Reading a stage's folder, finished or not. No torch is needed."""

import json
import math
import os
import re
from datetime import date
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.errors import UserError
from rlhf.jsonvalues import check_format

FORMAT, METHODS_FORMAT = 3, 1  # of settings.json and methods.json
STAGES = ("sft", "reward", "dpo", "ppo")
POLICIES = ("dpo", "ppo")  # siblings: each starts from SFT, and neither from the other
REPORT, METHODS, EARLIER = "report.html", "methods.json", "earlier"
CHECKPOINTS = ("checkpoint.safetensors", "checkpoint.previous.safetensors")  # the newest first


class StageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = folder / "model"

    @property
    def kind(self) -> str | None:
        """Which stage this is, if the folder holds one."""
        kind = self.settings().get("stage") if (self.folder / "settings.json").is_file() else None
        return kind if kind in STAGES else None

    @property
    def run(self) -> Path:
        """The folder of its run, also after it has been set aside."""
        aside = self.folder.parent.name.isdecimal() and self.folder.parent.parent.name == EARLIER
        return self.folder.parents[2] if aside else self.folder.parent

    def versions(self, name: str) -> list["StageFolder"]:
        """Its run's stages of that name, from the first that was set aside to the present one."""
        aside = (path for path in self.run.glob(f"{EARLIER}/*/{name}") if path.parent.name.isdecimal())
        return list(map(StageFolder, [*sorted(aside, key=lambda path: int(path.parent.name)), self.run / name]))

    @property
    def round(self) -> int:
        """1, or more if it took the place of an earlier stage."""
        if self.kind and (stored := self.settings().get("round")):
            return stored
        before = list(takewhile(lambda each: each.folder != self.folder, self.versions(self.folder.name)))
        return before[-1].round + 1 if before else 1

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    @property
    def has_begun(self) -> bool:
        """A stage that failed before its first step has nothing that another could be mixed with."""
        metrics = self.folder / "metrics.jsonl"
        logged = metrics.exists() and metrics.stat().st_size > 0
        return self.finished or logged or any((self.folder / name).exists() for name in CHECKPOINTS)

    @property
    def seconds(self) -> float:
        """The summary's time is that of the last attempt alone, and the steps' leaves out all around them."""
        steps = sum(row["seconds"] for log in ("metrics.jsonl", "checks.jsonl") for row in self.rows(log))
        return max(steps, self.summary()["seconds"] if self.finished else 0)

    @property
    def template_date(self) -> str | None:
        """The date that its chat templates print, once it has begun."""
        if not (self.kind and self.has_begun):
            return None
        began = date.fromtimestamp((self.folder / "settings.json").stat().st_mtime)
        return self.settings()["config"].get("template_date") or began.isoformat()

    def begun_with(self) -> dict[str, Any]:
        """Its settings, once there is work that depends on them."""
        return self.settings() if self.kind and self.has_begun else {}

    def settings(self) -> dict[str, Any]:
        settings = self.parsed("settings.json")
        check_format(settings, FORMAT, self.folder)
        if settings.get("format") == 2 and (config := settings.get("config")):  # with the values that it really had
            settings["config"] = {"chat_template_kwargs": None, "template_date": None} | config
            if config.get("lora"):
                config["lora"].setdefault("experts", False)
        return settings

    def summary(self) -> dict[str, Any]:
        return self.parsed("summary.json")

    def rows(self, file: str) -> list[dict[str, Any]]:
        """A log's whole lines: the last may still be being written."""
        path = self.folder / file
        return [self.parsed(file, line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def trained_on(self) -> set[int]:
        """The keys of the prompts that shaped a finished stage's model."""
        return set(np.load(self.folder / "trained_on.npy").tolist())

    def parsed(self, file: str, text: bytes | None = None) -> Any:
        try:
            return json.loads((self.folder / file).read_bytes() if text is None else text)
        except ValueError as error:
            raise UserError(f"{self.folder / file} is damaged: {error}") from error


def check_replaceable(path: Path) -> None:
    """A report or a comparison of methods may take the place only of another."""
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
    found = (StageFolder(folder) for kind in STAGES for folder in folders_of(run, kind))
    return {stage.folder.name: stage for stage in found if stage.kind}


def stored_methods(run: Path) -> dict[str, Any] | None:
    """The run's comparison of its methods, unless a stage has changed since."""
    if not (run / METHODS).is_file():
        return None
    methods = StageFolder(run).parsed(METHODS)
    check_format(methods, METHODS_FORMAT, run / METHODS)
    return methods if methods["stages"] == stamps(run) else None


def stamps(run: Path) -> dict[str, float | None]:
    """What tells each of the run's stages from one that takes its place: no two take quite the same time."""
    return {name: stage.summary()["seconds"] if stage.finished else None for name, stage in stages_in(run).items()}


def stages_behind(model: str | os.PathLike) -> dict[str, StageFolder]:
    """The finished stages of a model's run up to its own, which is last; none for a model from elsewhere."""
    own = StageFolder(Path(model).parent)
    if not (Path(model).is_absolute() and Path(model) == own.model and own.finished and own.kind):
        return {}
    # Beside a stage that was set aside stood the first of each kind that had not been set aside before it.
    age = int(own.folder.parent.name) if own.folder.parent != own.run else math.inf
    earlier = {
        kind: next(
            each for each in own.versions(kind) if each.folder.parent == own.run or int(each.folder.parent.name) >= age
        )
        for kind in STAGES[: STAGES.index(own.kind)]
    }
    return {each: stage for each, stage in earlier.items() if stage.finished and stage.kind == each} | {own.kind: own}
