"""How a run's fingerprint, its `config` and `inputs`, differs from a stored stage's, and what that allows."""

import json
from typing import Any

from rlhf.config import out_of_patience
from rlhf.runs.folder import StageFolder

# Settings that change how a stage runs, and not what it learns.
HARMLESS = (
    "save_every",
    "micro_batch_tokens",
    "activation_checkpointing",
    "require_useful_reward",
    "trackers",
    "eval_max_new_tokens",
    "cuda_graphs",
    "template_date",  # it is among the inputs if a template prints it
)


def length_key(config: dict[str, Any]) -> str:
    """The setting that an extension raises."""
    return "iterations" if "iterations" in config else "epochs"


def changes(stored: dict[str, Any], fingerprint: dict[str, Any], free: str = "") -> list[str]:
    """An input that the stored stage did not record cannot be compared. Every setting can: see `migrations`."""
    then, inputs = stored["config"], stored["inputs"]
    settings = [
        f"{key} was {json.dumps(then.get(key))} and is now {json.dumps(now)}"
        for key, now in fingerprint["config"].items()
        if key not in (*HARMLESS, free) and then.get(key) != now
    ]
    return settings + [
        f"the {key} changed" for key, now in fingerprint["inputs"].items() if inputs.get(key, now) != now
    ]


def why_not_extended(name: str, source: StageFolder, fingerprint: dict[str, Any]) -> str | None:
    if source.kind != name or not source.finished:
        return f"it is not a finished {name} stage"
    stored, length = source.settings(), length_key(fingerprint["config"])
    if others := changes(stored, fingerprint, free=length):
        return f"only {length} may change, and {'; '.join(others)}"
    if fingerprint["config"][length] <= stored["config"][length]:
        return f"raise {name}.{length} above {stored['config'][length]}"
    if not source.checkpoints.newest.exists():
        return "it has no checkpoint; start a new run from its model"
    guard, limits = source.summary().get("guard") or {}, stored["config"].get("guard")
    stopped = guard and out_of_patience(guard["iterations"], guard["ill_since"], limits["patience"])
    return "the guard's patience has run out" if stopped else None
