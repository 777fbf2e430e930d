"""Label quality metrics: duplicates, contradictions, inter-annotator agreement, and position and length bias."""

import random
from array import array
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, groupby

import numpy as np
from numpy.typing import NDArray

from rlhf.data.messages import prompt_key
from rlhf.data.records import Comparison
from rlhf.ratings.agreement import agreement_with_others, krippendorff_alpha, verdict_counts

EXAMPLES = 3
LEAST_AGREEING = 3
MIN_SHARED_PAIRS = 3  # a labeller needs this many before being listed among those who agree least
ANONYMOUS = -1


@dataclass(frozen=True)
class Dissenter:
    name: str
    agreement: float
    shared_pairs: int


@dataclass(frozen=True)
class LabelQuality:
    """A fraction is None if its denominator is zero. A ranking counts as all the pairs in it."""

    prompts: int
    votes: int
    ties: int  # votes in which no reply beats another
    duplicates: int  # votes that repeat an earlier one by the same labeller; anonymous votes count as one labeller
    pairs: int  # distinct pairs of replies
    contradictions: int  # pairs of which each reply has beaten the other
    cycles: int  # prompts where the majorities say that A beats B, B beats C and C beats A
    first_wins: float | None
    longer_wins: float | None
    labellers: int
    shared_pairs: int  # pairs judged by two or more named labellers
    alpha: float | None
    agreement: float | None
    least_agreeing: list[Dissenter]


class LabelSummary:
    """Accumulates comparisons one at a time. It keeps a few numbers per pair, and text only for the examples."""

    def __init__(self) -> None:
        self.examples: list[Comparison] = []
        self._random = random.Random(0)
        self._names: dict[str, int] = {}
        self._prompts, self._votes = array("q"), array("q")  # one hash per vote
        self._pair_prompts, self._firsts, self._seconds = array("q"), array("q"), array("q")  # one hash per pair
        self._verdicts, self._labellers = array("b"), array("i")
        self._ties = self._longer_wins = self._unequal_lengths = 0

    def __len__(self) -> int:
        return len(self._votes)

    def add(self, comparison: Comparison) -> None:
        name, ranks = comparison.annotator, comparison.ranks
        labeller = ANONYMOUS if name is None else self._names.setdefault(name, len(self._names))
        prompt = hash(prompt_key(comparison.prompt))
        replies = [
            (hash((prompt, r.key)), rank, len(r.shown)) for r, rank in zip(comparison.replies, ranks, strict=True)
        ]
        self._prompts.append(prompt)
        self._votes.append(hash((labeller, *sorted(replies))))
        for (first, first_rank, first_length), (second, second_rank, second_length) in combinations(replies, 2):
            if first == second:
                continue
            self._pair_prompts.append(prompt)
            self._firsts.append(first)
            self._seconds.append(second)
            self._verdicts.append(1 + (first_rank > second_rank) - (first_rank < second_rank))
            self._labellers.append(labeller)
            if first_rank != second_rank and first_length != second_length:
                self._unequal_lengths += 1
                self._longer_wins += (first_rank < second_rank) == (first_length > second_length)
        if min(ranks) == max(ranks):
            self._ties += 1
        elif len(self.examples) < EXAMPLES:
            self.examples.append(comparison)
        elif (slot := int(self._random.random() * (len(self._votes) - self._ties))) < EXAMPLES:
            self.examples[slot] = comparison  # reservoir sampling

    def quality(self) -> LabelQuality:
        firsts, seconds, as_listed = np.asarray(self._firsts), np.asarray(self._seconds), np.asarray(self._verdicts)
        _, first_seen, units = np.unique(firsts + seconds, return_index=True, return_inverse=True)  # unordered pairs
        # Flip each verdict, where needed, to the order in which its pair first appeared.
        verdicts = np.where(firsts == firsts[first_seen][units], as_listed, 2 - as_listed)
        counts = verdict_counts(units, verdicts)
        first_wins = _fraction(int((as_listed == 0).sum()), int((as_listed != 1).sum()))

        labellers = np.asarray(self._labellers)
        named = np.flatnonzero(labellers != ANONYMOUS)
        named = named[np.unique(units[named] * len(self._names) + labellers[named], return_index=True)[1]]  # one each
        named_counts = verdict_counts(units[named], verdicts[named])
        agreement, shared = agreement_with_others(units[named], verdicts[named], labellers[named])
        overall = _fraction(float(agreement @ shared), int(shared.sum()))

        lead = counts[:, 0] - counts[:, 2]
        return LabelQuality(
            prompts=len(np.unique(self._prompts)),
            votes=len(self._votes),
            ties=self._ties,
            duplicates=len(self._votes) - len(np.unique(self._votes)),
            pairs=len(counts),
            contradictions=int(((counts[:, 0] > 0) & (counts[:, 2] > 0)).sum()),
            cycles=_cycles(np.asarray(self._pair_prompts)[first_seen], firsts[first_seen], seconds[first_seen], lead),
            first_wins=first_wins,
            longer_wins=_fraction(self._longer_wins, self._unequal_lengths),
            labellers=len(self._names),
            shared_pairs=int((named_counts.sum(axis=1) > 1).sum()),
            alpha=krippendorff_alpha(named_counts, sides_are_arbitrary=first_wins == 1),
            agreement=overall,
            least_agreeing=self._least_agreeing(agreement, shared, overall or 0.0),
        )

    def _least_agreeing(self, agreement: NDArray, shared: NDArray, overall: float) -> list[Dissenter]:
        """The labellers furthest below the mean in standard errors, so that a few odd votes do not top the list."""
        shortfall = (overall - agreement) * np.sqrt(shared) * (shared >= MIN_SHARED_PAIRS)
        names = list(self._names)
        worst = [n for n in np.argsort(-shortfall, kind="stable")[:LEAST_AGREEING] if shortfall[n] > 1e-9]
        return [Dissenter(names[n], float(agreement[n]), int(shared[n])) for n in worst]


def _fraction(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _cycles(prompts: NDArray, firsts: NDArray, seconds: NDArray, lead: NDArray) -> int:
    """The number of prompts whose pairs, each won by its majority, fit no single order."""
    winners, losers = np.where(lead > 0, firsts, seconds)[lead != 0], np.where(lead > 0, seconds, firsts)[lead != 0]
    # In a cycle every reply both wins and loses, which rules out most pairs at once.
    possible = np.isin(winners, losers) & np.isin(losers, winners)
    edges = np.stack([prompts[lead != 0][possible], winners[possible], losers[possible]], axis=1)
    cycles = 0
    for _, group in groupby(map(np.ndarray.tolist, edges[np.argsort(edges[:, 0])]), key=lambda edge: edge[0]):
        order: TopologicalSorter[int] = TopologicalSorter()
        for _, winner, loser in group:
            order.add(loser, winner)
        try:
            order.prepare()
        except CycleError:
            cycles += 1
    return cycles
