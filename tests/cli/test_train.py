"""Recipes through the command line, on tiny models."""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rlhf import RewardModel
from rlhf.cli import main
from rlhf.data.read import read_comparisons, read_demonstrations, read_prompts
from rlhf.data.splits import prefix_keys
from rlhf.recipe.loading import BUNDLED, load_recipe
from rlhf.trainers.datasets import Comparisons, Demonstrations, Prompts, row_keys
from tests import tiny

RECIPE = """\
model: {model}
output: out
system: owl
precision: fp32
sft: {{data: qa.jsonl, learning_rate: 1e-2}}
reward: {{data: votes.jsonl, learning_rate: 1e-2, epochs: 2}}
ppo:
  iterations: 2
  max_new_tokens: 6
  rewards:
    - {{model: reward}}
    - {{function: mine.py:size, weight: 0.1}}
  judge: {{function: mine.py:size}}
"""


@pytest.fixture
def project(model, tmp_path, monkeypatch):
    """A recipe and its files in project/, with the working folder beside it."""
    folder = tmp_path / "project"
    folder.mkdir()
    tiny.write_rows(folder / "qa.jsonl", tiny.questions(40))
    tiny.write_rows(folder / "votes.jsonl", tiny.pairs(150))
    (folder / "mine.py").write_text("def size(prompts, replies):\n    return [len(reply) for reply in replies]\n")
    (folder / "recipe.yaml").write_text(RECIPE.format(model=model()))
    monkeypatch.chdir(tmp_path)
    return folder


def rlhf(command, *arguments):
    return main([command, "project/recipe.yaml", *arguments])


def test_a_run_is_made_then_skipped_then_redone_from_a_stage(project, capsys):
    out = project / "out"
    assert rlhf("run") == 0
    said = capsys.readouterr()
    assert all(
        words in said.err
        for words in ("Held out:", "By the judge", "no second opinion", "project/out/ppo/model", "Next:")
    )
    assert not said.out
    assert {"reward/model", "reward/size"} <= tiny.rows_of(out / "ppo" / "metrics.jsonl")[0].keys()
    assert "owl" in (out / "ppo" / "model" / "chat_template.jinja").read_text()

    assert rlhf("run") == 0
    assert capsys.readouterr().err.count("already finished") == 3

    tiny.write_rows(project / "votes.jsonl", tiny.pairs(170))
    assert rlhf("run") == 2
    assert "the data changed" in capsys.readouterr().err
    assert rlhf("run", "--from", "reward") == 0
    assert sorted(path.name for path in (out / "earlier" / "1").iterdir()) == ["ppo", "report.html", "reward"]
    assert json.loads((out / "reward" / "summary.json").read_text())["data"]["read"] == 170


def test_stages_run_one_at_a_time_in_order_under_one_system_prompt(project, model, capsys):
    assert rlhf("ppo") == 2
    assert "Run `rlhf sft` first" in capsys.readouterr().err
    assert rlhf("sft", "--sft.epochs", "2") == 0
    assert rlhf("reward", "--system", "fig") == 2
    assert "`system` must be the same in every stage" in capsys.readouterr().err
    assert rlhf("reward", "--model", model("gpt2")) == 2
    assert "trained from another model" in capsys.readouterr().err
    assert rlhf("reward") == 0
    assert rlhf("ppo", "--ppo.eval_data", "project/qa.jsonl") == 2
    assert "of the prompts that are now in eval_data" in capsys.readouterr().err
    assert rlhf("ppo") == rlhf("run", "--sft.epochs", "2") == 0
    assert capsys.readouterr().err.count("already finished") == 3


