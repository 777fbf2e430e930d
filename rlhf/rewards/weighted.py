"""The reward that PPO sees: a weighted sum of terms, each checked before it can become a training signal."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from rlhf.config import Reward, SharedConfig
from rlhf.data.records import Prompt
from rlhf.engine.stage import digest
from rlhf.errors import UserError
from rlhf.models.folders import identity
from rlhf.rewards.function import RewardFunction, called, check_signature, load_function, name_of, source_of
from rlhf.rewards.model import RewardModel

# A model's name or folder, a `RewardModel`, a function, a `Reward` or a dict of its keys; or (any of those, weight).
RewardLike: TypeAlias = str | os.PathLike | RewardFunction | Reward | Mapping[str, Any] | tuple[Any, float]


@dataclass(frozen=True)
class Term:
    name: str
    source: RewardFunction
    weight: float = 1.0

    @property
    def model(self) -> RewardModel | None:
        return self.source if isinstance(self.source, RewardModel) else None

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> np.ndarray:
        """The unweighted scores. A function gets copies, so that it cannot change the data."""
        if not replies:
            return np.zeros(0)
        if self.model:
            return self.checked(self.model(prompts, replies), replies)
        copies = [copy.deepcopy(prompt) for prompt in prompts]
        return self.checked(called(self.source, f"the reward {self.name}", copies, list(replies)), replies)

    def checked(self, scores: Any, replies: Sequence[str]) -> np.ndarray:
        try:
            numbers = np.array([float(score) for score in scores])
        except (TypeError, ValueError) as error:
            raise UserError(f"the reward {self.name} must return a number for each reply: {error}.") from error
        if len(numbers) != len(replies):
            raise UserError(f"the reward {self.name} returned {len(numbers)} scores for {len(replies)} replies.")
        for at in np.flatnonzero(~np.isfinite(numbers)).tolist():
            raise UserError(f"the reward {self.name} returned {numbers[at]} for the reply {replies[at][:80]!r}.")
        return numbers

    @property
    def origin(self) -> str:
        """Tells this model or function from any other, whatever its weight or label, and after an export too."""
        if model := self.model:
            return model.notes.get("origin") or digest([identity(model.name)])
        return digest([source_of(self.source)])

    def fingerprint(self) -> list[Any]:
        if model := self.model:
            return [identity(model.name), model.label, model.logit, model.reply_only, self.weight]
        return [source_of(self.source), self.weight]


def term_of(reward: RewardLike, config: SharedConfig) -> Term:
    if isinstance(reward, tuple) and len(reward) == 2:
        term = term_of(reward[0], config)
        return replace(term, weight=term.weight * reward[1])
    if isinstance(reward, str | os.PathLike):
        reward = Reward(model=os.fspath(reward))
    if isinstance(reward, Mapping):
        try:
            reward = Reward(**reward)
        except TypeError as error:
            raise UserError(f"a reward's keys are {', '.join(Reward.__dataclass_fields__)}: {error}.") from error
    source: Any = reward
    if isinstance(reward, Reward) and reward.model is not None:
        options: dict[str, Any] = {"label": reward.label, "logit": reward.logit, "reply_only": reward.reply_only}
        source = RewardModel(reward.model, config=config, **options)
    elif isinstance(reward, Reward):
        source = load_function(str(reward.function))
    elif isinstance(reward, torch.nn.Module) and hasattr(reward, "config"):
        source = RewardModel(reward, config=config)
    if isinstance(source, RewardModel):
        name = source.label or ("model" if source.notes else Path(source.name).name)
    else:
        name = name_of(source)
        check_signature(source, name)
    return Term(name, source, reward.weight if isinstance(reward, Reward) else 1.0)


def terms_of(rewards: Iterable[RewardLike], config: SharedConfig) -> list[Term]:
    """The terms, named apart."""
    terms = [term_of(reward, config) for reward in rewards]
    if not terms:
        raise UserError("PPO needs at least one reward: a reward model, a classifier or a function.")
    names = [term.name for term in terms]
    return [replace(t, name=f"{t.name}_{at + 1}") if names.count(t.name) > 1 else t for at, t in enumerate(terms)]


def weighted_sum(terms: Sequence[Term], prompts: Sequence[Prompt], replies: Sequence[str]) -> np.ndarray:
    return np.sum([term.weight * term(prompts, replies) for term in terms], axis=0)
