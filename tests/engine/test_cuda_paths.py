"""Parts of the CUDA path that a CPU can check as they are. tests/simulated and tests/cuda have the rest."""

import numpy as np
import pytest
import torch

from rlhf.engine import logprobs, memory
from tests import tiny
from tests.engine.test_network import assert_matches_plain, sequences

CPU = torch.device("cpu")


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
def test_the_activation_memory_estimate_is_near_what_autograd_saves(kind, policy, tmp_path):
    wide = {"n_embd": 256} if kind == "gpt2" else {"hidden_size": 256, "intermediate_size": 896, "head_dim": 64}
    ours, kept = policy(tiny.save_model(tmp_path, kind, **wide)), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in ours.core.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    rows = [type(each)(np.arange(n, n + 30), np.array([29])) for n, each in enumerate(sequences())]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = ours.hidden(rows)
    measured = sum(size for place, size in kept.items() if place not in weights) / (30 * len(hidden)) / 2
    assert 0.7 < memory.layer_bytes(ours.shape, torch.float32) / measured < 1.7
