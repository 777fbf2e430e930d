"""A run knows its inputs and owns its folder."""

import io
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from rich.console import Console

from rlhf import SFTTrainer, UserError, console
from rlhf.cli import main
from rlhf.models import folders
from rlhf.rewards.code import code_digest
from tests import tiny
from tests.trainers.ranks import before_step, terminate
from tests.trainers.stages import trainer
from tests.trainers.test_runs import assert_same_updates, metrics

REWARDS = """
import helper

LIMIT, WORDS, calls, count = 3, ["good"], [], 0
UNRELATED = 1


def scaled(n):
    return n / 2


def score(prompts, replies):
    global count
    count += 1
    calls.append(count)
    return [scaled(min(len(reply), LIMIT)) + (reply in WORDS) + helper.BONUS for reply in replies]
"""
RECIPE = """
model: {model}
output: run
precision: fp32
sft: {{data: qa.jsonl, learning_rate: 1e-2, save_every: 1}}
ppo: {{iterations: 5, max_new_tokens: 4, guard: {{replies: 8}}, eval_size: 4, rewards: [{reward}]}}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    tiny.save_model(folder / "base")
    tiny.write_rows(folder / "qa.jsonl", tiny.questions(60))
    Path("rewards.py").write_text(REWARDS)
    Path("helper.py").write_text("BONUS = 1\n")
    Path("recipe.yaml").write_text(RECIPE.format(model="./base", reward="{function: rewards.py:score}"))
    yield folder
    sys.modules.pop("helper", None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`hub(name, ...)` makes a new commit of a model the main one, in the Hub's cache as a download would leave it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def publish(name, seed, **options):
        repository, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", str(seed) * 40
        tiny.save_model(repository / "snapshots" / commit, seed=seed, **options)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        folders._hub_file.cache_clear()  # as in a new process
        return commit

    yield publish
    folders._hub_file.cache_clear()


def run(command, status=0):
    assert main(command.split()) == status


@pytest.mark.parametrize("flag", ["--from ppo", "--extend ppo --ppo.iterations 9"])
def test_a_redo_that_is_stopped_resumes_under_the_same_command(flag, project, capsys):
    run("run recipe.yaml")
    shutil.copytree("run", "unbroken")
    run(f"ppo recipe.yaml {flag} --output unbroken")
    with before_step(3 if "from" in flag else 7, terminate), pytest.raises(SystemExit):
        run(f"ppo recipe.yaml {flag}")
    capsys.readouterr()
    run(f"ppo recipe.yaml {flag}")
    assert f"resuming from step {3 if 'from' in flag else 7}" in capsys.readouterr().err
    assert_same_updates(Path("run/ppo"), Path("unbroken/ppo"))
    assert os.listdir("run/earlier") == ["1"] and sorted(os.listdir("run")) == sorted(os.listdir("unbroken"))


@pytest.mark.parametrize(
    ("file", "old", "new", "noticed"),
    [
        ("rewards.py", "= 3,", "= 4,", True),
        ("rewards.py", '"good"', '"bad"', True),
        ("rewards.py", "n / 2", "n / 3", True),
        ("helper.py", "1", "22", True),
        ("rewards.py", "UNRELATED = 1", "UNRELATED = 2  # and a comment", False),
    ],
)
def test_a_change_to_what_a_reward_function_reaches_is_noticed(file, old, new, noticed, project, capsys):
    run("run recipe.yaml")
    Path(file).write_text(Path(file).read_text().replace(old, new))
    del sys.modules["helper"]
    for command in ("ppo recipe.yaml", "ppo recipe.yaml --extend ppo --ppo.iterations 6"):
        run(command, 2 * noticed)
        assert ("the rewards' code or commits changed" in capsys.readouterr().err) == noticed


def test_closures_objects_and_partials_are_known_by_their_values_and_not_by_their_counters():
    class Scaled:
        def __init__(self, scale):
            self.scale, self.calls, self.log = scale, 0, []

        def __call__(self, prompts, replies):
            self.calls += 1
            self.log.append(replies)

    def closure(scale):
        return lambda prompts, replies: scale

    for make in (Scaled, closure, lambda n: partial(max, n), lambda n: Scaled(n).__call__):
        used = make(1)
        used(0, 0)
        assert code_digest(used) == code_digest(make(1)) != code_digest(make(2))


def test_a_new_commit_of_a_hub_reward_model_is_another_run(project, hub, capsys):
    hub("org/scorer", 1, head="SequenceClassification", num_labels=1)
    Path("recipe.yaml").write_text(RECIPE.format(model="./base", reward="{model: org/scorer}"))
    run("run recipe.yaml")
    hub("org/scorer", 2, head="SequenceClassification", num_labels=1)
    run("run recipe.yaml", 2)
    assert "holds a different run" in capsys.readouterr().err
    run(f'run recipe.yaml --ppo.rewards [{{"model":"org/scorer@{"1" * 40}"}}] --ppo.save_every 3')


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_stays_on_the_commit_that_it_began_with(recorded, project, hub):
    first = hub("org/base", 1)
    Path("recipe.yaml").write_text(RECIPE.format(model="org/base", reward="{function: rewards.py:score}"))
    run("run recipe.yaml --output unbroken")
    with before_step(2, terminate), pytest.raises(SystemExit):
        run("run recipe.yaml")
    hub("org/base", 2)
    run("run recipe.yaml")
    run(f"sft recipe.yaml --output named --model org/base@{first}")
    for stage in ("run/ppo", "run/sft", "named/sft"):
        assert_same_updates(Path(stage), Path("unbroken", Path(stage).name))
    adapter = json.loads((path := Path("run/ppo/model/adapter_config.json")).read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/base", first)
    if recorded:
        run("export run/ppo --output adapter --adapter")
        assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == first
        assert "base_model: org/base\n" in Path("adapter/README.md").read_text()
    else:
        path.write_text(json.dumps(adapter | {"revision": None}))
    run("export run/ppo --output now")
    run("export unbroken/ppo --output then")
    assert tiny.same_weights(Path("now"), Path("then"), 1e-4)
    run(f"sft recipe.yaml --model org/base@{'2' * 40}", 2)


@pytest.mark.parametrize("settings", ["", "--sft.lora null"])
@pytest.mark.parametrize("way", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_project_works_by_itself(way, settings, project, tmp_path, monkeypatch):
    run(f"run recipe.yaml {settings} --output unbroken")
    run("export unbroken/ppo --output expected")
    run(f"sft recipe.yaml {settings}")
    with before_step(2, terminate), pytest.raises(SystemExit):
        run(f"ppo recipe.yaml {settings}")
    monkeypatch.chdir(way(project, tmp_path / "other"))
    sys.path.remove(str(project))
    del sys.modules["helper"]
    for stale in (project / "base", project / "run/sft/model") if project.exists() else ():
        tiny.save_model(stale, seed=7)
    run(f"run recipe.yaml {settings}")
    run("export run/ppo --output exported")
    assert tiny.same_weights(Path("exported"), Path("expected"), 1e-4)


@pytest.mark.parametrize("flags", ["", "--from sft"])
@pytest.mark.parametrize("own", ["report.html", "methods.json", "ppo/notes.txt", "ppo/settings.json", "sft"])
def test_files_that_a_run_did_not_write_are_never_touched(own, flags, project):
    (path := Path("docs", own)).parent.mkdir(parents=True)
    path.write_text("{}")
    before = sorted(Path("docs").rglob("*"))
    run(f"run recipe.yaml --output docs {flags}", 2)
    assert sorted(Path("docs").rglob("*")) == before and path.read_text() == "{}"


def test_a_checkpoint_does_not_depend_on_the_order_of_the_weights(sft, tmp_path, monkeypatch):
    trainer("ppo", sft().model, tmp_path / "whole").train()
    with before_step(8, terminate), pytest.raises(SystemExit):
        trainer("ppo", sft().model, tmp_path / "broken").train()
    listed = torch.nn.Module.named_parameters
    with monkeypatch.context() as patch:
        patch.setattr(transformers.LlamaForCausalLM, "named_parameters", lambda *a, **k: reversed([*listed(*a, **k)]))
        trainer("ppo", sft().model, tmp_path / "broken").train()
    assert_same_updates(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("call", range(4, 11))
def test_a_reward_that_raises_once_loses_no_iteration(call, sft, tmp_path, capsys):
    calls = []

    def flaky(prompts, replies):
        calls.append(1)
        return 1 / 0 if len(calls) == call else tiny.letters(prompts, replies)

    start = partial(trainer, "ppo", sft().model, reward=flaky, save_every=99, epochs=1, minibatches=1)
    with pytest.raises(UserError, match="ZeroDivisionError"):
        start(tmp_path / "broken").train()
    done = len(metrics(tmp_path / "broken"))
    start(tmp_path / "broken").train()
    assert f"resuming from step {done}" in capsys.readouterr().err
    start(tmp_path / "whole").train()
    assert_same_updates(tmp_path / "whole", tmp_path / "broken")
    for log in ("checks.jsonl", "samples.jsonl"):
        whole, broken = (
            [(r["step"], r["reward"]) for r in tiny.rows_of(tmp_path / at / log)] for at in ("whole", "broken")
        )
        assert whole == broken


def test_a_full_disk_late_in_an_export_is_one_line_and_leaves_nothing(sft, tmp_path, monkeypatch, capsys):
    save = transformers.PreTrainedTokenizerFast.save_pretrained

    def on_a_full_disk(self, folder):
        Path(folder, "tokenizer.json").symlink_to("/dev/full")
        return save(self, folder)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", on_a_full_disk)
    run(f"export {sft().model} --output {tmp_path}/out", 2)
    assert "No space left" in capsys.readouterr().err and not os.listdir(tmp_path)


def test_large_data_is_prepared_without_a_cache_that_can_be_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.utils._cache_assets, "HF_ASSETS_CACHE", "/proc/self/read-only")
    summary = SFTTrainer(model(), [{"text": f"red {n}"} for n in range(13000)]).data.summary
    assert summary["read"] == summary["train"] + summary["validation"] + summary["test"] == 13000


@pytest.mark.parametrize("name", ["lr{1e-4}", "run[old]", "[/bold]"])
def test_a_name_is_shown_as_it_is_on_a_terminal(name, monkeypatch):
    monkeypatch.setattr(console, "console", Console(file=(screen := io.StringIO()), force_terminal=True, width=100))
    with console.progress(name, 1) as advance:
        advance("")
    assert name in screen.getvalue()


@pytest.mark.parametrize("kills", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_a_command_that_is_killed_at_random_and_repeated_ends_as_an_unbroken_one(kills, project):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.trainers.killed_commands", str(kills)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
