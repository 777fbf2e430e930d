"""Comparisons under the preference loss. The reward model and DPO differ only in what a reply's score is."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from rlhf.data.encoding import TokenSequence
from rlhf.data.io.arrow import CachedRow
from rlhf.data.read import read_comparisons
from rlhf.data.records import Comparison
from rlhf.data.splits import Keys, conversation_keys, prefix_keys
from rlhf.engine.distributed import DistributedContext
from rlhf.evaluation.accuracy import Pairs, longer_wins
from rlhf.objectives.preference import Win
from rlhf.rewards.preference_groups import PreferenceGroup
from rlhf.trainers.preparation import Encodes
from rlhf.trainers.supervised import sequences_of


class ReadsComparisons(Encodes[PreferenceGroup]):
    read = staticmethod(read_comparisons)

    @staticmethod
    def keys(row: Comparison) -> Keys:
        return prefix_keys(row.prompt)

    @staticmethod
    def shelved(group: PreferenceGroup) -> CachedRow:
        return group.sequences, (group.prompt, group.replies, group.wins)

    @staticmethod
    def unshelved(sequences: list[TokenSequence], rest: Any) -> PreferenceGroup:
        prompt, replies, wins = rest
        return PreferenceGroup(prompt, replies, sequences, [Win(*win) for win in wins])


def divisor_for(train: Sequence[PreferenceGroup]) -> Callable[[list[PreferenceGroup]], float]:
    """By the data's mean weight, not the step's: otherwise a step of light votes would count as much as any other."""
    weight = sum(win.weight for group in train for win in group.wins) / len(train)
    return lambda groups: weight * len(groups)


def favours_longer(train: Sequence[PreferenceGroup]) -> bool:
    return longer_wins(Pairs.of((0, c.replies, [0.0] * len(c.replies), c.wins) for c in train))


def scored(
    groups: Sequence[PreferenceGroup],
    scores_of: Callable[[list[TokenSequence]], Iterable[Any]],
    dist: DistributedContext,
) -> list[tuple]:
    """What `Pairs.of` takes, on every rank."""
    mine = dist.local_slice(groups)
    outputs = iter(scores_of(sequences_of(mine)))
    scores = dist.all_gather([[output.item() for output in islice(outputs, len(c.sequences))] for c in mine])
    keys = conversation_keys(group.prompt for group in groups)
    return [(key, c.replies, each, c.wins) for key, c, each in zip(keys, groups, scores, strict=True)]
