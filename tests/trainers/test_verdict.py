"""The final verdict: against the reference, against the untouched model, and at equal length."""

import json

import numpy as np
import pytest

from rlhf import DPOConfig, DPOTrainer, PPOConfig, PPOTrainer, SFTConfig, SFTTrainer, Split
from rlhf.cli import main
from rlhf.evaluation.win_rates import win_rate
from rlhf.runs.results.policy import Matchup, PPOResult
from tests import tiny
from tests.conftest import FAST

BRIEF = FAST | {"iterations": 1, "prompts_per_iteration": 2, "max_new_tokens": 4, "guard": None, "split": Split(0, 0.4)}


def ppo(model, output, settings=None, **arguments):
    config = PPOConfig(**BRIEF | (settings or {}))
    return PPOTrainer(
        model, tiny.questions(60, seed=3), config, rewards=[tiny.letters], output=output, **arguments
    ).train()


def held_out(folder, side, key="reply"):
    return [row[side][key] for row in tiny.rows_of(folder / "held_out.jsonl")]


def counted(folder, scorer, opponent):
    """The policy's win rate, from the logged replies."""
    ours, theirs = (scorer(None, held_out(folder, side)) for side in ("after", opponent))
    return pytest.approx(np.mean(np.sign(np.subtract(ours, theirs)) + 1) / 2)


@pytest.fixture(scope="module")
def says_good(model, tmp_path_factory):
    """The result of full fine-tuning on one answer, so that this model's replies can be recognised."""
    rows = [row | {"answer": "good good"} for row in tiny.questions(64)]
    config = SFTConfig(epochs=8, lora=None, **FAST)
    return SFTTrainer(model(), rows, config, output=tmp_path_factory.mktemp("good")).train()


def test_the_start_is_the_base_under_the_adapter(says_good, tmp_path):
    rows = [row | {"answer": "bad"} for row in tiny.questions(64)]
    base = tmp_path / "base"  # with no record of having been trained here
    tiny.plain_model(says_good.model).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    tuned = SFTTrainer(base, rows, SFTConfig(epochs=6, **FAST), output=tmp_path / "sft").train()
    result = ppo(tuned.model, tmp_path / "ppo", {"learning_rate": 0}, judge=tiny.count_good)
    assert held_out(tmp_path / "ppo", "start").count("good good") > 0.8 * result.prompts
    assert result.against_start["win_rate"] == counted(tmp_path / "ppo", tiny.count_good, "start")
    assert (result.against_start["by"], result.against_start["is_reference"]) == ("judge", False)
    assert result.verdict == "worse" and "is worse than the untouched model" in result.findings()[0]


@pytest.mark.parametrize("stage", ["ppo", "dpo"])
def test_a_start_can_be_given(stage, sft, says_good, tmp_path):
    arguments = {"start": says_good.model, "judge": tiny.count_good}
    if stage == "ppo":
        result = ppo(sft().model, tmp_path, **arguments)
    else:
        config = DPOConfig(max_new_tokens=4, guard=None, split=Split(0, 0.4), **FAST)
        result = DPOTrainer(sft().model, tiny.pairs(40), config, output=tmp_path, **arguments).train()
    assert held_out(tmp_path, "start").count("good good") > 0.8 * result.prompts
    assert result.against_start["win_rate"] == counted(tmp_path, tiny.count_good, "start")
    assert result.judge_win_rate == counted(tmp_path, tiny.count_good, "before")
    assert result.against_start["length"] == pytest.approx(np.mean(held_out(tmp_path, "start", "length")))


def test_with_no_sft_the_start_is_the_reference_and_is_not_sampled_again(model, tmp_path):
    result = ppo(model(), tmp_path)
    assert result.against_start["is_reference"] and result.against_start["win_rate"] == result.win_rate
    assert "start" not in result.examples[0] and "untouched" not in " ".join(result.findings())


def test_after_full_fine_tuning_the_start_is_unknown_unless_it_is_given(model, says_good, tmp_path):
    unknown = ppo(says_good.model, tmp_path / "unknown")
    assert unknown.against_start is None and "untouched" not in " ".join(unknown.findings())
    given = ppo(says_good.model, tmp_path / "given", start=model())
    assert given.against_start["by"] == "reward" and "good good" not in held_out(tmp_path / "given", "start")
    assert given.against_start["win_rate"] == counted(tmp_path / "given", tiny.letters, "start")


