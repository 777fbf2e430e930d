"""fp16 against fp32, on the CPU's own fp16 arithmetic."""

import pytest
import torch

from rlhf import RewardModel
from rlhf.config import SharedConfig
from rlhf.engine import loss_scale
from tests import tiny
from tests.engine.test_network import sequences
from tests.trainers.ranks import before_step, terminate
from tests.trainers.stages import STAGES, trainer
from tests.trainers.test_runs import metrics
from tests.trainers.test_survival import assert_identical


def gradients(policy, size):
    rows = sequences()
    policy.run_micro_batches(
        lambda batch: size * policy.log_probs([rows[at] for at in batch])[:, :1].sum(0), [[r] for r in rows]
    )
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters])


@pytest.mark.parametrize("size", [1e-8, 1.0, 30.0], ids=["would underflow", "overflows", "overflows by far"])
def test_gradients_are_those_of_fp32(size, sft, policy):
    half, exact = policy(sft().model, precision="fp16", micro_batch_tokens=50), gradients(policy(sft().model), size)
    assert (gradients(half, size) - exact).norm() < 0.02 * exact.norm()
    assert (half.loss_scale.scale < 2**16) == (size >= 1)


def test_without_the_scale_small_gradients_are_lost(sft, policy):
    half, exact = policy(sft().model, precision="fp16"), gradients(policy(sft().model), 1e-8)
    half.loss_scale = None
    assert (gradients(half, 1e-8) - exact).norm() > 0.5 * exact.norm()


def test_a_loss_that_is_not_finite_leaves_the_scale_as_it_was(sft, policy):
    half = policy(sft().model, precision="fp16")
    assert gradients(half, torch.nan).isnan().all() and half.loss_scale.scale == 2**16


@pytest.mark.parametrize("stage", STAGES)
def test_no_step_is_lost_and_a_resumed_run_has_the_same_scales(stage, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    settings = {"precision": "fp16"} | ({"iterations": 3, "guard": None, "epochs": 1} if stage == "ppo" else {})
    with before_step(3, terminate), pytest.raises(SystemExit):
        trainer(stage, sft().model, tmp_path / "broken", **settings).train()
    for name in ("broken", "whole"):
        trainer(stage, sft().model, tmp_path / name, **settings).train()
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    rows = metrics(tmp_path / "whole")
    assert not any(row["skipped"] for row in rows) and len({row.get("loss_scale") for row in rows} - {None}) > 1


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_an_adapter_from_fp16_fits_its_base_in_any_precision(stored, quantize, tmp_path):
    base = tiny.save_model(tmp_path / "base", initializer_range=0.02, edit=lambda model: model.to(stored))
    folder = trainer("reward", base, tmp_path / "reward", precision="fp16", quantize=quantize).train().model
    half, *others = (
        RewardModel(folder, config=SharedConfig(precision=precision))(["red"] * 2, ["good", "bad"])
        for precision in ("fp16", "bf16", "fp32")
    )
    assert others == [pytest.approx(half, abs=0.1 * abs(half[0] - half[1]))] * 2
