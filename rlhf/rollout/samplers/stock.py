"""Samplers for a model that cannot be packed, on transformers' own attention and cache."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.data.encoding import TokenSequence
from rlhf.engine.decoder import TokenSampler, schedule_for
from rlhf.engine.policy import Policy
from rlhf.models.folders import silence_libraries
from rlhf.rollout.sampler import Prompts, SamplingParams
from rlhf.rollout.samplers.local import LocalSampler


class PaddedSampler(LocalSampler):
    """Each prompt is prefilled once for all of its samples, and finished rows leave the batch."""

    name = "the padded sampler"

    def decode(self, prompts: Prompts, params: SamplingParams, tokens: TokenSampler) -> None:
        policy, accepted = self.policy, inspect.signature(self.policy.core.forward).parameters
        cache: dict[str, Any] = {}  # under the name that the model has for it

        def next_logits(ids: Tensor, mask: Tensor) -> Tensor:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            optional = {"position_ids": positions, "logits_to_keep": 1}
            given = {name: value for name, value in optional.items() if name in accepted}
            output = policy.core(input_ids=ids, attention_mask=mask, use_cache=True, **cache, **given)
            cache.update({name: value for name, value in output.items() if hasattr(value, "reorder_cache")})
            return output.logits[:, -1]

        def keep(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
            (state,) = cache.values()
            state.reorder_cache(rows)
            return [tensor[rows] for tensor in tensors]

        schedule, stop_ids = schedule_for(policy.dist.device), policy.tensor(policy.stop_ids)
        ids, mask = _left_padded(policy, prompts)
        rows = policy.tensor(range(len(prompts) * params.samples))
        finished = torch.zeros_like(rows, dtype=torch.bool)
        with policy.stock_attention_restored():
            logits, mask = keep(rows // params.samples, next_logits(ids, mask), mask)
            for step in range(tokens.steps):
                ids = tokens.sample(logits, rows, policy.tensor([step]))
                finished |= (ids[:, None] == stop_ids).any(1)
                if params.on_token:
                    params.on_token(ids)
                live = (~finished).nonzero()[:, 0]
                if step == tokens.steps - 1 or not len(live):
                    return
                if len(live) < len(rows) and len(live) <= schedule.compact_at * len(rows):
                    rows, ids, finished, mask = keep(live, rows, ids, finished, mask)
                mask = torch.nn.functional.pad(mask, (0, 1), value=1)
                logits = next_logits(ids[:, None], mask)


class GenerateSampler(LocalSampler):
    """transformers' own loop, with a logits processor that leaves it only the token that we sampled."""

    name = "transformers' generate"

    def decode(self, prompts: Prompts, params: SamplingParams, tokens: TokenSampler) -> None:
        policy = self.policy
        ids, mask = _left_padded(policy, [prompt for prompt in prompts for _ in range(params.samples)])
        rows = policy.tensor(range(len(ids)))

        def choose(so_far: Tensor, logits: Tensor) -> Tensor:
            sampled = tokens.sample(logits, rows, policy.tensor([so_far.shape[1] - ids.shape[1]]))
            if params.on_token:
                params.on_token(sampled)
            return torch.full_like(logits, -torch.inf).scatter_(1, sampled[:, None], 0.0)

        with silence_libraries(), policy.stock_attention_restored():
            policy.core.generate(ids, attention_mask=mask, max_new_tokens=tokens.steps, logits_processor=[choose])


class UncachedSampler(LocalSampler):
    """The last resort: the trainer's own forward pass over each whole sequence, for every token."""

    name = "no KV cache, because its cache gives other log-probabilities"

    def decode(self, prompts: Prompts, params: SamplingParams, tokens: TokenSampler) -> None:
        policy, live = self.policy, dict(enumerate(list(prompt) for prompt in prompts for _ in range(params.samples)))
        for step in range(tokens.steps):
            sequences = [TokenSequence(np.array(ids), np.array([len(ids) - 1])) for ids in live.values()]
            batches = policy.micro_batches([[each] for each in sequences])  # no collective: ranks differ in steps
            logits = torch.cat([policy.logits([sequences[at] for at in batch], 1.0) for batch in batches])
            logits = logits[policy.tensor(np.argsort(np.concatenate(batches)))]
            sampled = tokens.sample(logits, policy.tensor(list(live)), policy.tensor([step]))
            if params.on_token:
                params.on_token(sampled)
            pairs = zip(live.items(), sampled.tolist(), strict=True)
            if not (live := {row: [*ids, token] for (row, ids), token in pairs if token not in policy.stop_ids}):
                return


def _left_padded(policy: Policy, prompts: Prompts) -> tuple[Tensor, Tensor]:
    tensors = [policy.tensor(prompt) for prompt in prompts]
    masks = [torch.ones_like(row) for row in tensors]
    ids, mask = (pad_sequence(rows, batch_first=True, padding_side="left") for rows in (tensors, masks))
    return ids, mask
