"""The logic of the paths that only a GPU takes, with plain stand-ins for its kernels. tests/cuda has the real ones."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen as kernels

from rlhf.engine import logprobs, memory, varlen
from rlhf.engine.sampler import sample
from tests import tiny
from tests.engine.test_network import assert_matches_plain, passages

CPU = torch.device("cpu")


def flash(query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, at_end=True, **_):
    """What FlashAttention documents: each sequence alone, with its window aligned at the last query and key."""
    assert (query_ends.diff().max(), key_ends.diff().max(), window_size[1]) == (most_queries, most_keys, 0)
    outputs = []
    pieces = (x.split(ends.diff().tolist()) for x, ends in ((query, query_ends), (key, key_ends), (value, key_ends)))
    for q, k, v in zip(*pieces, strict=True):
        behind = torch.arange(len(q))[:, None] + (len(k) - len(q)) * at_end - torch.arange(len(k))
        visible = (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
        heads = (x.transpose(0, 1) for x in (q, k, v))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize("groups", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text"])
def test_variable_length_attention_matches_plain_transformers(kind, groups, model, policy, monkeypatch):
    monkeypatch.setattr(kernels, "varlen_attn", flash)
    monkeypatch.setattr(varlen, "_takes_groups", lambda: groups)
    ours, prompts = policy(model(kind), lora=None), [[0, 7, 8], [0, 7], [0, 7, 8], [5]]
    expected = [each.text for each in sample(ours, prompts, [(1,)] * 4, 2, 5)]
    ours.varlen = True
    assert_matches_plain(ours, tiny.plain_model(model(kind)))
    assert [each.text for each in sample(ours, prompts, [(1,)] * 4, 2, 5)] == expected


def test_a_kernel_that_aligns_otherwise_or_is_missing_is_not_used(monkeypatch, capsys):
    works = varlen.varlen_works.__wrapped__
    assert not works(CPU, torch.float32, 8)
    monkeypatch.setattr(kernels, "varlen_attn", flash)
    assert works(CPU, torch.float32, 8)
    monkeypatch.setattr(kernels, "varlen_attn", lambda *a, **k: flash(*a, **k, at_end=False))
    assert not works(CPU, torch.float32, 8)
    said = capsys.readouterr().err
    assert "masked blocks: the fast path failed" in said and "masked blocks: the fast path differs" in said


def test_the_softmax_traces_as_one_graph_for_any_number_of_rows(sft, policy, monkeypatch):
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=lambda g, _: graphs.append(g) or g, **k))
    ours = policy(sft().model)
    with torch.no_grad():
        fused = logprobs.compiled_softmax.__wrapped__(CPU, torch.float32, len(ours.encoder.tokenizer))
    monkeypatch.setattr(logprobs, "_softmax_for", lambda *_: fused)
    monkeypatch.setattr(logprobs, "CPU_CHUNK", 50)
    assert_matches_plain(ours, tiny.plain_model(sft().model).requires_grad_(True), temperature=0.9)
    assert fused is not logprobs.softmax_ and len(graphs) <= 2


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_the_estimate_of_a_passs_memory_is_near_what_autograd_keeps(kind, policy, tmp_path):
    wide = {"n_embd": 256} if kind == "gpt2" else {"hidden_size": 256, "intermediate_size": 896, "head_dim": 64}
    ours, kept = policy(tiny.save_model(tmp_path, kind, **wide)), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in ours.core.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    rows = [type(each)(np.arange(n, n + 30), np.array([29])) for n, each in enumerate(passages())]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = ours.hidden(rows)
    measured = sum(size for place, size in kept.items() if place not in weights) / (30 * len(hidden)) / 2
    assert 0.7 < memory.layer_bytes(ours.shape, torch.float32) / measured < 1.7


def test_on_a_gpu_the_budgets_follow_the_free_memory(model, policy, monkeypatch):
    ours = policy(model())
    ours.machine.device = torch.device("cuda")

    def budgets(free):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)
        with torch.no_grad():
            scoring = ours.budget.tokens(packed=True)
        return np.array([ours.budget.tokens(packed=True), scoring, ours.budget.cached_tokens()])

    assert (budgets(4e7) > 1.9 * budgets(2e7)).all() and (np.diff(budgets(2e7)) > 0).all()
    assert budgets(2e7)[0] * memory.pass_bytes(ours.shape, torch.float32, keeps_layers=True) < 2e7
    assert budgets(0)[0] == 1
