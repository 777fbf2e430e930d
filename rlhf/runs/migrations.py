"""The versions of the stored formats, and how older ones are read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

SETTINGS_FORMAT, CHECKPOINT_FORMAT, METHODS_FORMAT = 4, 2, 1

# Settings that a stage before format 4 did not store, with the values that it in effect had.
ADDED: dict[str, dict[str, Any]] = {
    "sft": {"eval_every": 0},
    "reward": {"eval_every": 0, "synthetic_negatives": 0},
    "dpo": {"eval_every": 0, "length_normalized": False, "guard": None, "eval_max_new_tokens": None},
    "ppo": {"normalize_rewards": False, "kl_per_iteration": 0, "eval_max_new_tokens": None},
}
# Defaults that were different before format 4.
CHANGED: dict[str, dict[str, Any]] = {
    "dpo": {"temperature": 1.0},
    "ppo": {"temperature": 1.0, "gae_lambda": 0.95, "kl.coefficient": 0.05, "guard.max_unfinished": 0.4},
}


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("format") in (2, 3) and (config := settings.get("config")):
        added = {"chat_template_kwargs": None, "template_date": None} | ADDED.get(str(settings.get("stage")), {})
        settings["config"] = added | config
        if config.get("learning_rate", 0) is None:
            settings["config"]["learning_rate"] = 3e-4 if config.get("lora") else 1e-5
        if config.get("lora"):
            config["lora"].setdefault("experts", False)
    return settings


def stored_defaults(config: Any, stored: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """The settings that `config` leaves at today's default, and in which a stage from before format 4 keeps its own."""
    if stored.get("format") not in (2, 3) or stored["stage"] != stage:
        return {}
    old = ADDED[stage] | CHANGED.get(stage, {}) | {"learning_rate": stored["config"]["learning_rate"]}
    return _still_default(config, type(config)(), stored["config"], old)


def _still_default(config: Any, defaults: Any, stored: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in old.items():
        name, _, inner = key.partition(".")
        given, default = getattr(config, name), getattr(defaults, name)
        if inner and given and stored[name]:
            kept[name] = replace(given, **_still_default(given, default, stored[name], {inner: value}))
        elif not inner and given == default and stored[name] == value:
            kept[name] = value
    return kept


def name_tensors[T](tensors: dict[str, T], parameter_names: list[str], guard_prefix: str) -> dict[str, T]:
    """A format 1 checkpoint has each weight's index among those that train, where later ones have its name."""

    def renamed(key: str) -> str:
        index, _, rest = key.removeprefix(guard_prefix).partition(".")
        if not index.isdecimal() or int(index) >= len(parameter_names):
            return key
        name = parameter_names[int(index)]
        return guard_prefix + name.partition(".")[2] if key.startswith(guard_prefix) else f"{name}.{rest}"

    return {renamed(key): tensor for key, tensor in tensors.items()}


def roles_and_text(row: dict[str, Any]) -> dict[str, Any]:
    """All that a format 2 stage knew of a row. The data's digest is of this, so that its data is still recognised."""
    plain = {key: value for key, value in row.items() if key != "tools"}
    for key in ("prompt", "messages"):
        if isinstance(row.get(key), list):
            plain[key] = [{"role": turn["role"], "content": turn["content"].strip()} for turn in row[key]]
    if "replies" in row and isinstance(row["prompt"], list):
        plain["replies"] = [
            {"text": reply["text"].strip()} | ({"model": reply["model"]} if "model" in reply else {})
            for reply in row["replies"]
        ]
    return plain
