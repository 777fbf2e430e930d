"""How many tokens a model takes at once: in a pass, and in the sampler's cache."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import nn

from rlhf.config import SharedConfig
from rlhf.console import say
from rlhf.engine import memory
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.logprobs import GPU_CHUNK

# On a CPU, a training pass takes about 1 MB a token for a 135M model, and larger ones are only a little faster.
CPU_TOKENS, CPU_READ_TOKENS, GPU_TOKENS = 600, 1024, 16384
CPU_CACHE_BYTES = 1 << 30
SAMPLING = "a sampling batch"
CACHE_TO_BUDGET = 32  # a cached token takes far less memory than a trained one
LOGIT_BYTES = 10  # in bf16, and twice in fp32
FREE_SHARE = 0.7  # of a GPU's free memory; the rest allows for the estimate's error and for fragments


class Budget:
    """On a GPU, as many as fit in the memory that is free now; and fewer from the time that it has run out."""

    def __init__(
        self, shape: Any, dist: DistributedContext, config: SharedConfig, trained: Sequence[nn.Parameter]
    ) -> None:
        self.shape, self.dist, self.config, self.trained = shape, dist, config, trained
        self.shrunk: dict[str, int] = {}

    def tokens(self, chunked: bool) -> int:
        """In the next pass."""
        return int(min(self.config.micro_batch_tokens or self._fitting(chunked), self.shrunk.get(_kind(), math.inf)))

    def _fitting(self, chunked: bool) -> float:
        training, dist = torch.is_grad_enabled(), self.dist
        if dist.device.type != "cuda":
            return CPU_READ_TOKENS if chunked and not training else CPU_TOKENS
        to_come = sum(p.nbytes for p in self.trained if training and p.grad is None)
        if self.trained and not self.config.lora:
            count, shards = sum(p.numel() for p in self.trained), dist.world_size if dist.fsdp else 1
            to_come = to_come // shards + memory.copy_bytes(self.shape, count, dist.dtype, sharded=shards > 1)
        keeps_layers = training and not self.config.activation_checkpointing
        each = memory.pass_bytes(self.shape, dist.dtype, keeps_layers=keeps_layers)
        logits = LOGIT_BYTES * self.shape.vocab_size  # for a chunk, or else for every token
        room = FREE_SHARE * (memory.free_bytes(dist.device) - to_come)
        return min(max(room / (each + logits), (room - GPU_CHUNK * logits) / each if chunked else 0, 1), GPU_TOKENS)

    def cached_tokens(self) -> int:
        room = memory.free_bytes(self.dist.device) / 2 if self.dist.device.type == "cuda" else CPU_CACHE_BYTES
        fitting = room / memory.cache_bytes(self.shape, self.dist.dtype)
        asked = CACHE_TO_BUDGET * (self.config.micro_batch_tokens or math.inf)
        return int(min(fitting, asked, self.shrunk.get(SAMPLING, math.inf)))

    def may_shrink(self, error: Exception) -> bool:
        return memory.ran_out(error) and self.dist.world_size == 1

    def shrink(self, failed: int, kind: str | None = None) -> None:
        """To half of the tokens that did not fit."""
        self.shrunk[kind := kind or _kind()] = max(failed // 2, 1)
        say(f"Out of memory; trying again with at most {self.shrunk[kind]:,} tokens in {kind}.", "yellow")
        clear_device_cache(garbage_collection=True)


def _kind() -> str:
    return "a training pass" if torch.is_grad_enabled() else "a pass"
