"""Where scores come from. Each source key of `Reward` has a module here, whose `opened` gives its `Term`."""

import importlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from rlhf.config import SharedConfig
from rlhf.errors import UserError
from rlhf.models.folders import resolve
from rlhf.rewards.config import Reward
from rlhf.rewards.function import RewardFunction
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scorer import Term
from rlhf.rewards.sources.function import FunctionTerm
from rlhf.rewards.sources.model import ModelTerm

# A model's name or folder, a `RewardModel`, a function, a `Reward` or a dict of its keys; or (any of those, weight).
type RewardLike = str | os.PathLike | RewardFunction | Reward | Term | Mapping[str, Any] | tuple[Any, float]


def term_of(reward: RewardLike, config: SharedConfig) -> Term:
    plain, weight = _spelled_out(reward)
    if isinstance(plain, Reward):
        term = importlib.import_module(f"{__name__}.{plain.source}").opened(plain, config)
        return replace(term, weight=plain.weight * weight)
    if isinstance(plain, torch.nn.Module) and hasattr(plain, "config"):
        term = ModelTerm.of(RewardModel(plain, config=config))
    elif isinstance(plain, RewardModel):
        term = ModelTerm.of(plain)
    else:
        term = plain if isinstance(plain, Term) else FunctionTerm.of(plain)
    return replace(term, weight=term.weight * weight)


def terms_of(rewards: Iterable[RewardLike], config: SharedConfig) -> list[Term]:
    """The terms, named apart."""
    terms = [term_of(reward, config) for reward in rewards]
    names = [term.name for term in terms]
    return [replace(t, name=f"{t.name}_{at + 1}") if names.count(t.name) > 1 else t for at, t in enumerate(terms)]


def opened_early(reward: RewardLike, config: SharedConfig) -> RewardLike:
    """Its term, unless it names models, which an earlier stage may have yet to write."""
    plain, _ = _spelled_out(reward)
    return reward if isinstance(plain, Reward) and plain.models else term_of(reward, config)


def models_in(reward: RewardLike) -> list[str]:
    """The names of its models, whether or not it has been opened."""
    plain, _ = _spelled_out(reward)
    return list(map(resolve, plain.models)) if isinstance(plain, Reward) else [model.name for model in plain.models]


def _spelled_out(reward: Any) -> tuple[Any, float]:
    """The weight is a whole 1 by default, since a stored fingerprint tells a weight of 2 from one of 2.0."""
    if isinstance(reward, tuple) and len(reward) == 2:
        plain, weight = _spelled_out(reward[0])
        return plain, weight * reward[1]
    if isinstance(reward, str | os.PathLike):
        return Reward(model=os.fspath(reward)), 1
    try:
        return Reward(**reward) if isinstance(reward, Mapping) else reward, 1
    except TypeError as error:
        raise UserError(f"a reward's keys are {', '.join(Reward.__dataclass_fields__)}: {error}.") from error
