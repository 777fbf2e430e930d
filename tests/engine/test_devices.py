"""A GPU that torch cannot use, simulated with a fake nvidia-smi and a fake PCI bus."""

import os

import pytest
import torch

from rlhf.cli import main
from rlhf.engine import devices
from tests import tiny

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="torch can use this machine's GPU")
ANSWERS, FAILS = "echo 'NVIDIA GeForce RTX 3060, 470.82.01'", "echo 'Driver/library version mismatch'; exit 18"


@pytest.fixture
def train(model, tmp_path, monkeypatch, capsys):
    """`train(script, gpu)` runs SFT with that script as nvidia-smi, and returns the exit status and stderr."""
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(9))
    (tmp_path / "recipe.yaml").write_text(f"model: {model()}\noutput: run\nsft: {{data: qa.jsonl}}")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path / "bus")
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def run(script, gpu=True):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        (slot := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n" if gpu else "0x8086\n")
        (slot / "class").write_text("0x030000\n")
        devices.check_for_unusable_gpu.cache_clear()
        return main(["run", str(tmp_path / "recipe.yaml")]), capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("build", "cause", "remedy"),
    [
        ("13.2", "CUDA 13.2, which does not start under driver 470.82.01", "Update the driver"),
        (None, "no CUDA", "Install"),
    ],
)
def test_an_old_driver_or_a_cpu_build_stops_the_run(build, cause, remedy, train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", build)
    status, stderr = train(ANSWERS)
    assert status == 2 and not (tmp_path / "run").exists()
    assert all(words in stderr for words in ("RTX 3060", cause, remedy, "ACCELERATE_USE_CPU=1"))


@pytest.mark.parametrize(("name", "value"), [("ACCELERATE_USE_CPU", "1"), ("CUDA_VISIBLE_DEVICES", "")])
def test_the_cpu_can_be_asked_for(name, value, train, monkeypatch):
    monkeypatch.setenv(name, value)
    status, stderr = train(ANSWERS)
    assert status == 0 and "Device: cpu." in stderr and "RTX" not in stderr


@pytest.mark.parametrize("gpu", [True, False])
def test_a_driver_that_does_not_answer_is_named_if_there_is_a_gpu(gpu, train):
    status, stderr = train(FAILS, gpu)
    assert status == 0 and ("version mismatch" in stderr.partition("sft data")[0]) == gpu
