import math

import numpy as np
import pytest
import transformers

from rlhf import Reward, RewardModel, UserError
from rlhf.config import SharedConfig
from rlhf.data.messages import answered
from rlhf.data.records import Reply
from rlhf.rewards.scorer import Response, fingerprints, weighted_sum
from rlhf.rewards.sources import open_rewards, open_scorer
from tests import tiny
from tests.tiny import user

FP32 = SharedConfig(precision="fp32")
LABELS = {"id2label": {0: "SAD", 1: "GLAD", 2: "MAD"}}
REPLIES = ["tea good", "", "map " * 9 + "bad"]


def responses(prompts, replies):
    return [Response(prompt, Reply(reply)) for prompt, reply in zip(prompts, replies, strict=True)]


def totals(scorers, prompts, replies):
    return weighted_sum(scorers, {scorer.key: scorer(responses(prompts, replies)) for scorer in scorers})


def classifier(folder, kind="bert", **changes):
    tiny.save_model(folder, kind, head="SequenceClassification", **changes)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return plain, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_labels_probability_and_log_odds_are_the_classifiers_own(problem, tmp_path):
    plain, words = classifier(tmp_path, problem_type=problem, **LABELS)

    def chances(texts):
        logits = [plain(**words(text, return_tensors="pt")).logits[0] for text in texts]
        return [(row.sigmoid() if problem else row.softmax(0))[1].item() for row in logits]

    ours, odds = (RewardModel(tmp_path, label="glad", logit=logit, config=FP32) for logit in (False, True))
    assert ours(["red "] * 3, REPLIES) == pytest.approx(chances(f"red {reply}" for reply in REPLIES), abs=1e-5)
    assert ours([user("red")] * 3, REPLIES) == pytest.approx(chances(REPLIES), abs=1e-5)
    assert odds([user("red")] * 3, REPLIES) == pytest.approx(
        [math.log(p / (1 - p)) for p in chances(REPLIES)], abs=1e-4
    )


def test_a_cross_encoder_reads_prompt_and_reply_as_a_pair(tmp_path):
    plain, words = classifier(tmp_path, num_labels=1)
    expected = [plain(**words(["red"], [reply], return_tensors="pt")).logits.item() for reply in REPLIES]
    for source in (tmp_path, plain):
        assert RewardModel(source, config=FP32)([user("red")] * 3, REPLIES) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_another_toolkits_decoder_is_read_where_its_own_head_reads(kind, tmp_path):
    ends_in_pad = tiny.tokenizer(tiny.CHATML.replace("<end>\n", "<end>"))
    plain, words = classifier(tmp_path, kind, num_labels=1, words=ends_in_pad)
    inputs = [words.apply_chat_template(answered(user("red"), reply), return_tensors="pt") for reply in REPLIES]
    expected = [plain(**each).logits.item() for each in inputs]
    assert RewardModel(tmp_path, config=FP32)([user("red")] * 3, REPLIES) == pytest.approx(expected, abs=1e-5)


def test_a_language_model_and_an_unnamed_or_unknown_label_are_refused(model, tmp_path):
    classifier(tmp_path, **LABELS)
    for source, label, message in [
        (model(), None, "random"),
        (tmp_path, None, "SAD, GLAD"),
        (tmp_path, "x", "no label"),
    ]:
        with pytest.raises(UserError, match=message):
            RewardModel(source, label=label)


def test_rewards_add_up_with_their_weights_and_signs(tmp_path):
    (tmp_path / "mine.py").write_text("def size(prompts, replies):\n    return [len(reply) for reply in replies]\n")
    rewards = [tiny.count_good, (tiny.count_good, 10), Reward(function=f"{tmp_path}/mine.py:size", weight=-0.5)]
    scorers = open_rewards(rewards, FP32)
    assert [scorer.name for scorer in scorers] == ["count_good_1", "count_good_2", "size"]
    assert totals(scorers, ["", ""], ["good", "bad"]).tolist() == [9, -1.5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda prompts, replies: [1.0], "1 scores for 2 replies"),
        (lambda prompts, replies: [1.0, math.nan], "nan for the reply 'bad'"),
        (lambda prompts, replies: [1.0, "high"], "a number for each reply"),
        (lambda prompts, replies: 1.0, "a number for each reply"),
        (lambda prompts, replies: 1 / 0, r"test_rewards.py:\d+: ZeroDivisionError"),
        (lambda replies: [1.0, 1.0], r"\(prompts, replies\)"),
        ({"function": "missing.py:size"}, "does not exist"),
        ({"function": "math:nothing"}, "no function nothing"),
    ],
)
def test_a_failing_function_never_becomes_a_score(function, message):
    with pytest.raises(UserError, match=message):
        open_scorer(function, FP32)(responses(["", ""], ["good", "bad"]))


def test_an_ensemble_is_its_members_mean_or_the_worst_for_its_sign(reward, tmp_path):
    names, prompts = [str(reward(kind).model) for kind in ("llama", "gpt2")], [user("red")] * 3
    each = np.array([RewardModel(name, config=FP32)(prompts, REPLIES) for name in names])
    for keys, expected in [
        ({}, each.mean(0)),
        ({"combine": "worst"}, each.min(0)),
        ({"combine": "worst", "weight": -2}, -2 * each.max(0)),
    ]:
        assert totals(open_rewards([Reward(ensemble=names, **keys)], FP32), prompts, REPLIES) == pytest.approx(expected)
    classifier(tmp_path, num_labels=1)
    with pytest.raises(UserError, match="arbitrary offset"):
        open_scorer(Reward(ensemble=[names[0], str(tmp_path)], combine="worst"), FP32)
    with pytest.raises(UserError, match="two different models"):
        Reward(ensemble=names[:1] * 2)


def test_a_fingerprint_has_the_weight_as_it_was_typed():
    rewards = [Reward(function="tests.tiny:letters", weight=2), tiny.letters, (tiny.letters, 2)]
    assert [repr(each[-1]) for each in fingerprints(open_rewards(rewards, FP32))] == ["2", "1.0", "2.0"]
