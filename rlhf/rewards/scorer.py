"""The interface of every reward and judge."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from rlhf.data.records import Prompt, Reply
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.models.names import short_names
from rlhf.rewards.model import RewardModel


@dataclass(frozen=True, eq=False)
class Response:
    """What a scorer reads. A sampled `Episode` is one."""

    prompt: Prompt
    reply: Reply
    columns: Mapping[str, Any] = field(default_factory=dict)  # of the prompt's row, such as a reference answer


class Scorer(ABC):
    """A new one needs a `name`, `score` and `fingerprint`. One that compares two replies is a `PairwiseScorer`."""

    name: str
    kind = "function"  # as the report describes it
    weight: float = 1.0
    key: str  # equal for two scorers that differ only in name or weight; `open_scorer` sets it
    models: Sequence[RewardModel] = ()
    columns: RewardColumns = NO_COLUMNS  # that it reads from the prompts' rows

    @abstractmethod
    def score(self, responses: Sequence[Response]) -> Iterable[float]:
        """An unweighted score for each. The responses to one prompt are next to each other."""

    @abstractmethod
    def fingerprint(self) -> list[Any]:
        """All that the scores depend on, in JSON values. A run resumes only if this is unchanged."""

    def __call__(self, responses: Sequence[Response]) -> np.ndarray:
        return self.validated(self.score(responses), responses) if responses else np.zeros(0)

    def with_members(self, responses: Sequence[Response]) -> list[np.ndarray]:
        """The scores, followed by each member's if this is an ensemble."""
        return [self(responses)]

    def validated(self, scores: Any, responses: Sequence[Response]) -> np.ndarray:
        """Nothing but one finite number for each reply may become a training signal."""
        try:
            numbers = np.array([float(score) for score in scores])
        except (TypeError, ValueError) as error:
            raise UserError(f"the reward {self.name} must return a number for each reply: {error}.") from error
        if len(numbers) != len(responses):
            raise UserError(f"the reward {self.name} returned {len(numbers)} scores for {len(responses)} replies.")
        for number, response in zip(numbers, responses, strict=True):
            if not np.isfinite(number):
                raise UserError(f"the reward {self.name} returned {number} for the reply {response.reply.text[:80]!r}.")
        return numbers

    def try_out(self, prompt: Prompt, columns: Mapping[str, Any]) -> None:
        """Make a faulty scorer fail now, and not after the work that it is to score."""
        if not self.models:
            self([Response(prompt, Reply("Hello."), columns)])

    def version(self) -> list[Any]:
        """What can change while the fingerprint does not: a Hub model's commit, or code that a function calls."""
        return [model.commit for model in self.models]

    @property
    def model_names(self) -> list[str]:
        return [model.name for model in self.models]

    @property
    def title(self) -> str:
        """Its name as a judge."""
        return short_names(self.model_names)[0] if len(self.model_names) == 1 else self.name

    def description(self) -> dict[str, Any]:
        """With, for a reward model that was trained here, its number of training rows and its held-out accuracy."""
        metadata = self.models[0].metadata if self.models else {}
        trained = (
            {"trained_on": metadata.get("training_rows"), **metadata["held_out"]} if "held_out" in metadata else {}
        )
        return {"name": self.title, "kind": self.kind, "weight": self.weight} | trained

    @property
    def origins(self) -> list[str]:
        """Identifies its models or its function, so that a judge which a policy was trained against is recognised."""
        return [model.origin for model in self.models] or [digest(self.fingerprint())]


def weighted_sum(scorers: Iterable[Scorer], scores: Mapping[str, float]) -> float:
    """`scores` are by each scorer's key."""
    total = 0.0
    for scorer in scorers:
        total += scorer.weight * scores[scorer.key]
    return total


def columns_for(scorers: Iterable[Scorer]) -> RewardColumns:
    return reduce(or_, (scorer.columns for scorer in scorers), NO_COLUMNS)


def origins_of(scorers: Iterable[Scorer]) -> list[str]:
    return [origin for scorer in scorers for origin in scorer.origins]


def fingerprints(scorers: Iterable[Scorer]) -> list[list[Any]]:
    return [[*scorer.fingerprint(), scorer.weight] for scorer in scorers]


def versions(scorers: Iterable[Scorer]) -> str:
    return digest(scorer.version() for scorer in scorers)