@pytest.mark.parametrize("lora", ["{rank: 2}", "null"])
def test_in_a_recipe_the_start_is_its_model(lora, model, tmp_path):
    tiny.write_rows(tmp_path / "qa.jsonl", [row | {"answer": "good good"} for row in tiny.questions(100)])
    (tmp_path / "recipe.yaml").write_text(f"""
{{model: {model()}, output: run, lora: {lora}, precision: fp32, sft: {{data: qa.jsonl, learning_rate: 1e-2, epochs: 4}},
 ppo: {{iterations: 1, max_new_tokens: 4, guard: null, rewards: [{{function: "tests.tiny:count_good"}}]}}}}""")
    assert main(["run", str(tmp_path / "recipe.yaml")]) == 0
    start = json.loads((tmp_path / "run/ppo/summary.json").read_text())["against_start"]
    assert start["win_rate"] == counted(tmp_path / "run/ppo", tiny.count_good, "start")
    assert start["win_rate"] > 0.7 and not start["is_reference"]


def test_a_pairwise_judge_gives_the_win_rates_of_the_same_taste_as_scores(sft, says_good, tmp_path):
    def pairwise(prompts, firsts, seconds):
        return (np.sign(np.subtract(tiny.count_good(prompts, firsts), tiny.count_good(prompts, seconds))) + 1) / 2

    paired, scored = (
        ppo(sft().model, tmp_path / name, start=says_good.model, judge=judge)
        for name, judge in (("paired", pairwise), ("scored", tiny.count_good))
    )
    assert paired.matchups() == scored.matchups() and paired.against_start == scored.against_start
    assert paired.against_start["win_rate"] < 0.25 < paired.judge_win_rate


@pytest.mark.parametrize(
    ("settings", "limit"),
    [({}, 16), ({"chat": False}, 4), ({"eval_max_new_tokens": 7}, 7), ({"max_new_tokens": 70}, None)],
)
def test_the_verdicts_replies_may_be_longer_than_those_in_training(settings, limit, model, tmp_path):
    result = ppo(model("gpt2"), tmp_path, settings | {"eval_size": 6})
    longest = max(held_out(tmp_path, "after", "length") + held_out(tmp_path, "before", "length"))
    assert longest == result.max_new_tokens
    assert longest == limit if limit else 200 < longest < 256  # the model's positions, less the prompt
    assert tiny.rows_of(tmp_path / "metrics.jsonl")[0]["length"] <= settings.get("max_new_tokens", 4)


RATES = {
    "better": (0.8, 0.7, 0.9, 0.7, 0.6, 0.8),
    "length": (0.8, 0.7, 0.9, 0.55, 0.45, 0.65),
    "unclear": (0.6, 0.5, 0.7, 0.7, 0.6, 0.8),
    "worse": (0.3, 0.2, 0.4, 0.7, 0.6, 0.8),
}


def result_with(rates, start=None, **fields):
    names = Matchup._fields[2:]
    start = start and dict(zip(names, start, strict=True)) | {"by": "reward", "is_reference": False}
    fields |= dict(zip(names, rates, strict=True))
    return PPOResult(model=None, seconds=1, data={}, prompts=99, against_start=start, **fields)


def test_a_win_counts_only_if_it_holds_at_equal_length():
    assert [Matchup("reference", "reward", *rates).outcome for rates in RATES.values()] == list(RATES)
    assert Matchup("reference", "reward", 0.8, 0.7, 0.9, None, None, None).outcome == "length"


@pytest.mark.parametrize(
    ("reference", "start", "verdict"),
    [
        ("better", None, "better"),
        ("better", "better", "better"),
        ("better", "length", "better"),
        ("better", "unclear", "unclear"),
        ("better", "worse", "worse"),
        ("length", None, "unclear"),
        ("length", "better", "unclear"),
        ("unclear", "better", "unclear"),
        ("worse", "better", "worse"),
    ],
)
def test_the_verdict_weighs_both_opponents(reference, start, verdict):
    assert result_with(RATES[reference], RATES.get(start)).verdict == verdict


def test_a_policy_that_is_only_longer_is_not_called_better_by_a_judge_who_likes_length():
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(30, 100, 300), rng.integers(10, 80, 300)
    wins = (ours - theirs + rng.normal(0, 15, 300) > 0).astype(float)
    rates = win_rate(wins, *(["x" * n for n in side] for side in (ours, theirs)), range(300))
    costs = dict.fromkeys(["kl", "length_before", "length_after", "finished_before", "finished_after"], 1)
    result = result_with([getattr(rates, name) for name in Matchup._fields[2:]], **costs)
    assert result.low > 0.6 and result.verdict == "unclear"
    assert "perhaps only by its length" in result.findings()[0] and "length may explain" in result.findings()[1]
