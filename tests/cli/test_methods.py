"""A recipe with an ensemble and several methods."""

import json
import math
import shutil

import pytest

from rlhf import UserError, write_report
from rlhf.cli import main
from rlhf.recipe.loading import load_recipe
from tests import tiny

RECIPE = """\
model: {model}
output: out
precision: fp32
sft: {{data: qa.jsonl, learning_rate: 1e-2}}
reward: {{data: votes.jsonl, learning_rate: 1e-2, epochs: 2, members: 2}}
dpo: {{learning_rate: 1e-3, max_new_tokens: 8}}
ppo:
  iterations: 2
  max_new_tokens: 8
  critic: none
  rewards: [{{model: reward, combine: worst}}]
compare: {{judge: {{function: "tests.tiny:count_good"}}}}
"""


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    tiny.write_rows(folder / "qa.jsonl", tiny.questions(60))
    tiny.write_rows(folder / "votes.jsonl", tiny.pairs(200))
    (folder / "recipe.yaml").write_text(RECIPE.format(model=model()))
    assert main(["run", str(folder)]) == 0
    return folder


@pytest.fixture
def project(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project")


def test_one_report_ranks_every_method_on_prompts_that_none_trained_on(finished):
    out = finished / "out"
    methods, page = json.loads((out / "methods.json").read_text()), (out / "report.html").read_text()
    sft, best, dpo, rloo = methods["models"]
    assert [each["name"] for each in methods["models"]] == ["SFT", "best of 4", "DPO", "RLOO"]
    assert len(methods["ratings"]) == 4 and methods["prompts"]["kept"] < 0.2 * 260
    assert best["reward"] > sft["reward"] and best["kl"] == pytest.approx(math.log(4) - 0.75)
    seconds = {name: json.loads((out / name / "summary.json").read_text())["seconds"] for name in methods["stages"]}
    rewarding = seconds["reward"] + seconds["reward-2"]
    expected = [0, rewarding, seconds["dpo"], rewarding + seconds["ppo"]]
    assert [each["seconds"] for each in (sft, best, dpo, rloo)] == pytest.approx(expected)
    parts = [
        "Reward against KL",
        "Reward against time",
        "score against KL",
        "<h2>Reward model 2",
        "<h2>DPO",
        "disagreement",
    ]
    assert all(part in page for part in parts)
    assert not tiny.same_weights(out / "reward" / "model", out / "reward-2" / "model", 1e-4)
    assert all(row["disagreement"] > 0 for row in tiny.rows_of(out / "ppo" / "checks.jsonl"))


def test_a_rerun_compares_nothing_again_and_redoing_dpo_leaves_ppo(project):
    out, before = project / "out", (project / "out" / "methods.json").read_text()
    assert main(["run", str(project)]) == 0 and (out / "methods.json").read_text() == before
    assert main(["dpo", str(project), "--from", "dpo", "--dpo.beta", "0.5"]) == 0
    assert {path.name for path in (out / "earlier" / "1").iterdir()} == {"dpo", "methods.json", "report.html"}
    (out / "methods.json").write_text(before)
    assert 'id="methods"' not in write_report(out).read_text()


def test_extending_an_ensemble_extends_each_member_and_sets_the_policies_aside(project):
    assert main(["reward", str(project), "--extend", "reward", "--reward.epochs", "2.2"]) == 0
    assert {path.name for path in (project / "out").iterdir() if path.is_dir()} == {
        "sft",
        "reward",
        "reward-2",
        "earlier",
    }
    assert "extends" in json.loads((project / "out" / "reward-2" / "settings.json").read_text())


def test_a_dpo_stage_alone_is_reported_planned_and_exported(finished, tmp_path, capsys):
    page = write_report(finished / "out" / "dpo", tmp_path / "dpo.html").read_text()
    assert "After DPO" in page and "Pairs ranked rightly" in page
    assert main(["export", str(finished / "out" / "dpo"), "--output", str(tmp_path / "served")]) == 0
    assert "### DPO" in (tmp_path / "served" / "README.md").read_text()
    assert main(["plan", str(finished), "--json", "--ppo.pretrain_data", str(finished / "qa.jsonl")]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert list(stages) == ["sft", "reward", "reward-2", "dpo", "ppo"] and stages["dpo"]["flops"] > 0


def recipe(folder, text, *overrides):
    (folder / "recipe.yaml").write_text(f"model: m\n{text}")
    return load_recipe(str(folder), list(overrides))


@pytest.mark.parametrize(
    ("text", "compares"),
    [
        ("dpo: {data: v.csv}", False),
        ("reward: {data: v.csv}\nppo:", False),
        ("reward: {data: v.csv}\nppo:\ncompare:", True),
        ("reward: {data: v.csv}\ndpo:", True),
        ("reward: {data: v.csv}\ndpo:\nppo: null", True),
        ("reward: {data: v.csv}\ndpo:\nppo:\ncompare: null", False),
        ("reward: {data: v.csv}\ndpo:\nppo:\ncompare: off", False),
        ("reward: null\ndpo: {data: v.csv}", False),
    ],
)
def test_methods_are_compared_where_there_are_several_or_on_request(text, compares, tmp_path):
    assert bool(recipe(tmp_path, text).compare) == compares


@pytest.mark.parametrize("word", ["none", "None", "null"])
def test_no_critic_may_be_spelled_as_people_do(word, tmp_path):
    text = f"reward: {{data: v.csv}}\nppo: {{critic: {word}}}"
    assert recipe(tmp_path, text).stages["ppo"].config.critic == "none"
    assert recipe(tmp_path, "reward: {data: v.csv}", "--ppo.critic", word).stages["ppo"].config.critic == "none"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dpo:", "`dpo.data` is not set"),
        ("dpo: {data: v.csv, judge: reward}", "no reward model"),
        ("dpo: {data: v.csv}\ncompare:", "nothing to judge by"),
        ("sft: {data: q.csv}\ncompare:", "needs a `dpo` or a `ppo`"),
        ("reward: {data: v.csv, members: 0}", "members must be"),
        ("reward: {data: v.csv}\nppo: {rewards: [{model: reward, combine: worst}]}", "several `members`"),
    ],
)
def test_a_recipe_that_cannot_work_says_why(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        recipe(tmp_path, text)


def test_chat_methods_after_plain_text_sft_are_compared_until_a_stage_is_added(finished, model, tmp_path):
    tiny.write_rows(tmp_path / "text.jsonl", [{"text": row["answer"]} for row in tiny.questions(20)])
    votes = tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(40))
    text = f"output: out\nsft: {{data: text.jsonl}}\ndpo: {{data: {votes}, max_new_tokens: 4}}\n"
    (tmp_path / "recipe.yaml").write_text(
        f"model: {model()}\n{text}compare: {{judge: {{function: tests.tiny:letters}}}}"
    )
    assert main(["run", str(tmp_path)]) == 0 and 'id="methods"' in (tmp_path / "out" / "report.html").read_text()
    shutil.copytree(finished / "out" / "ppo", tmp_path / "out" / "ppo")
    assert 'id="methods"' not in write_report(tmp_path / "out").read_text()


def test_an_ensemble_on_the_command_line_replaces_the_recipes_judge(tmp_path):
    read = recipe(tmp_path, "dpo: {data: v.csv, judge: x}", "--dpo.judge", "{ensemble: [a, b]}")
    assert read.stages["dpo"].judge.models == ["a", "b"]
