"""Estimates of the memory per token, for activations and for the KV cache, and handling of out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size

from rlhf.errors import UserError


def free_bytes(device: torch.device) -> int:
    """How much this process can still allocate on a CUDA device, including the allocator's cached blocks."""
    unused, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(unused + torch.cuda.memory_reserved(device), allowed)) - torch.cuda.memory_allocated(device)


def layer_bytes(config: Any, dtype: torch.dtype) -> int:
    """Approximate activation bytes per token that one layer saves for the backward pass."""
    hidden = config.hidden_size
    inner = next(filter(None, (getattr(config, name, None) for name in ("intermediate_size", "ffn_dim"))), 4 * hidden)
    return (10 * hidden + 4 * int(np.max(inner))) * dtype.itemsize


def activation_bytes(config: Any, dtype: torch.dtype, *, saves_activations: bool) -> int:
    """Activation bytes per token of a micro-batch. Without `saves_activations`, only each layer's input is saved."""
    saved = layer_bytes(config, dtype) if saves_activations else config.hidden_size * torch.float32.itemsize
    return config.num_hidden_layers * saved + 2 * layer_bytes(config, dtype)


def weight_copy_bytes(config: Any, parameters: int, dtype: torch.dtype, *, sharded: bool) -> int:
    """Extra bytes in full fine-tuning: autocast's weight copies, or FSDP's unsharded embeddings and their gradients."""
    embeddings = config.vocab_size * config.hidden_size * (1 if getattr(config, "tie_word_embeddings", False) else 2)
    copied = (embeddings if sharded else parameters) * dtype.itemsize * (dtype != torch.float32)
    return copied + sharded * 2 * embeddings * torch.float32.itemsize


def kv_cache_bytes(config: Any, dtype: torch.dtype) -> int:
    """KV cache bytes per token."""
    if not getattr(config, "num_attention_heads", None):  # a recurrent model, whose state does not grow
        return config.hidden_size * dtype.itemsize
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    head_dim = head_dim or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * head_dim * dtype.itemsize


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)


@contextmanager
def oom_as_user_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "out of memory. Lower micro_batch_tokens or set activation_checkpointing: true, and the run resumes from "
            "its checkpoint. If that is not enough, `rlhf plan` says what would fit."
        ) from error
