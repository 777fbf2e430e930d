import os

import pytest

from rlhf import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer, Split, UserError
from rlhf.data.io.arrow import CachedRows
from rlhf.trainers import preparation
from rlhf.trainers.base import RunContext
from rlhf.trainers.datasets import Demonstrations
from tests import tiny
from tests.trainers.stages import STAGES, trainer


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Calling this makes any data count as large. It gives the cache's folders."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")

    def folders():
        monkeypatch.setattr(preparation, "LARGE_BYTES", 0)
        monkeypatch.setattr(preparation, "LARGE_ROWS", 0)
        monkeypatch.setattr("rlhf.data.io.arrow.BATCH", 7)
        return [path.parent for path in tmp_path.glob("cache/**/metadata.json")]

    return folders


@pytest.mark.parametrize("stage", STAGES)
def test_mapped_data_trains_as_data_in_memory_does_and_is_the_same_run(stage, sft, large, tmp_path):
    plain = trainer(stage, sft().model, tmp_path / "plain").train()
    large()
    mapped = trainer(stage, sft().model, tmp_path / "mapped")
    assert isinstance(mapped.splits.train, CachedRows)
    assert tiny.same_weights(mapped.train().model, plain.model)
    assert trainer(stage, sft().model, tmp_path / "plain").train() == plain
    assert len({(tmp_path / run / "trained_on.npy").read_bytes() for run in ("plain", "mapped")}) == 1


def test_an_encoders_segments_survive(large, tmp_path):
    bert = tiny.save_model(tmp_path / "bert", "bert", head="MaskedLM")
    plain = RewardTrainer(bert, tiny.pairs(20)).splits.train
    large()
    for ours, theirs in zip(RewardTrainer(bert, tiny.pairs(20), RewardConfig()).splits.train, plain, strict=True):
        assert (ours.prompt, ours.wins) == (theirs.prompt, theirs.wins)
        assert ours.sequences[1].segments.tolist() == theirs.sequences[1].segments.tolist()


def test_a_cached_file_is_not_parsed_and_any_change_is_a_new_entry(model, large, tmp_path, monkeypatch):
    file = tiny.write_rows(tmp_path / "qa.jsonl", [*tiny.questions(30), {"question": "owl", "answer": ""}])
    large()
    first = SFTTrainer(model(), file).data.summary
    with monkeypatch.context() as patch:
        patch.setattr(Demonstrations, "read", None)
        assert SFTTrainer(model(), file, SFTConfig(seed=1, learning_rate=1)).data.summary == first
    for settings in ({"max_length": 20}, {"system": "owl"}, {"chat": False}, {"split": Split(0, 0)}):
        SFTTrainer(model(), file, SFTConfig(**settings))
    SFTTrainer(tiny.save_model(tmp_path / "other", words=tiny.tokenizer(words=["zebra"])), file)
    SFTTrainer(model(), {"path": str(file), "prompt": "answer", "reply": "question"})
    SFTTrainer(model(), file, context=RunContext(eval_keys=[1]))
    file.write_text(file.read_text().replace("owl", "fig"))
    SFTTrainer(model(), file)
    assert len(large()) == 9


def test_a_failed_preparation_leaves_no_entry_and_unused_ones_are_pruned(model, large):
    large()
    for _ in range(2):
        with pytest.raises(UserError, match="nothing to train on"):
            SFTTrainer(model(), tiny.questions(20), SFTConfig(max_length=3))
    SFTTrainer(model(), tiny.questions(20))
    (old,) = large()
    os.utime(old, (0, 0))
    SFTTrainer(model(), tiny.questions(21))
    assert len(large()) == 1 and not old.exists()
