"""Decoding a model that cannot be packed, on transformers' own attention and cache."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf.data.encoding import TokenSequence
from rlhf.engine.decoder import TokenSampler, schedule_for
from rlhf.engine.policy import Policy
from rlhf.models.folders import quietly

type OnToken = Callable[[Tensor], None] | None


def _left_padded(policy: Policy, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    tensors = [policy.tensor(prompt) for prompt in prompts]
    masks = [torch.ones_like(row) for row in tensors]
    ids, mask = (pad_sequence(rows, batch_first=True, padding_side="left") for rows in (tensors, masks))
    return ids, mask


def decode_retiring(
    policy: Policy, prompts: Sequence[list[int]], samples: int, draws: TokenSampler, on_token: OnToken
) -> None:
    """Each prompt is read once for all of its samples, and finished rows leave the batch."""
    accepted = inspect.signature(policy.core.forward).parameters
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
        return [each[rows] for each in tensors]

    schedule, stop_ids = schedule_for(policy.dist.device), policy.tensor(policy.stop_ids)
    ids, mask = _left_padded(policy, prompts)
    rows = policy.tensor(range(len(prompts) * samples))
    logits = next_logits(ids, mask)
    logits, mask = keep(rows // samples, logits, mask)
    finished = torch.zeros_like(rows, dtype=torch.bool)
    for step in range(draws.steps):
        tokens = draws.draw(logits, rows, policy.tensor([step]))
        finished |= (tokens[:, None] == stop_ids).any(1)
        if on_token:
            on_token(tokens)
        live = (~finished).nonzero()[:, 0]
        if step == draws.steps - 1 or not len(live):
            return
        if len(live) < len(rows) and len(live) <= schedule.retire_at * len(rows):
            rows, tokens, finished, mask = keep(live, rows, tokens, finished, mask)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        logits = next_logits(tokens[:, None], mask)


def decode_by_generate(
    policy: Policy, prompts: Sequence[list[int]], samples: int, draws: TokenSampler, on_token: OnToken
) -> None:
    """The same draws through transformers' own loop, which is left to pick the one token that is allowed."""
    ids, mask = _left_padded(policy, [prompt for prompt in prompts for _ in range(samples)])
    rows = policy.tensor(range(len(ids)))

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        tokens = draws.draw(logits, rows, policy.tensor([so_far.shape[1] - ids.shape[1]]))
        if on_token:
            on_token(tokens)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    with quietly():
        policy.core.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=draws.steps, do_sample=False, logits_processor=[choose]
        )


def decode_uncached(
    policy: Policy, prompts: Sequence[list[int]], samples: int, draws: TokenSampler, on_token: OnToken
) -> None:
    """The last resort: the trainer's own pass over each whole sequence, for every token."""
    live = dict(enumerate(list(prompt) for prompt in prompts for _ in range(samples)))
    for step in range(draws.steps):
        sequences = [TokenSequence(np.array(ids), np.array([len(ids) - 1])) for ids in live.values()]
        batches = policy.micro_batches([[sequence] for sequence in sequences])  # no collective: ranks differ in steps
        logits = torch.cat([policy.logits([sequences[at] for at in batch], 1.0) for batch in batches])
        logits = logits[policy.tensor(np.argsort(np.concatenate(batches)))]
        tokens = draws.draw(logits, policy.tensor(list(live)), policy.tensor([step]))
        if on_token:
            on_token(tokens)
        drawn = zip(live.items(), tokens.tolist(), strict=True)
        if not (live := {row: [*ids, token] for (row, ids), token in drawn if token not in policy.stop_ids}):
            return
