"""Our sampler: each prompt is prefilled once, without padding, and its samples share its keys and values."""

import numpy as np
import torch
from torch import Tensor

from rlhf.engine.cpu.prepacked import prepacked
from rlhf.engine.cpu.workers import run_concurrently
from rlhf.engine.decoder import Decoder, TokenSampler, schedule_for
from rlhf.engine.kv_cache import KVCache
from rlhf.engine.packing import even_micro_batches, pack
from rlhf.rollout.sampler import Prompts, SamplingParams
from rlhf.rollout.samplers.local import LocalSampler


class PackedSampler(LocalSampler):
    name = "the packed sampler"

    def cached_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        return prompt_length + params.samples * params.max_new_tokens

    def decode(self, prompts: Prompts, params: SamplingParams, tokens: TokenSampler) -> None:
        policy = self.policy
        # Inference mode speeds up small operations, but in it autocast would cast fp32 weights at every step.
        with torch.inference_mode(policy.core.dtype == policy.dist.dtype), torch.no_grad():
            cache = KVCache(policy.tensor([len(prompt) for prompt in prompts]), params.samples)
            decoder = Decoder(policy, cache, self._prefill(prompts, cache).repeat_interleave(params.samples, 0), tokens)
            with prepacked(policy.core.base_model, policy.dist.dtype, len(prompts) * params.samples, tokens.steps):
                decoder.run(schedule_for(policy.dist.device), params.on_token)

    def _prefill(self, prompts: Prompts, cache: KVCache) -> Tensor:
        """Fill the cache, and return the hidden state at each prompt's last token."""
        policy, arrays, longest = self.policy, [np.array(prompt) for prompt in prompts], max(map(len, prompts))

        def fill(batch: list[int]) -> Tensor:
            row = pack([arrays[at] for at in batch], policy.shares_prefixes)
            indices = policy.tensor(np.stack([np.pad(path, (0, longest - len(path)), "edge") for path in row.paths]))
            attend = cache.prefill_attention(policy.attend_over(row), slice(batch[0], batch[-1] + 1), indices)
            with policy.dist.autocast():
                return policy.run_row(policy.tensor(row.ids), policy.tensor(row.positions), attend)[indices[:, -1]]

        budget = policy.budget.tokens(chunked=True)
        batches = even_micro_batches([[array] for array in arrays], budget, True, policy.workers)
        return torch.cat(run_concurrently(policy.workers, fill, batches))
