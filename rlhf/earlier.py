"""Setting stages aside, whole and loadable, so that they can be run again."""

from collections.abc import Collection
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from rlhf.console import say
from rlhf.engine.stage import Stage
from rlhf.errors import UserError
from rlhf.models.folders import base_of
from rlhf.models.saving import point_at_base
from rlhf.stored import METHODS, REPORT


def set_aside(output: Path, stages: Collection[Stage], still_needed: Collection[str]) -> None:
    """Move the stages' folders to OUTPUT/earlier/N. `still_needed` are models that the coming run starts from."""
    stages = [stage for stage in stages if stage.folder.exists()]
    aside = next(path for n in count(1) if not (path := output.resolve() / "earlier" / str(n)).exists())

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
            idle.enter_context(stage.locked())
    adapters = [path.parent.resolve() for path in output.glob("**/model/adapter_config.json")]
    bases = [(moved(adapter), moved(Path(base_of(str(adapter))))) for adapter in adapters]
    for stage in stages:
        aside.mkdir(parents=True, exist_ok=True)
        stage.folder.rename(aside / stage.folder.name)
        say(f"{stage.folder.name}: the earlier run is now in {aside / stage.folder.name}.")
    for name in (REPORT, METHODS):
        if stages and (output / name).exists():
            (output / name).rename(aside / name)
    # An adapter on a fully tuned stage would otherwise load on the weights that take that stage's place.
    for adapter, base in bases:
        if adapter.is_relative_to(aside.parent) and base.is_relative_to(output.resolve()):
            point_at_base(adapter, base)


def latest_aside(stage: Path) -> Path | None:
    found = (path for path in stage.parent.glob(f"earlier/*/{stage.name}") if path.parent.name.isdigit())
    return max(found, key=lambda path: int(path.parent.name), default=None)
