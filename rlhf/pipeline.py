"""Running a recipe: check every stage first, then train each from the earlier ones' outputs."""

import gc
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlhf.config import SharedConfig
from rlhf.data.read import read_comparisons
from rlhf.data.splits import Keys, Seen, past_common_openings
from rlhf.engine.distributed import DistributedContext
from rlhf.errors import UserError
from rlhf.evaluation.methods import Methods
from rlhf.models.folders import identity, resolve
from rlhf.models.lineage import seen_by
from rlhf.models.tokenizers import encoder_for
from rlhf.recipe.sections import OWN_REWARD, RUN_WIDE, Recipe, Section, later_than
from rlhf.report.page import write_report
from rlhf.rewards.checks import check_kinds
from rlhf.rewards.config import Reward
from rlhf.rewards.sources import RewardLike, term_of
from rlhf.runs.archive import UNDER_WAY, finish_moving, set_aside, under_way
from rlhf.runs.fingerprint import HARMLESS, changes
from rlhf.runs.folder import EARLIER, METHODS, POLICIES, REPORT, StageFolder, check_replaceable, folders_of
from rlhf.runs.writer import Stage
from rlhf.trainers.base import Result, Trainer
from rlhf.trainers.dpo import DPOTrainer
from rlhf.trainers.ppo import PPOTrainer
from rlhf.trainers.reward import RewardTrainer
from rlhf.trainers.sft import SFTTrainer

TRAINERS: dict[str, Any] = {each.name: each for each in (SFTTrainer, RewardTrainer, DPOTrainer, PPOTrainer)}


def run_recipe(
    recipe: Recipe, only: str | None = None, redo_from: str | None = None, extend: str | None = None
) -> dict[str, Result]:
    """Run every stage and compare the methods, or run `only` one kind of stage. Then write the report.

    `redo_from` first sets aside that stage and the later ones. So does `extend`, whose stage goes on from its end.
    """
    dist, stages = DistributedContext(), recipe.named(only) if only else list(recipe.stages)
    for flag, stage in (("--from", redo_from), ("--extend", extend)):
        if stage and stage not in stages:
            raise UserError(f"{flag} {stage} names a stage that this command does not run: {', '.join(stages)}.")
    command = f"--from {redo_from}" if redo_from else f"--extend {extend}" if extend else None
    dist.on_main_process(lambda: _check_owned(recipe, dist))
    dist.on_main_process(lambda: finish_moving(recipe.output))
    recipe = dist.on_main_process(recipe.dated)
    going_on = command and dist.on_main_process(
        lambda: _aside_of(recipe, command) or (extend and _is_extension(recipe, extend))
    )
    trainers = _checked_trainers(recipe, stages, dist) if going_on or not command else {}
    unchanged = dist.on_main_process(lambda: bool(going_on) and all(map(_is_unchanged, trainers.values())))
    if first := None if unchanged else redo_from or extend:
        trainers = _checked_trainers(recipe, stages, dist, [first] * bool(redo_from) + later_than(first))
        for stage in recipe.named(first) if extend else []:
            trainers[stage].check_extends(trainers[stage].stage)
    methods = _methods(recipe, recipe.compare, trainers[stages[-1]]) if recipe.compare and not only else None
    if first:
        dist.on_main_process(lambda: _set_aside(recipe, first, dist, str(command)))
    results, aside = {}, dist.on_main_process(lambda: _aside_of(recipe, command))
    for stage in stages:
        source = aside / stage if aside and recipe.stages[stage].kind == extend else None
        results[stage] = trainers.pop(stage).train(source)
        gc.collect()  # the stage's models, before the next one loads its own
    with dist.exit_on_local_error():
        dist.on_main_process(lambda: _conclude(recipe, methods, stages))
    return results


def _check_owned(recipe: Recipe, dist: DistributedContext) -> None:
    for name in (REPORT, METHODS):
        check_replaceable(recipe.output / name)
    for name, section in recipe.stages.items():
        Stage(section.kind, recipe.output / name, dist).check_owned()


