import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import GenerationConfig

from rlhf.engine import decoder
from rlhf.engine.cpu import prepacked
from rlhf.engine.decoder import Decoder, DecodeSchedule
from rlhf.rollout.samplers import best_sampler
from rlhf.rollout.samplers.packed import PackedSampler
from rlhf.rollout.samplers.stock import GenerateSampler, PaddedSampler, UncachedSampler
from tests import tiny
from tests.tiny import sample

PROMPTS = [[0, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], [0, 7, 30], [0], [0, 7, 8, 9, 40, 41, 42], [5, 6]]


def tokens(samples):
    return [each.sequence.targets.tolist() for each in samples]


@pytest.mark.parametrize("schedule", [DecodeSchedule(1, 4, 1.0), DecodeSchedule(3, 5, 0.5)])
@pytest.mark.parametrize("kind", [*tiny.PACKED, "bloom"])
def test_recorded_log_probs_are_plain_transformers(kind, schedule, model, policy, monkeypatch):
    monkeypatch.setattr(decoder, "CPU_SCHEDULE", schedule)
    ours, plain = policy(model(kind), micro_batch_tokens=16), tiny.plain_model(model(kind))
    ours.stop_ids += range(20, 40)  # so that rows finish at many steps
    episodes = sample(best_sampler(ours), PROMPTS, 3, 14, temperature=1.5)
    assert len({len(each.sampler_log_probs) for each in episodes}) > 3
    for at, each in enumerate(episodes):
        assert each.sequence.ids[: each.sequence.output_positions[0] + 1].tolist() == PROMPTS[at // 3]
        expected = tiny.plain_log_probs(plain, each.sequence, 1.5)[0].detach()
        np.testing.assert_allclose(each.sampler_log_probs, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_every_sampler_samples_what_generate_samples(kind, sft, policy):
    ours, samplers = policy(sft(kind).model), (PackedSampler, PaddedSampler, GenerateSampler, UncachedSampler)
    packed, padded, generated, uncached = (tokens(sample(each(ours), PROMPTS, 2, 12)) for each in samplers)
    assert packed == padded == generated == uncached


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_a_reply_depends_on_its_seed_and_not_on_its_batch(kind, model, policy):
    sampler = best_sampler(policy(model(kind)))
    together = tokens(sample(sampler, PROMPTS, 2, 8))
    assert tokens(sample(sampler, PROMPTS[1:2], 2, 8, first_group=1)) == together[2:4]
    assert tokens(sample(sampler, PROMPTS[1:2], 2, 8, first_group=99)) != together[2:4]
    assert together[2] != together[3]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_frequencies_and_sampled_kl_match_the_exact_distribution(kind, model, sft, policy):
    with torch.no_grad():
        own, other = (
            (tiny.plain_model(folder)(input_ids=torch.tensor(PROMPTS[1:2])).logits[0, -1].double() / 2).log_softmax(0)
            for folder in (sft(kind).model, model(kind))
        )
    episodes = sample(best_sampler(policy(sft(kind).model)), PROMPTS[1:2], 6000, 1, temperature=2)
    first = np.array(tokens(episodes))[:, 0]
    assert chisquare(np.bincount(first, minlength=len(own)), own.exp().numpy() * len(first)).pvalue > 0.001
    sampled = np.array([each.sampler_log_probs[0] for each in episodes]) - other.numpy()[first]
    assert abs(sampled.mean() - (own.exp() @ (own - other)).item()) < 4 * sampled.std() / len(first) ** 0.5


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_checkpoints_sampling_settings_are_ignored_and_its_stop_ids_honoured(kind, model, policy, tmp_path):
    stops = [1, *range(20, 40)]
    folder = tiny.save_model(tmp_path, kind)
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0, eos_token_id=stops).save_pretrained(folder)
    free, episodes = (sample(best_sampler(policy(name)), PROMPTS, 8, 5) for name in (model(kind), folder))
    for whole, reply, each in zip(tokens(free), tokens(episodes), episodes, strict=True):
        end = next((at + 1 for at, token in enumerate(whole) if token in stops), None)
        assert reply == whole[:end]
        assert each.finished == (end is not None)
    assert {each.finished for each in episodes if len(each.sampler_log_probs) == 5} == {
        True,
        False,
    }  # at the very limit, too


def test_the_sampler_follows_the_weights_as_they_change(model, policy):
    ours = policy(model(), precision="bf16")
    sample(sampler := best_sampler(ours), PROMPTS, 1, 8)
    with torch.no_grad():
        for parameter in ours.parameters:
            parameter.add_(torch.randn_like(parameter) / 10)
    episodes = sample(sampler, PROMPTS, 1, 8)
    recorded, sequences = (
        np.concatenate([each.sampler_log_probs for each in episodes]),
        [each.sequence for each in episodes],
    )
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
    episodes = sample(best_sampler(ours), PROMPTS, 4, 12)
    assert any("Joined.part" in repr(forward) for forward in used)
    assert own == {layer: vars(layer).get("forward") for layer in own}
    plain = torch.cat(
        [tiny.plain_log_probs(tiny.plain_model(sft(kind).model), each.sequence)[0] for each in episodes[:6]]
    )
    assert (
        np.abs(np.concatenate([each.sampler_log_probs for each in episodes[:6]]) - plain.detach().numpy()).mean() < 0.03
    )
