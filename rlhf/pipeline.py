"""Running a recipe: check every stage first, then train each from the earlier ones' outputs."""

import gc
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlhf.config import Reward
from rlhf.earlier import latest_aside, set_aside
from rlhf.engine.changes import why_not_extended
from rlhf.engine.machine import Machine
from rlhf.engine.stage import Stage
from rlhf.errors import UserError
from rlhf.models.folders import identity, resolve
from rlhf.recipe import CONFIGS, OWN_REWARD, RUN_WIDE, Recipe
from rlhf.report.page import write_report
from rlhf.rewards.weighted import term_of
from rlhf.trainers.base import Result, Trainer
from rlhf.trainers.fitness import check_kinds
from rlhf.trainers.ppo import PPOTrainer
from rlhf.trainers.reward import RewardTrainer
from rlhf.trainers.sft import SFTTrainer

TRAINERS: dict[str, Any] = {"sft": SFTTrainer, "reward": RewardTrainer, "ppo": PPOTrainer}


def run_recipe(
    recipe: Recipe, stages: Sequence[str], redo_from: str | None = None, extend: str | None = None
) -> dict[str, Result]:
    """Run these stages, then write the report.

    `redo_from` first sets aside that stage and the later ones. So does `extend`, whose stage goes on from its end.
    """
    machine = Machine()
    for flag, stage in (("--from", redo_from), ("--extend", extend)):
        if stage and stage not in stages:
            raise UserError(f"{flag} {stage} names a stage that this command does not run: {', '.join(stages)}.")
    judged = {
        TRAINERS[stage].key(row)
        for stage, section in recipe.stages.items()
        if section.eval_data
        for row in _rows(recipe, stage, section.eval_data)
    }
    for stage in stages:
        for needed in _needs(recipe, stage):
            if needed not in stages:
                _check_finished(recipe, Stage(needed, recipe.output / needed, machine), stage, judged)
    trainers = {stage: _trainer(recipe, stage, judged, "sft" in stages) for stage in stages}
    if {"reward", "ppo"} <= set(stages) and recipe.stages["ppo"].uses_own_reward:
        check_kinds("the reward model", trainers["reward"].chat, trainers["ppo"].chat)
    if redo_from:
        machine.once(lambda: _set_aside(recipe, redo_from, machine))
    results = {}
    for stage in stages:
        source = _to_extend(recipe, trainers[stage]) if stage == extend else None
        results[stage] = trainers.pop(stage).train(source)
        gc.collect()  # the stage's models, before the next one loads its own
    machine.once(lambda: write_report(recipe.output))
    return results


def _to_extend(recipe: Recipe, trainer: Trainer) -> Path | None:
    """The stage that an extension begins from, once it is set aside; None if the extension has begun."""
    stage, machine = trainer.stage, trainer.machine

    def source() -> Path | None:
        begun = stage.finished or stage.checkpoints.paths
        trainer.go_on_from(stage)
        if begun and "extends" in stage.settings() and why_not_extended(stage.name, stage, trainer.fingerprint()):
            return None
        if begun or not latest_aside(recipe.output, stage.name):  # or else it is aside, and was killed being copied
            trainer.check_extends(stage)
            _set_aside(recipe, stage.name, machine)
        return latest_aside(recipe.output, stage.name)

    return machine.once(source)


def _needs(recipe: Recipe, stage: str) -> list[str]:
    section, needs = recipe.stages[stage], []
    if stage != "sft" and "sft" in recipe.stages and not (section.model and (stage == "reward" or section.reference)):
        needs.append("sft")
    if stage == "ppo" and section.uses_own_reward:
        needs.append("reward")
    return needs


def _check_finished(recipe: Recipe, earlier: Stage, stage: str, judged: set[int]) -> None:
    if not earlier.finished:
        raise UserError(
            f"{stage} needs the {earlier.name} stage, which has not finished in {earlier.folder}. "
            f"Run `rlhf {earlier.name}` first, or `rlhf run` for every stage."
        )
    stored, now = earlier.settings(), asdict(recipe.stages[stage].config)
    for key in RUN_WIDE:
        if (before := stored["config"].get(key)) != now[key]:
            raise UserError(
                f"`{key}` must be the same in every stage: it was {json.dumps(before)} in {earlier.folder} and "
                f"is now {json.dumps(now[key])}. Set it back, or use `rlhf run` with `--from {earlier.name}`."
            )
    redo = f"Use `rlhf run` with `--from {earlier.name}` to redo it."
    if earlier.name == "sft" and stored["inputs"]["model"] != identity(resolve(recipe.model)):
        raise UserError(f"{earlier.folder} was trained from another model than {recipe.model}. {redo}")
    if seen := judged & earlier.trained_on():
        raise UserError(
            f"{earlier.folder} was trained on {len(seen):,} of the prompts that are now in eval_data. {redo}"
        )


def _rows(recipe: Recipe, stage: str, data: Any) -> Any:
    return TRAINERS[stage].read(data, chat=recipe.stages[stage].config.chat)


def _trainer(recipe: Recipe, stage: str, judged: set[int], sft_to_come: bool) -> Trainer:
    section, data = recipe.stages[stage], recipe.stages[stage].data
    tuned = stage != "sft" and "sft" in recipe.stages
    sft = str(recipe.output / "sft" / "model") if tuned else recipe.model
    options: dict[str, Any] = {"output": recipe.output / stage, "eval_data": section.eval_data, "judged": judged}
    stand_in = resolve(recipe.model) if tuned and sft_to_come else None
    options["stand_in"] = None if section.model else stand_in
    if stage == "ppo":
        options["reference_stand_in"] = None if section.reference else stand_in
        options["reference"] = section.reference or sft
        options["rewards"] = [_reward(recipe, term) for term in section.rewards]
        options["judge"] = section.judge and _reward(recipe, section.judge)
    return TRAINERS[stage](section.model or sft, data or _earlier_prompts(recipe), section.config, **options)


def _reward(recipe: Recipe, term: Reward) -> Any:
    """This run's reward model is opened once it exists. Any other is opened now, to find mistakes early."""
    if term.model == OWN_REWARD:
        return replace(term, model=str(recipe.output / "reward" / "model"))
    opened = term_of(term, recipe.stages["ppo"].config)
    return opened.source, opened.weight


def _earlier_prompts(recipe: Recipe) -> list[Any]:
    """Their rows, whose prompts the run's split then places as it did for them."""
    earlier = [(stage, section.data) for stage, section in recipe.stages.items() if stage != "ppo"]
    rows = [row for stage, data in earlier for row in _rows(recipe, stage, data) if row.prompt]
    if not rows:
        raise UserError("the earlier stages' data has no prompts; set ppo.data.")
    return rows


def _set_aside(recipe: Recipe, first: str, machine: Machine) -> None:
    names = list(CONFIGS)[list(CONFIGS).index(first) :]
    named = [recipe.model]
    for section in recipe.stages.values():
        named += filter(None, [section.model, section.reference])
        named += [term.model for term in (*section.rewards, section.judge) if term and term.model]
    set_aside(recipe.output, [Stage(name, recipe.output / name, machine) for name in names], list(map(resolve, named)))
