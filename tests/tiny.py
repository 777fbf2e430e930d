"""Tiny random models, tokenizers and data, and the plain transformers calls that the fast paths are held against."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from rlhf.config import SharedConfig
from rlhf.data.encoding import EncodedPrompt
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.policy import Policy
from rlhf.models.tokenizers import load_encoder
from rlhf.rollout.sampler import Completion, SamplingParams, sample_episodes

WORDS = ["good", "bad", "red", "blue", "cat", "dog", "sun", "rain", "tea", "map", "owl", "fig"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}{{ '<turn>' + m['role'] + '\n' + m['content'] + '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"
)
SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
LLAMA = SIZE | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 256}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES = {
    "llama": LLAMA | {"attention_dropout": 0.3},
    "mistral": LLAMA | {"sliding_window": 6},
    "qwen2": LLAMA | WINDOWED | {"use_sliding_window": True},
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma3_text": LLAMA | WINDOWED | {"head_dim": 8},
    "phi3": LLAMA | {"sliding_window": 6},
    "olmo2": LLAMA,
    "smollm3": LLAMA | {"no_rope_layers": [1, 0]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.1},
    "gpt_neox": SIZE | {"intermediate_size": 48},
    "opt": SIZE | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.1},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.1, "hidden_dropout": 0.3},
    "gemma2": LLAMA | {"head_dim": 8, "final_logit_softcapping": 0.5, "attn_logit_softcapping": None},
    "bert": SIZE | {"intermediate_size": 48, "max_position_embeddings": 128},
}
PACKED = [kind for kind in SHAPES if kind not in ("bloom", "bert")]
# Rotary, absolute positions, a sliding window, and ALiBi, which needs the padded path.
FAMILIES = ["llama", "gpt2", "mistral", "bloom"]


def tokenizer(template=CHATML, *, bos=True, words=WORDS):
    """Byte-level BPE whose pad token is its end token, the setting in which most masking bugs show."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "<end>", "<turn>", "<other>"],
        initial_alphabet=[chr(c) for c in range(33, 127)] + ["\u0120", "\u010a"],
        show_progress=False,
    )
    bpe.train_from_iterator([*words, " ".join(["user", *words]), "assistant", "system", "User", "Assistant"], trainer)
    if bos:
        bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="<end>", pad_token="<end>", chat_template=template
    )


def bert_tokenizer():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *"0123456789", *(f"##{d}" for d in range(10))]
    return transformers.BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, model_max_length=128)


def save_model(folder, kind="llama", *, head="CausalLM", words=None, seed=0, edit=None, **changes):
    words = words or (bert_tokenizer() if kind == "bert" else tokenizer())
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
    if head == "CausalLM":
        ids["pad_token_id"] = None  # which would zero that token's embedding
    config = transformers.AutoConfig.for_model(kind, **{"vocab_size": len(words), **ids, **SHAPES[kind], **changes})
    torch.manual_seed(seed)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def policy(folder, **settings):
    config, name = SharedConfig(**{"precision": "fp32", **settings}), str(folder)
    return Policy(name, load_encoder(name, 256), DistributedContext(config.precision), config, train=True)


def sample(sampler, prompts, samples, max_new_tokens, temperature=1.0, on_token=None, first_group=0):
    """Episodes for prompts that are token ids. A prompt's only seed is its group number."""
    groups = {group: EncodedPrompt("", ids, {}) for group, ids in enumerate(prompts, first_group)}
    return sample_episodes(sampler, groups, (), SamplingParams(max_new_tokens, temperature, samples, on_token))


def episode(encoder, prompt, ids, finished=True, columns=None):
    """As if a model had sampled these tokens, of which the last is its stop token if it finished."""
    completion = Completion(ids, np.zeros(len(ids), np.float32), finished)
    policy = SimpleNamespace(encoder=encoder)
    sampler = SimpleNamespace(policy=policy, sync_weights=lambda: None, generate=lambda *_: [completion])
    prompts = {0: EncodedPrompt(prompt, encoder.prompt_ids(prompt), columns or {})}
    return sample_episodes(sampler, prompts, (), SamplingParams(len(ids)))[0]


def plain_model(folder):
    """The model as plain transformers and peft load it."""
    adapter = (Path(folder) / "adapter_config.json").exists()
    kind = AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder).eval()


def plain_log_probs(model, sequence, temperature=1.0):
    """One sequence alone, with no packing, padding or chunks: its tokens' log-probabilities and entropies."""
    ids = torch.tensor(sequence.ids).long()
    everything = (model(input_ids=ids[None]).logits[0, sequence.output_positions] / temperature).log_softmax(-1)
    return everything[range(len(everything)), ids[sequence.output_positions + 1]], -(everything.exp() * everything).sum(
        -1
    )


def user(text):
    return [{"role": "user", "content": text}]


def phrase(rng, low=1, high=6, words=WORDS[2:]):
    return " ".join(rng.choices(words, k=rng.randint(low, high)))


def questions(count, seed=0):
    rng = random.Random(seed)
    return [{"question": f"{phrase(rng)} {n}", "answer": phrase(rng, 1, 12)} for n in range(count)]


def pairs(count, seed=0, noise=0.0):
    """The reply that ends in "good" wins, except for a share `noise` of the votes."""
    rng, rows = random.Random(seed), []
    for n in range(count):
        sides = [f"{phrase(rng)} good", f"{phrase(rng)} bad"][:: -1 if rng.random() < noise else 1]
        rows.append({"prompt": user(f"{phrase(rng)} {n}"), "replies": [{"text": s} for s in sides], "ranks": [1, 2]})
    return rows


def count_good(prompts, replies):
    return [reply.count("good") for reply in replies]


def letters(prompts, replies):
    """A reward that differs between nearly any two replies."""
    return [sum(map(ord, reply)) % 7 / 3 for reply in replies]


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def same_weights(first, second, tolerance=0.0):
    a, b = weights(first), weights(second)
    return a.keys() == b.keys() and all(torch.allclose(a[key], b[key], rtol=0, atol=tolerance) for key in a)
