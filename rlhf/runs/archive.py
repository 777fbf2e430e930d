"""Moving stages to RUN/earlier/N, where they still load, so that they can be run again.

The plan is written down before anything moves. A command that is killed at any point thus finishes the move when it is
repeated, and then resumes the new stages instead of archiving those too.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rlhf.console import say
from rlhf.errors import UserError
from rlhf.jsonvalues import write_json
from rlhf.runs.folder import ARCHIVE, METHODS, REPORT, folders_of, read_stored
from rlhf.runs.writer import StageWriter

PLAN = ".redo.json"


@dataclass(frozen=True)
class Archive:
    """An adapter on a fully tuned stage must follow that stage's move, or it would load on its replacement."""

    run: Path
    base_of: Callable[[str], str]  # an adapter's base model
    set_base: Callable[[Path, Path], None]

    def folder_for(self, command: str | None) -> Path | None:
        """Where this command has archived stages, if it has begun and not ended."""
        plan = self._plan()
        return self.run / ARCHIVE / plan["aside"] if plan and plan["command"] == command else None

    def add(self, kinds: Collection[str], still_needed: Collection[str], command: str) -> None:
        """Archive these kinds of stage. `still_needed` are the models that the coming run starts from."""
        run = self.run.resolve()
        stages = [StageWriter(kind, folder) for kind in kinds for folder in folders_of(run, kind) if folder.exists()]
        target = next(path for n in count(1) if not (path := run / ARCHIVE / str(n)).exists())

        def moved(path: Path) -> Path:
            for stage in stages:
                if path.is_relative_to(folder := stage.folder.resolve()):
                    return target / stage.folder.name / path.relative_to(folder)
            return path

        for name in still_needed:
            if moved(Path(name)) != Path(name):
                raise UserError(f"--from would move {name}, which the recipe uses. Copy that folder and name the copy.")
        with ExitStack() as locks:  # to find out that no other command is using them
            for stage in stages:
                stage.check_owned()
                locks.enter_context(stage.locked())
        adapters = [path.parent.resolve() for path in run.glob("**/model/adapter_config.json")]
        pairs = [(moved(adapter), moved(Path(self.base_of(str(adapter))))) for adapter in adapters]
        bases = [[str(a), str(base)] for a, base in pairs if a.is_relative_to(target.parent) and base.is_absolute()]
        names = [stage.folder.name for stage in stages] + [REPORT, METHODS] * bool(stages)
        run.mkdir(parents=True, exist_ok=True)
        write_json(run / PLAN, {"command": command, "aside": target.name, "to_move": names, "bases": bases})
        self.finish_moving()

    def finish_moving(self) -> None:
        if not (plan := self._plan()).get("to_move"):
            return
        (target := self.run / ARCHIVE / plan["aside"]).mkdir(parents=True, exist_ok=True)
        for name in plan["to_move"]:
            if (self.run / name).exists() and not (target / name).exists():
                (self.run / name).rename(target / name)
                if (target / name).is_dir():
                    say(f"{name}: the earlier run is now in {target / name}.")
        for adapter, base in plan["bases"]:
            self.set_base(Path(adapter), Path(base))
        write_json(self.run / PLAN, plan | {"to_move": []})

    def end_command(self, stages: Collection[str]) -> None:
        """These stages have finished. The plan of a command for another stage stays."""
        if self._plan().get("command", "").rpartition(" ")[2] in stages:
            (self.run / PLAN).unlink(missing_ok=True)

    def _plan(self) -> dict[str, Any]:
        return read_stored(self.run / PLAN) if (self.run / PLAN).is_file() else {}
