"""SFT, the reward model and DPO validate as they train, and keep their best checkpoint."""

from functools import partial

import pytest
import torch

from rlhf import DPOConfig, DPOTrainer, Guard, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer, Split
from rlhf.engine.optimizer import Optimizer
from tests import tiny
from tests.conftest import FAST
from tests.trainers.ranks import before_step, terminate
from tests.trainers.test_runs import metrics

SHORT = {"max_new_tokens": 4, "eval_replies": 0}
LENIENT = Guard(replies=8, max_kl=1e9, max_length_change=99, max_unfinished=1, max_empty=1, min_diversity=0)


def overfitting(stage, model, output, **settings):
    """Few rows with much noise, for many epochs."""
    sizes = FAST | {"lora": None, "epochs": 8, "batch_size": 12, "eval_every": 3, "split": Split(0.5, 0.1)}
    sizes |= {"sft": {"epochs": 16, "learning_rate": 2e-2}, "reward": {"epochs": 12, "synthetic_negatives": 0}}.get(
        stage, {}
    )
    kind, config, rows = {
        "sft": (SFTTrainer, SFTConfig, tiny.questions(60)),
        "reward": (RewardTrainer, RewardConfig, tiny.pairs(80, noise=0.15)),
        "dpo": (DPOTrainer, partial(DPOConfig, guard=None, eval_replies=0), tiny.pairs(80, noise=0.15)),
        "guarded": (DPOTrainer, partial(DPOConfig, guard=LENIENT, **SHORT), tiny.pairs(80, noise=0.15)),
    }[stage]
    return kind(model, rows, config(**sizes | settings), output=output)


def checks(folder):
    return [row | {"seconds": 0} for row in tiny.rows_of(folder / "checks.jsonl")]


def plain_log_ratios(policy, reference, group):
    """[replies][T]"""
    return [
        tiny.plain_log_probs(policy, each)[0] - tiny.plain_log_probs(reference, each)[0] for each in group.sequences
    ]


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "guarded"])
def test_the_saved_model_has_the_lowest_validation_loss_also_after_an_interruption(stage, model, tmp_path, monkeypatch):
    trainer = overfitting(stage, model(), tmp_path / "whole")
    result, steps = trainer.train(), len(metrics(tmp_path / "whole"))
    losses = {row["step"]: row["loss"] for row in checks(tmp_path / "whole") if row["step"]}
    best, kept = min(losses, key=losses.get), result.guard if stage == "guarded" else result.checkpoint
    assert list(losses) == [*range(3, steps, 3), steps]
    assert (kept["kept"], kept["planned"]) == (best, steps) and best < steps - 3
    assert f"step {best} of {steps}" in " ".join(result.findings())

    with before_step(best + 1, terminate), pytest.raises(SystemExit):
        overfitting(stage, model(), tmp_path / "broken").train()
    assert tiny.same_weights(result.model, overfitting(stage, model(), tmp_path / "broken").train().model)
    assert all(read(tmp_path / "whole") == read(tmp_path / "broken") for read in (metrics, checks))

    unvalidated = overfitting(stage, model(), tmp_path / "off", eval_every=0)
    last = unvalidated.train()
    assert metrics(tmp_path / "off") == metrics(tmp_path / "whole") and last.checkpoint is None
    assert not tiny.same_weights(result.model, last.model, 1e-3)
    if stage != "guarded":
        assert not (tmp_path / "off/checks.jsonl").exists()

    take_step = Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda me: take_step(me) if me.steps_taken["model"] < best else {})
    frozen = overfitting(stage, model(), tmp_path / "frozen", eval_every=0).train()
    assert tiny.same_weights(result.model, frozen.model)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@torch.no_grad()
def test_the_validation_loss_is_what_plain_transformers_gives(stage, model, tmp_path):
    trainer = overfitting(stage, model(), tmp_path, epochs=3)
    result, rows = trainer.train(), trainer.splits.validation
    policy, reference = tiny.plain_model(result.model), tiny.plain_model(model())
    if stage == "sft":
        log_likelihoods = torch.cat([tiny.plain_log_probs(policy, row.sequences[0])[0] for row in rows])
    else:
        gaps = [a.sum() - b.sum() for a, b in (plain_log_ratios(policy, reference, row) for row in rows)]
        log_likelihoods = torch.nn.functional.logsigmoid(0.1 * torch.stack(gaps))
    assert min(row["loss"] for row in checks(tmp_path)) == pytest.approx(-log_likelihoods.mean().item(), abs=1e-4)


def test_dpos_guard_stops_a_collapse_and_keeps_a_healthy_checkpoint(sft, tmp_path):
    def train(name, **settings):
        sizes = {"lora": None, "learning_rate": 8e-3, "epochs": 5, "beta": 0.001, "eval_every": 2}
        sizes |= {"max_new_tokens": 16, "eval_max_new_tokens": 16}
        config = DPOConfig(split=Split(0.2, 0.3), **FAST | sizes | settings)
        return DPOTrainer(sft().model, tiny.pairs(200), config, output=tmp_path / name).train()

    unguarded, result = train("unguarded", guard=None), train("guarded")
    guard = result.guard
    assert unguarded.symptoms and not result.symptoms and result.accuracy > 0.8
    assert guard["stopped"] and 0 < guard["kept"] < guard["ill_since"] < guard["iterations"] < guard["planned"]
    assert len(metrics(tmp_path / "guarded")) == guard["iterations"]
    assert f"The guard stopped the run at step {guard['iterations']}" in " ".join(result.findings())


def test_with_no_healthy_checkpoint_dpo_hands_back_its_start(sft, tmp_path):
    config = DPOConfig(**FAST | SHORT, guard=Guard(max_kl=1e-3, patience=0), eval_every=2)
    result = DPOTrainer(sft().model, tiny.pairs(100), config, output=tmp_path).train()
    assert tiny.same_weights(result.model, sft().model)
    assert result.verdict == "unclear" and result.findings()[0].startswith("No healthy checkpoint beat")
