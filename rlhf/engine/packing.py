"""The packed layout: passages as one flat row with no padding, in which every common prefix stands once.

The row is a prefix tree written depth first. A system prompt, a prompt under its replies, and replies that begin
alike are all shared by that one rule. Token i sees token j exactly when j <= i < reach[j].
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

EVENED_BATCHES = 16  # among more, one idle lane at the end matters little


@dataclass(frozen=True)
class PackedRow:
    ids: np.ndarray  # [S]
    positions: np.ndarray  # [S] each token's depth in the tree
    reach: np.ndarray  # [S] where the tokens that descend from this one end
    paths: list[np.ndarray]  # for each sequence, in the order given, where its tokens are in the row


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


def pack(sequences: Sequence[np.ndarray], share: bool = True) -> PackedRow:
    ids, positions, reach = (np.empty(sum(map(len, sequences)), dtype=np.int64) for _ in range(3))
    paths = [ids[:0]] * len(sequences)
    end, path = 0, ids[:0]
    # In sorted order, a sequence shares the most with the one before it.
    for at in sorted(range(len(sequences)), key=lambda at: sequences[at].tobytes()):
        sequence = sequences[at]
        shared = common_prefix(ids[path], sequence) * share
        start, end = end, end + len(sequence) - shared
        path = paths[at] = np.concatenate([path[:shared], np.arange(start, end)])
        ids[start:end], positions[start:end], reach[path] = sequence[shared:], range(shared, len(sequence)), end
    return PackedRow(ids[:end], positions[:end], reach[:end], paths)


def into_micro_batches(items: Sequence[Sequence[np.ndarray]], budget: int, packed: bool) -> list[list[int]]:
    """Group items into micro-batches of at most `budget` tokens. An item is never split, even if it is larger."""
    batches: list[list[int]] = []
    order = range(len(items)) if packed else sorted(range(len(items)), key=lambda at: max(map(len, items[at])))
    tokens, rows, last = 0, 0, np.empty(0)
    for at in order:
        item = items[at]
        alone = sum(len(b) - common_prefix(a, b) for a, b in zip([last[:0], *item], item, strict=False))
        joined = tokens + alone - common_prefix(last, item[0]) if packed else (rows + len(item)) * max(map(len, item))
        if batches and joined <= budget:
            batches[-1].append(at)
            tokens, rows = joined, rows + len(item)
        else:
            batches.append([at])
            tokens, rows = alone, len(item)
        last = item[-1]
    return batches


def even_micro_batches(
    items: Sequence[Sequence[np.ndarray]], budget: int, packed: bool, workers: int
) -> list[list[int]]:
    """As `into_micro_batches`, but of like size, and in a number that leaves none of the `workers` idle."""
    batches = into_micro_batches(items, budget, packed)
    if workers == 1 or len(batches) > EVENED_BATCHES:
        return batches
    count = len(batches) + -len(batches) % workers
    return into_micro_batches(
        items,
        bisect_left(range(budget), True, key=lambda size: len(into_micro_batches(items, size, packed)) <= count),
        packed,
    )
