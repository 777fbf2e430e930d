import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from tests.report.editing import EVEN, LOSS, WIN, edit_summary, judged, rates, sections

RELEASED = Path(__file__).parents[1] / "released" / "ff9e51b"


def test_the_top_card_says_what_beat_what_how_often_and_who_judged(copy):
    summary = judged(copy, WIN, (0.75, 0.65, 0.85))
    os.utime(copy / "ppo" / "summary.json", (noon := datetime(2026, 3, 4, 12).timestamp(), noon))
    page = sections(copy)
    parts = [
        f"{summary['models']['start']}, trained with PPO. Finished 2026-03-04.",
        "According to an automatic judge, the final model beats the fine-tuned model and the untouched model.",
        f"80% of {summary['prompts']} held-out prompts went to the final model",
        f"75% of {summary['prompts']} held-out prompts",
        "count_good\u201d is a Python function. No person judged",
        "The fine-tuned model (support/sft) was first taught to imitate",
        f"{summary['data']['train']} prompts",
        "cut off at 40 tokens.",
    ]
    assert [part for part in parts if part not in page["verdict"]] == [] and page["outcome"] == "better"
    assert not any(word in page["verdict"] for word in ("policy", "KL", "reference", "nats"))
    assert "Comparisons" in page["leaderboard"] and "Votes" not in page["leaderboard"]
    assert "Untouched model" in page["leaderboard"]


def test_the_training_reward_is_described_by_what_it_learnt_from(copy):
    summary = edit_summary(copy / "ppo", judge_win_rate=None, against_start=None, **rates(WIN))
    (scorer,), card = summary["scorers"]["reward"], sections(copy)["verdict"]
    assert "According to the score it was trained on" in card and "can flatter" in card
    assert f"learnt from {scorer['trained_on']} comparisons" in card
    assert f"{scorer['accuracy']:.0%} of {scorer['pairs']} validation and test pairs" in card
    edit_summary(copy / "ppo", scorers={"reward": [scorer | {"beats_chance": False}]})
    assert "cannot be told from guessing" in sections(copy)["verdict"]


@pytest.mark.parametrize(
    ("reference", "start", "at_equal_length", "outcome", "words"),
    [
        (WIN, LOSS, None, "worse", "beats the fine-tuned model, but loses to the untouched model"),
        (WIN, EVEN, None, "unclear", "but is not clearly better than the untouched model"),
        (WIN, EVEN, EVEN, "unclear", "cannot be said to beat the fine-tuned model, since length"),
        (WIN, EVEN, (None, None, None), "unclear", "length cannot be told from quality"),
    ],
)
def test_only_a_clear_win_is_green(copy, reference, start, at_equal_length, outcome, words):
    judged(copy, reference, start, at_equal_length)
    edit_summary(copy / "ppo", **rates(WIN))  # the judge outranks the reward
    page = sections(copy)
    assert page["outcome"] == outcome and words in page["verdict"]
    assert "By the training reward" in page["findings"]


def test_a_win_by_length_does_not_look_like_a_win(copy, view):
    judged(copy, WIN, WIN, EVEN)
    by_length, real = view(copy).locator("#verdict .match").all()
    assert "Not counted" in by_length.inner_text()
    for part, style in ((".label", "color"), ("p b", "fontSize")):
        looks = [each.locator(part).evaluate(f"e => getComputedStyle(e).{style}") for each in (by_length, real)]
        assert looks[0] != looks[1]


def test_a_collapse_is_on_the_top_card(copy):
    guard = {"kept": 2, "iterations": 5, "planned": 6, "stopped": True, "gained": True}
    edit_summary(copy / "ppo", guard=guard | {"symptoms": {"max_empty": "half the replies are empty"}})
    assert "gone wrong by iteration 5 of 6: half the replies are empty" in sections(copy)["verdict"]


def test_an_unchanged_model_has_no_win_rates(copy):
    edit_summary(copy / "ppo", guard=edit_summary(copy / "ppo")["guard"] | {"kept": 0})
    page = sections(copy)
    assert "unchanged" in page["verdict"] and "%" not in page["verdict"]
    assert not page.keys() & {"leaderboard", "answers", "tokens"}


def test_a_judge_that_learnt_from_dpos_own_data_is_not_called_independent(tmp_path):
    run = shutil.copytree(RELEASED / "finished", tmp_path / "old")
    judge = {"name": "old/reward", "kind": "reward model"}
    edit_summary(run / "dpo", scorers={"judge": [judge]})
    assert "Pairs ranked rightly" in sections(run / "dpo")["findings"]
    edit_summary(run / "dpo", **rates(WIN, prefix="judge_"))
    assert "not an independent opinion" in sections(run / "dpo")["verdict"]
    edit_summary(run / "dpo", scorers={"judge": [judge | {"name": "other/reward"}]})
    assert "not an independent opinion" not in sections(run / "dpo")["verdict"]


def test_a_run_of_the_earlier_release_names_what_it_can(tmp_path):
    page = sections(shutil.copytree(RELEASED / "finished", tmp_path / "old"))
    assert "example/tiny-llama, trained with PPO" in page["verdict"] and "(old/sft)" in page["verdict"]
    assert "not compared automatically" in page["verdict"] and "None" not in page["verdict"]
    assert "Nothing has judged" in sections(tmp_path / "old" / "dpo")["verdict"]
    assert "2 of 4 iterations" in sections(shutil.copytree(RELEASED / "interrupted", tmp_path / "cut"))["verdict"]
