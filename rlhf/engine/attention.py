"""The attention function that we register with transformers, and tree attention over a packed row."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rlhf.engine.packing import PackedRow

NAME = "rlhf_packed"
# Each block of queries gets only the keys it can see. Small blocks waste less work; large ones launch fewer kernels.
CPU_BLOCK, GPU_BLOCK = 128, 2048
POSITION_ARGUMENTS = ("position_ids", "cache_position")


class AttentionOptions(NamedTuple):
    """How one layer turns query-key dot products into attention weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    sinks: Tensor | None = None  # [H * G]: logits of the attention sinks, which take weight but have no value

    @property
    def is_plain(self) -> bool:
        """Whether the fused kernels support it."""
        return not self.softcap and self.sinks is None


class Attend(Protocol):
    """Attention of queries [H * G, S, D] over keys and values [H, S, D]. Returns [S, H * G, D]."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor: ...


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,  # an argument rather than a global, so that activation checkpointing recomputes with the same row
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    unsupported = any(isinstance(arg, Tensor) for name, arg in kwargs.items() if name not in POSITION_ARGUMENTS)
    if unsupported or attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention is not plain causal attention")
    options = AttentionOptions(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    query, key, size = query.to(value.dtype), key.to(value.dtype), value.shape[-1]
    if size == key.shape[-1]:
        return attend(module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), options).unsqueeze(0), None
    value = pad(value, (0, key.shape[-1] - size))  # DeepSeek's value heads are smaller
    return attend(module.layer_idx, query[0], key[0], value[0], options)[None, ..., :size], None


def attention_weights(scores: Tensor, bias: Tensor, options: AttentionOptions, sinks_shape: tuple[int, ...]) -> Tensor:
    """The softmax of unscaled query-key scores over the last dimension, with any soft cap and sinks."""
    if options.softcap:
        scores = (scores * (options.scale / options.softcap)).tanh()
    scores = torch.add(bias, scores, alpha=options.softcap or options.scale)
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks.to(scores.dtype).view(sinks_shape).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


AttentionInterface.register(NAME, _attention)


def mask_to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeAttention:
    """Attention over a packed row, in which each token attends to itself and its ancestors in the prefix tree."""

    def __init__(self, row: PackedRow, device: torch.device) -> None:
        self.use_bmm = device.type == "cpu"  # there, explicit matmuls beat SDPA, by 3x in the backward pass
        self.block_size = CPU_BLOCK if self.use_bmm else GPU_BLOCK
        starts = range(0, len(row.ids), self.block_size)
        keys = [np.flatnonzero(row.subtree_end[: start + self.block_size] > start) for start in starts]
        self.keys_per_block = [len(indices) for indices in keys]
        self.key_indices = torch.as_tensor(np.concatenate(keys), device=device)
        self.positions = torch.as_tensor(row.positions, device=device)
        self.subtree_end = torch.as_tensor(row.subtree_end, device=device)
        self._biases: dict[tuple[int | None, int], list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        attend = _unfused_attention if not options.is_plain else _bmm_attention if self.use_bmm else _sdpa_attention
        repeats = len(query) // len(key) if attend is _bmm_attention else 1
        if (options.window, repeats) not in self._biases:
            self._biases[options.window, repeats] = self._block_biases(options.window, query.dtype, repeats)
        # Gather once and split. The backward pass of a slice would allocate a full row of zeros for each block.
        gathered = (x.transpose(0, 1).index_select(0, self.key_indices).transpose(0, 1) for x in (key, value))
        keys, values = (x.split(self.keys_per_block, 1) for x in gathered)
        blocks = zip(query.split(self.block_size, 1), keys, values, self._biases[options.window, repeats], strict=True)
        return torch.cat([attend(*block, options).transpose(0, 1) for block in blocks])

    def _block_biases(self, window: int | None, dtype: torch.dtype, repeats: int) -> list[Tensor]:
        biases = []
        blocks = torch.arange(len(self.subtree_end), device=self.subtree_end.device).split(self.block_size)
        for queries, keys in zip(blocks, self.key_indices.split(self.keys_per_block), strict=True):
            visible = (keys <= queries[:, None]) & (queries[:, None] < self.subtree_end[keys])
            if window:
                visible &= self.positions[queries, None] - self.positions[keys] < window
            biases.append(mask_to_bias(visible, dtype).repeat(repeats, 1))
        return biases


def _bmm_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    grouped = query.reshape(len(key), -1, query.shape[-1])  # [H, G * S, D]: the keys are not repeated
    weights = torch.baddbmm(bias, grouped, key.contiguous().transpose(1, 2), alpha=options.scale).softmax(-1)
    return torch.bmm(weights, value.contiguous()).view(*query.shape[:2], -1)


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    grouped = query.unflatten(0, (len(key), -1))  # [H, G, S, D]
    weights = attention_weights(grouped @ key[:, None].mT, bias, options, (len(key), -1, 1, 1))
    return (weights.to(value.dtype) @ value[:, None]).flatten(0, 1)


def _sdpa_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    # The SDPA kernel that accepts a mask does not support grouped-query attention.
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    return scaled_dot_product_attention(query[None], key[None], value[None], bias, scale=options.scale)[0]
