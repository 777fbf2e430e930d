"""What every judge provides, and the simplest kind: one that scores each reply on its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlhf.console import working
from rlhf.data.records import PromptRow, Reply
from rlhf.data.reward_columns import NO_COLUMNS
from rlhf.evaluation.intervals import credit
from rlhf.rewards.scorer import Term, origins_of, probe, term_inputs, wanted_by, weighted_sum


class Verdict(NamedTuple):
    share: float | None  # the first reply's: 1, 0 or a half; None if there is no verdict
    meta: dict[str, Any]


class Judge(ABC):
    name: str
    origins: Sequence[str] = ()  # as a PPO run records its rewards
    folders: Sequence[str] = ()  # its models, which may have been trained here
    wanted = NO_COLUMNS

    @abstractmethod
    def probe(self, row: PromptRow) -> None:
        """Fail now, if it would after the replies have been sampled."""

    @abstractmethod
    def verdicts(
        self, prompts: Sequence[PromptRow], replies: Sequence[Sequence[Reply]], pairs: Sequence[tuple[int, int]]
    ) -> list[list[Verdict]]:
        """For each pair of models, a verdict on each prompt. `replies[model][n]` answers `prompts[n]`."""

    def scores(self, model: int) -> np.ndarray | None:
        """That model's scores in the last `verdicts`, if this judge gives any."""
        return None

    def account(self) -> dict[str, int]:
        """Counts of how the asking went."""
        return {}


class ScoreJudge(Judge):
    def __init__(self, terms: Sequence[Term], name: str) -> None:
        self.terms, self.name, self.origins, self.wanted = terms, name, origins_of(terms), wanted_by(terms)
        self.folders = [model.name for term in terms for model in term.models]

    def probe(self, row: PromptRow) -> None:
        probe(self.terms, row.prompt, row.columns)

    def verdicts(
        self, prompts: Sequence[PromptRow], replies: Sequence[Sequence[Reply]], pairs: Sequence[tuple[int, int]]
    ) -> list[list[Verdict]]:
        self._scores = scores_by(self.terms, prompts, replies, self.name)
        return [
            [
                Verdict(float(credit(a - b)), {"scores": [a, b]})
                for a, b in zip(self._scores[first], self._scores[second], strict=True)
            ]
            for first, second in pairs
        ]

    def scores(self, model: int) -> np.ndarray:
        return np.array(self._scores[model])


def scores_by(
    terms: Sequence[Term], prompts: Sequence[PromptRow], replies: Sequence[Sequence[Reply]], name: str
) -> list[list[float]]:
    """The weighted sum for each `replies[model][n]`, which answers `prompts[n]`."""
    # Each distinct reply once, so that equal ones tie to the last bit; and a prompt's together, to share it.
    distinct = {(n, each[n].key): each[n] for n in range(len(prompts)) for each in replies}
    with working(f"{name}: scoring {len(distinct):,} replies"):
        numbers = weighted_sum(terms, *term_inputs([prompts[n] for n, _ in distinct], list(distinct.values())))
    scores = dict(zip(distinct, numbers.tolist(), strict=True))
    return [[scores[n, reply.key] for n, reply in enumerate(each)] for each in replies]
