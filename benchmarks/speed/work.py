"""The rows of the benchmark: what both sides are given, and the arithmetic that it needs."""

from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from rlhf.data.messages import answered
from rlhf.data.read import read_comparisons, read_demonstrations, read_prompts
from rlhf.data.splits import prefix_keys
from rlhf.data.write import to_json
from rlhf.engine.packing import pack
from rlhf.models.folders import silence_libraries
from rlhf.models.quantized import import_bnb_safely
from rlhf.models.tokenizers import load_encoder

import_bnb_safely()  # before peft does, on either side
RANK, RATE = 16, 1e-5
LORA = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}


@dataclass(frozen=True)
class Work:
    """A round is a PPO iteration, a sampling, or an epoch of `steps` optimiser steps, always on the same rows."""

    kind: str
    source: str  # the option that names its data
    batch: int  # rows in a step
    peers: list[dict]  # the peer's settings that are worth trying, the fastest known first
    steps: int = 1
    samples: int = 1
    replies: int = 2  # in a comparison
    max_tokens: int = 512  # of a row; for PPO and sampling, of a prompt
    min_tokens: int = 0
    max_new_tokens: int = 64
    epochs: int = 1
    rounds: int = 3
    lora: bool = True
    quantize: str | None = None  # on our side alone, with recomputed layers
    precision: str = "auto"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    cuda_graphs: bool = False
    memory_limit: float | None = None  # GiB of the GPU
    data: list = field(default_factory=list)


PPO_PEERS = [{"micro": 2, "rollout": 8}, {"micro": 1, "rollout": 4}, {"micro": 4, "rollout": 16}]
PAIR_PEERS = [{"micro": 1}, {"micro": 2}, {"micro": 4}]
RLOO_PEERS = [{"micro": 2}, {"micro": 1}, {"micro": 4}]
DPO_PEERS = [{"micro": 1}, {"micro": 2}, {"micro": 4}]
SFT_PEERS = [{"packed": 256}, {"packed": 512}, {"micro": 1}, {"micro": 4}]
SAMPLERS = [{"batch": 16}, {"batch": 32}, {"batch": 8}, {"continuous": True}]
PPO = Work("ppo", "pairs", 32, PPO_PEERS, max_tokens=256, rounds=2)
ROWS = {
    "ppo": PPO,
    "ppo-4-samples": replace(PPO, batch=8, samples=4),
    "rloo": replace(PPO, kind="rloo", batch=8, samples=4, peers=RLOO_PEERS),
    "dpo": Work("dpo", "pairs", 8, DPO_PEERS, steps=2),
    "reward-pairs": Work("reward", "pairs", 8, PAIR_PEERS, steps=2),
    "reward-rankings": Work("reward", "rankings", 4, PAIR_PEERS, replies=4),
    "sft": Work("sft", "questions", 16, SFT_PEERS, steps=2),
    "sampling": Work("sample", "pairs", 32, SAMPLERS, max_tokens=256),
}
SMALL = replace(PPO, batch=8, rounds=1)
SPOT_CHECKS = {
    "gpt2": replace(SMALL, model="openai-community/gpt2"),
    "360m": replace(SMALL, model="HuggingFaceTB/SmolLM2-360M-Instruct", batch=4),
    "long-prompts": replace(SMALL, min_tokens=400, max_tokens=900, batch=4),
    "long-replies": replace(SMALL, max_new_tokens=256, batch=4),
    "four-epochs": replace(SMALL, epochs=4, batch=4),
    "all-weights": replace(SMALL, lora=False, batch=4),
    "fp32": replace(SMALL, precision="fp32", batch=4),
}


def tokenizer_of(model):
    """With the chat template that rlhf gives a model that has none, so that both sides see the same tokens."""
    return load_encoder(model, 1 << 20).tokenizer


def ids_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=messages[-1]["role"] == "user")["input_ids"]


def conversations(row):
    if "replies" in row:
        return [answered(row["prompt"], reply["text"]) for reply in row["replies"]]
    return [row.get("messages") or row["prompt"]]


def with_data(work, path):
    """The file's first rows that fit, each with a prompt of its own."""
    if work.kind in ("reward", "dpo"):
        votes = (v for v in read_comparisons(path) if len(set(v.ranks[: work.replies])) == work.replies)
        records = (replace(v, replies=v.replies[: work.replies], ranks=v.ranks[: work.replies]) for v in votes)
    else:
        records = (read_demonstrations if work.kind == "sft" else read_prompts)(path)
    tokenizer, seen = tokenizer_of(work.model), set()

    def suits(row):
        key, size = (
            prefix_keys(conversations(row)[0])[0],
            max(len(ids_of(tokenizer, each)) for each in conversations(row)),
        )
        return work.min_tokens <= size <= work.max_tokens and key not in seen and not seen.add(key)

    rows = list(islice(filter(suits, map(to_json, records)), work.batch * work.steps))
    if len(rows) < work.batch * work.steps:
        raise SystemExit(f"{path} has only {len(rows)} rows that suit this work")
    return replace(work, data=rows)


def save_reward_model(model, folder):
    """A new adapter and head on the policy's base, as `rlhf reward` leaves one."""
    torch.manual_seed(0)
    with silence_libraries():
        classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype=torch.bfloat16)
        get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS", **LORA)).save_pretrained(folder)
    tokenizer_of(model).save_pretrained(folder)


def flops(work, tokens):
    """The products with the model's weights that a round of `tokens` needs, if every shared prefix is computed once.

    Attention and the adapters are left out, so this is a floor.
    """
    config, tokenizer = AutoConfig.from_pretrained(work.model), tokenizer_of(work.model)
    with torch.device("meta"):
        layers = AutoModel.from_config(config).modules()
        weights = sum(layer.weight.numel() for layer in layers if type(layer).__name__ in ("Linear", "Conv1D"))
    sequences = [np.array(ids_of(tokenizer, each)) for row in work.data for each in conversations(row)]
    distinct, training = len(pack(sequences).ids), 2 if work.lora else 3
    if work.kind in ("reward", "sft", "dpo"):
        prompts = (ids_of(tokenizer, each[:-1]) for row in work.data for each in conversations(row))
        read = (work.kind != "reward") * (sum(map(len, sequences)) - sum(map(len, prompts)))
        passes = heads = training + (work.kind == "dpo")
    else:
        read = tokens - work.samples * sum(map(len, sequences))
        distinct, old = distinct + read, work.epochs > 1
        trained, updating = 1 + (work.kind == "ppo"), old + training * work.epochs
        passes, heads = 3 + trained * updating, 2 + updating
        if work.kind == "sample":
            passes = heads = 1
    return 2 * (weights * distinct * passes + config.hidden_size * config.vocab_size * read * heads)
