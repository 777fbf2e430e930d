"""Fused and prepacked weights for decoding on a CPU, where a step's time is mostly the fixed overhead of each matmul.

Layers with the same input become one matmul, with their LoRA B matrices as extra columns. The adapters are not merged,
so bf16 cannot round them away. Each copy is put in oneDNN's layout once, which a bf16 matmul would do on every call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.self_check import matches_plain
from rlhf.models.layers import is_plain_lora, patched_forwards, weight_matrix

MIN_DECODE_STEPS = 8  # with fewer decode steps, making the copies costs more than it saves
MAX_MEMORY_FRACTION = 0.25
SAME_INPUT_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def prepacked(model: nn.Module, dtype: torch.dtype, rows: int, steps: int) -> Iterator[None]:
    """In this context, the model's linear layers use prepacked copies, if that is faster and they fit in memory."""
    groups = list(_fusable_groups(model))
    weights = [_base(layer).weight for group in groups for layer in group]
    size = sum(weight.numel() for weight in weights) * dtype.itemsize
    worthwhile = dtype == torch.bfloat16 and all(weight.is_cpu for weight in weights) and steps >= MIN_DECODE_STEPS
    use = worthwhile and size < MAX_MEMORY_FRACTION * psutil.virtual_memory().available and _works()
    joined = [(group, FusedLinear(group, rows)) for group in groups if use]
    with patched_forwards({layer: partial(fused.part, i) for group, fused in joined for i, layer in enumerate(group)}):
        yield


def _base(layer: Any) -> Any:
    return layer.base_layer if is_plain_lora(layer) else layer


def _fusable_groups(module: nn.Module) -> Iterator[list[nn.Module]]:
    linear = {}
    for name, child in module.named_children():
        if type(_base(child)) in (nn.Linear, Conv1D):
            linear[name] = child
        elif not name.startswith("lora_"):
            yield from _fusable_groups(child)
    for names in SAME_INPUT_LAYERS:
        if all(name in linear for name in names):
            yield [linear.pop(name) for name in names]
    yield from ([layer] for layer in linear.values())


class FusedLinear:
    """Several linear layers as one matmul, [x, x A^T] @ [W, B]^T. The first to be called computes all the outputs."""

    def __init__(self, layers: Sequence[Any], rows: int) -> None:
        bases = [_base(layer) for layer in layers]
        weights = [weight_matrix(base) for base in bases]
        self.sizes = [len(weight) for weight in weights]
        columns, biases, self.lora_a = [_cat(weights, 0).bfloat16()], None, None
        if lora_as := [layer.lora_A["default"].weight for layer in layers if is_plain_lora(layer)]:
            self.lora_a = _prepacked_linear(torch.cat(lora_as), None, rows)
            columns.append(torch.block_diag(*map(_scaled_lora_b, layers, self.sizes)).bfloat16())
        if any(base.bias is not None for base in bases):
            pairs = zip(bases, self.sizes, strict=True)
            biases = torch.cat([torch.zeros(size) if base.bias is None else base.bias for base, size in pairs])
        self.linear = _prepacked_linear(_cat(columns, 1), biases, rows)
        self.last_input: Tensor | None = None
        self.outputs: Sequence[Tensor] = ()

    def part(self, i: int, x: Tensor) -> Tensor:
        if x is not self.last_input:
            row = x.bfloat16()
            output = self.linear(torch.cat([row, self.lora_a(row)], -1) if self.lora_a else row)
            if len(self.sizes) == 1:
                return output
            self.last_input, self.outputs = x, output.split_with_sizes(self.sizes, -1)
        return self.outputs[i]


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if tensors[1:] else tensors[0]


def _scaled_lora_b(layer: Any, size: int) -> Tensor:
    return layer.lora_B["default"].weight * layer.scaling["default"] if is_plain_lora(layer) else torch.zeros(size, 0)


def _prepacked_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """A linear function with a prepacked weight, using the operators that torch.compile uses for frozen weights."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16(), rows)
    bias, linear = None if bias is None else bias.detach().bfloat16(), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")


@cache
def _works() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    layer, x = nn.utils.skip_init(nn.Linear, 24, 40), torch.arange(72.0).view(3, 24).cos()
    layer.weight.data, layer.bias.data = torch.arange(960.0).view(40, 24).sin(), torch.ones(40)
    fallback = "Decoding does not prepack its weights"
    return matches_plain(lambda: [FusedLinear([layer], 3).part(0, x)], [layer(x)], torch.bfloat16, fallback)
