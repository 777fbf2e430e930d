"""Two real processes against one. Under `make gpu-check` they take two GPUs, or share one."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from rlhf import UserError
from rlhf.cli import main
from rlhf.engine.distributed import DistributedContext
from rlhf.recipe.loading import BUNDLED
from tests import families, tiny
from tests.trainers.ranks import SHARDED, VARIANTS, before_step, terminate
from tests.trainers.stages import STAGES, trainer
from tests.trainers.test_runs import assert_same_updates, metrics

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ON_GPUS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpus", marks=ON_GPUS)])
@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_take_the_same_steps_as_one_and_fail_together(sharded, where, sft, tmp_path):
    start, two, settings = sft().model, tmp_path / "two", SHARDED if sharded else {}
    for stage in STAGES:
        with before_step(3, terminate), pytest.raises(SystemExit):
            trainer(stage, start, two / f"from-one-{stage}", save_every=99, **settings).train()
    environment = os.environ | {"ACCELERATE_USE_FSDP": str(sharded).lower(), "FSDP_VERSION": "2"}
    command = [*TORCHRUN, "-m", "tests.trainers.ranks", start, two, *["sharded"] * sharded]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert (two / "memory").exists() and bool(done.returncode) == sharded, done.stderr[-6000:]
    assert ("UserError: out of memory. Lower micro_batch_tokens" in done.stderr) == sharded

    for name, (stage, own) in ({stage: (stage, {}) for stage in STAGES} | VARIANTS).items():
        alone, together = (trainer(stage, start, at / name, **settings, **own).train() for at in (tmp_path, two))
        assert_same_updates(tmp_path / name, two / name)
        metric = {"sft": "loss", "reward": "log_loss", "dpo": "kl", "ppo": "reward_after"}[stage]
        assert getattr(together, metric) == pytest.approx(getattr(alone, metric), rel=1e-3, abs=1e-4)
    for stage in STAGES:
        assert len(metrics(two / f"to-one-{stage}")) == (1 if stage == "ppo" else 3)
        trainer(stage, start, two / f"to-one-{stage}", **settings).train()
        assert_same_updates(tmp_path / stage, two / f"to-one-{stage}")
        assert_same_updates(tmp_path / stage, two / f"from-one-{stage}")
    assert [row["skipped"] for row in metrics(two / "nan")] == [0, 1, 0, 0, 0]
    assert all(row["empty"] >= 1 / 3 and not row["skipped"] for row in metrics(two / "silent"))
    assert all(
        row["sampler_gap"] < 0.05 and not row["skipped"] for row in metrics(two / "bf16") + metrics(two / "fp16")
    )


@pytest.mark.parametrize("name", ["stablelm", "gemma4-hub"])
def test_a_model_that_refuses_packing_and_a_multimodal_one_train_sharded_as_they_do_alone(name, tmp_path):
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(40))
    model = families.save(name, tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(f"{{model: {model}, precision: fp32, lora: null, sft: {{data: qa.jsonl}}}}")
    command = ["sft", str(tmp_path / "recipe.yaml"), "--output"]
    environment = os.environ | {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    subprocess.run([*TORCHRUN, "-m", "rlhf", *command, tmp_path / "two"], env=environment, check=True, timeout=300)
    assert main([*command, str(tmp_path / "one")]) == 0
    assert_same_updates(tmp_path / "one" / "sft", tmp_path / "two" / "sft")


def test_two_machines_on_loopback_finish_a_recipe_from_the_shipped_config(model, tmp_path):
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(40))
    tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(40))
    (tmp_path / "recipe.yaml").write_text(f"""
model: {model()}
output: run
sft: {{data: qa.jsonl, lora: null}}
reward: {{data: votes.jsonl}}
ppo: {{iterations: 2, max_new_tokens: 6, require_useful_reward: false, lora: null}}
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={BUNDLED}/accelerate/multi-node.yaml"]
    launch += ["--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    nodes = [
        subprocess.Popen([*launch, f"--machine_rank={n}", "-m", "rlhf", "run", tmp_path / "recipe.yaml"])
        for n in (0, 1)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert (tmp_path / "run" / "report.html").exists() and len(metrics(tmp_path / "run" / "ppo")) == 2


@pytest.mark.parametrize("path", sorted((BUNDLED / "accelerate").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_shipped_config(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(path)).num_processes >= 8


def test_deepspeed_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(UserError, match="DeepSpeed is not supported"):
        DistributedContext()


def test_ranks_get_every_item_once_and_like_loads():
    dist, costs, shares = DistributedContext(), [900, 10, 850, 20, 30, 400, 5, 420, 15], []
    dist.world_size = 3
    for dist.rank in range(3):
        shares.append(dist.balanced_indices(costs))
    assert sorted(at for share in shares for at in share) == list(range(len(costs)))
    assert sorted(sum(costs[at] for at in share) for share in shares) == [875, 875, 900]
