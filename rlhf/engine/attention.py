"""The one attention function that is registered with transformers, and its work on a packed row."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rlhf.engine.packing import PackedRow

NAME = "rlhf_packed"
# Queries attend in blocks, each over only the keys that it can see. Small blocks waste less; large ones launch less.
CPU_BLOCK, GPU_BLOCK = 128, 2048


POSITIONS = ("position_ids", "cache_position")


class Variant(NamedTuple):
    """How one layer turns products into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    sinks: Tensor | None = None  # [H * G]: the score of a key that has no value

    @property
    def is_plain(self) -> bool:
        """Whether the fused kernels can do it."""
        return not self.softcap and self.sinks is None


class Attend(Protocol):
    """Queries [H * G, S, D] over keys and values [H, S, D], giving [S, H * G, D]."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor: ...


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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = any(isinstance(each, Tensor) for name, each in others.items() if name not in POSITIONS)
    if unknown or attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention is not plain causal attention")
    variant = Variant(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    query, key, size = query.to(value.dtype), key.to(value.dtype), value.shape[-1]
    if size == key.shape[-1]:
        return attend(module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), variant).unsqueeze(0), None
    value = torch.nn.functional.pad(value, (0, key.shape[-1] - size))  # DeepSeek's values are smaller than its keys
    return attend(module.layer_idx, query[0], key[0], value[0], variant)[None, ..., :size], None


def attention_weights(scores: Tensor, bias: Tensor, variant: Variant, sinks_shape: tuple[int, ...]) -> Tensor:
    """From products before the scale, with keys along the last dimension."""
    if variant.softcap:
        scores = (scores * (variant.scale / variant.softcap)).tanh()
    scores = torch.add(bias, scores, alpha=variant.softcap or variant.scale)
    if variant.sinks is None:
        return scores.softmax(-1)
    sinks = variant.sinks.to(scores.dtype).view(sinks_shape).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


AttentionInterface.register(NAME, _attention)


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeAttention:
    """Attention over a layout: each token sees its ancestors."""

    def __init__(self, layout: PackedRow, device: torch.device) -> None:
        self.products = device.type == "cpu"  # there, plain products beat sdpa, by 3x in the backward pass
        self.block = CPU_BLOCK if self.products else GPU_BLOCK
        starts = range(0, len(layout.ids), self.block)
        keys = [np.flatnonzero(layout.reach[: start + self.block] > start) for start in starts]
        self.sizes = [len(seen) for seen in keys]
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)
        self.positions = torch.as_tensor(layout.positions, device=device)
        self.reach = torch.as_tensor(layout.reach, device=device)
        self._biases: dict[tuple[int | None, int], list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        attend = _by_steps if not variant.is_plain else _by_products if self.products else _by_kernel
        kind = variant.window, len(query) // len(key) if attend is _by_products else 1
        if kind not in self._biases:
            self._biases[kind] = self._block_biases(kind[0], query.dtype, kind[1])
        # One gather and a split, since slicing would cost a row of zeros for each block in the backward pass.
        keys, values = (x.transpose(0, 1).index_select(0, self.keys).transpose(0, 1) for x in (key, value))
        blocks = zip(
            query.split(self.block, 1),
            keys.split(self.sizes, 1),
            values.split(self.sizes, 1),
            self._biases[kind],
            strict=True,
        )
        return torch.cat([attend(*block, variant).transpose(0, 1) for block in blocks])

    def _block_biases(self, window: int | None, dtype: torch.dtype, repeats: int) -> list[Tensor]:
        biases = []
        blocks = torch.arange(len(self.reach), device=self.reach.device).split(self.block)
        for queries, keys in zip(blocks, self.keys.split(self.sizes), strict=True):
            visible = (keys <= queries[:, None]) & (queries[:, None] < self.reach[keys])
            if window:
                visible &= self.positions[queries, None] - self.positions[keys] < window
            biases.append(bias_of(visible, dtype).repeat(repeats, 1))
        return biases


def _by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, variant: Variant) -> Tensor:
    grouped = query.reshape(len(key), -1, query.shape[-1])  # [H, G * S, D]: the keys are not repeated
    weights = torch.baddbmm(bias, grouped, key.contiguous().transpose(1, 2), alpha=variant.scale).softmax(-1)
    return torch.bmm(weights, value.contiguous()).view(*query.shape[:2], -1)


def _by_steps(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, variant: Variant) -> Tensor:
    grouped = query.unflatten(0, (len(key), -1))  # [H, G, S, D]
    weights = attention_weights(grouped @ key[:, None].mT, bias, variant, (len(key), -1, 1, 1))
    return (weights.to(value.dtype) @ value[:, None]).flatten(0, 1)


def _by_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, variant: Variant) -> Tensor:
    # The fused kernel that takes a mask does not take grouped heads.
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], bias, scale=variant.scale
    )[0]
