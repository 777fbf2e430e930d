"""Who decides between two replies: a reward model, a classifier, a function or a language model."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from rlhf.config import SharedConfig
from rlhf.data.read import Data, prompt_columns
from rlhf.errors import UserError
from rlhf.evaluation.judges.base import Judge, ScoreJudge
from rlhf.evaluation.judges.endpoint import EndpointJudge
from rlhf.evaluation.judges.local import LocalJudge
from rlhf.evaluation.judges.pairwise import FunctionJudge
from rlhf.models.folders import resolve
from rlhf.models.preflight import check_weights, classifies
from rlhf.rewards.config import JudgeConfig, Reward, ScoreConfig, spelled_out
from rlhf.rewards.function import load_function
from rlhf.rewards.sources import RewardLike, term_of, terms_of
from rlhf.rollout.policies import short_names

type JudgeLike = RewardLike | list[RewardLike] | Callable[[list[Any], list[str], list[str]], Any]

SCORING = tuple(field.name for field in fields(ScoreConfig))


def judge_of(judge: JudgeLike, config: JudgeConfig, prompts: Data = (), running: SharedConfig | None = None) -> Judge:
    """Text names an endpoint by its URL, a function as FILE.py:NAME or MODULE:NAME, or a model. A list is a sum."""
    running = running or SharedConfig()

    def takes(kind: str, *settings: str) -> None:
        for name, default in asdict(JudgeConfig()).items():
            if name not in settings and getattr(config, name) != default:
                raise UserError(f"this judge is {kind}, which takes no --judge-{name.replace('_', '-')}.")

    if isinstance(judge, str) and re.match(r"https?://", judge, re.IGNORECASE):
        takes("an endpoint", *(field.name for field in fields(config) if field.name not in SCORING))
        return EndpointJudge(judge, config)
    if isinstance(judge, str) and "function" in spelled_out(judge):
        judge = load_function(judge)
    if isinstance(judge, str | os.PathLike):
        (name,), folder = short_names([judge]), resolve(judge)
        check_weights(folder)
        if not classifies(folder):
            takes("a language model", "criteria")
            return LocalJudge(name, folder, config.criteria, running)
        takes("a reward model or classifier", *SCORING)
        reward = Reward(model=folder, **{setting: getattr(config, setting) for setting in SCORING})
        return ScoreJudge([term_of(reward, running)], name)
    if _takes_two_replies(judge, prompts):
        takes("a function of two replies")
        return FunctionJudge(judge)
    takes("a reward", "weight")
    terms = terms_of([(each, config.weight) for each in (judge if isinstance(judge, list) else [judge])], running)
    names = [short_names([term.models[0].name])[0] if len(term.models) == 1 else term.name for term in terms]
    return ScoreJudge(terms, " + ".join(names))


def _takes_two_replies(judge: Any, prompts: Data) -> bool:
    """A function of three arguments does, unless it is named like a reward that reads a column of the prompts."""
    parameters = inspect.signature(judge).parameters.values() if callable(judge) else ()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(needed) != 3 or needed[1] in ("replies", "completions", "responses"):
        return False
    columns = prompt_columns(prompts)
    return columns.has(needed[1]) or not columns.has(needed[2])
