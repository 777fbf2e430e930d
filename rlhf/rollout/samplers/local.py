"""What the samplers in this process share: batches that fit in memory, and the same random numbers."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import takewhile

import numpy as np
import torch

from rlhf.engine.budget import SAMPLING
from rlhf.engine.decoder import TokenSampler
from rlhf.engine.policy import Policy
from rlhf.models.layers import cast_adapters
from rlhf.rollout.sampler import Completion, Prompts, Sampler, SamplingParams, Seeds


class LocalSampler(Sampler):
    name: str

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.matches_trainer = policy.dist.dtype == torch.float32 and not policy.rope_boundary

    def sync_weights(self) -> None:
        """It runs on the policy's own modules, so it always has their weights."""

    @abstractmethod
    def decode(self, prompts: Prompts, params: SamplingParams, tokens: TokenSampler) -> None:
        """Give `tokens` each step's logits, until every row has stopped or it is full."""

    def cached_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        """Tokens in the KV cache for one prompt and its samples."""
        return params.samples * (prompt_length + params.max_new_tokens)

    def generate(self, prompts: Prompts, seeds: Seeds, params: SamplingParams) -> list[Completion]:
        budget, cached = self.policy.budget, self.cached_tokens(max(map(len, prompts), default=0), params)
        completions: list[Completion] = []

        def next_batch() -> tuple[Callable[[], list[Completion]], int]:
            start = len(completions) // params.samples
            size = self._same_rope(prompts[start : start + max(1, budget.cached_tokens() // cached)], params)
            batch = partial(self.generate_batch, prompts[start : start + size], seeds[start : start + size], params)
            return batch, cached * size * (size > 1)

        while len(completions) < len(prompts) * params.samples:
            completions += budget.retry_smaller(next_batch, SAMPLING)
        return completions

    @torch.no_grad()
    def generate_batch(self, prompts: Prompts, seeds: Seeds, params: SamplingParams) -> list[Completion]:
        policy, rngs = self.policy, [np.random.default_rng([*seed, n]) for seed in seeds for n in range(params.samples)]
        uniforms = np.stack([rng.random(params.max_new_tokens, np.float32) for rng in rngs])
        tokens = TokenSampler(uniforms, policy.dist.device, params.temperature)
        with policy.dist.autocast(), cast_adapters(policy.core, policy.dist.dtype):
            self.decode(prompts, params, tokens)
        return list(map(self._up_to_stop, tokens.ids.tolist(), tokens.log_probs.cpu().numpy()))

    def _up_to_stop(self, ids: list[int], log_probs: np.ndarray) -> Completion:
        stop_ids = set(self.policy.stop_ids)
        stop = next((at for at, token in enumerate(ids) if token in stop_ids), len(ids))
        return Completion(ids[: stop + 1], log_probs[: stop + 1], stop < len(ids))

    def _same_rope(self, prompts: Prompts, params: SamplingParams) -> int:
        """How many of the first prompts can be decoded together. One that may cross LongRoPE's limit goes alone."""
        if not (boundary := self.policy.rope_boundary):
            return len(prompts)
        sides = [(len(ids) > boundary) - (len(ids) + params.max_new_tokens - 1 <= boundary) for ids in prompts]
        return len(list(takewhile(sides[0].__eq__, sides))) if sides[0] else 1
