"""Tracking the prompts that a model and its ancestors were trained on, so that none is ever counted as held out."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlhf.data.splits import SeenPrompts
from rlhf.models.folders import base_of, find_file, identity, read_metadata
from rlhf.runs.folder import StageFolder, stages_behind

TRAINED_ON = "trained_on.npz"
ARRAYS = ("prefixes", "openings")  # the fields of `SeenPrompts`


def save_seen(seen: SeenPrompts, folder: Path) -> None:
    arrays: dict = {name: np.array(sorted(getattr(seen, name)), np.uint64) for name in ARRAYS}
    np.savez(folder / TRAINED_ON, **arrays)


def is_recorded(model: str) -> bool:
    return bool(find_file(model, TRAINED_ON) or stages_behind(model))


def seen_by(*models: str) -> SeenPrompts:
    """The prompts that these models were trained on. Nothing is known about a model that was trained elsewhere."""
    seen = SeenPrompts()
    for model in dict.fromkeys(models):
        if read_metadata(model) and (path := find_file(model, TRAINED_ON)):
            with np.load(path) as stored:
                seen |= SeenPrompts(*(frozenset(stored[name].tolist()) for name in ARRAYS))
        elif stages := list(stages_behind(model).values()):  # in settings format 2, a stage lists only its own
            seen |= SeenPrompts(openings=frozenset(key for stage in stages for key in stage.trained_on()))
            seen |= seen_by(*(start for stage in stages for start in _initial_models_in_other_runs(stage)))
        elif base_of(model) != model:
            seen |= seen_by(base_of(model))
    return seen


def _initial_models_in_other_runs(stage: StageFolder) -> Iterator[str]:
    """A format 2 stage records its initial model only as a digest, so search the sibling runs for that model."""
    start = stage.settings()["inputs"]["model"]
    return (str(other.model) for other in stage.in_neighbouring_runs() if identity(str(other.model)) == start)
