"""A recipe: one YAML file for a whole run, with overrides from the command line. No torch is needed to read one."""

import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_parsing_settings

from rlhf.config import KL, LoRA, PPOConfig, Reward, RewardConfig, SFTConfig, SharedConfig, Split, StageConfig
from rlhf.data.source import DataSource, relative_to
from rlhf.errors import UserError

CONFIGS: dict[str, type[StageConfig]] = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig}
RUN_WIDE = ("system", "split", "chat")  # no stage may have its own
OWN_REWARD = "reward"
MAX_BYTES = 1 << 20

_INSTALLED = Path(__file__).parent / "bundled"
BUNDLED = (_INSTALLED if _INSTALLED.is_dir() else Path(__file__).parent.parent) / "recipes"

Source = str | list[str] | DataSource | None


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
    add("--quantize", type=str | None, help="Only null: quantised training is not available.")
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
    add("--ppo.judge", type=str | Reward | None, help="A second opinion for the verdict, never trained against.")
    return parser


def find_recipe(name: str) -> Path:
    for path in (Path(name).expanduser(), BUNDLED / f"{name}.yaml", Path(name, "recipe.yaml")):
        if path.is_file():
            return path
    bundled = ", ".join(sorted(path.stem for path in BUNDLED.glob("*.yaml")))
    raise UserError(f"there is no recipe {name}. Give a YAML file (`rlhf init DIR` writes one) or one of: {bundled}.")


def load_recipe(name: str, overrides: list[str] | None = None) -> Recipe:
    """Paths in the file are relative to it, and those in `overrides` to the working folder."""
    path, overrides = find_recipe(name), overrides or []
    parser = add_recipe_arguments(ArgumentParser(exit_on_error=False))
    text, absent = _read(path)
    try:
        given = _anchored(parser.parse_string(text, path, defaults=False), path.parent)
        stages = {stage for stage in CONFIGS if stage in given and stage not in absent}
        if any(word.partition("=")[0] == "--ppo.rewards" for word in overrides):
            given.pop("ppo.rewards")  # or the new list would be merged into the old, term by term
        given = _anchored(parser.parse_args(overrides, given, defaults=False), Path())
    except ArgumentError as error:
        raise UserError(f"{path}: {error}\nThe keys are listed by `rlhf run --help`.") from error
    settings = given.as_dict()
    try:
        return _recipe(settings, [stage for stage in CONFIGS if stage in stages or settings.get(stage)], path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _read(path: Path) -> tuple[str, set[str]]:
    """The text, with {} for each stage that has no keys; and the stages that say null, which are left out."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is no recipe.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        root = yaml.compose(text, yaml.SafeLoader)
    except (UnicodeDecodeError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold keys such as `model:`; `rlhf init DIR` writes an example.")
    for node in (root, *(value for _, value in root.value if isinstance(value, yaml.MappingNode))):
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UserError(f"{path}:{key.start_mark.line + 1}: `{key.value}` is set twice.")
            seen.add(str(key.value))
    absent = set()
    for key, value in reversed(root.value):
        if str(key.value) in CONFIGS and value.tag.endswith(":null"):
            text = f"{text[: value.start_mark.index]} {{}}{text[value.end_mark.index :]}"
            absent |= {key.value} if value.value else set()
    return text, absent


def _anchored(given: Namespace, folder: Path) -> Namespace:
    """Make every path absolute, and every `data` a mapping, to which an override can then add a key."""

    def place(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    def model(name: str) -> str:
        return place(name) if name.startswith((".", "~")) or os.path.isdir(place(name)) else name

    if given.get("output"):
        given["output"] = place(given["output"])
    for key in ("model", "reward.model", "ppo.init", "ppo.reference"):
        if given.get(key):
            given[key] = model(given[key])
    for key in (f"{stage}.{name}" for stage in CONFIGS for name in ("data", "eval_data")):
        if value := given.get(key):
            source = DataSource(value) if isinstance(value, str | list) else DataSource(**value.as_dict())
            given[key] = Namespace(**asdict(relative_to(source, os.path.abspath(folder))))
    if isinstance(given.get("ppo.judge"), str):
        given["ppo.judge"] = Namespace(model=given["ppo.judge"])
    for term in filter(None, [*(given.get("ppo.rewards") or []), given.get("ppo.judge")]):
        if term.get("model") not in (None, OWN_REWARD):
            term["model"] = model(term["model"])
        file, _, function = (term.get("function") or "").rpartition(":")
        if file.endswith(".py"):
            term["function"] = f"{place(file)}:{function}"
    return given


def _recipe(settings: dict[str, Any], stages: list[str], path: Path) -> Recipe:
    if not settings.get("model"):
        raise UserError("`model` is not set; give a Hub name or a folder.")
    if settings.get("quantize"):
        raise UserError("quantised training is not available; remove `quantize`.")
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
    if (ppo := sections.get("ppo")) and "reward" not in sections:
        if any(term and term.model == OWN_REWARD for term in (*ppo.rewards, ppo.judge)):
            raise UserError("PPO has no reward model to use; add a `reward` stage, or set `ppo.rewards`.")
    return Recipe(settings["model"], Path(settings.get("output") or f"runs/{path.stem}").absolute(), sections)


def _section(stage: str, shared: dict[str, Any], own: dict[str, Any]) -> Section:
    config = {each.name: own[each.name] for each in fields(CONFIGS[stage]) if each.name in own}
    if config.get("lora") and shared.get("lora"):
        config["lora"] = shared["lora"] | config["lora"]
    return Section(
        _config(CONFIGS[stage], shared | config),
        data=DataSource(**own["data"]) if own.get("data") else None,
        eval_data=DataSource(**own["eval_data"]) if own.get("eval_data") else None,
        model=own.get("model") or own.get("init"),
        reference=own.get("reference"),
        rewards=[Reward(**term) for term in own.get("rewards") or [{"model": OWN_REWARD}]],
        judge=Reward(**own["judge"]) if own.get("judge") else None,
    )


def _config(kind: type, settings: dict[str, Any]) -> Any:
    nested = {"lora": LoRA, "split": Split, "kl": KL}
    return kind(**{k: nested[k](**v) if k in nested and v is not None else v for k, v in settings.items()})
