"""Who decides between two replies: a reward model, a classifier, a function or a language model."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any, TypeAlias

from rlhf.config import Reward, SharedConfig
from rlhf.errors import UserError
from rlhf.evaluation.config import JudgeConfig, ScoreConfig
from rlhf.evaluation.judges.base import Judge, ScoreJudge
from rlhf.evaluation.judges.endpoint import EndpointJudge
from rlhf.evaluation.judges.local import LocalJudge
from rlhf.evaluation.judges.pairwise import FunctionJudge
from rlhf.evaluation.lineup import short_names
from rlhf.models.folders import resolve
from rlhf.models.preflight import check_weights, classifies
from rlhf.rewards.function import load_function
from rlhf.rewards.weighted import RewardLike, term_of

JudgeLike: TypeAlias = RewardLike | Callable[[list[Any], list[str], list[str]], Any]

SCORING = tuple(field.name for field in fields(ScoreConfig))


def judge_of(judge: JudgeLike, config: JudgeConfig) -> Judge:
    """Text names an endpoint by its URL, a function as FILE.py:NAME or MODULE:NAME, or a model."""

    def takes(kind: str, *settings: str) -> None:
        for name, default in asdict(JudgeConfig()).items():
            if name not in settings and getattr(config, name) != default:
                raise UserError(f"this judge is {kind}, which takes no --judge-{name.replace('_', '-')}.")

    if isinstance(judge, str) and re.match(r"https?://", judge, re.IGNORECASE):
        takes("an endpoint", *(field.name for field in fields(config) if field.name not in SCORING))
        return EndpointJudge(judge, config)
    if isinstance(judge, str) and ":" in judge and not os.path.exists(judge):
        judge = load_function(judge)
    if isinstance(judge, str | os.PathLike):
        (name,), folder = short_names([judge]), resolve(judge)
        check_weights(folder)
        if not classifies(folder):
            takes("a language model", "criteria")
            return LocalJudge(name, folder, config.criteria)
        takes("a reward model or classifier", *SCORING)
        reward = Reward(model=folder, **{setting: getattr(config, setting) for setting in SCORING})
        return ScoreJudge(term_of(reward, SharedConfig()), name)
    if _takes_two_replies(judge):
        takes("a function of two replies")
        return FunctionJudge(judge)
    takes("a reward", "weight")
    term = term_of((judge, config.weight), SharedConfig())
    return ScoreJudge(term, short_names([term.model.name])[0] if term.model else term.name)


def _takes_two_replies(judge: Any) -> bool:
    parameters = inspect.signature(judge).parameters.values() if callable(judge) else ()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) == 3
