"""The packed and padded passes against plain transformers, one sequence at a time."""

import gc

import numpy as np
import pytest
import torch

from rlhf.data.encoding import TokenSequence
from rlhf.engine import attention, logprobs
from tests import tiny


def sequences(seed=0):
    """Prompts that share a start, each with replies of which two begin alike; longer than any window here."""
    rng = np.random.default_rng(seed)

    def words(count):
        return rng.integers(0, 100, count).tolist()

    system, result = words(5), []
    for size in (1, 9, 20):
        prompt, start = system + words(size), words(3)
        result += [
            TokenSequence.of_completion(prompt, reply) for reply in (words(1), start + words(11), start + words(2))
        ]
    return [*result, TokenSequence.of_completion(words(1), words(4))]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK", 16)
    monkeypatch.setattr(logprobs, "CPU_CHUNK", 7)


def assert_matches_plain(ours, plain, temperature=0.7):
    got = ours.log_probs(sequences(), temperature)
    alone = [tiny.plain_log_probs(plain, sequence, temperature) for sequence in sequences()]
    log_probs, entropy = (torch.cat(column) for column in zip(*alone, strict=True))
    torch.testing.assert_close(got, torch.stack([log_probs, entropy], 1), atol=1e-4, rtol=0)
    mix = torch.linspace(-1, 1, len(got))
    (got[:, 0] @ mix).backward()
    (log_probs @ mix).backward()
    expected = dict(plain.named_parameters())
    assert ours.parameters
    for name, parameter in ours.loaded.model.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, expected[name].grad, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", [*tiny.PACKED, "bloom"])
def test_log_probs_entropy_and_gradients_match_plain_transformers(kind, model, policy):
    ours = policy(model(kind), lora=None)
    assert ours.packed == (kind in tiny.PACKED)
    assert_matches_plain(ours, tiny.plain_model(model(kind)))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_the_fused_adapter_and_frozen_head_match_plain_peft(kind, checkpointing, sft, policy):
    ours = policy(sft(kind).model, activation_checkpointing=checkpointing)
    assert_matches_plain(ours, tiny.plain_model(sft(kind).model).requires_grad_(True))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_attention_kernel_for_gpus_matches_too(kind, model, policy, monkeypatch):
    build = attention.TreeAttention.__init__

    def by_kernel(self, *arguments):
        build(self, *arguments)
        self.use_bmm = False

    monkeypatch.setattr(attention.TreeAttention, "__init__", by_kernel)
    ours = policy(model(kind), lora=None)
    assert ours.packed
    assert_matches_plain(ours, tiny.plain_model(model(kind)))


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_a_sequence_is_untouched_by_its_neighbours(kind, model, policy):
    ours, mine = policy(model(kind)), sequences()[4]
    alone, *among = (ours.log_probs_of([mine, *others])[0] for others in ([], sequences(1), sequences(2)[:2]))
    for rows in among:
        torch.testing.assert_close(rows, alone, atol=1e-5, rtol=0)


def test_checkpointing_recomputes_although_dropout_is_off(model, policy):
    for checkpointing in (False, True):
        ours, calls = policy(model(), activation_checkpointing=checkpointing), []
        ours.core.model.layers[0].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        ours.log_probs(sequences())[:, 0].sum().backward()
        assert len(calls) == 1 + checkpointing


def test_a_packed_pass_that_disagrees_gives_way_with_one_line(tmp_path, policy, monkeypatch, capsys):
    monkeypatch.setattr(attention, "mask_to_bias", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype))
    folder = tiny.save_model(tmp_path)
    policy(folder)
    assert_matches_plain(policy(folder, lora=None), tiny.plain_model(folder))
    assert capsys.readouterr().err.count("runs without packing") == 1


def test_bf16_keeps_the_precision_of_logits_far_from_zero():
    torch.manual_seed(0)
    weight, hidden = torch.randn(300, 16).bfloat16() / 4, torch.randn(50, 16).bfloat16()
    weight[:, 0], hidden[:, 0] = 1, -120
    targets = torch.arange(50)
    exact = logprobs.log_probs_and_entropy(hidden.float() @ weight.float().T, targets)[:, 0]
    assert (logprobs.log_probs_and_entropy((hidden @ weight.T).float(), targets)[:, 0] - exact).abs().max() > 0.15
    head = torch.nn.Linear(16, 300, bias=False)
    head.weight.data = weight
    assert (
        logprobs.LMHead(head.requires_grad_(False), torch.bfloat16, 1.0).log_probs(hidden, targets)[:, 0] - exact
    ).abs().max() < 0.02


def test_base_weights_stay_shared_after_the_first_model_that_held_them_is_freed(policy, tmp_path):
    first, second = policy(tiny.save_model(tmp_path)), policy(tmp_path)
    del first
    gc.collect()
    assert len({each.core.lm_head.weight.data_ptr() for each in (second, policy(tmp_path))}) == 1
