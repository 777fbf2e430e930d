"""How many tokens a model takes at once: in a micro-batch, and in the sampler's KV cache."""

import math
from collections.abc import Callable, Sequence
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
CPU_TOKENS, CPU_INFERENCE_TOKENS, GPU_TOKENS = 600, 1024, 16384
CPU_CACHE_BYTES = 1 << 30
TRAINING, INFERENCE, SAMPLING = "a training micro-batch", "an inference micro-batch", "a sampling batch"
CACHE_TO_BUDGET = 32  # a cached token takes far less memory than a trained one
LOGIT_BYTES = 10  # in bf16, and twice in fp32
FREE_FRACTION = 0.7  # of a GPU's free memory; the rest allows for the estimate's error and for fragmentation


class Budget:
    """On a GPU, as many tokens as fit in the memory that is free now. After running out of memory, fewer."""

    def __init__(
        self, shape: Any, dist: DistributedContext, config: SharedConfig, trained: Sequence[nn.Parameter]
    ) -> None:
        self.shape, self.dist, self.config, self.trained = shape, dist, config, trained
        self.shrunk: dict[str, int] = {}

    def tokens(self, chunked: bool) -> int:
        """For the next micro-batch."""
        return int(min(self.config.micro_batch_tokens or self._fitting(chunked), self.shrunk.get(_kind(), math.inf)))

    def _fitting(self, chunked: bool) -> float:
        training, dist = torch.is_grad_enabled(), self.dist
        if dist.device.type != "cuda":
            return CPU_INFERENCE_TOKENS if chunked and not training else CPU_TOKENS
        pending = sum(p.nbytes for p in self.trained if training and p.grad is None)
        if self.trained and not self.config.lora:
            count, shards = sum(p.numel() for p in self.trained), dist.world_size if dist.fsdp else 1
            pending = pending // shards + memory.weight_copy_bytes(self.shape, count, dist.dtype, sharded=shards > 1)
        saves_activations = training and not self.config.activation_checkpointing
        per_token = memory.activation_bytes(self.shape, dist.dtype, saves_activations=saves_activations)
        logits = LOGIT_BYTES * self.shape.vocab_size  # for a chunk, or else for every token
        room = FREE_FRACTION * (memory.free_bytes(dist.device) - pending)
        return min(
            max(room / (per_token + logits), (room - GPU_CHUNK * logits) / per_token if chunked else 0, 1), GPU_TOKENS
        )

    def cached_tokens(self) -> int:
        room = memory.free_bytes(self.dist.device) / 2 if self.dist.device.type == "cuda" else CPU_CACHE_BYTES
        fitting = room / memory.kv_cache_bytes(self.shape, self.dist.dtype)
        asked = CACHE_TO_BUDGET * (self.config.micro_batch_tokens or math.inf)
        return int(min(fitting, asked, self.shrunk.get(SAMPLING, math.inf)))

    def retry_smaller[T](self, plan: Callable[[], tuple[Callable[[], T], int]], kind: str | None = None) -> T:
        """Do the work that `plan()` gives. If memory runs out, halve the budget and plan again.

        `plan()` also gives the work's size in tokens, or 0 if it cannot be made smaller.
        """
        kind = kind or _kind()
        while True:
            work, tokens = plan()
            try:
                return work()
            except RuntimeError as error:
                if not (memory.is_out_of_memory(error) and tokens and self.dist.world_size == 1):
                    raise
            # Outside the handler, whose traceback holds the failed attempt's tensors.
            self.shrunk[kind] = max(tokens // 2, 1)
            say(f"Out of memory; trying again with at most {self.shrunk[kind]:,} tokens in {kind}.", "yellow")
            for parameter in self.trained if kind == TRAINING else []:
                parameter.grad = None
            clear_device_cache(garbage_collection=True)


def _kind() -> str:
    return TRAINING if torch.is_grad_enabled() else INFERENCE
