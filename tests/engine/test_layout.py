import numpy as np
import pytest

from rlhf.engine.packing import into_micro_batches, pack


def sequences(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 3, rng.integers(1, 9)).astype(np.int32) * 200 for _ in range(12)]


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_stands_once_and_sees_exactly_itself(seed):
    rows = sequences(seed)
    layout = pack(rows)
    assert len(layout.ids) == len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    for row, path in zip(rows, layout.paths, strict=True):
        assert layout.ids[path].tolist() == row.tolist()
        assert layout.positions[path].tolist() == list(range(len(row)))
        for depth, i in enumerate(path):
            assert [j for j in range(i + 1) if i < layout.reach[j]] == path[: depth + 1].tolist()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_micro_batches_hold_every_item_once_within_the_budget(seed, packed):
    rows = sequences(seed)
    items = [rows[at : at + 2] for at in range(0, len(rows), 2)]
    batches = into_micro_batches(items, 24, packed)
    assert sorted(at for batch in batches for at in batch) == list(range(len(items)))
    for batch in batches:
        held = [row for at in batch for row in items[at]]
        assert (len(pack(held).ids) if packed else len(held) * max(map(len, held))) <= 24
