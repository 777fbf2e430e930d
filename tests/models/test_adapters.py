"""Models and adapters made elsewhere, and ours in plain peft."""

import json

import peft
import pytest
import torch
import transformers

from rlhf import RewardConfig, RewardModel, RewardTrainer, SFTConfig, SFTTrainer, UserError
from rlhf.cli import main
from rlhf.config import LoRA, SharedConfig
from rlhf.data.encoding import TokenSequence
from rlhf.engine import logprobs
from rlhf.models.classes import FORMAT_2_WEIGHTS
from tests import families, templates, tiny
from tests.trainers.ranks import before_step, terminate

SEQUENCE = TokenSequence.of_completion([0, 7, 8], list(range(20, 30)))
FP32 = SharedConfig(precision="fp32")


def tune(model, output, **settings):
    config = SFTConfig(**{"precision": "fp32", "learning_rate": 1e-2, **settings})
    return SFTTrainer(model, tiny.questions(60), config, output=output).train()


def assert_same(folder, plain, tolerance=2e-4):
    ours = tiny.policy(folder).log_probs([SEQUENCE])[:, 0]
    torch.testing.assert_close(ours, tiny.plain_log_probs(plain.eval(), SEQUENCE)[0], atol=tolerance, rtol=0)


def adapted(model, **settings):
    torch.manual_seed(0)
    config = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**config | settings))


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5-hub", "qwen4-hub"])
def test_an_adapter_made_on_either_class_goes_through_the_stages(name, as_published, tmp_path):
    base = families.save(name, tmp_path / "base")
    text_class = transformers.AutoModelForCausalLM
    theirs = adapted(
        families.published(base) if as_published else text_class.from_pretrained(base, dtype=torch.float32)
    )
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same(tmp_path / "theirs", theirs)
    tuned = tune(tmp_path / "theirs", tmp_path / "sft").model
    reward = RewardTrainer(tuned, tiny.pairs(30), RewardConfig(precision="fp32"), output=tmp_path / "reward").train()
    for folder in (tuned, reward.model):
        assert main(["export", str(folder), "--output", str(folder.parent / "exported")]) == 0


@pytest.mark.parametrize(
    "name", ["gpt_oss", "qwen3_5_moe-hub", "granitemoehybrid", "deepseek_v3", "gemma4-hub", "nemotron_h"]
)
def test_default_lora_leaves_out_routers_experts_and_towers_and_says_so(name, tmp_path, capsys):
    from rlhf.console import say_once

    say_once.cache_clear()
    base = families.save(name, tmp_path / "base")
    keys = " ".join(tiny.weights(tune(base, tmp_path / "sft").model))
    assert "q_" in keys and not any(part in keys for part in (".experts.", "router", ".gate.", "_tower", "visual"))
    assert ("shared_" in keys) == (name not in ("gpt_oss", "gemma4-hub"))
    assert ("towers" if name == "gemma4-hub" else "routed experts") in capsys.readouterr().err
    if name != "gemma4-hub":
        folder = tune(base, tmp_path / "experts", lora=LoRA(experts=True)).model
        assert any(
            ".experts." in key and "lora_B" in key and weight.any() for key, weight in tiny.weights(folder).items()
        )
        assert_same(folder, peft.PeftModel.from_pretrained(families.published(base), folder))


@pytest.mark.parametrize("lora", [LoRA(), None])
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3-hub", "qwen3_5-hub"])
def test_a_stage_begun_under_settings_format_2_resumes_with_the_weights_that_it_had(name, lora, tmp_path, monkeypatch):
    base = families.save(name, tmp_path / "base")
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.runs.writer.SETTINGS_FORMAT", 2)
        unbroken = tune(base, tmp_path / "unbroken", lora=lora).model
        with before_step(2, terminate), pytest.raises(SystemExit):
            tune(base, tmp_path / "broken", lora=lora)
    assert tiny.same_weights(tune(base, tmp_path / "broken", lora=lora).model, unbroken, 1e-6)
    assert not FORMAT_2_WEIGHTS.get()
    if lora:
        stock = transformers.AutoModelForCausalLM.from_pretrained(base)
        all_linear = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear"))
        lora_keys = {key for key in tiny.weights(unbroken) if "lora_" in key}
        assert lora_keys == peft.get_peft_model_state_dict(all_linear).keys()


def test_an_adapter_whose_keys_peft_renames_is_loaded_whole(tmp_path):
    theirs = adapted(
        families.published(families.save("laguna", tmp_path / "base")), target_modules=r".*shared_experts\.\w+_proj"
    )
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same(tmp_path / "theirs", theirs)


def test_a_wrong_logit_scale_is_caught_by_the_check(tmp_path, monkeypatch, capsys):
    base = families.save("granite", tmp_path)
    monkeypatch.setattr(logprobs.LogitTransform, "measured", lambda *_: logprobs.LogitTransform())
    assert tiny.policy(base, precision="bf16").fast_paths() == {
        "chunked logits": False,
        "packing": True,
        "shared prefixes": True,
    }
    assert "runs without chunked logits" in capsys.readouterr().err
    assert_same(base, families.published(base))