def _is_unchanged(trainer: Trainer) -> bool:
    return not (stored := trainer.stage.begun_with()) or not changes(stored, trainer.fingerprint())


def _aside_of(recipe: Recipe, command: str | None) -> Path | None:
    """Where this command has set stages aside, if it has begun and not ended."""
    plan = under_way(recipe.output)
    return recipe.output / EARLIER / plan["aside"] if plan and plan["command"] == command else None


def _is_extension(recipe: Recipe, stage: str) -> bool:
    return "extends" in StageFolder(recipe.output / stage).begun_with()


def _conclude(recipe: Recipe, methods: Methods | None, stages: Collection[str]) -> None:
    try:
        if methods:
            methods.compare()
    finally:
        write_report(recipe.output)
    if under_way(recipe.output).get("command", "").rpartition(" ")[2] in stages:  # and not another command's
        (recipe.output / UNDER_WAY).unlink(missing_ok=True)


def _checked_trainers(
    recipe: Recipe, stages: Sequence[str], dist: DistributedContext, afresh: Collection[str] = ()
) -> dict[str, Trainer]:
    """The stages of the kinds in `afresh` are about to be set aside, so nothing of theirs counts."""
    judged: dict[Keys, int] = {}
    for section in filter(lambda each: each.eval_data, recipe.stages.values()):
        keys = list(map(TRAINERS[section.kind].keys, _rows(section, section.eval_data)))
        judged.update(zip(keys, past_common_openings(keys), strict=True))
    kept = [name for name, section in recipe.stages.items() if section.kind not in afresh]
    stored = dist.on_main_process(lambda: {name: StageFolder(recipe.output / name).begun_with() for name in kept})
    commits = {name: commit for each in stored.values() for name, commit in each.get("commits", {}).items()}
    trainers: dict[str, Trainer] = {}
    for stage in stages:
        for needed in recipe.needs(stage):
            if needed not in stages:
                _check_finished(recipe, Stage(recipe.stages[needed].kind, recipe.output / needed, dist), stage, judged)
        options = {
            "judged": {key for keys in judged for key in keys},
            "seen": _seen_before(recipe, stage, trainers),
            "earlier": stored.get(stage, {}) | {"commits": commits},
        }
        trainers[stage] = _trainer(recipe, stage, trainers.get("sft"), options)
    if {"reward", "ppo"} <= set(stages) and OWN_REWARD in recipe.stages["ppo"].scorers:
        check_kinds("the reward model", trainers["reward"].chat, trainers["ppo"].chat)
    return trainers


def _seen_before(recipe: Recipe, stage: str, trainers: dict[str, Trainer]) -> Seen:
    """What the models that this stage loads were trained on, or will be by this command."""
    section, own = recipe.stages[stage], recipe.needs(stage)
    named = [section.model or recipe.model, section.reference, *(name for name in section.scorers if name not in own)]
    seen = seen_by(*(resolve(name) for name in named if name))
    for name in own:
        if name in trainers:
            seen |= Seen(frozenset(trainers[name].shaped_by().tolist())) | _seen_before(recipe, name, trainers)
        else:
            seen |= seen_by(resolve(recipe.output / name))
    return seen


def _check_finished(recipe: Recipe, earlier: Stage, stage: str, judged: dict[Keys, int]) -> None:
    if not earlier.finished:
        raise UserError(
            f"{stage} needs the {earlier.name} stage, which has not finished in {earlier.folder}. "
            f"Run `rlhf {earlier.name}` first, or `rlhf run` for every stage."
        )
    stored, now = earlier.settings(), asdict(recipe.stages[stage].config)
    for key in RUN_WIDE:
        if (before := stored["config"].get(key)) != now[key] and key not in HARMLESS:
            raise UserError(
                f"`{key}` must be the same in every stage: it was {json.dumps(before)} in {earlier.folder} and "
                f"is now {json.dumps(now[key])}. Set it back, or use `rlhf run` with `--from {earlier.name}`."
            )
    redo = f"Use `rlhf run` with `--from {earlier.name}` to redo it."
    if earlier.name == "sft" and stored["inputs"]["model"] != identity(resolve(recipe.model)):
        raise UserError(f"{earlier.folder} was trained from another model than {recipe.model}. {redo}")
    if seen := set(judged.values()) & earlier.trained_on():
        raise UserError(
            f"{earlier.folder} was trained on {len(seen):,} of the prompts that are now in eval_data. {redo}"
        )


