"""The whole product on devices that are not the CPU, against the CPU's numbers."""

import io
import json
import sys
from unittest import mock

import pytest

from rlhf.cli import main
from tests import tiny
from tests.simulated.host import KINDS
from tests.trainers.ranks import before_step, terminate
from tests.trainers.stages import STAGES, trainer
from tests.trainers.test_runs import assert_same_updates

pytestmark = pytest.mark.simulated
DEVICES = {"generic": "sim:0", "cuda": "cuda:0 (H100)", "mps": "mps:0"}
SHORT = {"iterations": 2, "epochs": 1, "minibatches": 2, "max_new_tokens": 6, "eval_size": 4}
METHODS = {
    **{stage: (stage, {}) for stage in STAGES[:3]},
    "separate": ("ppo", SHORT),
    "head": ("ppo", SHORT | {"critic": "head", "minibatches": 1}),
    "rloo": ("ppo", SHORT | {"critic": "none", "mixed": True}),
    "grpo": ("ppo", SHORT | {"critic": "none", "estimator": "grpo"}),
}


def train(method, start, reward, output, **settings):
    stage, own = METHODS[method]
    trainer(stage, start, output, reward, **own | settings).train()


def interrupt(*arguments, step):
    with before_step(step, terminate), pytest.raises(SystemExit):
        train(*arguments)


def command(*arguments, typed=""):
    with mock.patch.object(sys, "stdin", io.StringIO(typed)):
        return main(list(map(str, arguments)))


def assert_near(ours, theirs):
    """Two results in JSON values have the same texts, and the same numbers but for rounding and times."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = ([each[key] for key in ours if key != "seconds"] for each in (ours, theirs))
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_near(*pair)
    else:
        assert ours == (pytest.approx(theirs, rel=2e-3, abs=1e-3) if isinstance(theirs, float) else theirs)


def assert_same_run(first, second):
    assert_same_updates(first, second)
    assert_near(*(json.loads((each / "summary.json").read_text()) for each in (first, second)))


@pytest.mark.parametrize("lora", [{}, {"lora": None}], ids=["lora", "all weights"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_stage_gives_the_cpus_numbers(kind, method, lora, on, sft, reward, tmp_path, capsys):
    start = method, sft().model, reward().model
    on(kind)(train, *start, tmp_path / "there", **lora)
    assert f"Device: {DEVICES[kind]}. Precision: fp32." in capsys.readouterr().err
    train(*start, tmp_path / "here", **lora)
    assert_same_run(tmp_path / "here", tmp_path / "there")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bloom", {}), ("gpt2", {}), ("llama", {"activation_checkpointing": True}), ("llama", {"quantize": "4bit"})],
    ids=["padded", "gpt2", "recomputed", "4 bits"],
)
def test_ppos_other_paths_give_the_cpus_numbers(family, settings, on, sft, tmp_path):
    start = "separate", sft(family).model, tiny.letters
    on("generic")(train, *start, tmp_path / "there", **settings)
    train(*start, tmp_path / "here", **settings)
    assert_same_run(tmp_path / "here", tmp_path / "there")


@pytest.mark.parametrize("method", ["sft", "reward", "dpo", "separate"])
def test_a_stage_resumes_on_the_device_from_its_own_checkpoint_or_the_cpus(method, on, sft, tmp_path, capsys):
    start, there = (method, sft().model, tiny.letters), on("generic")
    train(*start, tmp_path / "whole")
    there(interrupt, *start, tmp_path / "own", step=2)
    interrupt(*start, tmp_path / "cpu", step=2)
    for name in ("own", "cpu"):
        there(train, *start, tmp_path / name)
        assert "resuming from step" in capsys.readouterr().err
        assert_same_run(tmp_path / "whole", tmp_path / name)


@pytest.mark.parametrize(
    "line",
    [
        "sample {run}/ppo --prompts {prompts} --output {output}",
        "sample {run}/ppo --prompts {prompts} --output {output} --best-of 2 --reward {run}/reward",
        "score {run}/reward {votes} --json",
        "score {run}/reward {votes} --json --scores-only",
        "compare {run}/sft {run}/ppo --prompts {prompts} --judge {run}/reward --json",
        "compare {run}/sft {run}/ppo --prompts {prompts} --judge {judge} --json",
        "chat {run}/ppo",
    ],
    ids=["sample", "best of", "accuracy", "scores", "compare", "language model judge", "chat"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_command_gives_the_cpus_output(kind, line, on, run, tmp_path, capsys):
    files = {
        "prompts": tiny.write_rows(tmp_path / "prompts.jsonl", tiny.questions(4, seed=3)),
        "votes": tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(6, seed=3)),
        "judge": tiny.save_model(tmp_path / "judge", max_position_embeddings=1024),
    }
    capsys.readouterr()
    outputs = []
    for device, call in ((DEVICES[kind], on(kind)), ("cpu", lambda function, *a, **k: function(*a, **k))):
        path = tmp_path / f"{len(outputs)}.jsonl"
        arguments = [word.format(run=run, output=path, **files) for word in line.split()]
        assert call(command, *arguments, "--precision", "fp32", typed="red\nblue\n") == 0
        out, err = capsys.readouterr()
        assert err.count("Device: ") == err.count(f"Device: {device}. Precision: fp32.") == 1
        outputs.append(tiny.rows_of(path) if path.exists() else json.loads(out) if "--json" in line else out.strip())
    assert outputs[0]
    assert_near(*outputs)


@pytest.mark.parametrize("stage", ["ppo", "reward"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_is_the_same_beside_any_device(kind, stage, on, run, tmp_path, capsys):
    assert on(kind)(command, "export", run / stage, "--output", tmp_path / "there") == 0
    assert "Device: cpu. Precision: fp32." in capsys.readouterr().err
    assert command("export", run / stage, "--output", tmp_path / "here") == 0
    assert tiny.same_weights(tmp_path / "here", tmp_path / "there")
