"""What a recipe asks for, checked, with each stage's settings resolved."""

from dataclasses import dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import Any

from rlhf import config as configs
from rlhf.config import KL, Guard, LoRA, SharedConfig, Split
from rlhf.data.source import DataSource, source_from
from rlhf.errors import UserError
from rlhf.evaluation.config import MethodsConfig
from rlhf.rewards.config import Reward
from rlhf.runs.folder import StageFolder
from rlhf.stages import POLICIES, STAGES

CONFIGS = {stage: getattr(configs, f"{kind.prefix}Config") for stage, kind in STAGES.items()}
RUN_WIDE = ("system", "chat_template_kwargs", "template_date", "split", "chat", "quantize")  # no stage may have its own
OWN_REWARD, COMPARE = "reward", "compare"
MAX_MEMBERS = 32


@dataclass(frozen=True)
class Section:
    """One stage of a recipe, or its comparison of methods."""

    kind: str
    config: Any
    data: DataSource | None = None
    eval_data: DataSource | None = None
    model: str | None = None  # the reward model's backbone, or the policy's start
    reference: str | None = None
    rewards: list[Reward] = field(default_factory=list)
    judge: Reward | None = None
    pretrain_data: DataSource | None = None

    @property
    def scorers(self) -> list[str]:
        """The models of its rewards and its judge."""
        return [name for spec in (*self.rewards, self.judge) if spec for name in spec.models]


@dataclass(frozen=True)
class Recipe:
    model: str
    output: Path
    stages: dict[str, Section]  # by their folders' names, in the order that they run
    compare: Section | None = None

    def named(self, kind: str) -> list[str]:
        """An ensemble is several stages of one kind."""
        return [name for name, section in self.stages.items() if section.kind == kind]

    def folder_of(self, model: str) -> str:
        """Where a reward model is, if it is this run's own; else its name."""
        return str(StageFolder(self.output / model).model) if model in self.named("reward") else model

    @property
    def tuned(self) -> str:
        """What the stages after SFT start from."""
        return str(StageFolder(self.output / "sft").model) if "sft" in self.stages else self.model

    def start_of(self, stage: str) -> str:
        return self.stages[stage].model or (self.model if stage == "sft" else self.tuned)

    def reference_of(self, stage: str) -> str:
        return self.stages[stage].reference or self.tuned

    def dated(self) -> "Recipe":
        """With one date for every stage's chat template, however many days the run takes."""
        begun = (StageFolder(self.output / stage).template_date for stage in self.stages)
        day = next(iter(self.stages.values())).config.template_date or next(filter(None, begun), str(date.today()))
        stages = {
            name: replace(each, config=replace(each.config, template_date=day)) for name, each in self.stages.items()
        }
        return replace(self, stages=stages)

    def needs(self, stage: str) -> list[str]:
        """The stages whose models this one loads."""
        section = self.stages[stage]
        elsewhere = section.model and (section.kind == "reward" or section.reference)
        starts = ["sft"] if stage != "sft" and "sft" in self.stages and not elsewhere else []
        return starts + [name for name in self.named("reward") if name in section.scorers]


def recipe_of(settings: dict[str, Any], path: Path) -> Recipe:
    """A section that is False has been turned off."""
    if not settings.get("model"):
        raise UserError("`model` is not set; give a Hub name or a folder.")
    if not (kinds := {kind for kind in CONFIGS if settings.get(kind, False) is not False}):
        raise UserError(f"there is no stage to run; add one of {', '.join(STAGES)}.")
    shared = {each.name: settings[each.name] for each in fields(SharedConfig) if each.name in settings}
    _config(SharedConfig, shared)
    sections: dict[str, Section] = {}
    several = "dpo" in kinds and {"reward", "ppo"} & kinds
    for kind, own in _in_order(({COMPARE: {}} if several else {}) | settings):
        try:
            section = _section(kind, shared, own, [name for name in sections if name.startswith(OWN_REWARD)])
            sections |= _members(section, own.get("members", 1)) if kind == "reward" else {kind: section}
        except UserError as error:
            raise UserError(f"in `{kind}`, {error}") from error
        sections[kind] = _completed(sections[kind], sections)
    compare = sections.pop(COMPARE, None)
    return Recipe(settings["model"], Path(settings.get("output") or f"runs/{path.stem}").absolute(), sections, compare)


