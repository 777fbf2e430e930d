"""From a YAML file and the command line's overrides to a recipe."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from rlhf.data.io.text_or_file import text_or_file
from rlhf.data.source import is_hub_name
from rlhf.errors import UserError
from rlhf.recipe.keys import add_recipe_arguments
from rlhf.recipe.sections import COMPARE, CONFIGS, OWN_REWARD, Recipe, recipe_of
from rlhf.rewards.config import Reward, spelled_out

SEE_HELP = "The keys are listed by `rlhf run --help`."
MAX_BYTES = 1 << 20
# A bare `guard:` is what commenting its keys out leaves, and must not turn it off.
SWITCH = dict.fromkeys(["", "true", "on", "yes"], "{}") | dict.fromkeys(["false", "off", "no"], "null")
NO_CRITIC = ("none", "null", "~")

_INSTALLED = Path(__file__).parents[1] / "bundled"
BUNDLED = (_INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[2]) / "recipes"


def find_recipe(name: str) -> Path:
    for path in (Path(name).expanduser(), BUNDLED / f"{name}.yaml", Path(name, "recipe.yaml")):
        if path.is_file():
            return path
    bundled = ", ".join(sorted(path.stem for path in BUNDLED.glob("*.yaml")))
    raise UserError(f"there is no recipe {name}. Give a YAML file (`rlhf init DIR` writes one) or one of: {bundled}.")


def load_recipe(name: str, overrides: list[str] | None = None) -> Recipe:
    """Paths in the file are relative to it, and those in `overrides` to the working folder."""
    path = find_recipe(name)
    parser = add_recipe_arguments(ArgumentParser(exit_on_error=False))
    written = _anchored(_parse_file(parser, path), path.parent)
    try:
        typed = parser.parse_args(_expanded(overrides or []), defaults=False).as_dict()
    except ArgumentError as error:
        raise UserError(f"{error}\n{SEE_HELP}") from error
    settings = _overridden(written, _anchored(typed, Path()))
    try:
        return recipe_of(settings, path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _parse_file(parser: ArgumentParser, path: Path) -> dict[str, Any]:
    text, absent = _read(path)
    with TemporaryDirectory() as folder:  # the parser gives line numbers only for a file
        (copy := Path(folder, "recipe.yaml")).write_text(text, encoding="utf-8")
        try:
            written = parser.parse_path(copy, defaults=False).as_dict()
        except ArgumentError as error:
            raise UserError(f"{str(error).replace(str(copy), str(path))}\n{SEE_HELP}") from error
    return written | dict.fromkeys(absent, False)


def _expanded(overrides: list[str]) -> list[str]:
    """`--sft.data FILE` as `--sft.data.path FILE`, which a later `--sft.data.prompt` adds to and does not replace."""
    words = [part for word in overrides for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for word in words:
        if re.fullmatch(r"--[\w.]+\+", word):
            raise UserError(f"{word} cannot add to a recipe's list; give the whole list with {word[:-1]}.")
    for at, word in enumerate(words[:-1]):
        if word.startswith("--") and words[at + 1][:1] != "[":
            words[at + 1] = _shorthand(word[2:].rpartition(".")[2], words[at + 1]) or words[at + 1]
    return [
        f"{word}.path"
        if re.fullmatch(r"--\w+\.(eval_|pretrain_)?data", word) and not re.match(r"\{|null$", value)
        else word
        for word, value in zip(words, [*words[1:], ""], strict=False)
    ]


def _shorthand(key: str, word: str) -> str | None:
    """What a single word stands for, in a file or after a flag, where the parser would not take it."""
    meanings = {"guard": SWITCH, "critic": dict.fromkeys(NO_CRITIC, "none"), "trackers": {word.lower(): f"[{word}]"}}
    return meanings.get(key, {}).get(word.lower())


def _overridden(old: Any, new: Any) -> Any:
    """Mappings merge key by key, except that new data or a new judge keeps nothing of the old."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or "path" in new:
        return new
    judged = {"judge": new["judge"]} if set(Reward.sources()) & set(new.get("judge") or ()) else {}
    return old | {key: _overridden(old.get(key), value) for key, value in new.items()} | judged


def _read(path: Path) -> tuple[str, set[str]]:
    """The text, with {} for each section or guard that has no keys; and the sections that are turned off."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is no recipe.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        root = yaml.compose(text, yaml.SafeLoader)
    except (UnicodeDecodeError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold keys such as `model:`; `rlhf init DIR` writes an example.")
    sections = [root, *(value for _, value in root.value if isinstance(value, yaml.MappingNode))]
    for node in sections:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UserError(f"{path}:{key.start_mark.line + 1}: `{key.value}` is set twice.")
            seen.add(str(key.value))
    absent, entries = set(), [entry for node in sections for entry in node.value]
    for key, value in sorted(entries, key=lambda entry: -entry[1].start_mark.index):
        name, word = str(key.value), value.value.lower() if isinstance(value, yaml.ScalarNode) else None
        meant = None
        if name in (*CONFIGS, COMPARE) and value.tag.endswith(":null"):
            meant = "{}"
            absent |= {name} if word else set()
        elif name == COMPARE and word in SWITCH:
            meant = "{}"
            absent |= {name} if SWITCH[word] == "null" else set()
        elif word is not None:
            meant = "[]" if name == "trackers" and value.tag.endswith(":null") else _shorthand(name, word)
        if meant:
            text = f"{text[: value.start_mark.index]} {meant}{text[value.end_mark.index :]}"
    return text, absent


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings with every path made absolute, and the short forms of data and of a scorer written out."""

    def place(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    def anchor(key: str, value: Any) -> Any:
        match key, value:
            case "data" | "eval_data" | "pretrain_data", str() | list():
                return anchor(key, {"path": value})
            case "judge" | "rewards", str():
                return anchor(key, spelled_out(value))
            case "rubric", str():
                return text_or_file(value, "rubric", folder)
            case "path" | "rewards", list():
                return [anchor(key, item) for item in value]
            case "ensemble", list():
                return [anchor("model", item) for item in value]
            case "chat_template_kwargs", _:
                return value
            case _, dict():
                return {name: anchor(name, item) for name, item in value.items()}
            case "path", str() if not is_hub_name(value, folder):
                return place(value)
            case "output" | "labeling_config" | "join", str():
                return place(value)
            case "model" | "init" | "reference", str() if value != OWN_REWARD:
                return place(value) if value.startswith((".", "~")) or os.path.isdir(place(value)) else value
            case "function", str() if (parts := value.rpartition(":"))[0].endswith(".py"):
                return f"{place(parts[0])}:{parts[2]}"
        return value

    system = {"system": text_or_file(settings["system"], "system", folder)} if settings.get("system") else {}
    return anchor("", settings) | system
