"""QLoRA on bitsandbytes' own CPU backend, or under `make gpu-check` on its CUDA one."""

import subprocess
import sys

import pytest
import torch
import transformers
from peft import PeftModel

from rlhf import (
    PPOConfig,
    PPOTrainer,
    RewardConfig,
    RewardModel,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
    UserError,
    export,
)
from rlhf.models.quantized import Linear4bit, library
from tests import tiny
from tests.engine.test_network import sequences
from tests.trainers.stages import trainer
from tests.trainers.test_runs import metrics

SMALL = {"quantize": "4bit", "precision": "fp32"}
BOTH = pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def small_layers(network):
    return [layer for layer in network.core.modules() if isinstance(layer, Linear4bit)]


@BOTH
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_log_probs_and_gradients_are_those_of_transformers_and_peft_in_4_bits(kind, where, policy, tmp_path):
    name = tiny.save_model(tmp_path / "base", kind, edit=lambda model: model.bfloat16().float())
    adapter = trainer("sft", name, tmp_path / "sft", learning_rate=1e-2).train().model
    ours = policy(adapter, **SMALL)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
    base = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, **options), device_map="cpu"
    )
    plain = PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()
    for layer in plain.modules():
        if isinstance(layer, library().nn.Linear4bit):
            layer.train()  # or it repacks itself for inference
    got = ours.log_probs(sequences())[:, 0].cpu()
    expected = torch.cat([tiny.plain_log_probs(plain, sequence)[0] for sequence in sequences()])
    whole = torch.cat([tiny.plain_log_probs(tiny.plain_model(adapter), sequence)[0] for sequence in sequences()])
    assert (got - expected).norm() < 0.01 * (got - whole).norm()
    (got.sum() + expected.sum()).backward()
    names = [name for name, parameter in plain.named_parameters() if parameter.requires_grad]
    a, b = (torch.cat([m.get_parameter(n).grad.cpu().flatten() for n in names]) for m in (ours.loaded.model, plain))
    assert torch.cosine_similarity(a, b, 0) > 0.9999


@BOTH
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_all_three_stages_learn_on_one_4_bit_base_and_export_as_trained(kind, where, model, tmp_path):
    rows = [row | {"answer": f"{row['answer']} {tiny.WORDS[n % 3 > 0]}"} for n, row in enumerate(tiny.questions(200))]
    fast = SMALL | {"learning_rate": 1e-2, "epochs": 2}
    sft = SFTTrainer(model(kind), rows, SFTConfig(**fast), output=tmp_path / "sft").train()
    reward = RewardTrainer(sft.model, tiny.pairs(200), RewardConfig(**fast), output=tmp_path / "reward").train()
    assert sft.loss < sft.loss_before - 0.5 and reward.accuracy > 0.9
    config = PPOConfig(iterations=4, max_new_tokens=10, critic="separate", guard=None, learning_rate=3e-3, **SMALL)
    ppo = PPOTrainer(sft.model, rows, config, rewards=[reward.model], output=tmp_path / "ppo")
    result, models = ppo.train(), ppo.models
    shared = [
        small_layers(each)
        for each in (models.policy, models.reference, models.critic.classifier, ppo.rewards[0].model.classifier)
    ]
    assert shared[0] and all(layers == shared[0] for layers in shared)
    assert abs(metrics(tmp_path / "ppo")[0]["kl"]) < 1e-3 and not tiny.same_weights(sft.model, result.model, 1e-4)
    assert small_layers(RewardModel(reward.model).classifier)
    for stage in ("ppo", "reward"):
        assert export(tmp_path / stage, tmp_path / f"served-{stage}").largest_difference < 1e-3
    assert not small_layers(RewardModel(tmp_path / "served-reward").classifier)
    with pytest.raises(UserError, match="4-bit base"):
        export(tmp_path / "ppo", tmp_path / "adapter", adapter=True)


@BOTH
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo"])
def test_4_bits_train_in_bf16_with_recomputed_layers(stage, where, model, tmp_path):
    trainer(stage, model(), tmp_path, quantize="4bit", precision="bf16", activation_checkpointing=True).train()
    assert all(not row["skipped"] and row.get("sampler_gap", 0) < 0.05 for row in metrics(tmp_path))


def test_4_bits_need_an_adapter_and_are_a_change_to_a_run(model, tmp_path):
    with pytest.raises(UserError, match="needs `lora`"):
        SFTConfig(quantize="4bit", lora=None)
    trainer("sft", model(), tmp_path).train()
    with pytest.raises(UserError, match="quantize was null"):
        trainer("sft", model(), tmp_path, quantize="4bit").train()


@BOTH
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_4_bit_model_never_lies_whole_in_main_memory(where, model, tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 48}
    name = tiny.save_model(tmp_path, edit=lambda model: model.bfloat16(), **shape)
    script = f"""
from pathlib import Path
from rlhf import LoRA
from tests import tiny

def peak():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

def load(name):
    return tiny.policy(name, quantize="4bit", lora=LoRA(1))

load({model()!r})
before, policy = peak(), load({name!r})
print(peak() - before)
"""
    grown = int(subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout)
    assert grown < 0.7 * (tmp_path / "model.safetensors").stat().st_size


def test_a_checkpoint_in_several_files_is_quantised_as_one_in_a_single_file_is(model, policy, tmp_path):
    tiny.plain_model(model()).save_pretrained(tmp_path, max_shard_size="20KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    single, several = (policy(name, **SMALL).log_probs(sequences()) for name in (model(), tmp_path))
    assert torch.equal(single, several)
    next(tmp_path.glob("model-*.safetensors")).unlink()
    with pytest.raises(UserError, match="a file of its weights is missing"):
        policy(tmp_path, **SMALL)


def test_a_card_that_fills_up_as_the_model_loads_is_out_of_memory(policy, tmp_path, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(library().functional, "quantize_4bit", full)
    with pytest.raises(UserError, match="out of memory"):
        policy(tiny.save_model(tmp_path), **SMALL)


def test_bitsandbytes_is_imported_without_fetching_a_kernel(model, tmp_path):
    script = f"""
import kernels, rlhf, sys
asked = []
kernels.get_kernel = lambda *arguments, **options: asked.append(arguments)
rlhf.SFTTrainer({model()!r}, [{{"question": "a", "answer": "b"}}], output={str(tmp_path)!r}).train()
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels and not asked
"""
    subprocess.run([sys.executable, "-c", script], check=True)
