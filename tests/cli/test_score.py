import json

import pytest

from rlhf import RewardModel
from rlhf.cli import main
from rlhf.data.records import Candidates, Reply
from rlhf.evaluation.scoring import ranked
from tests import tiny


@pytest.fixture
def score(run, capsys):
    def command(*arguments):
        assert main(["score", str(run / "reward"), *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return command


def test_accuracy_is_the_same_from_any_layout_and_matches_a_count_by_hand(score, run, tmp_path):
    rows = [
        (f"{row['prompt'][0]['content']} new", *(r["text"] for r in row["replies"])) for row in tiny.pairs(40, 7, 0.3)
    ]
    sheet = "Our votes\n\nQuestion;Answer A;Answer B;Winner\n" + "".join(f"{q};{b};{a};B\n" for q, a, b in rows)
    (tmp_path / "votes.csv").write_text(sheet)
    tiny.write_rows(
        tmp_path / "pairs.jsonl", [dict(zip(("prompt", "chosen", "rejected"), r, strict=True)) for r in rows]
    )
    model = RewardModel(run / "reward")
    expected = sum(model.win_probability(*row) > 0.5 for row in rows) / 40
    for file in ("votes.csv", "pairs.jsonl"):
        found = score(tmp_path / file, "--json")
        assert (found["accuracy"], found["pairs"]) == (expected, 40)
        assert found["length_baseline"] >= 0.5 and "held_out" not in found
    assert score(tmp_path / "votes.csv", "--json", "--weight", "-1")["accuracy"] == pytest.approx(1 - expected)


def test_a_file_that_the_model_was_trained_on_gets_a_held_out_metric_too(score, run):
    found, stored = score(run.parent / "votes.jsonl", "--json"), RewardModel(run / "reward").metadata["held_out"]
    assert (found["pairs"], found["held_out"]["pairs"]) == (200, stored["pairs"])
    assert found["held_out"]["accuracy"] == pytest.approx(stored["accuracy"])
    assert "flatters" in score(run.parent / "votes.jsonl")


def test_replies_are_scored_and_ranked_into_comparisons(score, run, tmp_path):
    qa = tiny.write_rows(
        tmp_path / "qa.jsonl", [{"question": "cat", "answer": text} for text in ("dog bad", "dog good")]
    )
    expected = RewardModel(run / "reward")(["cat"] * 2, ["dog bad", "dog good"])
    assert [row["scores"][0] for row in score(qa, "--json")["rows"]] == pytest.approx(expected, abs=0.05)
    assert "dog good" in score(qa)
    sampled = [
        {"prompt": tiny.user("cat"), "replies": [{"text": "dog bad"}, {"text": text}]}
        for text in ("dog good", "dog bad")
    ]
    score(tiny.write_rows(tmp_path / "sampled.jsonl", sampled), "--output", tmp_path / "votes.jsonl", "--skip-ties")
    (vote,) = tiny.rows_of(tmp_path / "votes.jsonl")
    assert (vote["ranks"], vote["annotator"]) == ([2, 1], "model:support/reward")
    assert len(score(tmp_path / "votes.jsonl", "--scores-only", "--json")["rows"][0]["scores"]) == 2


def test_close_scores_tie_without_chaining():
    row = Candidates("x", tuple(map(Reply, "abcd")))
    assert ranked(row, [0.84, 1.0, 0.92, 0.0], 0.1, "m").ranks == (2, 1, 1, 3)


def test_a_language_model_is_only_a_judge_and_is_refused_as_a_reward(run, tmp_path, capsys):
    sft, votes = str(run / "sft"), str(run.parent / "votes.jsonl")
    assert main(["score", sft, votes]) == 2  # no question fits in its context
    assert "200 dropped: the judge gave no verdict" in capsys.readouterr().err
    best_of = ["--prompts", votes, "--output", str(tmp_path / "best.jsonl"), "--best-of", "2"]
    assert main(["sample", sft, *best_of, "--reward", sft]) == 2
    assert "no reward model" in capsys.readouterr().err
