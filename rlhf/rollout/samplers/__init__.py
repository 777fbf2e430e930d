"""The samplers that run on the policy's own modules, and the choice among them."""

import numpy as np
import torch
from torch import Tensor

from rlhf.console import say_once
from rlhf.data.encoding import TokenSequence
from rlhf.engine.policy import HIDDEN, LOG_PROB, Policy
from rlhf.engine.self_check import matches_plain
from rlhf.rollout.sampler import Sampler, SamplingParams
from rlhf.rollout.samplers.local import LocalSampler
from rlhf.rollout.samplers.packed import PackedSampler
from rlhf.rollout.samplers.stock import GenerateSampler, PaddedSampler, UncachedSampler

GAP_SCALE = 2.0  # in nats; a sampler's log-probabilities may be off by the fraction of this that the precision allows


@torch.no_grad()
def best_sampler(policy: Policy) -> Sampler:
    """The fastest one whose log-probabilities match a plain forward pass. With sharding, every rank must call this."""
    candidates = [PackedSampler] * (policy.packed and policy.chunks_logits) + [PaddedSampler, GenerateSampler]
    settings = policy.stop_ids, policy.cuda_graphs
    policy.stop_ids, policy.cuda_graphs = list(range(0, policy.shape.vocab_size, 4)), False  # so rows finish unevenly
    try:
        with policy.unsharded():
            sampler = next(filter(_is_accurate, (kind(policy) for kind in candidates)), UncachedSampler(policy))
    finally:
        policy.stop_ids, policy.cuda_graphs = settings
    say_once(f"The {policy.core.config.model_type} policy samples with {sampler.name}.")
    return sampler


def _is_accurate(sampler: LocalSampler) -> bool:
    policy, params = sampler.policy, SamplingParams(max_new_tokens=5, samples=2)
    prompts = [ids.tolist() for ids in policy.probe_ids()]
    ones = torch.ones(len(prompts) * params.samples * params.max_new_tokens, device=policy.dist.device)

    def ones_plus_gaps() -> list[Tensor]:
        completions = sampler.generate_batch(prompts, [[n] for n in range(len(prompts))], params)
        sequences = [TokenSequence.of_completion(prompts[n // 2], each.ids) for n, each in enumerate(completions)]
        sampled = torch.as_tensor(np.concatenate([each.log_probs for each in completions]), device=ones.device)
        gaps = sampled - policy.log_probs(sequences)[:, LOG_PROB]
        return [ones + torch.nn.functional.pad(gaps, (0, len(ones) - len(gaps))) / GAP_SCALE]

    fallback = f"{policy.core.name_or_path} runs without {sampler.name}"
    return matches_plain(ones_plus_gaps, [ones], policy.dist.dtype, fallback)
