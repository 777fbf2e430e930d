import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification

from rlhf import RewardConfig, RewardModel, RewardTrainer, Split, UserError
from rlhf.config import SharedConfig
from rlhf.data.messages import answered
from rlhf.data.splits import prefix_keys
from rlhf.models.saving import update_json
from tests import tiny
from tests.conftest import FAST
from tests.tiny import user

FP32 = SharedConfig(precision="fp32")
PROMPTS = [[*answered(user("red"), "cat"), *user("sun")], user("blue " * 20), user("owl")]
REPLIES = ["tea good", "tea bad", "map " * 15 + "good"]


def vote(prompt, replies, ranks, **more):
    return {"prompt": user(prompt), "replies": [{"text": text} for text in replies], "ranks": ranks, **more}


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_it_learns_and_scores_alike_alone_batched_and_in_plain_peft(kind, reward):
    result = reward(kind)
    assert result.low < result.accuracy <= result.high
    assert result.accuracy > 0.85
    assert result.beats_chance
    torch.manual_seed(123)  # a head that was not saved would now load differently
    ours = RewardModel(result.model, config=FP32)
    scores = ours(PROMPTS, REPLIES)
    assert scores == pytest.approx([ours([p], [r])[0] for p, r in zip(PROMPTS, REPLIES, strict=True)], abs=1e-4)
    assert ours.win_probability(PROMPTS[0], "tea good", "tea bad") > 0.7
    assert ours.elo(PROMPTS, REPLIES) == pytest.approx(np.array(scores) * 173.7178, rel=1e-4)

    plain = AutoPeftModelForSequenceClassification.from_pretrained(result.model, num_labels=1).eval()
    words = transformers.AutoTokenizer.from_pretrained(result.model)
    for prompt, reply, score in zip(PROMPTS, REPLIES, scores, strict=True):
        raw = plain(**words.apply_chat_template(answered(prompt, reply), return_tensors="pt")).logits.item()
        assert (raw - result.offset) / result.temperature == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize("lora", [{}, {"lora": None}])
def test_an_encoder_backbone_learns_and_reloads_as_it_was_judged(lora, tmp_path):
    base = tiny.save_model(tmp_path / "bert", "bert", head="MaskedLM")  # which has no pooler either
    config = RewardConfig(epochs=6, precision="fp32", learning_rate=3e-3, **lora)
    trainer = RewardTrainer(base, tiny.pairs(200), config, output=tmp_path / "reward")
    result, rows = trainer.train(), tiny.pairs(200)
    assert result.accuracy > 0.9
    keys = {prefix_keys(group.prompt)[0] for group in trainer.splits.validation}
    held = [(row["prompt"], r["text"]) for row in rows if prefix_keys(row["prompt"])[0] in keys for r in row["replies"]]
    scores = RewardModel(result.model, config=FP32)(*zip(*held, strict=True))
    assert np.mean(scores) == pytest.approx(0, abs=1e-3)  # centred on validation
    assert np.mean(scores[0::2]) > np.mean(scores[1::2]) + 1


def test_votes_weights_and_ties_become_win_probabilities(model, tmp_path):
    sides = ["good", "bad"]
    rows = [vote("red", sides, [1, 2])] * 2 + [vote("red", sides[::-1], [2, 1]), vote("red", sides, [2, 1])]
    rows += [vote("blue", sides, [1, 2]), vote("blue", sides, [2, 1], weight=4), vote("sun", sides, [1, 1])]
    trainer = RewardTrainer(
        model(), rows, RewardConfig(epochs=150, batch_size=3, split=Split(0, 0), **FAST), output=tmp_path
    )
    scorer = RewardModel(trainer.train().model, config=FP32)
    assert len(trainer.splits.train) == 3
    chances = [scorer.win_probability(prompt, *sides) for prompt in ("red", "blue", "sun")]
    assert chances == pytest.approx([0.75, 0.2, 0.5], abs=0.03)


def test_no_kept_pair_reads_alike_and_the_cuts_are_counted(model):
    rows = [
        vote("red", ["cat " * 80 + end for end in ("good", "bad")], [1, 2]),
        vote("sun " * 80, ["good", "bad"], [1, 2]),
    ]
    trainer = RewardTrainer(model(), rows, RewardConfig(max_length=40, split=Split(0, 0)))
    assert trainer.data.summary["dropped"] == {"the replies do not differ within max_length": 1}
    assert (trainer.data.summary["shortened"], len(trainer.splits.train)) == (1, 1)


def test_eval_data_is_the_test_set_and_is_not_trained_on(model):
    rows = tiny.pairs(100)
    trainer = RewardTrainer(model(), rows, eval_data=rows[:30])
    assert len(trainer.splits.test) == 30
    assert not {prefix_keys(each.prompt)[0] for each in trainer.splits.test} & {
        prefix_keys(each.prompt)[0] for each in trainer.splits.train
    }


def test_an_adapter_is_refused_on_other_base_weights_or_without_its_head(reward, sft, tmp_path):
    folder = shutil.copytree(reward().model, tmp_path / "copy")
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = tiny.save_model(tmp_path / "other", seed=1)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    update_json(folder / "rlhf.json", base_nearby="nowhere")
    with pytest.raises(UserError, match="trained on other weights"):
        RewardModel(folder)(PROMPTS, REPLIES)
    with pytest.raises(UserError, match="no score head"):
        RewardModel(sft().model)


def test_a_template_that_closes_with_the_end_token_is_read_as_plain_transformers_reads_it(tmp_path):
    base = tiny.save_model(tmp_path / "base", words=tiny.tokenizer(None))
    result = RewardTrainer(base, tiny.pairs(200), RewardConfig(**FAST), output=tmp_path / "reward").train()
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(result.model, num_labels=1)
    words = transformers.AutoTokenizer.from_pretrained(result.model)
    plain.config.pad_token_id = words.eos_token_id
    talks = [answered(prompt, reply) for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]
    raw = plain(**words.apply_chat_template(talks, padding=True, return_tensors="pt")).logits[:, 0]
    expected = ((raw - result.offset) / result.temperature).tolist()
    assert RewardModel(result.model, config=FP32)(PROMPTS, REPLIES) == pytest.approx(expected, abs=1e-3)
