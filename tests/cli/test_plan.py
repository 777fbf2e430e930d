import json

import pytest
import transformers

from rlhf.cli import main
from rlhf.config import LoRA
from rlhf.planning.shapes import ModelShape
from tests import tiny

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def large(tmp_path):
    """A recipe whose model is a config and nothing else."""
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(tmp_path / "8b")
    tiny.write_rows(
        tmp_path / "qa.jsonl", [{"question": f"{n} " + "why " * 300, "answer": "so " * 600} for n in range(50)]
    )
    tiny.write_rows(tmp_path / "votes.jsonl", tiny.pairs(50))
    (tmp_path / "recipe.yaml").write_text("model: ./8b\nsft: {data: qa.jsonl}\nreward: {data: votes.jsonl}\nppo:")
    return tmp_path / "recipe.yaml"


def test_budgets_give_chinchillas_size_and_bloomberggpts(plan):
    chinchilla = plan("--flops", 5.76e23)
    assert (chinchilla["parameters"], chinchilla["tokens"]) == pytest.approx((70e9, 1.4e12), rel=0.02)
    bloomberg = plan("--gpu-hours", 1.3e6, "--peak-tflops", 156, "--utilisation", 0.75 * 0.66)
    assert (bloomberg["flops"], bloomberg["parameters"]) == pytest.approx((3.6e23, 55e9), rel=0.01)


BUDGETS = ["", "--flops 0", "--flops nan", "--gpu-hours 5", "--gpu-hours 5 --peak-tflops 100 --utilisation 40"]


@pytest.mark.parametrize("arguments", [*BUDGETS, "--flops 1 --seed 1", "quickstart --flops 1", "quickstart --gpus 0"])
def test_a_mistake_exits_2(arguments, capsys):
    assert main(["plan", *arguments.split()]) == 2 and "error:" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [LoRA(4), LoRA(2, targets=["q_proj", "c_attn"])])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_counted_parameters_are_the_loaded_models(kind, lora, model, policy):
    shape = ModelShape.of(model(kind))
    assert shape.parameters(lm_head=True) == tiny.plain_model(model(kind)).num_parameters()
    assert shape.lora_parameters(lora) == sum(each.numel() for each in policy(model(kind), lora=lora).parameters)


def test_an_8b_model_is_planned_from_its_config_alone_and_each_suggestion_fits(plan, large, capsys):
    sft = plan(large, "--gpu-memory", 12)["stages"]["sft"]
    assert sft["parts"]["frozen weights"] == pytest.approx(8.03e9 * 2 / 2**30, rel=0.01) and not sft["fits"]
    assert sft["flops"] == pytest.approx(4 * 7.3e9 * sft["tokens"], rel=0.05)
    assert sft["ways_out"][0].startswith("set activation_checkpointing: true and quantize: 4bit")
    small = plan(large, "--gpu-memory", 12, "--activation_checkpointing", "true", "--quantize", "4bit")
    assert all(stage["fits"] for stage in small["stages"].values())

    full_finetuning = [large, "--gpu-memory", 80, "--lora", "null"]
    gpus = int(plan(*full_finetuning)["stages"]["ppo"]["ways_out"][-1].split()[2])
    assert plan(*full_finetuning, "--gpus", gpus)["stages"]["ppo"]["fits"]
    assert not plan(*full_finetuning, "--gpus", gpus // 2)["stages"]["ppo"]["fits"]
    assert main(["plan", *map(str, full_finetuning)]) == 0 and "does not fit" in capsys.readouterr().out


def test_steps_and_tokens_are_near_a_real_runs(plan, run):
    for stage, planned in plan(run.parent / "recipe.yaml")["stages"].items():
        rows = tiny.rows_of(run / stage / "metrics.jsonl")
        assert planned["steps"] == pytest.approx(len(rows), rel=0.15)
        assert planned["tokens"] == pytest.approx(sum(row["tokens"] for row in rows), rel=0.35)


def test_long_documents_count_whole_and_an_outside_reward_model_is_not_quantised(plan, large):
    tiny.write_rows(documents := large.parent / "text.jsonl", [{"text": f"{n} " + "fig " * 9000} for n in range(10)])
    assert plan(large, "--sft.data", documents)["stages"]["sft"]["tokens"] == pytest.approx(72_000, rel=0.02)
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained(judge := large.parent / "judge")
    without, judged = (
        plan(large, "--quantize", "4bit", "--precision", "bf16", *more) for more in ([], ["--ppo.judge", judge])
    )
    assert judged["stages"]["ppo"]["memory"] - without["stages"]["ppo"]["memory"] == pytest.approx(14, abs=0.1)