@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("tied", [True, False])
def test_an_adapters_own_embeddings_are_kept(added, tied, tmp_path):
    base, words = tiny.save_model(tmp_path / "base", tie_word_embeddings=tied), tiny.tokenizer()
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    words.add_tokens([f"<new{n}>" for n in range(added)])
    model.resize_token_embeddings(len(words), mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.mul_(2)
    theirs = adapted(model)
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    words.save_pretrained(tmp_path / "theirs")
    tuned = tune(tmp_path / "theirs", tmp_path / "sft", learning_rate=1e-9).model
    assert_same(tuned, theirs)
    assert_same(tuned, tiny.plain_model(tuned))
    reward = RewardTrainer(tuned, tiny.pairs(30), RewardConfig(precision="fp32"), output=tmp_path / "reward").train()
    for number, arguments in enumerate([[tuned], [tuned, "--adapter"], [reward.model]]):
        assert main(["export", *map(str, arguments), "--output", str(tmp_path / f"out{number}")]) == 0
    assert_same(tmp_path / "out0", theirs)
    embeddings = tiny.weights(tmp_path / "out2")["model.embed_tokens.weight"]
    torch.testing.assert_close(embeddings, model.get_input_embeddings().weight.detach())


def test_a_prompt_tuning_adapter_is_refused(model, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    peft.get_peft_model(tiny.plain_model(model()), config).save_pretrained(tmp_path / "theirs")
    with pytest.raises(UserError, match="PROMPT_TUNING adapter"):
        tune(tmp_path / "theirs", tmp_path / "sft")


@pytest.mark.parametrize("settings", [{}, {"quantize": "4bit"}, {"lora": None}])
def test_a_base_saved_in_4_bits_learns_and_exports(settings, tmp_path):
    whole = tiny.save_model(tmp_path / "whole", hidden_size=64, intermediate_size=64)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    small = transformers.AutoModelForCausalLM.from_pretrained(whole, quantization_config=config, device_map="cpu")
    small.save_pretrained(tmp_path / "small")
    tiny.tokenizer().save_pretrained(tmp_path / "small")
    assert_same(tmp_path / "small", small.dequantize(torch.float32), 0.02)
    result = tune(tmp_path / "small", tmp_path / "sft", epochs=3, **settings)
    assert result.loss < result.loss_before - 0.5
    reward = RewardTrainer(result.model, tiny.pairs(30), RewardConfig(precision="fp32"), output=tmp_path / "rm").train()
    for folder in (result.model, reward.model):
        assert main(["export", str(folder), "--output", str(folder.parent / "out")]) == 0
    assert_same(result.model, tiny.plain_model(tmp_path / "sft" / "out"), 0.02)


def test_a_loaded_peft_model_has_a_true_card_and_a_lora_config_is_taken(model, tmp_path, capsys):
    tuned = tune(adapted(tiny.plain_model(model()), lora_dropout=0.125), tmp_path / "sft").model
    assert "lora_dropout of 0.125 is ignored" in capsys.readouterr().err
    assert main(["export", str(tuned), "--output", str(tmp_path / "out")]) == 0
    assert "rank: 4" in (tmp_path / "out" / "README.md").read_text()

    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    saved = json.loads((tune(model(), tmp_path / "new", lora=config).model / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["target_modules"]) == (3, 5, ["v_proj"])
    assert "these are ignored: lora_dropout." in capsys.readouterr().err


def published_reward_model(folder, template, pad, architecture=None):
    words = templates.tokenizer(template) if template else tiny.tokenizer()
    words.pad_token = pad
    tiny.save_model(folder, head="SequenceClassification", words=words, num_labels=1)
    if architecture:
        config = json.loads((folder / "config.json").read_text())
        config = {key: value for key, value in config.items() if "label" not in key} | {"architectures": [architecture]}
        (folder / "config.json").write_text(json.dumps(config))
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).eval(), words


@pytest.mark.parametrize("architecture", [None, "RewardModel"])
@pytest.mark.parametrize(
    ("template", "pad"),
    [("llama3", "<|eot_id|>"), ("llama3", "<bos>"), ("qwen3", "<eos>"), ("gemma", None), ("mistral", "<eos>")],
)
def test_a_published_reward_model_scores_as_under_transformers(template, pad, architecture, tmp_path):
    stock, words = published_reward_model(tmp_path, template, pad, architecture)
    prompt = [*tiny.user("red"), {"role": "assistant", "content": "cat"}, *tiny.user("blue")]
    inputs = words.apply_chat_template([*prompt, {"role": "assistant", "content": "dog"}], return_tensors="pt")
    assert RewardModel(tmp_path, config=FP32)([prompt], ["dog"]) == pytest.approx(
        [stock(**inputs).logits.item()], abs=1e-4
    )


def test_a_card_that_lets_the_tokenizer_add_its_first_token_can_be_followed(tmp_path):
    stock, words = published_reward_model(tmp_path, None, "<end>")
    text = words.apply_chat_template([*tiny.user("red"), {"role": "assistant", "content": "dog"}], tokenize=False)
    for added in (True, False):
        expected = stock(**words(text, add_special_tokens=added, return_tensors="pt")).logits.item()
        ours = RewardModel(tmp_path, config=FP32, add_special_tokens=added)
        assert ours([tiny.user("red")], ["dog"]) == pytest.approx([expected], abs=1e-4)
