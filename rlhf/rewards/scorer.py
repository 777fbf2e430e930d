"""A reward is a weighted sum of terms, each checked before it can become a training signal."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from rlhf.data.records import Prompt, Reply
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.rewards.model import RewardModel

type RowColumns = Sequence[Mapping[str, Any]]  # for each reply, its prompt's other columns, and `REPLY_FIELDS`
REPLY_FIELDS = REASONING, TOOL_CALLS = "reply_reasoning", "reply_tool_calls"
SAMPLED = "reply as sampled"  # the whole `Reply`, under a name that no parameter can have


def term_inputs(rows: Sequence[Any], replies: Sequence[Reply]) -> tuple[list[Prompt], list[str], RowColumns]:
    """What a term is called with, for sampled replies to rows that have a `prompt` and `columns`."""
    columns = [
        {**row.columns, REASONING: reply.reasoning, TOOL_CALLS: list(reply.tool_calls), SAMPLED: reply}
        for row, reply in zip(rows, replies, strict=True)
    ]
    return [row.prompt for row in rows], [reply.text for reply in replies], columns


@dataclass(frozen=True, kw_only=True)
class Term(ABC):
    """A source of scores needs only `scores` and `fingerprint`."""

    name: str
    weight: float = 1.0

    @abstractmethod
    def scores(self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns) -> Iterable[float]:
        """Unweighted, one for each reply."""

    @abstractmethod
    def fingerprint(self) -> list[Any]:
        """All that the scores depend on, in JSON values. A run goes on only while this stays the same."""

    def version(self) -> list[Any]:
        """What can change behind the fingerprint: the commit of a Hub model, or code that a function reaches."""
        return [model.commit for model in self.models]

    @property
    def origins(self) -> list[str]:
        """Tells its models or function from any other, so that a judge which was trained against is known."""
        return [model.origin for model in self.models] or [digest(self.fingerprint())]

    @property
    def models(self) -> list[RewardModel]:
        return []

    @property
    def wanted(self) -> RewardColumns:
        return NO_COLUMNS

    def __call__(self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns = ()) -> np.ndarray:
        if not replies:
            return np.zeros(0)
        return self.checked(self.scores(prompts, replies, columns or [{}] * len(replies)), replies)

    def with_members(
        self, prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The scores, and an ensemble's members' own."""
        return self(prompts, replies, columns), []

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


def weighted_sum(
    terms: Sequence[Term], prompts: Sequence[Prompt], replies: Sequence[str], columns: RowColumns = ()
) -> np.ndarray:
    return np.sum([term.weight * term(prompts, replies, columns) for term in terms], axis=0)


def probe(terms: Iterable[Term], prompt: Prompt, columns: Mapping[str, Any]) -> None:
    """So that a faulty function fails now, and not after the work that it is to score."""
    for term in terms:
        if not term.models:
            term([prompt], ["Hello."], [columns])


def wanted_by(terms: Iterable[Term]) -> RewardColumns:
    return reduce(or_, (term.wanted for term in terms), NO_COLUMNS)


def origins_of(terms: Iterable[Term]) -> list[str]:
    return [origin for term in terms for origin in term.origins]


def fingerprints(terms: Iterable[Term]) -> list[list[Any]]:
    return [[*term.fingerprint(), term.weight] for term in terms]


def versions(terms: Iterable[Term]) -> str:
    return digest(term.version() for term in terms)


def shortened_by(terms: Iterable[Term]) -> int:
    """How many replies the terms' models have so far scored on less than the whole text."""
    return sum(model.shortened for term in terms for model in term.models)