def _rows(section: Section, data: Any) -> Any:
    return TRAINERS[section.kind].read(data, chat=section.config.chat)


def _trainer(recipe: Recipe, stage: str, sft: Trainer | None, options: dict[str, Any]) -> Trainer:
    """`sft` is that stage's trainer, if its model is still to come."""
    section, start = recipe.stages[stage], recipe.model if stage == "sft" else recipe.tuned
    options |= {"output": recipe.output / stage, "eval_data": section.eval_data}
    stand_in = resolve(recipe.model) if sft else None
    options["stand_in"] = None if section.model else stand_in
    if stage in POLICIES:
        options["reply_limit"] = sft.prepared.reply_limit if sft else _reply_limit(recipe, section)
        options["reference_stand_in"] = None if section.reference else stand_in
        options["reference"] = section.reference or start
        options["judge"] = section.judge and _reward(recipe, section.judge, section.config)
    if stage == "ppo":
        options["rewards"] = [_reward(recipe, term, section.config) for term in section.rewards]
        options["pretrain_data"] = section.pretrain_data
    data = section.data or _earlier_prompts(recipe)
    return TRAINERS[section.kind](section.model or start, data, section.config, **options)


def _reply_limit(recipe: Recipe, section: Section) -> int | None:
    """Without SFT, whose model would record it, the votes show how long replies are."""
    votes = recipe.stages.get("reward", section if section.kind == "dpo" else None)
    if "sft" in recipe.stages or not votes or section.config.max_new_tokens:
        return None
    encoder = encoder_for(resolve(section.model or recipe.model), section.config)
    return encoder.reply_limit(read_comparisons(votes.data or [], chat=votes.config.chat, check=encoder.template.check))


def _reward(recipe: Recipe, term: Reward, config: SharedConfig) -> RewardLike:
    """This run's reward models are opened once they exist. Any other is opened now, to find mistakes early."""
    if (folders := list(map(recipe.folder_of, term.models))) == term.models:
        return term_of(term, config)
    return replace(term, ensemble=folders) if term.ensemble else replace(term, model=folders[0])


def _methods(recipe: Recipe, section: Section, last: Trainer) -> Methods:
    config = last.config
    return Methods(
        recipe.output,
        last.pin(resolve(recipe.model)) if "sft" not in recipe.stages else recipe.tuned,
        [stage for stage in POLICIES if stage in recipe.stages],
        section.data or _earlier_prompts(recipe),
        [_reward(recipe, term, config) for term in section.rewards],
        section.judge and _reward(recipe, section.judge, config),
        section.config,
        config,
    )


def _earlier_prompts(recipe: Recipe) -> list[Any]:
    """Their rows, whose prompts the run's split then places as it did for them."""
    earlier = [recipe.stages[stage] for stage in ("sft", "reward") if stage in recipe.stages]
    rows = [row for section in earlier for row in _rows(section, section.data) if row.prompt]
    if not rows:
        raise UserError("the earlier stages' data has no prompts; set ppo.data.")
    return rows


def _set_aside(recipe: Recipe, first: str, dist: DistributedContext, command: str) -> None:
    sections = filter(None, [*recipe.stages.values(), recipe.compare])
    named = [recipe.model, *(name for each in sections for name in (each.model, each.reference, *each.scorers) if name)]
    stages = [
        Stage(kind, folder, dist) for kind in (first, *later_than(first)) for folder in folders_of(recipe.output, kind)
    ]
    set_aside(recipe.output, stages, list(map(resolve, named)), command)
