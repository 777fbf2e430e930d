"""Decoding a batch from its prefilled KV cache. A step has fixed shapes and never waits for the device.

The host synchronises only every few steps, to drop finished rows and to grow the cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.engine.cuda.graphs import capture_if_correct
from rlhf.engine.kv_cache import KVCache
from rlhf.engine.logprobs import LN_2
from rlhf.engine.policy import Policy


class DecodeSchedule(NamedTuple):
    sync_every: int  # steps between synchronisations with the host
    growth: int  # reply tokens that are allocated at a time
    compact_at: float  # the fraction of live rows at which the finished ones are dropped


# A CPU pays for every row and every cached token. A GPU pays for every synchronisation and every new shape.
CPU_SCHEDULE, GPU_SCHEDULE = DecodeSchedule(1, 32, 1.0), DecodeSchedule(16, 256, 0.5)


def schedule_for(device: torch.device) -> DecodeSchedule:
    return CPU_SCHEDULE if device.type == "cpu" else GPU_SCHEDULE


class TokenSampler:
    """Turns uniform random numbers [B, T] into tokens, by inverse transform sampling."""

    def __init__(self, uniforms: np.ndarray, device: torch.device, temperature: float) -> None:
        self.uniforms, self.temperature = torch.as_tensor(uniforms, device=device), temperature
        self.ids = torch.zeros_like(self.uniforms, dtype=torch.long)
        self.log_probs = torch.zeros_like(self.uniforms)
        self.steps = uniforms.shape[1]
        self._scratch: Tensor | None = None

    def sample(self, raw: Tensor, rows: Tensor, step: Tensor) -> Tensor:
        """From logits before the temperature. `step` is [1], on the device."""
        if self._scratch is None:
            self._scratch = torch.empty_like(raw, dtype=torch.float32)
        weights = self._scratch[: len(rows)].copy_(raw)
        top = weights.amax(1, keepdim=True)
        cumulative = weights.sub_(top).mul_(1 / (self.temperature * LN_2)).exp2_().cumsum_(1)
        total = cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, self.uniforms[rows, step][:, None] * total, right=True)
        tokens.clamp_(max=raw.shape[1] - 1)
        self.ids[rows, step] = tokens[:, 0]
        self.log_probs[rows, step] = ((raw.gather(1, tokens) - top) / self.temperature - total.log())[:, 0]
        return tokens[:, 0]


class Decoder:
    """`hidden` [B, E] is the state at each row's last prompt token, from which its first token is sampled."""

    def __init__(self, policy: Policy, cache: KVCache, hidden: Tensor, token_sampler: TokenSampler) -> None:
        self.policy, self.cache, self.token_sampler, self.hidden = policy, cache, token_sampler, hidden
        self.lm_head, self.stop_ids = policy.lm_head(token_sampler.temperature), policy.tensor(policy.stop_ids)
        self.rows = policy.tensor(range(len(hidden)))
        self.tokens, self.finished = torch.zeros_like(self.rows), torch.zeros_like(self.rows, dtype=torch.bool)
        self._sample()

    def step(self) -> None:
        """Feed each row its last token, and sample the next. All is in place, so a CUDA graph can replay it."""
        self.hidden.copy_(self.policy.run_row(self.tokens, self.cache.advance(), self.cache))
        self._sample()

    def _sample(self) -> None:
        self.tokens.copy_(
            self.token_sampler.sample(self.lm_head.raw_logits(self.hidden), self.rows, self.cache.step + 1)
        )
        self.finished |= (self.tokens[:, None] == self.stop_ids).any(1)

    def run(self, schedule: DecodeSchedule, on_token: Callable[[Tensor], None] | None) -> None:
        fed, last, step = 0, self.token_sampler.steps - 1, None
        while True:
            if on_token:
                on_token(self.tokens)
            live = (~self.finished).nonzero()[:, 0]
            if fed == last or not len(live):
                return
            count = min(1 if on_token else schedule.sync_every, last - fed)
            if len(live) < len(self.rows) and len(live) <= schedule.compact_at * len(self.rows):
                step = None
                self._drop_finished(live)
            if fed + count > self.cache.capacity:
                step = None
                self.cache.grow(min(self.cache.capacity + max(schedule.growth, count), last))
            for _ in range(count):
                if step:
                    step()
                else:
                    step = self._first_step()
            fed += count

    def _drop_finished(self, live: Tensor) -> None:
        self.rows, self.tokens, self.finished, self.hidden = (
            each[live] for each in (self.rows, self.tokens, self.finished, self.hidden)
        )
        self.cache.retire(live)

    def _first_step(self) -> Callable[[], None]:
        """Take the first step at new shapes, and return the function that takes the following ones."""
        if self.policy.cuda_graphs:
            replay = capture_if_correct(self.step, [self.cache.step, self.tokens, self.finished], self.hidden)
            self.policy.cuda_graphs = replay is not None
            return replay or self.step
        self.step()
        return self.step
