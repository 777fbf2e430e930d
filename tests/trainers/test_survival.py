"""Kills, signals, a full disk, damage, too little memory, and extending a finished run."""

import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors import SafetensorError

from rlhf import UserError
from rlhf.cli import main
from rlhf.data.encoding import TokenSequence
from rlhf.engine.budget import SAMPLING
from rlhf.engine.network import Network
from rlhf.rollout.samplers.packed import PackedSampler
from rlhf.runs import checkpoints
from rlhf.runs.writer import StageWriter
from tests import tiny
from tests.trainers.ranks import before_step, terminate
from tests.trainers.stages import STAGES, trainer
from tests.trainers.test_runs import assert_same_updates, metrics


@pytest.fixture(autouse=True)
def ready(sft):
    """The start is trained before any fault is put in the way; and Ctrl-C works even in a background job."""
    sft()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def assert_identical(first, second):
    assert tiny.same_weights(first / "model", second / "model")
    assert metrics(first) == metrics(second)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_a_stage_killed_at_random_moments_ends_as_an_unbroken_one(kills, sft, tmp_path):
    subprocess.run([sys.executable, "-m", "tests.trainers.kills", sft().model, tmp_path, str(kills)], check=True)
    for stage in STAGES:
        whole, broken = tmp_path / f"whole-{stage}", list(tmp_path.glob(f"{stage}-*"))
        assert broken
        for folder in broken:
            assert_identical(whole, folder)
            assert {path.name for path in folder.iterdir()} == {path.name for path in whole.iterdir()}
            for log in ("samples.jsonl", "held_out.jsonl") * (stage == "ppo"):
                assert (whole / log).read_bytes() == (folder / log).read_bytes()


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_step_and_exits(number, ending, sft, tmp_path, capsys):
    handler, whole, broken = signal.getsignal(number), tmp_path / "whole", tmp_path / "broken"
    with before_step(3, lambda _: os.kill(os.getpid(), number)), pytest.raises(ending):
        trainer("sft", sft().model, broken, save_every=99).train()
    assert signal.getsignal(number) is handler
    for folder in (whole, broken):
        trainer("sft", sft().model, folder).train()
    assert "resuming from step 3" in capsys.readouterr().err
    assert_identical(whole, broken)


def test_a_second_ctrl_c_does_not_wait(sft, tmp_path):
    with before_step(1, lambda _: [signal.raise_signal(signal.SIGINT) for _ in "12"]), pytest.raises(KeyboardInterrupt):
        trainer("sft", sft().model, tmp_path).train()
    assert not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), SafetensorError("No space left")])
