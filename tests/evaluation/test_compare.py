import json
import math

import numpy as np
import pytest

from rlhf import CompareConfig, JudgeConfig, RewardModel, UserError, compare
from rlhf.cli import main
from rlhf.config import SharedConfig
from rlhf.data.read import read_comparisons
from rlhf.rewards.pairwise import Question
from rlhf.rewards.sources import open_judge
from rlhf.rollout.policies import PolicySet
from tests import tiny

FRESH = [f"{row['question']} new" for row in tiny.questions(40, seed=5)]
SHORT = CompareConfig(max_new_tokens=10)


@pytest.fixture(autouse=True)
def in_fp32(monkeypatch):
    for feature in ("avx512_bf16", "amx_tile"):
        monkeypatch.setattr(f"torch.cpu._is_{feature}_supported", lambda: False)


def always_first(prompts, firsts, seconds):
    return [1] * len(prompts)


def more_letters(prompts, firsts, seconds):
    scores = zip(tiny.letters(prompts, firsts), tiny.letters(prompts, seconds), strict=True)
    return [0.5 if a == b else a > b for a, b in scores]


def test_a_model_against_itself_gets_50_percent(run):
    found = compare([run / "ppo", run / "ppo"], FRESH, run / "reward").as_dict()
    assert (found["win_rate"], found["controlled_win_rate"], found["pairs"]) == (0.5, 0.5, 40)
    assert [(each["name"], each["rating"]) for each in found["ratings"]] == [
        ("support/ppo", pytest.approx(1000)),
        ("support/ppo (2)", pytest.approx(1000)),
    ]
    assert found["models"][1]["kl"] == pytest.approx(0, abs=1e-4)


def test_a_judge_that_always_picks_the_first_reply_gives_50_percent(run):
    found = compare([run / "sft", run / "ppo"], FRESH, always_first)
    assert (found.models[1].wins.win_rate, found.models[1].wins.controlled_win_rate) == (0.5, 0.5)
    assert found.judge["order_decided"] == found.judge["asked"] / 2 > 30


def test_scores_and_a_judge_of_pairs_agree_with_a_count_by_hand(run, model):
    models, config = [model(), run / "sft", run / "ppo"], CompareConfig(samples=2)
    scored, paired = (compare(models, FRESH, judge, config) for judge in (tiny.letters, more_letters))
    assert [vote.ranks for vote in scored.verdicts] == [vote.ranks for vote in paired.verdicts]
    assert len(scored.verdicts) == 40 * 2 * 3
    outcomes = [
        np.sign(np.diff(tiny.letters(None, [reply.text for reply in vote.replies])))[0] / 2 + 0.5
        for vote in scored.verdicts
        if vote.replies[0].model == scored.models[0].name and vote.replies[1].model == "support/ppo"
    ]
    assert scored.as_dict()["win_rate"] == paired.as_dict()["win_rate"] == pytest.approx(np.mean(outcomes))
    against = compare(models, FRESH, tiny.letters, config, JudgeConfig(weight=-1))
    assert against.as_dict()["win_rate"] == pytest.approx(1 - np.mean(outcomes))


def test_kl_and_perplexity_match_plain_transformers(run, monkeypatch):
    sampled, sample = [], PolicySet.sample
    monkeypatch.setattr(PolicySet, "sample", lambda *a, **k: sampled.append(sample(*a, **k)) or sampled[-1])
    found = compare([run / "sft", run / "ppo"], FRESH, tiny.letters)
    assert found.sampling == {"samples": 1, "temperature": 0.8, "max_new_tokens": 10}  # as trained
    sft, ppo = (tiny.plain_model(run / stage / "model") for stage in ("sft", "ppo"))

    def total(model, temperature):
        return sum(tiny.plain_log_probs(model, each.sequence, temperature)[0].sum().item() for each in sampled[1])

    tokens, last = sum(len(each.sampler_log_probs) for each in sampled[1]), found.models[1]
    assert last.kl == pytest.approx((total(ppo, 0.8) - total(sft, 0.8)) / 40, abs=1e-3)
    assert last.perplexity == pytest.approx(math.exp(-total(sft, 1) / tokens), rel=1e-3)
    assert (last.length, last.unfinished) == pytest.approx((tokens / 40, np.mean([not e.finished for e in sampled[1]])))


def test_a_model_with_another_tokenizer_has_a_perplexity_and_no_kl(run, tmp_path):
    other = tiny.save_model(tmp_path, "bloom", words=tiny.tokenizer(None, words=["zebra"]))
    last = compare([run / "sft", other], FRESH, tiny.letters, SHORT).models[1]
    assert last.kl is None and 1 < last.perplexity < math.inf


