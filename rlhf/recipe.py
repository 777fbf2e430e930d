"""A recipe: one YAML file for a whole run, with overrides from the command line. No torch is needed to read one."""

import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from rlhf.config import KL, Guard, LoRA, PPOConfig, Reward, RewardConfig, SFTConfig, SharedConfig, Split, StageConfig
from rlhf.data.source import DataSource, is_hub_name, source_from
from rlhf.errors import UserError

CONFIGS: dict[str, type[StageConfig]] = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig}
RUN_WIDE = ("system", "split", "chat", "quantize")  # no stage may have its own
OWN_REWARD = "reward"
SEE_HELP = "The keys are listed by `rlhf run --help`."
MAX_BYTES = 1 << 20
# A bare `guard:` is what commenting its keys out leaves, and must not turn it off.
SWITCH = dict.fromkeys(["", "true", "on", "yes"], "{}") | dict.fromkeys(["false", "off", "no"], "null")

_INSTALLED = Path(__file__).parent / "bundled"
BUNDLED = (_INSTALLED if _INSTALLED.is_dir() else Path(__file__).parent.parent) / "recipes"


@dataclass(frozen=True)
class DataKeys(DataSource):
    """Some of a data source's keys: an override may set one without repeating the path."""

    path: str | list[str] = ""


Source = str | list[str] | DataKeys | None


@dataclass(frozen=True)
class Section:
    """One stage of a recipe."""

    config: Any
    data: DataSource | None = None
    eval_data: DataSource | None = None
    model: str | None = None  # the reward model's backbone, or the policy's start
    reference: str | None = None
    rewards: list[Reward] = field(default_factory=list)
    judge: Reward | None = None

    @property
    def uses_own_reward(self) -> bool:
        return any(term and term.model == OWN_REWARD for term in (*self.rewards, self.judge))


@dataclass(frozen=True)
class Recipe:
    model: str
    output: Path
    stages: dict[str, Section]  # in the order that they run


def add_recipe_arguments(parser: ArgumentParser) -> ArgumentParser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    add = parser.add_argument
    add("--model", type=str, help="The model to start from: a Hub name or a folder.")
    add("--output", type=str, help="The run's folder. Default: runs/<the recipe's name> in the working folder.")
    parser.add_class_arguments(SharedConfig)
    for name, config in CONFIGS.items():
        parser.add_class_arguments(config, name, skip=set(RUN_WIDE))
        default = " Default: the earlier stages' prompts." if name == "ppo" else ""
        add(f"--{name}.data", type=Source, help=f"A file, a list of files or a Hub data set.{default}")
        add(f"--{name}.eval_data", type=Source, help="What the stage is judged on. Default: the run's test split.")
    add("--reward.model", type=str | None, help="Another backbone. Default: the SFT model.")
    add("--ppo.init", type=str | None, help="Where the policy starts. Default: the SFT model.")
    add("--ppo.reference", type=str | None, help="What the KL is measured from. Default: the SFT model.")
    add("--ppo.rewards", type=list[Reward] | None, help="Terms to add up. Default: this run's reward model.")
    add(
        "--ppo.judge",
        type=str | Reward | None,
        help="A second opinion for the guard and the verdict, never trained against.",
    )
    return parser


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
        typed = parser.parse_args(_spelled_out(overrides or []), defaults=False).as_dict()
    except ArgumentError as error:
        raise UserError(f"{error}\n{SEE_HELP}") from error
    settings = _overridden(written, _anchored(typed, Path()))
    try:
        return _recipe(settings, [stage for stage in CONFIGS if stage in settings], path)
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
    return {key: value for key, value in written.items() if key not in absent}


