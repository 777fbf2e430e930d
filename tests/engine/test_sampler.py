import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import GenerationConfig

from rlhf.engine import decoder
from rlhf.engine.cpu import prepacked
from rlhf.engine.decoder import Decoder, DecodeSchedule
from rlhf.rollout import sampler
from rlhf.rollout.sampler import sample
from tests import tiny

PROMPTS = [[0, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], [0, 7, 30], [0], [0, 7, 8, 9, 40, 41, 42], [5, 6]]
KEYS = [(at,) for at in range(len(PROMPTS))]


def tokens(samples):
    return [each.sequence.targets.tolist() for each in samples]


@pytest.mark.parametrize("schedule", [DecodeSchedule(1, 4, 1.0), DecodeSchedule(3, 5, 0.5)])
@pytest.mark.parametrize("kind", [*tiny.PACKED, "bloom"])
def test_recorded_log_probs_are_plain_transformers(kind, schedule, model, policy, monkeypatch):
    monkeypatch.setattr(decoder, "CPU_SCHEDULE", schedule)
    ours, plain = policy(model(kind), micro_batch_tokens=16), tiny.plain_model(model(kind))
    ours.stop_ids += range(20, 40)  # so that rows retire at many steps
    drawn = sample(ours, PROMPTS, KEYS, 3, 14, temperature=1.5)
    assert len({len(each.log_probs) for each in drawn}) > 3
    for at, each in enumerate(drawn):
        assert each.sequence.ids[: each.sequence.output_positions[0] + 1].tolist() == PROMPTS[at // 3]
        expected = tiny.plain_log_probs(plain, each.sequence, 1.5)[0].detach()
        np.testing.assert_allclose(each.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_every_sampler_draws_what_generate_draws(kind, sft, policy):
    ours, drawn = policy(sft(kind).model), {}
    for ours.sampler in sampler.SAMPLERS:
        drawn[ours.sampler] = tokens(sample(ours, PROMPTS, KEYS, 2, 12))
    assert drawn[sampler.OURS] == drawn[sampler.RETIRING] == drawn[sampler.GENERATE] == drawn[sampler.UNCACHED]


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_a_reply_depends_on_its_key_and_not_on_its_batch(kind, model, policy):
    ours = policy(model(kind))
    together = tokens(sample(ours, PROMPTS, KEYS, 2, 8))
    assert tokens(sample(ours, PROMPTS[1:2], KEYS[1:2], 2, 8)) == together[2:4]
    assert tokens(sample(ours, PROMPTS[1:2], [(99,)], 2, 8)) != together[2:4]
    assert together[2] != together[3]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_frequencies_and_sampled_kl_match_the_exact_distribution(kind, model, sft, policy):
    with torch.no_grad():
        own, other = (
            (tiny.plain_model(folder)(input_ids=torch.tensor(PROMPTS[1:2])).logits[0, -1].double() / 2).log_softmax(0)
            for folder in (sft(kind).model, model(kind))
        )
    drawn = sample(policy(sft(kind).model), PROMPTS[1:2], [(0,)], 6000, 1, temperature=2)
    first = np.array(tokens(drawn))[:, 0]
    assert chisquare(np.bincount(first, minlength=len(own)), own.exp().numpy() * len(first)).pvalue > 0.001
    sampled = np.array([each.log_probs[0] for each in drawn]) - other.numpy()[first]
    assert abs(sampled.mean() - (own.exp() @ (own - other)).item()) < 4 * sampled.std() / len(first) ** 0.5


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_checkpoints_sampling_settings_are_ignored_and_its_stop_ids_honoured(kind, model, policy, tmp_path):
    stops = [1, *range(20, 40)]
    folder = tiny.save_model(tmp_path, kind)
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0, eos_token_id=stops).save_pretrained(folder)
    free, drawn = (sample(policy(name), PROMPTS, KEYS, 8, 5) for name in (model(kind), folder))
    for whole, reply, each in zip(tokens(free), tokens(drawn), drawn, strict=True):
        end = next((at + 1 for at, token in enumerate(whole) if token in stops), None)
        assert reply == whole[:end]
        assert each.finished == (end is not None)
    assert {each.finished for each in drawn if len(each.log_probs) == 5} == {True, False}  # at the very limit, too


def test_the_sampler_follows_the_weights_as_they_change(model, policy):
    ours = policy(model(), precision="bf16")
    sample(ours, PROMPTS, KEYS, 1, 8)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    drawn = sample(ours, PROMPTS, KEYS, 1, 8)
    recorded, sequences = np.concatenate([each.log_probs for each in drawn]), [each.sequence for each in drawn]
    new, old = (torch.cat(each.log_probs_of(sequences))[:, 0].numpy() for each in (ours, policy(model())))
    assert np.abs(recorded - new).mean() < 0.02 < 0.2 < np.abs(recorded - old).mean()


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_prepacked_weights_give_the_plain_products_and_are_put_away(kind, lora, sft, policy, monkeypatch):
    if not prepacked._works():
        pytest.skip("this CPU has no bf16 products")
    ours, used, step = policy(sft(kind).model, precision="bf16", **{} if lora else {"lora": None}), [], Decoder.step
    own = {layer: vars(layer).get("forward") for layer in ours.core.modules()}
    monkeypatch.setattr(Decoder, "step", lambda me: used.extend(vars(m).get("forward") for m in own) or step(me))
    drawn = sample(ours, PROMPTS, KEYS, 4, 12)
    assert any("Joined.part" in repr(forward) for forward in used)
    assert own == {layer: vars(layer).get("forward") for layer in own}
    plain = torch.cat([tiny.plain_log_probs(tiny.plain_model(sft(kind).model), each.sequence)[0] for each in drawn[:6]])
    assert np.abs(np.concatenate([each.log_probs for each in drawn[:6]]) - plain.detach().numpy()).mean() < 0.03