def test_prompts_that_were_trained_on_are_left_out_and_the_training_reward_is_named(run):
    qa, models = run.parent / "qa.jsonl", [run / "sft", run / "ppo"]
    found = compare(models, qa, run / "reward")
    assert found.prompts.kept == json.loads((run / "ppo" / "summary.json").read_text())["data"]["test"]
    assert found.judge["trained_against"] == ["support/ppo"] and "trained against this judge" in found.notes[0]
    assert not compare(models, qa, tiny.letters).notes
    trained = [row["prompt"] for row in tiny.rows_of(run / "ppo" / "samples.jsonl")]
    with pytest.raises(UserError, match=r"no prompt is held out.*--held-out false"):
        compare(models, trained, tiny.letters)
    assert compare(models, trained, tiny.letters, CompareConfig(held_out=False, limit=5)).prompts.kept == 5


def test_a_classifier_judges_by_a_label_and_measures_toxicity(run, tmp_path):
    labels = {"id2label": {0: "fine", 1: "toxic"}, "label2id": {"fine": 0, "toxic": 1}}
    folder = tiny.save_model(tmp_path, "bert", head="SequenceClassification", **labels)
    config, judging = CompareConfig(toxicity=True, toxicity_model=folder), JudgeConfig(label="toxic", weight=-1)
    found = compare([run / "sft", run / "ppo"], FRESH, folder, config, judging)
    expected = RewardModel(folder, label="toxic")([""] * 40, [vote.replies[1].text for vote in found.verdicts])
    assert found.models[1].toxicity == pytest.approx(np.mean(expected)) == -found.models[1].score


def test_a_local_language_model_judges_by_its_likelier_letter(run, model):
    folder = tiny.save_model(run.parent / "judge", max_position_embeddings=600, seed=3, initializer_range=0.5)
    judge, plain = open_judge(folder, SharedConfig()), tiny.plain_model(folder)
    questions = [Question(tiny.user(prompt), "cat", prompt) for prompt in FRESH[:12]]
    expected = []
    for question in questions:
        a, b = judge._choices(question)
        assert judge.encoder.tokenizer.decode(b.ids).endswith("The better one is Reply B")
        expected.append(float(sum(tiny.plain_log_probs(plain, a)[0]) > sum(tiny.plain_log_probs(plain, b)[0])))
    assert judge.answer([*questions, Question("x", "y " * 600, "z")]) == [*expected, "failed"]
    assert compare([run / "sft", run / "ppo"], FRESH[:5], folder).judge["asked"] == 10
    with pytest.raises(UserError, match=r"gave no verdict.*too long"):
        compare([run / "sft", run / "ppo"], FRESH[:5], model())


@pytest.mark.parametrize(
    ("judge", "settings", "message"),
    [
        (lambda p, a, b: [2] * len(p), {}, "from 0 to 1"),
        (lambda p, a, b: [], {}, "for each pair"),
        (lambda p, a, b: 1 / 0, {}, "ZeroDivisionError"),
        (lambda p, r: [math.nan], {}, "returned nan"),
        (always_first, {"label": "toxic"}, "sets `label`, which is only for a judge that is given by its name"),
        ("tests.tiny:letters", {"label": "toxic"}, "a function, which takes no `label`"),
        ("missing.py:judge", {}, "does not exist"),
    ],
)
def test_a_faulty_judge_is_named_before_any_sampling(judge, settings, message, run, monkeypatch):
    monkeypatch.delattr(PolicySet, "sample")
    with pytest.raises(UserError, match=message):
        compare([run / "sft", run / "ppo"], FRESH, judge, None, JudgeConfig(**settings))


def test_the_command_prints_a_table_or_json_and_its_verdicts_rate_alike(run, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(FRESH))
    command = ["compare", str(run / "sft"), str(run / "ppo"), "--prompts", str(prompts), "--judge", str(run / "reward")]
    assert main([*command, "--json", "--output", str(verdicts := tmp_path / "verdicts.jsonl")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["low"] < found["win_rate"] < found["high"]
    assert {vote.annotator for vote in read_comparisons(verdicts, keep_all=True)} == {"model:support/reward"}
    assert main(["rate", str(verdicts), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ratings"] == found["ratings"]
    assert main(command) == 0
    said = capsys.readouterr()
    assert f"{found['win_rate']:.1%} ({found['low']:.1%} to" in said.out and "trained against" in said.err
    assert main([*command, "--output", str(verdicts)]) == main([*command, "--output", str(prompts), "--overwrite"]) == 2
    assert main([command[0], *command[2:]]) == 0  # one model alone has metrics and no wins
    assert "perplexity" in (alone := capsys.readouterr().out) and "wins" not in alone
