"""What a release stored opens, resumes and exports today. Each folder here was written by that commit's own code."""

import io
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from rlhf import CompareConfig, RewardModel, SFTTrainer, compare
from rlhf.cli import main
from rlhf.config import SharedConfig
from rlhf.data.read import read_comparisons
from rlhf.data.write import to_json
from rlhf.objectives.advantages import ESTIMATORS, generalised_advantages
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.sections import CONFIGS
from rlhf.runs.folder import StageFolder
from tests import tiny
from tests.trainers.test_runs import assert_same_updates, metrics

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/recipe.yaml"))]
AS_RELEASED = {
    "sft": {"eval_every": 0},
    "reward": {"eval_every": 0, "synthetic_negatives": 0},
    "dpo": {"eval_every": 0, "guard": None, "temperature": 1, "beta": 0.1},
    "ppo": {"normalize_rewards": False, "kl_per_iteration": 0, "temperature": 1, "gae_lambda": 0.95},
}


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """The release's folder. The test runs in a copy of it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(request.param / "hub"))
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return request.param


def run(command):
    assert main(command.split()) == 0


def test_finished_stages_are_recognised_and_left_as_they_are(stored, capsys):
    run("run recipe.yaml --output finished")
    assert capsys.readouterr().err.count("already finished") == 4
    for path in filter(Path.is_file, (stored / "finished").rglob("*")):
        assert path.relative_to(stored).read_bytes() == path.read_bytes(), path


def advantages_as_released(batch, config, all_reduce):
    mask, samples = batch.completion_mask, config.samples_per_prompt
    rest = batch.values, mask, config.gamma
    missed = generalised_advantages(batch.rewards, *rest, 1.0)[:, 0].view(-1, samples)
    baselines = (missed.sum(1, keepdim=True) - missed) / (samples - 1)
    rewards = batch.rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, -baselines.view(-1, 1))
    found = generalised_advantages(rewards, *rest, config.gae_lambda)
    return (found - found[mask].mean()) / (found[mask].var(correction=0) + 1e-8) ** 0.5


def test_every_setting_has_the_value_that_the_release_ran_with():
    for stage, kind in CONFIGS.items():
        stored, now = StageFolder(Path("finished", stage)).settings()["config"], asdict(kind())
        assert stored.keys() == now.keys()
        if stage == "dpo":
            assert stored.pop("guard") is None and now.pop("guard")  # the release had none
        assert all(stored[key].keys() == value.keys() for key, value in now.items() if isinstance(value, dict))


def test_what_the_releases_models_trained_on_is_known_wherever_they_go():
    def held_out(model):
        return compare([model], "answers.jsonl", tiny.letters, CompareConfig(max_new_tokens=1)).prompts.kept

    kept, rows = held_out("finished/ppo"), len(tiny.rows_of(Path("answers.jsonl")))
    run("export finished/ppo --output now")
    run(
        "sft recipe.yaml --output next "
        "--model finished/ppo --sft.data comparisons.jsonl --sft.data.reply replies.0.text"
    )
    run("ppo recipe.yaml --output finished --from ppo --ppo.iterations 1")
    assert held_out("now") == held_out("finished/earlier/1/ppo") == held_out("next/sft") == kept < rows / 3


def test_an_interrupted_ppo_ends_as_the_releases_unbroken_one(capsys, monkeypatch):
    # That release hid sampled special tokens from the reward, and had a biased baseline. All else must be as it was.
    decode = transformers.PreTrainedTokenizerBase.decode

    def hiding(self, ids, **options):
        return decode(self, ids, **options | {"skip_special_tokens": len(ids) > 1})

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "decode", hiding)
    monkeypatch.setitem(ESTIMATORS, "gae", advantages_as_released)
    run("ppo recipe.yaml --output interrupted")
    assert "resuming from step 2" in capsys.readouterr().err
    resumed = tiny.rows_of(Path("interrupted/ppo/metrics.jsonl"))
    for row in resumed[2:]:  # the metrics that the release did not log
        assert [row.pop(name) for name in ("shortened", "reward_scale", "unfinished_penalty")] == [0, 1, 1]
    tiny.write_rows(Path("interrupted/ppo/metrics.jsonl"), resumed)
    assert_same_updates(Path("interrupted/ppo"), Path("finished/ppo"))


@pytest.mark.parametrize(
    ("stage", "longer"), [("sft", "epochs 5"), ("reward", "epochs 5"), ("dpo", "epochs 2"), ("ppo", "iterations 5")]
)
def test_a_finished_stage_can_be_extended(stage, longer, stored, capsys):
    before = metrics(Path("finished", stage))
    run(f"{stage} recipe.yaml --output finished --extend {stage} --{stage}.{longer}")
    after = metrics(Path("finished", stage))
    assert after[: len(before)] == before and len(after) > len(before)
    then, now = (StageFolder(at / "finished" / stage).settings()["config"] for at in (stored, Path()))
    assert [key for key in now if now[key] != then[key] and key != "template_date"] == longer.split()[:1]
    assert now.items() >= AS_RELEASED[stage].items()
    assert stage != "ppo" or (after[-1]["reward_scale"], after[-1]["unfinished_penalty"]) == (1, 1)
    capsys.readouterr()
    run(f"{stage} recipe.yaml --output finished --{stage}.{longer}")
    assert f"{stage}: already finished" in capsys.readouterr().err


def test_a_finished_stage_can_be_extended_from_python():
    recipe = load_recipe("recipe.yaml", ["--sft.epochs", "5"])
    section = recipe.stages["sft"]
    SFTTrainer(recipe.model, section.data, section.config, output="longer").train(extends="finished/sft")
    assert StageFolder(Path("longer")).settings()["config"].items() >= AS_RELEASED["sft"].items()
    assert len(metrics(Path("longer"))) > len(metrics(Path("finished/sft")))


def test_a_stage_that_is_redone_takes_todays_defaults():
    run("ppo recipe.yaml --output finished --from ppo --ppo.iterations 1")
    config = StageFolder(Path("finished/ppo")).settings()["config"]
    assert (config["temperature"], config["normalize_rewards"], config["unfinished_penalty"]) == (0.7, True, None)


@pytest.mark.parametrize("change", ["--lora.experts true", "--chat_template_kwargs {role:x}"])
def test_a_setting_that_the_release_lacked_counts_as_its_default(change, capsys):
    assert (
        main(["sft", "recipe.yaml", "--output", "finished", *(word.replace(":", ": ") for word in change.split())]) == 2
    )
    assert "holds a different run" in capsys.readouterr().err


def test_the_report_shows_what_was_stored():
    for folder in ("finished", "interrupted"):
        run(f"report {folder}")
    page, summary = Path("finished/report.html").read_text(), json.loads(Path("finished/ppo/summary.json").read_text())
    assert f"{summary['win_rate']:.0%}" in page and summary["examples"][0]["prompt"][-1]["content"] in page
    assert all(each["name"] in page for each in json.loads(Path("finished/methods.json").read_text())["models"])
    assert "not finished" in Path("interrupted/report.html").read_text()


@pytest.mark.parametrize(
    ("stage", "then"), [("finished/ppo", "policy"), ("finished/reward", "reward"), ("4bit/sft", "4bit")]
)
def test_an_export_has_the_weights_of_the_releases_own(stage, then):
    run(f"export {stage} --output now")
    assert tiny.same_weights(Path("now"), Path("exported", then), 1e-5)


@pytest.mark.parametrize("folder", ["finished/reward", "exported/reward"])
def test_a_reward_model_scores_as_it_did(folder):
    scores = RewardModel(folder, config=SharedConfig(precision="fp32"))(["red", "map 3"], ["good", "tea bad"])
    assert scores == pytest.approx(json.loads(Path("scores.json").read_text()), abs=1e-4)


def test_an_exported_policy_answers_as_plain_transformers_does(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n"))
    run("chat exported/policy --temperature 0 --precision fp32")
    words = transformers.AutoTokenizer.from_pretrained("exported/policy")
    inputs = words.apply_chat_template(tiny.user("red"), add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        reply = tiny.plain_model("exported/policy").generate(**inputs, do_sample=False)
    expected = words.decode(reply[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
    assert expected and capsys.readouterr().out.startswith(expected)


def test_comparisons_are_read_whole():
    assert list(map(to_json, read_comparisons("comparisons.jsonl"))) == tiny.rows_of(Path("comparisons.jsonl"))