def test_stages_that_are_set_aside_keep_their_own_base_and_a_needed_one_stays(project, capsys):
    out, full = project / "out", ["--sft.lora", "null", "--sft.learning_rate", "1e-3"]
    assert rlhf("run", *full) == 0
    assert rlhf("run", *full, "--from", "ppo", "--ppo.init", "project/out/ppo") == 2
    assert "--from would move" in capsys.readouterr().err
    before = RewardModel(out / "reward")(["red"], ["good"])
    assert rlhf("reward", "--from", "reward") == rlhf("sft", *full, "--seed", "1", "--from", "sft") == 0
    assert RewardModel(out / "earlier" / "1" / "reward")(["red"], ["good"]) == before
    config = json.loads((out / "earlier" / "1" / "ppo" / "model" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(out / "earlier" / "2" / "sft" / "model")


def test_a_model_of_the_wrong_kind_is_found_before_the_first_stage_trains(project, reward, tmp_path, capsys):
    other = tiny.save_model(tmp_path / "other", words=tiny.tokenizer(words=["zebra"]))
    pickled = Path(tiny.save_model(tmp_path / "pickled"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    for key, model, message in [
        ("--ppo.reference", other, "another tokenizer"),
        ("--ppo.init", reward().model, "is a reward model"),
        ("--reward.model", pickled, "no safetensors"),
    ]:
        assert rlhf("run", key, str(model)) == 2
        assert message in capsys.readouterr().err
    assert not (project / "out").exists()


def test_no_stage_trains_on_what_any_is_judged_on(project, monkeypatch):
    shared = [row["prompt"][0]["content"] for row in tiny.pairs(150)]
    tiny.write_rows(project / "qa.jsonl", [{"question": text.upper(), "answer": "cat"} for text in shared])
    tiny.write_rows(project / "mine.jsonl", [{"prompt": text} for text in shared[:20]])
    trained, judged, datasets = set(), set(), []
    for kind in (Demonstrations, Comparisons, Prompts):

        def encode(self, rows, tally, original=kind.encode):
            keys = judged if any(self is each for each in datasets) else trained  # training rows come first
            keys.update(row_keys(row)[0] for row in rows)
            datasets.append(self)
            return original(self, rows, tally)

        monkeypatch.setattr(kind, "encode", encode)
    assert rlhf("run", "--ppo.eval_data", "project/mine.jsonl") == 0
    assert len(trained) > 90
    assert {prefix_keys(text)[0] for text in shared[:20]} < judged
    assert not trained & judged


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["--ppo.iteration", "3"], "ppo.iteration"),
        (["--ppo.iterations", "0"], "in `ppo`, iterations must be at least 1"),
        (["--ppo.max_new_tokens", "999"], "no room for a prompt"),
        (["--ppo.data", "nothing.csv"], "nothing.csv: no such file"),
        (["--ppo.rewards", "[{function: 'project/mine.py:other'}]"], "no function other"),
        (["--ppo.rewards", "[{weight: 2}]"], "either `model` or `function`"),
        (["--ppo.reference", "./nowhere"], "no model folder"),
        (["--ppo.chat", "false"], "ppo.chat"),
        (["--ppo.data", "{path: project/qa.jsonl, chat: false}"], "chat prompts"),
        (["--reward.data", "project/qa.jsonl"], "qa.jsonl"),
        (["--reward.model", "./nowhere"], "no model folder"),
        (["--ppo.lora.targets", "[nothing]"], "lora.targets names no layer"),
        (["--lora.targets", "("], "not a regular expression"),
        (["--sft.data+", "more.csv"], "give the whole list"),
        (["--split.test", "0.95"], "nothing to train on"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_trains(overrides, message, project, capsys):
    assert rlhf("run", *overrides) == 2
    assert message in capsys.readouterr().err
    assert not list(project.glob("out/*/metrics.jsonl"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nsft:\n  data: x.csv\n  epocs: 2\n", "recipe.yaml:4"),
        ("model: a\nsft: {data: x.csv}\nsft: {data: y.csv}\n", "recipe.yaml:3: `sft` is set twice"),
        ("model: a\nsft: [\n", "not valid YAML"),
        ("", "must hold keys"),
        ("sft: {data: x.csv}\n", "`model` is not set"),
        ("model: a\nchat:\nsft: {data: x.csv}\n", "chat must be true or false, not null"),
        ("model: a\nsft: {data: x.csv, epochs: null}\n", "epochs must be a number"),
        ("model: a\nppo: {data: x.csv, kl: 0.1}\n", "kl must be a mapping of its keys"),
        ("model: a\nsft: 3\n", "sft"),
        ("model: a\n", "no stage to run"),
        ("model: a\nsft:\n", "`sft.data` is not set"),
        ("model: a\nsft: {data: {prompt: q}}\n", "path"),
        ("model: a\nppo: {data: x.csv}\n", "no reward model"),
        ("model: a\nsft: {data: {class_path: os.system}}\n", "sft.data"),
    ],
)
def test_a_faulty_recipe_is_named_with_its_fault(text, message, project, capsys):
    (project / "recipe.yaml").write_text(text)
    assert rlhf("run") == 2
    assert message in capsys.readouterr().err


def test_shared_settings_overrides_and_paths(project, tmp_path):
    (project / "recipe.yaml").write_text(
        "\ufeffmodel: a/b\r\nseed: 3\r\nlora: {rank: 4}\r\nquantize: null\r\nsft: null\r\n"
        "reward: {data: votes.csv, lora: null, eval_data: null, model: null}\r\nppo:\r\n"
    )
    overrides = [
        "--ppo.seed=5",
        "--reward.data.winner_values",
        "[1, 2, 0]",
        "--ppo.data",
        "here.txt",
        "--ppo.lora.alpha",
        "9",
    ]
    recipe = load_recipe("project", overrides)
    reward, ppo = recipe.stages.values()
    assert (list(recipe.stages), recipe.model, recipe.output) == (
        ["reward", "ppo"],
        "a/b",
        tmp_path / "runs" / "recipe",
    )
    assert (reward.config.seed, reward.config.lora, ppo.config.seed) == (3, None, 5)
    assert (ppo.config.lora.rank, ppo.config.lora.alpha) == (4, 9)
    assert (reward.data.path, reward.data.winner_values) == (str(project / "votes.csv"), [1, 2, 0])
    assert ppo.data.path == str(tmp_path / "here.txt")


def test_files_are_anchored_and_hub_names_are_not_and_new_data_replaces_old(project, tmp_path):
    (project / "saved").mkdir()
    (project / "recipe.yaml").write_text("model: saved\nsft: {data: {path: [a.csv, saved, acme/qa], join: j.csv}}")
    recipe = load_recipe("project")
    assert recipe.stages["sft"].data.path == [str(project / "a.csv"), str(project / "saved"), "acme/qa"]
    assert (recipe.model, recipe.stages["sft"].data.join) == (str(project / "saved"), str(project / "j.csv"))
    data = load_recipe("project", ["--sft.data=b.csv", "--sft.data.prompt", "007"]).stages["sft"].data
    assert (data.path, data.prompt, data.join) == (str(tmp_path / "b.csv"), "007", None)


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_bundled_recipe_parses(path):
    needed = {"sentiment": "ppo", "hackable": "ppo", "detox": "reward ppo", "methods": "reward ppo"}.get(path.stem, "")
    recipe = load_recipe(path.stem, [f"--{stage}.data=mine.jsonl" for stage in needed.split()])
    assert recipe.stages["ppo"].config.iterations >= 10


def test_init_writes_a_recipe_whose_data_reads_and_replaces_nothing(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    recipe = load_recipe(str(tmp_path / "recipe.yaml"))
    sft, reward, ppo = recipe.stages.values()
    assert recipe.output.is_relative_to(tmp_path)
    questions = {prefix_keys(row.prompt)[0] for row in read_demonstrations(sft.data)}
    assert len(questions) > 300
    assert {len(vote.replies) for vote in read_comparisons(reward.data)} == {2, 3}
    assert not questions & {prefix_keys(prompt)[0] for prompt in read_prompts(ppo.eval_data)}
    assert main(["init", str(tmp_path)]) == 2
    assert "already exists" in capsys.readouterr().err


def test_the_example_scripts_run_the_chain(project, model, monkeypatch):
    for script, *arguments in [
        ("sft", model(), "project/qa.jsonl", "sft"),
        ("reward", "sft", str(tiny.write_rows(project / "many.jsonl", tiny.pairs(800))), "reward"),
        ("dpo", "sft", "project/votes.jsonl", "dpo"),
        ("ppo", "sft", "reward", "project/qa.jsonl", "ppo", "1"),
    ]:
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(BUNDLED / f"{script}.py"))
    assert all(tiny.weights(project.parent / stage / "model") for stage in ("dpo", "ppo"))


def test_help_needs_no_torch():
    code = "import sys; from rlhf.cli import main; main([]); main(['run', '--help']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--ppo.kl.target" in output
    assert output.endswith("False\n")


@pytest.mark.parametrize(
    ("written", "typed", "on"),
    [("", [], True), ("True", [], True), ("off", [], False), ("null", [], False), ("{}", ["--ppo.guard=false"], False)],
)
def test_only_saying_so_turns_the_guard_off_and_one_tracker_needs_no_list(written, typed, on, tmp_path):
    (tmp_path / "r.yaml").write_text(
        f"model: a/b\ntrackers: wandb\nppo:\n  guard: {written}\n  data: p.txt\nreward: {{data: q}}"
    )
    stages = load_recipe(str(tmp_path / "r.yaml"), ["--reward.trackers", "aim", *typed]).stages
    assert bool(stages["ppo"].config.guard) == on
    assert [stage.config.trackers for stage in stages.values()] == [["aim"], ["wandb"]]


def test_after_sft_with_no_votes_yet_the_next_step_is_to_collect_them(project, capsys):
    (project / "votes.jsonl").unlink()
    assert main(["sft", "project", "--sft.data.prompt", "question"]) == 0
    *_, sample, label, reward = map(shlex.split, capsys.readouterr().err.splitlines())
    assert main([*sample[1:], "--max-new-tokens", "2"]) == 0 and "question" in sample
    assert label[1:] == ["label", "samples.jsonl", "--output", "project/votes.jsonl"] and reward[1] == "reward"
