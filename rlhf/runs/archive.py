"""Setting stages aside, whole and loadable, so that they can be run again.

What is to move is written down first. So a command that is stopped at any point finishes the move when it is repeated,
and then goes on with the new stages instead of setting those aside too.
"""

from collections.abc import Collection
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from rlhf.console import say
from rlhf.runs.writer import Stage
from rlhf.errors import UserError
from rlhf.jsonvalues import write_json
from rlhf.models.folders import base_of
from rlhf.models.saving import point_at_base
from rlhf.runs.folder import EARLIER, METHODS, REPORT, StageFolder

UNDER_WAY = ".redo.json"


def under_way(output: Path) -> dict[str, Any]:
    """The `command` that last set stages aside, and the folder `aside` that it used, unless it has ended."""
    return StageFolder(output).parsed(UNDER_WAY) if (output / UNDER_WAY).is_file() else {}


def set_aside(output: Path, stages: Collection[Stage], still_needed: Collection[str], command: str) -> None:
    """Move the stages' folders to OUTPUT/earlier/N. `still_needed` are models that the coming run starts from."""
    output, stages = output.resolve(), [stage for stage in stages if stage.folder.exists()]
    aside = next(path for n in count(1) if not (path := output / EARLIER / str(n)).exists())

    def moved(path: Path) -> Path:
        for stage in stages:
            if path.is_relative_to(folder := stage.folder.resolve()):
                return aside / stage.folder.name / path.relative_to(folder)
        return path

    for name in still_needed:
        if moved(Path(name)) != Path(name):
            raise UserError(f"--from would move {name}, which the recipe uses. Copy that folder and name the copy.")
    with ExitStack() as idle:
        for stage in stages:
            stage.check_owned()
            idle.enter_context(stage.locked())
    # An adapter on a fully tuned stage would otherwise load on the weights that take that stage's place.
    adapters = [path.parent.resolve() for path in output.glob("**/model/adapter_config.json")]
    pairs = [(moved(adapter), moved(Path(base_of(str(adapter))))) for adapter in adapters]
    bases = [
        [str(adapter), str(base)]
        for adapter, base in pairs
        if adapter.is_relative_to(aside.parent) and base.is_absolute()
    ]
    names = [stage.folder.name for stage in stages] + [REPORT, METHODS] * bool(stages)
    output.mkdir(parents=True, exist_ok=True)
    write_json(output / UNDER_WAY, {"command": command, "aside": aside.name, "to_move": names, "bases": bases})
    finish_moving(output)


def finish_moving(output: Path) -> None:
    if not (plan := under_way(output)).get("to_move"):
        return
    (aside := output / EARLIER / plan["aside"]).mkdir(parents=True, exist_ok=True)
    for name in plan["to_move"]:
        if (output / name).exists() and not (aside / name).exists():
            (output / name).rename(aside / name)
            if (aside / name).is_dir():
                say(f"{name}: the earlier run is now in {aside / name}.")
    for adapter, base in plan["bases"]:
        point_at_base(Path(adapter), Path(base))
    write_json(output / UNDER_WAY, plan | {"to_move": []})
