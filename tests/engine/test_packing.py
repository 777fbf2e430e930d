import numpy as np
import pytest

from rlhf.engine.packing import into_micro_batches, pack


def sequences(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 3, rng.integers(1, 9)).astype(np.int32) * 200 for _ in range(12)]


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_is_stored_once_and_a_token_attends_only_to_its_prefix(seed):
    rows = sequences(seed)
    packed_row = pack(rows)
    assert len(packed_row.ids) == len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    for row, path in zip(rows, packed_row.paths, strict=True):
        assert packed_row.ids[path].tolist() == row.tolist()
        assert packed_row.positions[path].tolist() == list(range(len(row)))
        for depth, i in enumerate(path):
            assert [j for j in range(i + 1) if i < packed_row.subtree_end[j]] == path[: depth + 1].tolist()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_micro_batches_hold_every_item_once_within_the_budget(seed, packed):
    rows = sequences(seed)
    items = [rows[i : i + 2] for i in range(0, len(rows), 2)]
    batches = into_micro_batches(items, 24, packed)
    assert sorted(i for batch in batches for i in batch) == list(range(len(items)))
    for batch in batches:
        held = [row for i in batch for row in items[i]]
        assert (len(pack(held).ids) if packed else len(held) * max(map(len, held))) <= 24