def test_a_full_disk_leaves_the_last_checkpoint(error, sft, tmp_path, monkeypatch, capsys):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise error

    with before_step(3, lambda _: monkeypatch.setattr(checkpoints, "save_file", fill)):  # noqa: SIM117
        with pytest.raises(UserError, match=r"(?s)No space left.*resumes from the last checkpoint"):
            trainer("sft", sft().model, tmp_path / "broken").train()
    assert not list((tmp_path / "broken").glob(".*partial"))
    monkeypatch.undo()
    for name in ("whole", "broken"):
        trainer("sft", sft().model, tmp_path / name).train()
    assert "resuming from step 2" in capsys.readouterr().err
    assert_identical(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b'step\\": 3', b'step\\": 4'),
        lambda data: data.replace(b'"crc32"', b'"crc33"'),
    ],
    ids=["cut", "empty", "one bit", "its place", "no checksum"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, sft, tmp_path, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with before_step(3, terminate), pytest.raises(SystemExit):
        trainer("sft", sft().model, broken).train()
    newest, previous = checkpoints.Checkpoints(broken).paths
    good = previous.read_bytes()
    newest.write_bytes(damage(newest.read_bytes()))
    previous.write_bytes(good[:-1])
    with pytest.raises(UserError, match="no intact checkpoint"):
        trainer("sft", sft().model, broken).train()
    previous.write_bytes(good)
    for folder in (whole, broken):
        trainer("sft", sft().model, folder).train()
    assert "resuming from step 2" in capsys.readouterr().err
    assert_identical(whole, broken)


@pytest.mark.parametrize("stage", STAGES)
def test_running_out_of_memory_shrinks_the_pass_and_changes_no_update(stage, sft, tmp_path, monkeypatch, capsys):
    settings = {"synthetic_negatives": 0} if stage == "reward" else {}  # a row is never split, and must fit 64 tokens
    trainer(stage, sft().model, tmp_path / "roomy", **settings).train()
    hidden, decode, passes = Network.hidden, PackedSampler.decode, []

    def small(self, sequences):
        passes.append(torch.is_grad_enabled())
        # Once, after an earlier pass of the same step has added its gradients.
        if sum(len(each.ids) for each in sequences) > 64 or (passes[-1] and sum(passes) == 7 and len(sequences) > 2):
            raise torch.OutOfMemoryError
        return hidden(self, sequences)

    def few(self, prompts, *others):
        # The self-check is spared, since another sampler would take over.
        if len(prompts) > 2 and prompts != [ids.tolist() for ids in self.policy.probe_ids()]:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return decode(self, prompts, *others)

    monkeypatch.setattr(Network, "hidden", small)
    monkeypatch.setattr(PackedSampler, "decode", few)
    trainer(stage, sft().model, tmp_path / "tight", **settings).train()
    said = capsys.readouterr().err
    assert "Out of memory; trying again" in said
    if stage == "ppo":
        assert f"tokens in {SAMPLING}" in said
    assert_same_updates(tmp_path / "roomy", tmp_path / "tight")


def test_a_retry_drops_the_gradients_of_the_passes_before_it(sft, policy):
    ours, sequences = policy(sft().model, micro_batch_tokens=20), [tiny_sequence(n) for n in range(4)]
    failures = [torch.OutOfMemoryError()]

    def gradients(fail):
        def loss(rows):
            if fail and 3 in rows and failures:
                raise failures.pop()
            return ours.log_probs([sequences[at] for at in rows])[:, :1].sum(0)

        ours.core.zero_grad()
        ours.run_micro_batches(loss, [[each] for each in sequences])
        return [parameter.grad for parameter in ours.parameters]

    torch.testing.assert_close(gradients(False), gradients(True), atol=1e-4, rtol=1e-4)
    assert not failures


def tiny_sequence(start):
    return TokenSequence.of_completion([10 + start, 20, 21, 22], [30, 31, 32, 33, 34])


def test_a_row_that_never_fits_names_the_settings(sft, tmp_path, monkeypatch):
    hidden = Network.hidden

    def none(self, sequences):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return hidden(self, sequences)

    monkeypatch.setattr(Network, "hidden", none)
    with pytest.raises(UserError, match=r"out of memory.*activation_checkpointing"):
        trainer("sft", sft().model, tmp_path).train()


@pytest.mark.parametrize("stage", STAGES)
def test_an_extension_at_a_constant_rate_is_the_longer_run(stage, sft, tmp_path, capsys):
    steady = {"schedule": "constant", "warmup": 0} | ({"guard": None} if stage == "ppo" else {"batch_size": 1})
    short, long = ({"iterations": n} if stage == "ppo" else {"epochs": n / 16} for n in (3, 5))
    first = trainer(stage, sft().model, tmp_path / "short", **steady, **short).train()
    trainer(stage, sft().model, tmp_path / "long", **steady, **long).train()
    trainer(stage, sft().model, tmp_path / "more", **steady, **long).train(extends=tmp_path / "short")
    assert "constant schedule, beginning at 0.001" in capsys.readouterr().err
    assert_identical(tmp_path / "long", tmp_path / "more")
    assert trainer(stage, sft().model, tmp_path / "short", **steady, **short).train() == first
    for settings, message in [(short, "raise"), (long | {"seed": 1}, "seed was 0 and is now 1")]:
        with pytest.raises(UserError, match=message):
            trainer(stage, sft().model, tmp_path / "no", **steady, **settings).train(extends=tmp_path / "short")


def test_an_extension_takes_up_the_rows_after_a_short_last_step(sft, tmp_path):
    trainer("sft", sft().model, tmp_path / "one", epochs=1, batch_size=7).train()
    trainer("sft", sft().model, tmp_path / "two", epochs=2, batch_size=7).train(extends=tmp_path / "one")
    once, twice = (sum(row["tokens"] for row in metrics(tmp_path / name)) for name in ("one", "two"))
    assert twice == 2 * once


def test_the_command_extends_a_stage_keeps_the_old_one_and_redoes_the_later(model, tmp_path, monkeypatch, capsys):
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(40))
    (tmp_path / "recipe.yaml").write_text(
        f"model: {model()}\noutput: run\nsft: {{data: qa.jsonl}}\n"
        "ppo: {iterations: 2, max_new_tokens: 5, rewards: [{function: 'tests.tiny:letters'}]}"
    )
    run, command = tmp_path / "run", ["run", str(tmp_path / "recipe.yaml")]
    assert main([*command, "--extend", "sft"]) == 2 and main(command) == 0
    before, command = metrics(run / "sft"), [*command, "--sft.epochs", "3"]
    assert main(command) == 2 and "add `--extend sft`" in capsys.readouterr().err
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        copy = shutil.copyfile
        patch.setattr(shutil, "copyfile", lambda old, new: 1 / 0 if "checkpoint" in old.name else copy(old, new))
        main([*command, "--extend", "sft"])
    with before_step(len(before) + 1, terminate), pytest.raises(SystemExit):
        main([*command, "--extend", "sft"])
    assert f"extended from {len(before)} steps" in capsys.readouterr().err
    assert main([*command, "--extend", "sft"]) == main([*command, "--extend", "sft"]) == main(command) == 0
    assert metrics(run / "sft")[: len(before)] == before == metrics(run / "earlier" / "1" / "sft")
    assert [row["step"] for row in metrics(run / "sft")] == list(range(1, len(metrics(run / "sft")) + 1))
    assert json.loads((run / "sft" / "settings.json").read_text())["extends"] == {"epochs": 1}
    assert (run / "earlier" / "1" / "ppo" / "summary.json").exists() and not (run / "earlier" / "2").exists()
    assert main([*command, "--ppo.iterations", "4", "--extend", "ppo"]) == 0 and len(metrics(run / "ppo")) == 4


@pytest.mark.parametrize("iterations", [60, pytest.param(500, marks=pytest.mark.slow)])
def test_memory_stays_flat_over_ppos_iterations(iterations, sft, tmp_path, monkeypatch):
    seen, log_metrics = {}, StageWriter.log_metrics

    def look(self, log, row):
        if log == "metrics" and row["step"] in (iterations // 3, iterations):
            tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
            seen[row["step"]] = psutil.Process().memory_info().rss / 2**20, tensors
        log_metrics(self, log, row)

    monkeypatch.setattr(StageWriter, "log_metrics", look)
    settings = {"iterations": iterations, "epochs": 1, "minibatches": 1, "save_every": 10, "learning_rate": 1e-5}
    gc.collect()
    trainer("ppo", sft().model, tmp_path, **settings).train()
    print(seen)
    (size, tensors), (later_size, later_tensors) = seen.values()
    assert later_size - size < 10 and later_tensors - tensors < 20
