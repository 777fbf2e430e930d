"""The real kernels against the plain paths. `make gpu-check` runs these; without a GPU, on a CPU's own paths."""

import numpy as np
import pytest
import torch

from rlhf import PPOConfig, PPOTrainer
from rlhf.rollout.samplers import best_sampler
from tests import tiny
from tests.engine.test_network import sequences
from tests.rollout.test_sampler import PROMPTS
from tests.trainers.ranks import before_step, terminate
from tests.trainers.stages import STAGES, trainer
from tests.trainers.test_runs import metrics

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def no_fast_path_gives_way(capsys):
    yield
    assert "the fast path" not in capsys.readouterr().err


def near(ours, plain, share):
    return (ours.cpu().float() - plain).norm() < share * plain.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_log_probs_and_gradients_match_plain_transformers_on_a_cpu(kind, precision, sft, policy):
    ours, plain = policy(sft(kind).model, precision=precision), tiny.plain_model(sft(kind).model).requires_grad_(True)
    assert (ours.dist.device.type == "cuda") == ON_GPU
    assert ours.varlen == (ON_GPU and precision != "fp32" and kind != "bloom")
    got = ours.log_probs(sequences(), 0.7)[:, 0]
    expected = torch.cat([tiny.plain_log_probs(plain, sequence, 0.7)[0] for sequence in sequences()])
    (got.sum().cpu() + expected.sum()).backward()
    trained = [name for name, parameter in ours.loaded.model.named_parameters() if parameter.requires_grad]
    slopes = [
        torch.cat([model.get_parameter(n).grad.flatten() for n in trained]) for model in (ours.loaded.model, plain)
    ]
    assert near(got, expected, {"bf16": 0.02, "fp16": 0.003, "fp32": 1e-4}[precision])
    assert near(*slopes, {"bf16": 0.15, "fp16": 0.02, "fp32": 1e-3}[precision])


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_the_sampler_samples_from_the_current_weights(kind, graphs, sft, policy):
    ours = policy(sft(kind).model, precision="bf16", cuda_graphs=graphs)
    sampler = best_sampler(ours)
    for _ in range(2):
        episodes = tiny.sample(sampler, PROMPTS, 4, 40)
        scored = torch.cat(ours.log_probs_of([each.sequence for each in episodes]))[:, 0].cpu().numpy()
        assert np.abs(np.concatenate([each.sampler_log_probs for each in episodes]) - scored).mean() < 0.05
        with torch.no_grad():
            for parameter in ours.parameters:
                parameter.add_(torch.randn_like(parameter) / 10)
    assert ours.cuda_graphs == (graphs and ON_GPU)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora", [{}, {"lora": None}, {"activation_checkpointing": True}])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_trains_in_half_precision(stage, lora, precision, sft, tmp_path):
    trainer(stage, sft().model, tmp_path, precision=precision, cuda_graphs=True, **lora).train()
    assert all(row["skipped"] == 0 for row in tiny.rows_of(tmp_path / "metrics.jsonl"))


@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupted_stage_in_fp16_keeps_its_loss_scale(stage, sft, tmp_path):
    with before_step(3, terminate), pytest.raises(SystemExit):
        trainer(stage, sft().model, tmp_path / "broken", precision="fp16").train()
    for name in ("broken", "whole"):
        trainer(stage, sft().model, tmp_path / name, precision="fp16").train()
    broken, whole = ([row.get("loss_scale") for row in metrics(tmp_path / name)] for name in ("broken", "whole"))
    assert broken == whole and whole[-1]


@pytest.mark.parametrize("estimator", ["rloo", "grpo"])
def test_ppo_without_a_critic_trains_with_a_pretraining_mix(estimator, sft, tmp_path):
    trainer("ppo", sft().model, tmp_path, mixed=True, precision="auto", critic="none", estimator=estimator).train()
    assert all(row["skipped"] == 0 and row["grad_norm"] > 0 for row in metrics(tmp_path))


@pytest.mark.parametrize("critic", ["separate", "head"])
def test_ppo_learns(critic, sft, reward, tmp_path):
    config = PPOConfig(iterations=20, max_new_tokens=16, learning_rate=3e-3, temperature=0.5, critic=critic, guard=None)
    prompts = [row["question"] for row in tiny.questions(800)]
    assert PPOTrainer(sft().model, prompts, config, rewards=[reward().model], output=tmp_path).train().gain_low > 0
