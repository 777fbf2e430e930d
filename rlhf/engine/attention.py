"""The one attention function that is registered with transformers, and its work on a packed row."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rlhf.engine.layout import Layout

NAME = "rlhf_packed"
# Queries attend in blocks, each over only the keys that it can see. Small blocks waste less; large ones launch less.
CPU_BLOCK, GPU_BLOCK = 128, 2048


class Attend(Protocol):
    """Queries [H * G, S, D] over keys and values [H, S, D], giving [S, H * G, D]."""

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor: ...


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,  # a keyword of `forward`, not a global, so that a recomputed layer gets its own row's
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)
    output = attend(module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), scale, sliding_window)
    return output.unsqueeze(0), None


AttentionInterface.register(NAME, _attention)


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeAttention:
    """Attention over a layout: each token sees its ancestors."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.products = device.type == "cpu"  # there, plain products beat sdpa, by 3x in the backward pass
        self.block = CPU_BLOCK if self.products else GPU_BLOCK
        starts = range(0, len(layout.ids), self.block)
        keys = [np.flatnonzero(layout.reach[: start + self.block] > start) for start in starts]
        self.sizes = [len(seen) for seen in keys]
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)
        self.positions = torch.as_tensor(layout.positions, device=device)
        self.reach = torch.as_tensor(layout.reach, device=device)
        self._biases: dict[int | None, list[Tensor]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        groups = len(query) // len(key)
        if window not in self._biases:
            self._biases[window] = self._block_biases(window, query.dtype, groups if self.products else 1)
        # One gather and a split, since slicing would cost a row of zeros for each block in the backward pass.
        keys, values = (x.transpose(0, 1).index_select(0, self.keys).transpose(0, 1) for x in (key, value))
        blocks = zip(
            query.split(self.block, 1),
            keys.split(self.sizes, 1),
            values.split(self.sizes, 1),
            self._biases[window],
            strict=True,
        )
        attend = _by_products if self.products else _by_kernel
        return torch.cat([attend(*block, scale).transpose(0, 1) for block in blocks])

    def _block_biases(self, window: int | None, dtype: torch.dtype, repeats: int) -> list[Tensor]:
        biases = []
        blocks = torch.arange(len(self.reach), device=self.reach.device).split(self.block)
        for queries, keys in zip(blocks, self.keys.split(self.sizes), strict=True):
            visible = (keys <= queries[:, None]) & (queries[:, None] < self.reach[keys])
            if window:
                visible &= self.positions[queries, None] - self.positions[keys] < window
            biases.append(bias_of(visible, dtype).repeat(repeats, 1))
        return biases


def _by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    grouped = query.reshape(len(key), -1, query.shape[-1])  # [H, G * S, D]: the keys are not repeated
    weights = torch.baddbmm(bias, grouped, key.contiguous().transpose(1, 2), alpha=scale).softmax(-1)
    return torch.bmm(weights, value.contiguous()).view(*query.shape[:2], -1)


def _by_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    # The fused kernel that takes a mask does not take grouped heads.
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query[None], key[None], value[None], bias, scale=scale)[0]
