"""The input to a rating: two model names, who won, and on which prompt."""

import math
from array import array
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlhf.data.records import Comparison
from rlhf.data.splits import PrefixKeys, conversation_keys_from, prefix_keys
from rlhf.data.tally import Tally
from rlhf.errors import UserError

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]

WIN, TIE, LOSS = 1.0, 0.5, 0.0
SAME_MODEL = "a model against itself"
MAX_MODELS = 500  # every resample solves a dense system of this size


class Vote(NamedTuple):
    """One result between two models. Votes on one prompt are resampled together; with None, a vote is independent."""

    first: str
    second: str
    score: float  # for the first model: WIN, TIE, LOSS, or a judge's probability that it wins
    prompt: Hashable = None
    weight: float = 1.0


def votes_in(comparisons: Iterable[Comparison], tally: Tally | None = None) -> Iterator[Vote]:
    """Yield a vote for each pair of replies from different models. A comparison with none is counted as dropped."""
    for comparison in comparisons:
        named = [(r.model, rank) for r, rank in zip(comparison.replies, comparison.ranks, strict=True) if r.model]
        prompt = prefix_keys(comparison.prompt)
        votes = [
            Vote(first, second, TIE if a == b else WIN if a < b else LOSS, prompt, comparison.weight)
            for (first, a), (second, b) in combinations(named, 2)
            if first != second
        ]
        if not votes and tally is not None:
            tally.drop(SAME_MODEL if len(named) > 1 else "no model names")
        yield from votes


@dataclass(frozen=True)
class VoteTable:
    """Votes as columns, in the order given. Models and prompts are numbered from 0 with no gaps."""

    names: list[str]
    first: Indices  # [votes]
    second: Indices  # [votes]
    score: Floats  # [votes]
    prompt: Indices  # [votes]
    weight: Floats  # [votes]
    has_prompts: bool

    @classmethod
    def of(cls, votes: Iterable[Vote]) -> "VoteTable":
        models: dict[str, int] = {}
        prompts: dict[Hashable, int] = {}
        numbers, amounts = array("q"), array("d")
        count = 0
        for first, second, score, prompt, weight in votes:
            if not (0 <= score <= 1 and 0 <= weight < math.inf):
                raise UserError(
                    f"a vote between {first!r} and {second!r} has the score {score} and the weight {weight}. "
                    "A score is from 0 to 1, and a weight is 0 or more."
                )
            if first == second or weight == 0:
                continue
            group = count if prompt is None else prompts.setdefault(prompt, count)
            count += group == count
            numbers.extend((models.setdefault(first, len(models)), models.setdefault(second, len(models)), group))
            amounts.extend((score, weight))
            if len(models) > MAX_MODELS:
                raise UserError(
                    f"the votes name more than {MAX_MODELS} models, the most that can be rated (the latest: "
                    f"{first[:60]!r} and {second[:60]!r}). Check that these are names of models, or rate fewer."
                )
        firsts, seconds, groups = np.array(numbers, dtype=np.intp).reshape(-1, 3).T
        turns = [key for key in prompts if isinstance(key, PrefixKeys)]
        if any(len(keys) > 1 for keys in turns):
            merged, leaders = np.arange(count), dict[int, int]()  # the turns of a conversation are one prompt
            for keys, conversation in zip(turns, conversation_keys_from(turns), strict=True):
                merged[prompts[keys]] = leaders.setdefault(conversation, prompts[keys])
            groups = np.unique(merged[groups], return_inverse=True)[1]
        scores, weights = np.array(amounts).reshape(-1, 2).T
        return cls(list(models), firsts, seconds, scores, groups, weights, bool(prompts))

    def __len__(self) -> int:
        return len(self.score)

    @property
    def prompts(self) -> int:
        return int(self.prompt.max()) + 1

    def among(self, chosen: NDArray[np.bool_]) -> "VoteTable":
        """The votes between the chosen models."""
        kept = chosen[self.first] & chosen[self.second]
        number = np.cumsum(chosen) - 1
        return VoteTable(
            [name for name, keep in zip(self.names, chosen, strict=True) if keep],
            number[self.first[kept]],
            number[self.second[kept]],
            self.score[kept],
            np.unique(self.prompt[kept], return_inverse=True)[1],
            self.weight[kept],
            self.has_prompts,
        )

    def counts(self) -> Indices:
        """The number of votes that each model is in."""
        return np.bincount(np.concatenate([self.first, self.second]), minlength=len(self.names))

    def wins(self) -> Floats:
        """[models, models]: how often the row beat the column. A tie is half a win each."""
        wins = np.zeros((len(self.names), len(self.names)))
        np.add.at(wins, (self.first, self.second), self.weight * self.score)
        np.add.at(wins, (self.second, self.first), self.weight * (1 - self.score))
        return wins
