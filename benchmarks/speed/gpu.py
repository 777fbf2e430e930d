"""PPO on random weights in real models' shapes, with no network: python -m benchmarks.speed.gpu 1b|8b

Without a GPU it runs at toy size, which shows only that it works.
"""

import math
import random
import sys
from dataclasses import replace
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.speed.measure import measure
from benchmarks.speed.work import Work
from rlhf.models.folders import silence_libraries

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Llama 3.2 1B": dict(zip(SIZES, (2048, 8192, 16, 32, 8), strict=True), vocab_size=128256, tie_word_embeddings=True),
    "Llama 3.1 8B": dict(zip(SIZES, (4096, 14336, 32, 32, 8), strict=True), vocab_size=128256),
    "toy": dict(zip(SIZES, (64, 96, 2, 4, 2), strict=True), vocab_size=512),
}
TEMPLATE = (
    "{% for m in messages %}w2 {{ m['content'] }} {{ eos_token }} {% endfor %}{{ 'w2' if add_generation_prompt }}"
)
END = 1


@torch.no_grad()
def save_model(shape, folder, mean_length, device):
    """Random weights would never stop. One constant feature gives the end token a steady chance on either side."""
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape, eos_token_id=END), dtype=torch.bfloat16)
    model.get_input_embeddings().weight[:, 0] = 1
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    hidden = model.model(torch.randint(3, shape["vocab_size"], (2, 400), device=device)).last_hidden_state[:, 256:]
    log_probs = model.lm_head(hidden).float().log_softmax(-1)[..., END]
    model.lm_head.weight[END, 0] += (-math.log(mean_length) - log_probs.exp().mean().log()) / hidden[..., 0].mean()
    with silence_libraries():
        model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}" if n != END else "<end>": n for n in range(shape["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)


def row(name, shape, prompts, length, variants):
    """Prompts of about `length` tokens, and replies of up to that many."""
    rng, device = random.Random(0), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = [rng.randint(length * 3 // 4, length * 5 // 4) for _ in range(prompts)]
    texts = (" ".join(f"w{rng.randrange(3, shape['vocab_size'] - 2)}" for _ in range(size)) for size in sizes)
    data = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    with TemporaryDirectory() as folder:
        save_model(shape, folder, length, device)
        torch.cuda.empty_cache()
        peers = [{"micro": prompts // 8, "rollout": prompts}]
        work = Work("ppo", "", prompts, peers, max_tokens=2 * length, max_new_tokens=length, model=folder, data=data)
        ran = [measure(f"{name}, {title}", replace(work, **own), peers=beside) for title, own, beside in variants]
    return all(ran)


if __name__ == "__main__":
    within = {"cuda_graphs": True, "memory_limit": 22, "rounds": 2}
    name, variants = {
        "1b": ("Llama 3.2 1B", [("defaults", {}, True), ("CUDA graphs", {"cuda_graphs": True}, False)]),
        "8b": (
            "Llama 3.1 8B",
            [
                ("within 22 GiB", within, False),
                ("4-bit, within 11 GiB", within | {"memory_limit": 11, "rounds": 1, "quantize": "4bit"}, False),
            ],
        ),
    }[sys.argv[1]]
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        ran = row(name, SHAPES[name], 64, 256, variants)
    else:
        ran = row(f"{name} at toy size on a CPU, where times mean nothing", SHAPES["toy"], 8, 16, variants)
    raise SystemExit(not ran)
