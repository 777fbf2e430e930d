"""What every judge provides, and the simplest kind: one that scores each reply on its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlhf.console import working
from rlhf.data.records import Prompt
from rlhf.evaluation.intervals import credit
from rlhf.rewards.weighted import Term, weighted_sum


class Verdict(NamedTuple):
    share: float | None  # the first reply's: 1, 0 or a half; None if there is no verdict
    meta: dict[str, Any]


class Judge(ABC):
    name: str
    origin: str | None = None  # as a PPO run records its rewards
    folder: str | None = None  # its model, if that may be one that was trained here

    @abstractmethod
    def probe(self, prompt: Prompt) -> None:
        """Fail now, if it would after the replies have been sampled."""

    @abstractmethod
    def verdicts(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[str]], pairs: Sequence[tuple[int, int]]
    ) -> list[list[Verdict]]:
        """For each pair of models, a verdict on each prompt. `replies[model][n]` answers `prompts[n]`."""

    def scores(self, model: int) -> np.ndarray | None:
        """That model's scores in the last `verdicts`, if this judge gives any."""
        return None

    def account(self) -> dict[str, int]:
        """Counts of how the asking went."""
        return {}


class ScoreJudge(Judge):
    def __init__(self, term: Term, name: str) -> None:
        self.term, self.name, self.origin = term, name, term.origin
        self.folder = term.model.name if term.model else None

    def probe(self, prompt: Prompt) -> None:
        if not self.term.model:
            self.term([prompt], ["Hello."])

    def verdicts(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[str]], pairs: Sequence[tuple[int, int]]
    ) -> list[list[Verdict]]:
        # Each distinct reply once, so that equal ones tie to the last bit; and a prompt's together, to share it.
        distinct = list(dict.fromkeys((n, each[n]) for n in range(len(prompts)) for each in replies))
        with working(f"{self.name}: scoring {len(distinct):,} replies"):
            numbers = weighted_sum([self.term], [prompts[n] for n, _ in distinct], [text for _, text in distinct])
        scores = dict(zip(distinct, numbers.tolist(), strict=True))
        self._scores = [[scores[place] for place in enumerate(each)] for each in replies]
        return [
            [
                Verdict(float(credit(a - b)), {"scores": [a, b]})
                for a, b in zip(self._scores[first], self._scores[second], strict=True)
            ]
            for first, second in pairs
        ]

    def scores(self, model: int) -> np.ndarray:
        return np.array(self._scores[model])
