"""The versions of the stored formats, and how older ones are read."""

from typing import Any

SETTINGS_FORMAT, CHECKPOINT_FORMAT, METHODS_FORMAT = 3, 2, 1


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Give a format 2 stage the settings that were added later, with the values that it in effect had."""
    if settings.get("format") == 2 and (config := settings.get("config")):
        settings["config"] = {"chat_template_kwargs": None, "template_date": None} | config
        if config.get("lora"):
            config["lora"].setdefault("experts", False)
    return settings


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
