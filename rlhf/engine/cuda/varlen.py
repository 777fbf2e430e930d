"""Attention over a packed row as one call of the variable-length flash kernel, on CUDA.

Each sequence adds one run of new tokens to the row. That run's queries see the sequence's whole path, causally and
aligned at the end, so a shared prefix has its keys repeated and is never computed twice.
"""

import inspect
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rlhf.engine.attention import Attend, TreeAttention, Variant
from rlhf.engine.packing import PackedRow, pack
from rlhf.engine.self_check import matches_plain


class VarlenAttention:
    def __init__(self, layout: PackedRow, device: torch.device) -> None:
        paths = sorted({int(path[-1]): path for path in layout.paths}.items())  # by where they end; each once
        query_ends = np.array([0, *(end + 1 for end, _ in paths)])
        key_ends = np.cumsum([0, *(len(path) for _, path in paths)])
        self.keys = torch.as_tensor(np.concatenate([path for _, path in paths]), device=device)
        self.ends = [torch.as_tensor(ends, dtype=torch.int32, device=device) for ends in (query_ends, key_ends)]
        self.longest = [int(np.diff(ends).max()) for ends in (query_ends, key_ends)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        keys, values = (x.transpose(0, 1).index_select(0, self.keys) for x in (key, value))
        options: dict = {"scale": variant.scale, "window_size": (variant.window - 1 if variant.window else -1, 0)}
        if _takes_groups():
            options["enable_gqa"] = True
        else:
            keys, values = (x.repeat_interleave(len(query) // len(key), 1) for x in (keys, values))
        (query_ends, key_ends), (most_queries, most_keys) = self.ends, self.longest
        queries = query.transpose(0, 1).contiguous()
        return varlen_attn(queries, keys, values, query_ends, key_ends, most_queries, most_keys, **options)  # type: ignore[return-value]


@cache
def _takes_groups() -> bool:
    """torch 2.11's kernel does not."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@cache
def varlen_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """On a tree, with grouped heads, with and without a window, forward and backward."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return False  # the kernel is for half precision, on Ampere or later
    stem, rng = np.arange(40), torch.Generator().manual_seed(0)
    layout = pack([stem, np.r_[stem[:25], 50:60], np.r_[stem[:25], 70:73], stem[:9], np.arange(80, 99)])
    query, key, value, mix = (torch.randn(heads, len(layout.ids), head_size, generator=rng) for heads in (4, 2, 2, 4))

    @torch.enable_grad()
    def results(attend: Attend) -> list[Tensor]:
        inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in (query, key, value)]
        outputs = [attend(0, inputs[0], inputs[1], inputs[2], Variant(0.1, window)) for window in (None, 7)]
        return [*outputs, *torch.autograd.grad(outputs, inputs, [mix.transpose(0, 1).to(device, dtype)] * 2)]

    plain = results(TreeAttention(layout, device))
    return matches_plain(
        lambda: results(VarlenAttention(layout, device)), plain, dtype, "Attention runs in masked blocks"
    )
