"""Attention over a packed row as one call of variable-length FlashAttention, on CUDA.

Each sequence adds one segment of new tokens to the row. That segment's queries attend to the whole sequence, with a
bottom-right aligned causal mask. So a shared prefix has its keys repeated, but its outputs are computed only once.
"""

import inspect
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rlhf.engine.attention import Attend, AttentionOptions, TreeAttention
from rlhf.engine.packing import PackedRow, pack
from rlhf.engine.self_check import matches_plain


class VarlenAttention:
    def __init__(self, row: PackedRow, device: torch.device) -> None:
        paths = sorted({int(path[-1]): path for path in row.paths}.items())  # deduplicated, in row order
        query_ends = np.array([0, *(end + 1 for end, _ in paths)])
        key_ends = np.cumsum([0, *(len(path) for _, path in paths)])
        self.key_indices = torch.as_tensor(np.concatenate([path for _, path in paths]), device=device)
        self.cu_seqlens = [torch.as_tensor(ends, dtype=torch.int32, device=device) for ends in (query_ends, key_ends)]
        self.max_seqlens = [int(np.diff(ends).max()) for ends in (query_ends, key_ends)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        keys, values = (x.transpose(0, 1).index_select(0, self.key_indices) for x in (key, value))
        kwargs: dict = {"scale": options.scale, "window_size": (options.window - 1 if options.window else -1, 0)}
        if _supports_gqa():
            kwargs["enable_gqa"] = True
        else:
            keys, values = (x.repeat_interleave(len(query) // len(key), 1) for x in (keys, values))
        queries = query.transpose(0, 1).contiguous()
        (cu_seq_q, cu_seq_k), (max_q, max_k) = self.cu_seqlens, self.max_seqlens
        return varlen_attn(queries, keys, values, cu_seq_q, cu_seq_k, max_q, max_k, **kwargs)  # type: ignore[return-value]


@cache
def _supports_gqa() -> bool:
    """Whether the kernel supports grouped-query attention. In torch 2.11 it does not."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@cache
def varlen_is_supported(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Compare with `TreeAttention` on a prefix tree with grouped heads: with and without a window, with gradients."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return False  # the kernel needs half precision, and Ampere or later
    prefix, rng = np.arange(40), torch.Generator().manual_seed(0)
    row = pack([prefix, np.r_[prefix[:25], 50:60], np.r_[prefix[:25], 70:73], prefix[:9], np.arange(80, 99)])
    query, key, value, grad = (torch.randn(heads, len(row.ids), head_size, generator=rng) for heads in (4, 2, 2, 4))

    @torch.enable_grad()
    def results(attend: Attend) -> list[Tensor]:
        inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in (query, key, value)]
        outputs = [attend(0, inputs[0], inputs[1], inputs[2], AttentionOptions(0.1, window)) for window in (None, 7)]
        return [*outputs, *torch.autograd.grad(outputs, inputs, [grad.transpose(0, 1).to(device, dtype)] * 2)]

    plain = results(TreeAttention(row, device))
    fallback = "Attention runs in masked blocks"
    return matches_plain(lambda: results(VarlenAttention(row, device)), plain, dtype, fallback)
