import math

import datasets
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from rlhf import RewardConfig, RewardModel, RewardTrainer, SFTConfig, SFTTrainer, Split, UserError
from tests import tiny
from tests.conftest import FAST

ALWAYS_CAT = [row | {"answer": "cat"} for row in tiny.questions(64)]


def answer(folder, question="red"):
    """Greedily, through plain transformers and peft."""
    words = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = words.apply_chat_template(tiny.user(question), add_generation_prompt=True, return_tensors="pt")
    output = tiny.plain_model(folder).generate(**inputs, max_new_tokens=8, eos_token_id=words.eos_token_id)
    return words.decode(output[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_the_held_out_loss_falls_and_is_what_plain_peft_gives(kind, model, tmp_path):
    trainer = SFTTrainer(model(kind), tiny.questions(120), SFTConfig(**FAST), output=tmp_path)
    result, sequences = trainer.train(), [example.sequences[0] for example in trainer.splits.test]
    plain = tiny.plain_model(result.model)
    loss = -torch.cat([tiny.plain_log_probs(plain, sequence)[0] for sequence in sequences]).mean().item()
    assert (result.loss, result.perplexity) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
    assert result.loss < result.loss_before - 0.2
    rows = tiny.rows_of(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, math.ceil(result.data["train"] / 16) + 1))
    assert sum(row["tokens"] for row in rows) == sum(len(each.sequences[0].ids) for each in trainer.splits.train)


@pytest.mark.parametrize("settings", [{}, {"lora": None}, {"precision": "bf16"}, {"lora": None, "precision": "bf16"}])
def test_a_base_model_with_no_template_gets_one_and_learns_to_stop(settings, tmp_path):
    base = tiny.save_model(tmp_path / "base", words=tiny.tokenizer(None))
    result = SFTTrainer(base, ALWAYS_CAT, SFTConfig(epochs=6, **FAST | settings), output=tmp_path / "sft").train()
    assert answer(result.model) == " cat<end>"
    assert {weight.dtype for weight in tiny.weights(result.model).values()} == {torch.float32}


@pytest.mark.parametrize("tied", [True, False])
def test_lora_learns_an_end_token_whose_row_was_never_trained(tied, tmp_path):
    def untrain(model):
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[[0, 1, 3]] = layer.weight[3].clone()  # an earlier twin would win every argmax

    base = tiny.save_model(tmp_path / "base", edit=untrain, tie_word_embeddings=tied)
    result = SFTTrainer(base, ALWAYS_CAT, SFTConfig(epochs=8, **FAST), output=tmp_path / "sft").train()
    assert answer(result.model) == "cat<end>"

    reward = RewardTrainer(
        result.model, tiny.pairs(200), RewardConfig(epochs=2, **FAST), output=tmp_path / "rm"
    ).train()
    assert RewardModel(reward.model).win_probability("red", "tea good", "tea bad") > 0.8


def test_rows_that_do_not_fit_are_counted_and_nothing_left_is_an_error(model, tmp_path):
    rows = [{"question": q, "answer": a} for q, a in [("red", "cat"), ("blue", "cat " * 50), ("sun " * 50, "cat")]]
    config = SFTConfig(max_length=30, split=Split(0, 0), **FAST)
    result = SFTTrainer(model(), rows, config, output=tmp_path).train()
    assert (result.data["read"], result.data["kept"], result.data["shortened"], result.loss) == (3, 2, 1, None)
    with pytest.raises(UserError, match=r"nothing to train on.*fills max_length"):
        SFTTrainer(model(), rows[2:], config, output=tmp_path)


def test_plain_text_from_a_dataset_is_continued_pretraining(model, tmp_path):
    texts = datasets.Dataset.from_list([{"text": f"{n} " + "red blue " * 30} for n in range(30)])
    result = SFTTrainer(model(), texts, SFTConfig(max_length=32, epochs=2, **FAST), output=tmp_path).train()
    assert result.loss < result.loss_before - 1
    assert (result.data["kept"], result.data["shortened"]) == (30, 0)


@pytest.mark.parametrize("change", ["none", "weights", "adapter"])
def test_a_loaded_model_trains_as_it_is_in_memory_and_is_left_alone(change, model, tmp_path):
    loaded = tiny.plain_model(model())
    if change == "weights":
        loaded.lm_head.weight.data *= 3
    if change == "adapter":
        loaded = get_peft_model(loaded, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    before = {name: weight.clone() for name, weight in loaded.state_dict().items()}
    trainer = SFTTrainer(loaded, ALWAYS_CAT, SFTConfig(**FAST), output=tmp_path)
    result = trainer.train()
    for folder_or_model, loss in ((loaded, result.loss_before), (tiny.plain_model(result.model), result.loss)):
        rows = [tiny.plain_log_probs(folder_or_model, example.sequences[0])[0] for example in trainer.splits.test]
        assert -torch.cat(rows).mean().item() == pytest.approx(loss, rel=1e-4)
    torch.testing.assert_close(loaded.state_dict(), before)
    assert (tmp_path / "inputs").exists() == (change != "none")
