"""What holds for every stage: cutting, ranks, seeds, resuming, and a folder that is never mixed with another run."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

from rlhf import PPOConfig, RewardModel, SFTConfig, SFTTrainer, UserError
from rlhf.engine.optimizer import Optimizer
from tests import tiny
from tests.trainers.stages import STAGES, trainer


def metrics(folder):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in tiny.rows_of(folder / "metrics.jsonl")]


def assert_same_updates(first, second):
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-4)
    assert_same_weights(first / "model", second / "model")


def assert_same_weights(first, second):
    # Adam divides a gradient by its own size, so the rare weight whose gradient is only rounding takes a whole step.
    ours, theirs = tiny.weights(first), tiny.weights(second)
    gaps = torch.cat(
        [
            (ours[key] - theirs[key]).where(ours[key] != theirs[key], 0).abs().flatten()
            for key in ours.keys() | theirs.keys()
        ]
    )
    assert (gaps > 2e-4).sum() <= len(gaps) // 5000 and gaps.mean() < 1e-5


@pytest.mark.parametrize("kind", tiny.FAMILIES)
@pytest.mark.parametrize("stage", STAGES)
def test_micro_batches_do_not_change_the_update(stage, kind, sft, tmp_path):
    for tokens in (1, 60, 9999):
        trainer(stage, sft(kind).model, tmp_path / str(tokens), micro_batch_tokens=tokens).train()
    assert_same_updates(tmp_path / "1", tmp_path / "9999")
    assert_same_updates(tmp_path / "60", tmp_path / "9999")


@pytest.mark.parametrize("stage", STAGES)
def test_a_seed_repeats_bit_for_bit_and_another_does_not(stage, model, tmp_path):
    a, b, c = (trainer(stage, model(), tmp_path / str(n), seed=seed).train().model for n, seed in enumerate((1, 1, 2)))
    assert tiny.same_weights(a, b)
    assert not tiny.same_weights(a, c, 1e-3)


@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupted_stage_ends_as_an_unbroken_one(stage, sft, tmp_path, monkeypatch, capsys):
    whole, broken, take_step = tmp_path / "whole", tmp_path / "broken", Optimizer.step
    trainer(stage, sft().model, whole).train()

    def interrupt(self, *arguments):
        if (broken / "metrics.jsonl").exists() and len(metrics(broken)) == 3:
            raise KeyboardInterrupt
        return take_step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Optimizer, "step", interrupt)
        trainer(stage, sft().model, broken).train()
    (broken / ".checkpoint.safetensors.partial").write_text("half a checkpoint")
    trainer(stage, sft().model, broken, save_every=3).train()
    assert "resuming from step 2" in capsys.readouterr().err
    assert tiny.same_weights(whole / "model", broken / "model")
    assert metrics(whole) == metrics(broken)
    if stage == "ppo":
        assert tiny.rows_of(whole / "samples.jsonl") == tiny.rows_of(broken / "samples.jsonl")


def test_a_finished_stage_is_kept_and_a_different_run_is_named_and_refused(model, tmp_path):
    rows = tiny.questions(20)
    first = SFTTrainer(model(), rows, output=tmp_path).train()
    assert SFTTrainer(model(), rows, output=tmp_path).train() == first
    for arguments, message in [
        ((model(), rows, SFTConfig(seed=3)), "seed was 0 and is now 3"),
        ((model(), rows[1:]), "the data changed"),
        ((model("gpt2"), rows), "the model changed"),
    ]:
        with pytest.raises(UserError, match=f"(?s){message}.*--from sft"):
            SFTTrainer(*arguments, output=tmp_path).train()


def test_a_folder_of_other_files_or_one_in_use_is_not_written(model, tmp_path):
    busy = SFTTrainer(model(), tiny.questions(20), output=tmp_path / "busy")
    with busy.stage.locked(), pytest.raises(UserError, match="another run is writing"):
        busy.train()
    with pytest.raises(UserError, match="not a run's"):
        SFTTrainer(model(), tiny.questions(20), output=tmp_path).train()


def test_a_moved_run_finds_its_fully_tuned_base(model, tmp_path):
    base = trainer("sft", model(), tmp_path / "here" / "sft", lora=None).train().model
    before = RewardModel(trainer("reward", base, tmp_path / "here" / "reward").train().model)(["red"], ["good"])
    assert RewardModel((tmp_path / "here").rename(tmp_path / "there") / "reward")(["red"], ["good"]) == before


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("stage", ["sft", "reward"])
def test_a_stage_that_diverged_is_not_finished(stage, model, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        trainer(stage, model(), tmp_path, learning_rate=1e38).train()
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("settings", [{"kl": 0.1}, {"learning_rate": "2e-4"}, {"iterations": 1e1}, {"critic": "no"}])
def test_a_setting_of_the_wrong_kind_is_named(settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))} must be"):
        PPOConfig(**settings)


@pytest.mark.parametrize("library", ["peft", "transformers"])
def test_a_stages_model_passed_in_loaded_keeps_its_template_and_calibration(library, model, reward, tmp_path):
    kinds = {
        "peft": (peft.AutoPeftModelForCausalLM, peft.AutoPeftModelForSequenceClassification),
        "transformers": (transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification),
    }[library]
    folder = trainer("sft", model(), tmp_path / "sft", system="Be an owl.").train().model
    again = trainer("ppo", kinds[0].from_pretrained(folder), tmp_path / "ppo")
    assert "Be an owl." in again.encoder.template.render(tiny.user("red"))
    assert tiny.same_weights(Path(again.model), folder)
    scorer = RewardModel(kinds[1].from_pretrained(reward().model, num_labels=1))
    assert scorer(["red"], ["good"]) == RewardModel(reward().model)(["red"], ["good"])


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_learns_even_if_its_caller_has_turned_gradients_off(stage, model, tmp_path):
    trainer(stage, model(), tmp_path / "on").train()
    with torch.no_grad():
        trainer(stage, model(), tmp_path / "off").train()
    assert metrics(tmp_path / "on") == metrics(tmp_path / "off")
