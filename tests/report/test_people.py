import shutil

import pytest

from rlhf.cli import main
from tests import tiny
from tests.report.editing import LOSS, WIN, edit_summary, judged, sections
from tests.report.test_verdict import RELEASED


def votes(won, lost, annotator="ann", ours="support/ppo", theirs="support/sft", prompts=1000, reply="aa"):
    """The policy's reply is the first in every other vote."""
    rows = []
    for n in range(won + lost):
        replies = [{"text": reply, "model": ours}, {"text": "bb", "model": theirs}]
        ranks, order = [1, 2] if n < won else [2, 1], 1 if n % 2 else -1
        prompt = f"question {n * prompts // (won + lost)}"
        rows.append({"prompt": prompt, "replies": replies[::order], "ranks": ranks[::order], "annotator": annotator})
    return rows


def report(run, rows):
    return sections(run, [tiny.write_rows(run / "votes.jsonl", rows)])


def test_people_outrank_the_judge_and_a_models_votes_are_not_theirs(copy):
    judged(copy, WIN, WIN)
    page = report(copy, votes(12, 48) + votes(200, 0, "model:big"))
    assert page["outcome"] == "worse"
    assert "According to people's votes, the final model loses to the fine-tuned model." in page["verdict"]
    assert "20% of 60 votes on 60 prompts" in page["verdict"] and "12% to 32%" in page["verdict"]  # Wilson's
    assert "by 1 person" in page["verdict"] and "leaves out 200 model-labelled comparisons" in page["verdict"]
    assert "80%" not in page["verdict"] and "80%" in page["findings"]
    assert "By people, in votes.jsonl" in page["leaderboard"] and "Model-labelled by big" in page["leaderboard"]


def test_people_can_turn_the_card_green_and_their_votes_on_the_untouched_model_count(copy):
    start = judged(copy, LOSS, LOSS)["models"]["start"]
    assert report(copy, votes(48, 12))["outcome"] == "better"
    page = report(copy, votes(48, 12) + votes(12, 48, theirs=start))
    assert page["outcome"] == "worse" and "but loses to the untouched model" in page["verdict"]


def test_a_hub_models_commit_is_no_part_of_its_name(copy):
    edit_summary(copy / "ppo", models={"reference": "support/sft", "start": "org/base@" + "a" * 40})
    assert "beats the untouched model" in report(copy, votes(48, 12, theirs="org/base"))["verdict"]


def test_votes_on_one_prompt_are_not_independent(copy):
    page = report(copy, votes(48, 12, prompts=5))
    assert page["outcome"] == "unclear" and "60 votes on 5 prompts" in page["verdict"]


def test_peoples_taste_for_length_is_not_a_win(copy):
    page = report(copy, votes(48, 12, reply="a much longer reply"))
    assert page["outcome"] == "unclear" and "length may explain" in page["verdict"]


def test_a_battle_log_has_voters_but_no_lengths(copy):
    row = {"model_a": "support/sft", "model_b": "support/ppo", "winner": "model_b"}
    page = report(copy, [row | {"judge": "ann"}] * 30 + [row | {"winner": "model_a", "judge": "model:big"}] * 90)
    assert page["outcome"] == "better" and "100% of 30 votes" in page["verdict"]
    assert "length was not checked" in page["verdict"]
    assert "taken to be people's" in report(copy, [row] * 30)["verdict"]


def test_model_labelled_votes_alone_change_nothing(copy):
    judged(copy, WIN, WIN)
    page = report(copy, votes(0, 60, "model:big"))
    assert page["outcome"] == "better" and "people" not in (page["verdict"] + page["leaderboard"]).lower()


@pytest.mark.parametrize("rows", [votes(0, 60, ours="other/ppo"), votes(0, 60, ours="support/ppo.2"), tiny.pairs(5)])
def test_a_file_with_no_votes_on_these_models_is_named(copy, capsys, rows):
    judged(copy, WIN, WIN)
    page, words = report(copy, rows), "votes.jsonl has no votes between support/ppo and support/sft or "
    assert page["outcome"] == "better" and words in page["verdict"] and words in "".join(capsys.readouterr())


def test_files_are_pooled_and_none_counts_twice(copy, monkeypatch):
    tiny.write_rows(copy / "a.jsonl", votes(5, 5))
    tiny.write_rows(copy / "b.jsonl", votes(5, 5, "bo"))
    monkeypatch.chdir(copy)
    assert main(["report", ".", "--votes", "a.jsonl", "b.jsonl", "./a.jsonl"]) == 0
    assert "20 votes by 2 people, from a.jsonl and b.jsonl" in (copy / "report.html").read_text()


def test_people_can_vote_on_a_run_of_the_earlier_release(tmp_path):
    run = shutil.copytree(RELEASED / "finished", tmp_path / "support")
    page = report(run, votes(12, 48) + votes(12, 48, theirs="example/tiny-llama"))
    assert "loses to the fine-tuned model and the untouched model" in page["verdict"]