def _spelled_out(overrides: list[str]) -> list[str]:
    """`--sft.data FILE` as `--sft.data.path FILE`, which a later `--sft.data.prompt` adds to and does not replace."""
    words = [part for word in overrides for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for word in words:
        if re.fullmatch(r"--[\w.]+\+", word):
            raise UserError(f"{word} cannot add to a recipe's list; give the whole list with {word[:-1]}.")
    for at, word in enumerate(words[:-1]):
        if word == "--ppo.guard":
            words[at + 1] = SWITCH.get(words[at + 1].lower(), words[at + 1])
        elif word.endswith(("--trackers", ".trackers")) and not words[at + 1].startswith("["):
            words[at + 1] = f"[{words[at + 1]}]"
    return [
        f"{word}.path" if re.fullmatch(r"--\w+\.(eval_)?data", word) and not re.match(r"\{|null$", value) else word
        for word, value in zip(words, [*words[1:], ""], strict=False)
    ]


def _overridden(old: Any, new: Any) -> Any:
    """Mappings merge key by key, except that new data or a new judge keeps nothing of the old."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or "path" in new:
        return new
    judged = {"judge": new["judge"]} if {"model", "function"} & set(new.get("judge") or ()) else {}
    return old | {key: _overridden(old.get(key), value) for key, value in new.items()} | judged


def _read(path: Path) -> tuple[str, set[str]]:
    """The text, with {} for each stage or guard that has no keys; and the stages that say null, which are left out."""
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
        if name in CONFIGS and value.tag.endswith(":null"):
            meant = "{}"
            absent |= {name} if word else set()
        elif name == "guard" and word is not None:
            meant = SWITCH.get(word)
        elif name == "trackers" and word is not None:
            meant = "[]" if value.tag.endswith(":null") else f"[{word}]"
        if meant:
            text = f"{text[: value.start_mark.index]} {meant}{text[value.end_mark.index :]}"
    return text, absent


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings with every path made absolute, and the short forms of data and a judge written out."""

    def place(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    def anchor(key: str, value: Any) -> Any:
        match key, value:
            case "data" | "eval_data", str() | list():
                return anchor(key, {"path": value})
            case "judge", str():
                return anchor(key, {"model": value})
            case "path" | "rewards", list():
                return [anchor(key, item) for item in value]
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

    return anchor("", settings)


def _recipe(settings: dict[str, Any], stages: list[str], path: Path) -> Recipe:
    if not settings.get("model"):
        raise UserError("`model` is not set; give a Hub name or a folder.")
    if not stages:
        raise UserError("there is no stage to run; add `sft`, `reward` or `ppo`.")
    shared = {each.name: settings[each.name] for each in fields(SharedConfig) if each.name in settings}
    _config(SharedConfig, shared)
    sections = {}
    for stage in stages:
        try:
            sections[stage] = _section(stage, shared, settings.get(stage, {}))
        except UserError as error:
            raise UserError(f"in `{stage}`, {error}") from error
        if sections[stage].data is None and (stage != "ppo" or stages == ["ppo"]):
            raise UserError(f"`{stage}.data` is not set; give a file or a Hub data set.")
    if "ppo" in sections and sections["ppo"].uses_own_reward and "reward" not in sections:
        raise UserError("PPO has no reward model to use; add a `reward` stage, or set `ppo.rewards`.")
    return Recipe(settings["model"], Path(settings.get("output") or f"runs/{path.stem}").absolute(), sections)


def _section(stage: str, shared: dict[str, Any], own: dict[str, Any]) -> Section:
    if not isinstance(own, dict):
        raise UserError(f"keys are expected, such as {{data: FILE}}, and not {own!r}.")
    if own.get("rewards") == []:
        raise UserError("rewards is empty; remove it to use this run's reward model.")
    config = {each.name: own[each.name] for each in fields(CONFIGS[stage]) if each.name in own}
    if isinstance(config.get("lora"), dict) and isinstance(shared.get("lora"), dict):
        config["lora"] = shared["lora"] | config["lora"]
    return Section(
        _config(CONFIGS[stage], shared | config),
        data=source_from(own["data"]) if own.get("data") else None,
        eval_data=source_from(own["eval_data"]) if own.get("eval_data") else None,
        model=own.get("model") or own.get("init"),
        reference=own.get("reference"),
        rewards=[Reward(**term) for term in own.get("rewards") or [{"model": OWN_REWARD}]],
        judge=Reward(**own["judge"]) if own.get("judge") else None,
    )


def _config(kind: type, settings: dict[str, Any]) -> Any:
    nested = {"lora": LoRA, "split": Split, "kl": KL, "guard": Guard}
    return kind(**{k: nested[k](**v) if k in nested and isinstance(v, dict) else v for k, v in settings.items()})
