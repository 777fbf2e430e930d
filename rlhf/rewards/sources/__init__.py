"""Opening a scorer from any of its spellings. Each source key of `Reward` has a module here with `from_spec`."""

import copy
import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields, replace
from typing import Any

import torch

from rlhf.config import SharedConfig
from rlhf.data.read import Data
from rlhf.data.source import listed
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.models.folders import resolve
from rlhf.models.preflight import check_weights, is_classifier
from rlhf.rewards.config import Reward, spelled_out
from rlhf.rewards.function import RewardFunction, load_function
from rlhf.rewards.model import RewardModel
from rlhf.rewards.pairwise import PairwiseFunction, PairwiseScorer, takes_two_replies
from rlhf.rewards.scorer import Scorer
from rlhf.rewards.sources.function import FunctionScorer
from rlhf.rewards.sources.language_model import LanguageModelJudge
from rlhf.rewards.sources.model import ModelScorer

# Text (a model, FILE.py:NAME or a URL), a function, a loaded model, a `Reward` or its keys; or (any of those, weight).
type ScorerLike = str | os.PathLike | RewardFunction | Reward | Scorer | Mapping[str, Any] | tuple[Any, float]


def open_scorer(given: ScorerLike, config: SharedConfig) -> Scorer:
    """No weights load until it first scores."""
    source, weight = _parse(given)
    if isinstance(source, Reward):
        scorer = importlib.import_module(f"{__name__}.{source.source}").from_spec(source, config)
        scorer.weight = source.weight
        sign = -1 if source.ensemble and source.weight * weight < 0 else 1  # which tells an ensemble what is worst
        scorer.key = digest(astuple(replace(source, weight=sign, model=source.model and resolve(source.model))))
    elif isinstance(source, Scorer):
        scorer = copy.copy(source)
    elif isinstance(source, RewardModel) or (isinstance(source, torch.nn.Module) and hasattr(source, "config")):
        scorer = ModelScorer(source if isinstance(source, RewardModel) else RewardModel(source, config=config))
    else:
        scorer = FunctionScorer(source)
    if not hasattr(scorer, "key"):
        scorer.key, scorer.source = f"object {id(source)}", source  # which is held, so that no other takes its id
    scorer.weight *= weight
    return scorer


def open_rewards(rewards: Sequence[ScorerLike], config: SharedConfig) -> list[Scorer]:
    """Scorers to add up, each with a name of its own."""
    scorers = [open_scorer(reward, config) for reward in listed(rewards)]
    names = [scorer.name for scorer in scorers]
    for number, scorer in enumerate(scorers, 1):
        if isinstance(scorer, PairwiseScorer):
            raise UserError(f"{scorer.name} compares two replies and gives no score, so it can only be a judge.")
        while scorer.name in names and names.count(names[number - 1]) > 1:
            scorer.name += f"_{number}"
    return scorers


def open_judge(judge: ScorerLike, config: SharedConfig, prompts: Data = ()) -> Scorer:
    """A judge may also be a language model, or a function of two replies. The columns of `prompts` tell the latter."""
    source, weight = _parse(judge)
    if isinstance(source, Reward) and source.model:
        check_weights(name := resolve(source.model))
        if not is_classifier(name):
            source.check_uses_only("a language model", "rubric")
            source = LanguageModelJudge(name, source.rubric, config)
    scorer = open_scorer((source, weight), config)
    if (
        not isinstance(source, Scorer)
        and isinstance(scorer, FunctionScorer)
        and takes_two_replies(scorer.function, prompts)
    ):
        scorer = open_scorer((PairwiseFunction(scorer.function), scorer.weight), config)
    if isinstance(scorer, PairwiseScorer) and scorer.weight != 1:
        raise UserError(f"the judge {scorer.name} compares two replies, so it takes no `weight`.")
    return scorer


def model_names(given: ScorerLike) -> list[str]:
    """Its models, which need not exist yet."""
    source, _ = _parse(given)
    return list(map(resolve, source.models)) if isinstance(source, Reward) else getattr(source, "model_names", [])


def _parse(given: Any) -> tuple[Any, float]:
    """The default weight is an int, because a stored fingerprint tells a weight of 2 from one of 2.0."""
    if isinstance(given, tuple) and len(given) == 2:
        source, weight = _parse(given[0])
        return source, weight * given[1]
    if isinstance(given, str | os.PathLike):
        given = spelled_out(given) if isinstance(given, str) else {"model": os.fspath(given)}
    try:
        return Reward(**given) if isinstance(given, Mapping) else given, 1
    except TypeError as error:
        raise UserError(f"a reward's keys are {', '.join(each.name for each in fields(Reward))}: {error}.") from error
