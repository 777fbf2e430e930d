"""Running a recipe: check every stage first, then train each from the earlier ones' outputs."""

import gc
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import rlhf
from rlhf.data import read as readers
from rlhf.data.splits import PrefixKeys, SeenPrompts, conversation_keys_from
from rlhf.engine.distributed import DistributedContext
from rlhf.errors import UserError
from rlhf.evaluation.methods import Methods
from rlhf.models.folders import base_of, identity, resolve
from rlhf.models.lineage import seen_by
from rlhf.models.saving import record_base_path
from rlhf.models.tokenizers import encoder_for
from rlhf.recipe.sections import OWN_REWARD, RUN_WIDE, Recipe, Section
from rlhf.report.page import write_report
from rlhf.rewards.checks import check_prompt_kind
from rlhf.rewards.config import Reward
from rlhf.runs.archive import Archive
from rlhf.runs.fingerprint import HARMLESS, changes
from rlhf.runs.folder import METHODS, REPORT, StageFolder, check_replaceable
from rlhf.runs.results.base import Result
from rlhf.runs.writer import StageWriter
from rlhf.stages import POLICIES, STAGES, later_than
from rlhf.trainers.base import RunContext, Trainer
from rlhf.trainers.datasets import row_keys


def run_recipe(
    recipe: Recipe, only: str | None = None, redo_from: str | None = None, extend: str | None = None
) -> dict[str, Result]:
    """Run every stage and compare the methods, or run `only` one kind of stage. Then write the report.

    `redo_from` first archives that stage and the later ones. So does `extend`, whose stage resumes from its end.
    """
    dist, stages = DistributedContext(), recipe.named(only) if only else list(recipe.stages)
    redone, archive = redo_from or extend, Archive(recipe.output, base_of, record_base_path)
    command = redone and f"{'--from' if redo_from else '--extend'} {redone}"
    if redone and redone not in stages:
        raise UserError(f"{command} names a stage that this command does not run: {', '.join(stages)}.")
    dist.on_main_process(lambda: _check_owned(recipe))
    dist.on_main_process(archive.finish_moving)
    recipe = dist.on_main_process(recipe.dated)
    folders = {name: StageFolder(recipe.output / name) for name in recipe.stages}
    stored = dist.on_main_process(lambda: {name: folder.settings_if_begun() for name, folder in folders.items()})

    # A repeated --from or --extend resumes its own stages, unless their settings have changed again.
    repeated = dist.on_main_process(lambda: archive.folder_for(command)) or "extends" in stored.get(extend or "", {})
    replaced = [*filter(None, [redo_from]), *later_than(redone)] if redone else []
    trainers = _checked_trainers(recipe, stages, _binding_settings(recipe, stored, replaced, bool(repeated)))
    methods = _methods(recipe, recipe.compare, trainers[stages[-1]]) if recipe.compare and not only else None
    if redone and not (repeated and dist.on_main_process(lambda: _are_unchanged(trainers, stored))):
        for stage in recipe.named(redone) if extend else []:
            trainers[stage].check_extends(trainers[stage].stage)
        dist.on_main_process(lambda: archive.add([redone, *later_than(redone)], _named_models(recipe), str(command)))

    results, archived = {}, dist.on_main_process(lambda: archive.folder_for(command))
    for stage in stages:
        source = archived / stage if archived and recipe.stages[stage].kind == extend else None
        results[stage] = trainers.pop(stage).train(source)
        gc.collect()  # the stage's models, before the next one loads its own
    with dist.exit_on_local_error():
        dist.on_main_process(lambda: _conclude(recipe, methods))
        dist.on_main_process(lambda: archive.end_command(stages))
    return results


def _binding_settings(recipe: Recipe, stored: dict[str, Any], replaced: list[str], repeated: bool) -> dict[str, Any]:
    """For each stage, the stored settings that fix its defaults, and the whole run's Hub commits."""
    kept = {name: settings for name, settings in stored.items() if recipe.stages[name].kind not in replaced}
    pinning = (stored if repeated else kept).values()
    commits = {name: commit for settings in pinning for name, commit in settings.get("commits", {}).items()}
    return {name: kept.get(name, {}) | {"commits": commits} for name in stored}


def _check_owned(recipe: Recipe) -> None:
    for name in (REPORT, METHODS):
        check_replaceable(recipe.output / name)
    for name, section in recipe.stages.items():
        StageWriter(section.kind, recipe.output / name).check_owned()


def _are_unchanged(trainers: dict[str, Trainer], stored: dict[str, Any]) -> bool:
    return not any(stored[name] and changes(stored[name], trainer.fingerprint()) for name, trainer in trainers.items())


def _named_models(recipe: Recipe) -> list[str]:
    sections = filter(None, [*recipe.stages.values(), recipe.compare])
    names = [name for section in sections for name in (section.model, section.reference, *section.scorers) if name]
    return list(map(resolve, [recipe.model, *names]))


def _conclude(recipe: Recipe, methods: Methods | None) -> None:
    try:
        if methods:
            methods.compare()
    finally:
        write_report(recipe.output)


