import threading

import numpy as np
import pytest
import torch

from rlhf.engine import network
from rlhf.engine.cpu.workers import run_concurrently
from rlhf.engine.packing import even_micro_batches, into_micro_batches
from tests import tiny
from tests.trainers.stages import trainer
from tests.trainers.test_runs import assert_same_updates


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("stage", "settings"), [("sft", {"activation_checkpointing": True}), ("reward", {}), ("ppo", {"iterations": 2})]
)
def test_two_workers_give_the_same_update_as_one_and_are_deterministic(stage, settings, sft, tmp_path, request):
    trainer(stage, sft().model, tmp_path / "one", micro_batch_tokens=40, **settings).train()
    request.getfixturevalue("two_threads")
    assert network.cpu_workers(torch.device("cpu")) == 2
    a, b = (trainer(stage, sft().model, tmp_path / n, micro_batch_tokens=40, **settings).train().model for n in "ab")
    assert_same_updates(tmp_path / "one", tmp_path / "a")
    assert tiny.same_weights(a, b)


def test_workers_run_concurrently_on_half_the_threads_in_the_callers_mode(two_threads):
    both = threading.Barrier(2, timeout=60)
    with torch.no_grad():
        seen = run_concurrently(
            2, lambda n: (both.wait() * 0 + n, torch.get_num_threads(), torch.is_grad_enabled()), range(4)
        )
    assert seen == [(n, 1, False) for n in range(4)]
    with pytest.raises(ZeroDivisionError):
        run_concurrently(2, lambda n: 1 / n, range(4))
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("packed", [True, False])
def test_even_micro_batches_keep_every_item_and_the_budget(packed):
    rng = np.random.default_rng(0)
    for _ in range(50):
        items = [[np.arange(rng.integers(1, 30)) + 100 * i] for i in range(rng.integers(0, 12))]
        batches = even_micro_batches(items, 64, packed, 2)
        assert sorted(i for batch in batches for i in batch) == list(range(len(items)))
        assert all(sum(len(items[i][0]) for i in batch) <= 64 for batch in batches)
        assert len(batches) <= len(into_micro_batches(items, 64, packed)) + 1
    assert list(map(len, even_micro_batches([[np.arange(10) + 100 * i] for i in range(8)], 70, packed, 2))) == [4, 4]
