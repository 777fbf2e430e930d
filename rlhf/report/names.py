"""What the three models in a verdict are called: in plain words, and in files of votes."""

import re
from pathlib import Path
from typing import NamedTuple

from rlhf.report.stages import StageView
from rlhf.runs.folder import StageFolder, read_stored, stages_behind

FOLDER_DIGEST = "[0-9a-f]{16}"


class Model(NamedTuple):
    words: str  # such as "the untouched model"
    names: tuple[str, ...]  # its short names, the best first; none if the run does not record one

    def is_called(self, name: str) -> bool:
        return _without_commit(name) in self.names


def models_of(policy: StageView) -> dict[str, Model]:
    """The "policy", its "reference", and the "start" unless that is the reference."""
    stored = {role: _without_commit(name) for role, name in getattr(policy.result, "models", {}).items()}
    start, reference = stored.get("start") or base_name(policy.folder), stored.get("reference")
    models = {"policy": Model("the final model", (policy.folder.short_name,))}
    if sft := _own_sft(policy, reference):  # under both its names, if the run's folder has been renamed
        models["reference"] = Model("the fine-tuned model", _distinct(sft.short_name, reference))
    elif start and start in (reference, policy.inputs.get("reference")):
        return models | {"reference": Model("the untouched model", (start,))}
    else:
        models["reference"] = Model("the reference model", _distinct(reference))
    return models | {"start": Model("the untouched model", _distinct(start))}


def base_name(stage: StageFolder) -> str | None:
    """The short name of the model under a stage's adapter, or else of the Hub model that its run began with."""
    first = next(iter(stages_behind(stage.model).values()), stage)
    if (adapter := first.model / "adapter_config.json").is_file():
        base = read_stored(adapter).get("base_model_name_or_path") or ""
        return StageFolder.holding(Path(base)).short_name if Path(base).is_absolute() else base or None
    model = first.settings()["inputs"]["model"]
    return None if re.fullmatch(FOLDER_DIGEST, model) else model


def _own_sft(policy: StageView, reference: str | None) -> StageFolder | None:
    """The run's SFT stage, if that is the policy's reference."""
    sft = stages_behind(policy.folder.model).get("sft")
    if sft is None or policy.inputs.get("reference") != policy.inputs["model"]:
        return None
    return sft if reference is None or Path(reference).name == Path(sft.short_name).name else None


def _without_commit(name: str) -> str:
    return re.sub("@[0-9a-f]{40}$", "", name)


def _distinct(*names: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))