def _checked_trainers(recipe: Recipe, stages: Sequence[str], stored: dict[str, Any]) -> dict[str, Trainer]:
    evaluated: dict[PrefixKeys, int] = {}  # the prompts of every stage's eval_data, and their conversations
    for section in filter(lambda section: section.eval_data, recipe.stages.values()):
        keys = list(map(row_keys, _rows(section, section.eval_data)))
        evaluated.update(zip(keys, conversation_keys_from(keys), strict=True))
    trainers: dict[str, Trainer] = {}
    for stage in stages:
        for needed in recipe.needs(stage):
            if needed not in stages:
                _check_finished(recipe, needed, stage, evaluated.values())
        context = RunContext(
            eval_keys={key for keys in evaluated for key in keys},
            seen=_seen_before(recipe, stage, trainers),
            stored=stored[stage],
            pending={resolve(trainer.stage.model): trainer.stand_in for trainer in trainers.values()},
            reply_limit=trainers["sft"].data.reply_limit if "sft" in trainers else _reply_limit(recipe, stage),
        )
        trainers[stage] = _trainer(recipe, stage, context)
    if {"reward", "ppo"} <= set(stages) and OWN_REWARD in recipe.stages["ppo"].scorers:
        check_prompt_kind("the reward model", trainers["reward"].chat, trainers["ppo"].chat)
    return trainers


def _trainer(recipe: Recipe, stage: str, context: RunContext) -> Trainer:
    section, start = recipe.stages[stage], recipe.start_of(stage)
    arguments: dict[str, Any] = {"output": recipe.output / stage, "eval_data": section.eval_data, "context": context}
    if stage in POLICIES:
        arguments |= {
            "start": recipe.model,
            "reference": recipe.reference_of(stage),
            "judge": section.judge and _located(recipe, section.judge),
        }
    if stage == "ppo":
        rewards = [_located(recipe, reward) for reward in section.rewards]
        arguments |= {"rewards": rewards, "pretrain_data": section.pretrain_data}
    trainer_class = getattr(rlhf, f"{STAGES[section.kind].prefix}Trainer")
    return trainer_class(start, section.data or _earlier_prompts(recipe), section.config, **arguments)


def _seen_before(recipe: Recipe, stage: str, trainers: dict[str, Trainer]) -> SeenPrompts:
    """What the models that this stage loads were trained on, or will be by this command."""
    section, own = recipe.stages[stage], recipe.needs(stage)
    named = [section.model or recipe.model, section.reference, *(name for name in section.scorers if name not in own)]
    seen = seen_by(*(resolve(name) for name in named if name))
    for name in own:
        if name in trainers:
            seen |= SeenPrompts(frozenset(trainers[name].trained_on().tolist())) | _seen_before(recipe, name, trainers)
        else:
            seen |= seen_by(resolve(recipe.output / name))
    return seen


def _check_finished(recipe: Recipe, needed: str, stage: str, evaluated: Collection[int]) -> None:
    earlier, kind = StageFolder(recipe.output / needed), recipe.stages[needed].kind
    if not earlier.finished:
        raise UserError(
            f"{stage} needs the {kind} stage, which has not finished in {earlier.folder}. "
            f"Run `rlhf {kind}` first, or `rlhf run` for every stage."
        )
    stored, now = earlier.settings(), asdict(recipe.stages[stage].config)
    for key in RUN_WIDE:
        if (before := stored["config"].get(key)) != now[key] and key not in HARMLESS:
            raise UserError(
                f"`{key}` must be the same in every stage: it was {json.dumps(before)} in {earlier.folder} and "
                f"is now {json.dumps(now[key])}. Set it back, or use `rlhf run` with `--from {kind}`."
            )
    redo = f"Use `rlhf run` with `--from {kind}` to redo it."
    if kind == "sft" and stored["inputs"]["model"] != identity(resolve(recipe.model)):
        raise UserError(f"{earlier.folder} was trained from another model than {recipe.model}. {redo}")
    if leaked := len(set(evaluated) & earlier.trained_on()):
        raise UserError(f"{earlier.folder} was trained on {leaked:,} of the prompts that are now in eval_data. {redo}")


def _rows(section: Section, data: Any, **options: Any) -> Any:
    return getattr(readers, STAGES[section.kind].reader)(data, chat=section.config.chat, **options)


def _earlier_prompts(recipe: Recipe) -> list[Any]:
    """The rows of SFT and the reward stage. The run's split places their prompts as it did there."""
    earlier = [recipe.stages[stage] for stage in ("sft", "reward") if stage in recipe.stages]
    rows = [row for section in earlier for row in _rows(section, section.data) if row.prompt]
    if not rows:
        raise UserError("the earlier stages' data has no prompts; set ppo.data.")
    return rows


def _reply_limit(recipe: Recipe, stage: str) -> int | None:
    """Without SFT, whose model would record it, the votes show how long replies are."""
    section = recipe.stages[stage]
    votes = recipe.stages.get("reward", section if stage == "dpo" else None)
    if stage not in POLICIES or "sft" in recipe.stages or not votes or section.config.max_new_tokens:
        return None
    encoder = encoder_for(resolve(section.model or recipe.model), section.config)
    return encoder.reply_limit(_rows(votes, votes.data, check=encoder.template.check))


def _located(recipe: Recipe, reward: Reward) -> Reward:
    """With the folders of this run's own reward models."""
    folders = list(map(recipe.folder_of, reward.models))
    return replace(reward, ensemble=reward.ensemble and folders, model=reward.model and folders[0])


def _methods(recipe: Recipe, section: Section, last: Trainer) -> Methods:
    return Methods(
        recipe.output,
        last.pin(resolve(recipe.model)) if "sft" not in recipe.stages else recipe.tuned,
        [stage for stage in POLICIES if stage in recipe.stages],
        section.data or _earlier_prompts(recipe),
        [last.context.open(_located(recipe, reward), last.config) for reward in section.rewards],
        section.judge and last.context.open_judge(_located(recipe, section.judge), last.config, section.data or ()),
        section.config,
        last.config,
    )