def _in_order(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(kind, settings[kind]) for kind in (*CONFIGS, COMPARE) if settings.get(kind, False) is not False]


def _section(kind: str, shared: dict[str, Any], own: dict[str, Any], members: list[str]) -> Section:
    """`members` are this run's reward models."""
    if not isinstance(own, dict):
        raise UserError(f"keys are expected, such as {{data: FILE}}, and not {own!r}.")
    if own.get("rewards") == []:
        raise UserError("rewards is empty; remove it to use this run's reward model.")
    config_type: Any = CONFIGS.get(kind, MethodsConfig)
    config = {each.name: own[each.name] for each in fields(config_type) if each.name in own}
    if isinstance(config.get("lora"), dict) and isinstance(shared.get("lora"), dict):
        config["lora"] = shared["lora"] | config["lora"]
    rewarded = kind == "ppo" or (kind == COMPARE and members)

    def reward(keys: dict[str, Any]) -> Reward:
        if keys.get("model") == OWN_REWARD and len(members) > 1:
            keys = keys | {"model": None, "ensemble": members}
        return Reward(**keys)

    sources = {key: source_from(own[key]) for key in ("data", "eval_data", "pretrain_data") if own.get(key)}
    return Section(
        kind,
        _config(config_type, config if kind == COMPARE else shared | config),
        model=own.get("model") or own.get("init"),
        reference=own.get("reference"),
        rewards=[reward(keys) for keys in own.get("rewards") or [{"model": OWN_REWARD}] if rewarded],
        judge=reward(own["judge"]) if own.get("judge") else None,
        **sources,  # type: ignore[arg-type]
    )


def _members(section: Section, count: int) -> dict[str, Section]:
    """Reward models that differ in their seeds."""
    if not 1 <= count <= MAX_MEMBERS:
        raise UserError(f"members must be at least 1 and at most {MAX_MEMBERS}, not {count}.")
    others = (replace(section, config=replace(section.config, seed=section.config.seed + n)) for n in range(1, count))
    return {OWN_REWARD: section} | {f"{OWN_REWARD}-{n}": each for n, each in enumerate(others, 2)}


def _completed(section: Section, earlier: dict[str, Section]) -> Section:
    """With what it takes from the earlier sections by default."""
    kind = section.kind
    if OWN_REWARD in section.scorers and OWN_REWARD not in earlier:
        way_out = "set `ppo.rewards`" if kind == "ppo" and section.rewards[0].model == OWN_REWARD else "name another"
        raise UserError(f"{kind.upper()} has no reward model to use; add a `reward` stage, or {way_out}.")
    if kind == COMPARE:
        return _comparison(section, [earlier[each] for each in reversed(POLICIES) if each in earlier])
    if kind == "dpo" and not section.data and (votes := earlier.get("reward")):
        return replace(section, data=votes.data, eval_data=section.eval_data or votes.eval_data)
    if not section.data and not (kind == "ppo" and {"sft", "reward"} & earlier.keys()):
        raise UserError(f"`{kind}.data` is not set; give a file or a Hub data set.")
    return section


def _comparison(section: Section, policies: list[Section]) -> Section:
    """PPO's rewards, judge and prompts come before DPO's."""
    if not policies:
        raise UserError("`compare` needs a `dpo` or a `ppo` stage. To compare any models, there is `rlhf compare`.")
    judge = next(filter(None, (each.judge for each in (section, *policies))), None)
    rewards = policies[0].rewards or section.rewards
    if not (judge or rewards):
        raise UserError("`compare` has nothing to judge by; set `compare.judge`, or add a `reward` stage.")
    return replace(
        section, data=section.data or policies[0].eval_data or policies[0].data, rewards=rewards, judge=judge
    )


def _config(kind: type, settings: dict[str, Any]) -> Any:
    nested = {"lora": LoRA, "split": Split, "kl": KL, "guard": Guard}
    return kind(**{k: nested[k](**v) if k in nested and isinstance(v, dict) else v for k, v in settings.items()})
