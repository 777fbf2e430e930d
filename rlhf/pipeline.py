"""Running a recipe: check every stage first, then train each from the earlier ones' outputs."""

import gc
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from rlhf.config import Reward
from rlhf.console import say
from rlhf.engine.machine import Machine
from rlhf.engine.stage import Stage
from rlhf.errors import UserError
from rlhf.models.folders import read_config, resolve
from rlhf.recipe import CONFIGS, OWN_REWARD, RUN_WIDE, Recipe
from rlhf.rewards.weighted import term_of
from rlhf.trainers.base import Result, Trainer
from rlhf.trainers.fitness import check_kinds
from rlhf.trainers.ppo import PPOTrainer
from rlhf.trainers.reward import RewardTrainer
from rlhf.trainers.sft import SFTTrainer

TRAINERS: dict[str, Any] = {"sft": SFTTrainer, "reward": RewardTrainer, "ppo": PPOTrainer}


def run_recipe(recipe: Recipe, stages: Sequence[str], redo_from: str | None = None) -> dict[str, Result]:
    """Run these of the recipe's stages. `redo_from` first sets aside that stage's folder and the later ones'."""
    machine = Machine()
    for stage in stages:
        for needed in _needs(recipe, stage):
            if needed not in stages:
                _check_finished(recipe, Stage(needed, recipe.output / needed, machine), stage)
    if redo_from and redo_from not in stages:
        raise UserError(f"--from {redo_from} names a stage that this command does not run: {', '.join(stages)}.")
    judged = {
        TRAINERS[stage].key(row)
        for stage, section in recipe.stages.items()
        if section.eval_data
        for row in _rows(recipe, stage, section.eval_data)
    }
    trainers = {stage: _trainer(recipe, stage, judged) for stage in stages}
    if {"reward", "ppo"} <= set(stages) and recipe.stages["ppo"].uses_own_reward:
        check_kinds("the reward model", trainers["reward"].chat, trainers["ppo"].chat)
    if redo_from:
        machine.once(lambda: _set_aside(recipe, redo_from, machine))
    results = {}
    for stage in stages:
        results[stage] = trainers.pop(stage).train()
        gc.collect()  # the stage's models, before the next one loads its own
    return results


def _needs(recipe: Recipe, stage: str) -> list[str]:
    section, needs = recipe.stages[stage], []
    if stage != "sft" and "sft" in recipe.stages and not (section.model and (stage == "reward" or section.reference)):
        needs.append("sft")
    if stage == "ppo" and section.uses_own_reward:
        needs.append("reward")
    return needs


def _check_finished(recipe: Recipe, earlier: Stage, stage: str) -> None:
    if not earlier.finished:
        raise UserError(
            f"{stage} needs the {earlier.name} stage, which has not finished in {earlier.folder}. "
            f"Run `rlhf {earlier.name}` first, or `rlhf run` for every stage."
        )
    stored, now = earlier.settings()["config"], asdict(recipe.stages[stage].config)
    for key in RUN_WIDE:
        if stored[key] != now[key]:
            raise UserError(
                f"`{key}` must be the same in every stage: it was {json.dumps(stored[key])} in {earlier.folder} and "
                f"is now {json.dumps(now[key])}. Set it back, or use `rlhf run` with `--from {earlier.name}`."
            )


def _rows(recipe: Recipe, stage: str, data: Any) -> Any:
    return TRAINERS[stage].read(data, chat=recipe.stages[stage].config.chat)


def _trainer(recipe: Recipe, stage: str, judged: set[int]) -> Trainer:
    section, data = recipe.stages[stage], recipe.stages[stage].data
    tuned = stage != "sft" and "sft" in recipe.stages
    sft = str(recipe.output / "sft" / "model") if tuned else recipe.model
    options: dict[str, Any] = {"output": recipe.output / stage, "eval_data": section.eval_data, "judged": judged}
    if tuned and not section.model:
        options["stand_in"] = resolve(recipe.model)
    if stage == "ppo":
        if section.reference:
            read_config(resolve(section.reference))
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
    stages = [Stage(name, recipe.output / name, machine) for name in names if (recipe.output / name).exists()]
    aside = next(path for n in count(1) if not (path := recipe.output / "earlier" / str(n)).exists())
    with ExitStack() as idle:
        for stage in stages:
            idle.enter_context(stage.locked())
    for stage in stages:
        aside.mkdir(parents=True, exist_ok=True)
        stage.folder.rename(aside / stage.name)
        say(f"{stage.name}: the earlier run is now in {aside / stage.name}.")
