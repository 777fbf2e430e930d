"""Every kind of scorer has one spelling, and serves wherever that makes sense."""

import json
import shutil

import pytest

from rlhf import CompareConfig, PPOConfig, PPOTrainer, UserError, compare
from rlhf.cli import main
from rlhf.config import SharedConfig
from rlhf.rewards.sources import open_rewards
from tests import tiny

FUNCTIONS = """
def good(prompts, replies):
    return [reply.count("good") for reply in replies]

def better(prompts, firsts, seconds):
    return [0.5 + (a.count("good") > b.count("good")) / 2 - (a.count("good") < b.count("good")) / 2
            for a, b in zip(firsts, seconds)]

def unsure(prompts, firsts, seconds):
    return [None if len(p[0]["content"]) % 2 else s for p, s in zip(prompts, better(prompts, firsts, seconds))]

def silent(prompts, firsts, seconds):
    return [None] * len(prompts)
"""
SMALL = {"precision": "fp32", "iterations": 2, "max_new_tokens": 8, "learning_rate": 1e-2}


@pytest.fixture
def project(sft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scorers.py").write_text(FUNCTIONS)
    tiny.write_rows(tmp_path / "qa.jsonl", tiny.questions(300))
    tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(60, noise=0.25))
    (tmp_path / "recipe.yaml").write_text(
        f"model: {sft().model}\nprecision: fp32\n"
        "ppo: {data: qa.jsonl, iterations: 2, max_new_tokens: 8, learning_rate: 1e-2, rewards: [scorers.py:good]}"
    )
    return tmp_path


def judged_by(judge, project):
    shutil.rmtree(project / "run", ignore_errors=True)
    assert main(["run", "recipe.yaml", "--output", "run", "--ppo.judge", judge]) == 0
    return json.loads((project / "run/ppo/summary.json").read_text())


def test_a_pairwise_judge_gives_ppo_the_verdict_of_the_scores_that_it_compares(project):
    by_scores, by_pairs = judged_by("scorers.py:good", project), judged_by("scorers.py:better", project)
    assert by_pairs["judge_win_rate"] == by_scores["judge_win_rate"] == by_scores["win_rate"] != 0.5
    assert tiny.rows_of(project / "run/ppo/checks.jsonl")[0]["judge"] == 0.5  # the policy is still the reference


def test_pairs_without_a_verdict_are_counted_and_left_out(project):
    summary = judged_by("scorers.py:unsure", project)
    rows = tiny.rows_of(project / "run/ppo/held_out.jsonl")
    shares = [row["after"]["judge"] for row in rows if row["after"]["judge"] is not None]
    assert summary["unjudged"] == len(rows) - len(shares) > 0
    assert summary["judge_win_rate"] == pytest.approx(sum(shares) / len(shares))
    assert f"no verdict on {summary['unjudged']} of" in (project / "run/report.html").read_text()


def test_a_judge_that_never_decides_is_an_error_and_not_a_tie(project, capsys):
    assert main(["run", "recipe.yaml", "--ppo.judge", "scorers.py:silent"]) == 2
    assert "gave no verdict" in capsys.readouterr().err


def test_a_language_model_judges_ppo_and_dpo(project, sft):
    judge = tiny.save_model(project / "judge", max_position_embeddings=2048)
    dpo = ["--dpo.data", "votes.jsonl", "--dpo.max_new_tokens", "8", "--dpo.judge", judge]
    assert main(["run", "recipe.yaml", "--output", "run", "--ppo.judge", judge, *dpo]) == 0
    for stage in ("ppo", "dpo"):
        rows = tiny.rows_of(project / "run" / stage / "held_out.jsonl")
        assert rows and all(row["after"]["judge"] + row["before"]["judge"] == 1 for row in rows)


@pytest.mark.parametrize("scorer", ["scorers.py:good", "scorers.py:better"])
def test_score_takes_functions_of_either_kind(scorer, project, capsys):
    assert main(["score", scorer, "votes.jsonl", "--json"]) == 0
    votes = tiny.rows_of(project / "votes.jsonl")
    expected = sum(vote["replies"][0]["text"].endswith("good") for vote in votes) / len(votes)
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(expected)


def test_a_judge_without_scores_is_refused_as_a_reward(sft, tmp_path):
    endpoint = {"endpoint": "http://127.0.0.1:9/v1", "endpoint_model": "m"}  # which is never called
    with pytest.raises(UserError, match="only be a judge"):
        PPOTrainer(sft().model, tiny.questions(40), PPOConfig(**SMALL), rewards=[endpoint], output=tmp_path).train()


def test_a_scorer_that_is_judge_and_reward_scores_each_reply_once(sft, model):
    calls = []

    def counting(prompts, replies):
        calls.extend((prompt[0]["content"], reply) for prompt, reply in zip(prompts, replies, strict=True))
        return tiny.letters(prompts, replies)

    config = CompareConfig(best_of=3, max_new_tokens=8, held_out=False)
    compare([sft().model, model()], tiny.questions(20), counting, config, rewards=[counting])
    assert 60 < len(calls) == len(set(calls))


def test_names_stay_apart_and_a_lone_reward_needs_no_list():
    def letters_2(prompts, replies):
        return replies

    names = [each.name for each in open_rewards([tiny.letters, tiny.letters, letters_2], SharedConfig())]
    assert len(set(names)) == 3 and names[::2] == ["letters_1", "letters_2"]
    assert [each.name for each in open_rewards("tests.tiny:letters", SharedConfig())] == ["letters"]
