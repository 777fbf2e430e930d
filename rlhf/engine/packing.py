"""Sequence packing with prefix sharing: a batch becomes one row without padding, with each common prefix stored once.

The row is a prefix tree in depth-first order. That one rule shares a system prompt, a prompt among its replies, and the
common start of two replies. Token i attends to token j exactly when j <= i < subtree_end[j].
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_BATCHES_TO_BALANCE = 16  # with more micro-batches than this, one idle worker at the end matters little


@dataclass(frozen=True)
class PackedRow:
    ids: np.ndarray  # [S]
    positions: np.ndarray  # [S] position ids, which are the depths in the tree
    subtree_end: np.ndarray  # [S] the index just past each token's last descendant
    paths: list[np.ndarray]  # for each sequence, in the order given, the indices of its tokens in the row


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


def pack(sequences: Sequence[np.ndarray], share: bool = True) -> PackedRow:
    ids, positions, subtree_end = (np.empty(sum(map(len, sequences)), dtype=np.int64) for _ in range(3))
    paths = [ids[:0]] * len(sequences)
    end, path = 0, ids[:0]
    # In sorted order, the longest prefix that a sequence shares with any earlier one is shared with the previous one.
    for i in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[i]
        shared = common_prefix(ids[path], sequence) * share
        start, end = end, end + len(sequence) - shared
        path = paths[i] = np.concatenate([path[:shared], np.arange(start, end)])
        ids[start:end], positions[start:end] = sequence[shared:], range(shared, len(sequence))
        subtree_end[path] = end
    return PackedRow(ids[:end], positions[:end], subtree_end[:end], paths)


def into_micro_batches(items: Sequence[Sequence[np.ndarray]], budget: int, packed: bool) -> list[list[int]]:
    """Group items into micro-batches of at most `budget` tokens. An item is never split, even if it is larger."""
    batches: list[list[int]] = []
    order = range(len(items)) if packed else sorted(range(len(items)), key=lambda i: max(map(len, items[i])))
    tokens, rows, previous = 0, 0, np.empty(0)
    for i in order:
        item = items[i]
        item_tokens = sum(len(b) - common_prefix(a, b) for a, b in zip([previous[:0], *item], item, strict=False))
        if packed:
            joined = tokens + item_tokens - common_prefix(previous, item[0])
        else:
            joined = (rows + len(item)) * max(map(len, item))
        if batches and joined <= budget:
            batches[-1].append(i)
            tokens, rows = joined, rows + len(item)
        else:
            batches.append([i])
            tokens, rows = item_tokens, len(item)
        previous = item[-1]
    return batches


def even_micro_batches(
    items: Sequence[Sequence[np.ndarray]], budget: int, packed: bool, workers: int
) -> list[list[int]]:
    """Like `into_micro_batches`, but with similar sizes, and a count that is a multiple of `workers` if possible."""
    batches = into_micro_batches(items, budget, packed)
    if workers == 1 or len(batches) > MAX_BATCHES_TO_BALANCE:
        return batches
    count = len(batches) + -len(batches) % workers
    smallest = bisect_left(range(budget), True, key=lambda size: len(into_micro_batches(items, size, packed)) <= count)
    return into_micro_batches(items, smallest, packed)
