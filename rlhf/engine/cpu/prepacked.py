"""A CPU's decode step is mostly the fixed cost of its products, so copies of the weights are arranged to need fewer.

Layers that read the same input become one product, with their adapters' second halves as extra columns; nothing is
added into a weight, so nothing rounds away. Each copy is reordered once, where a bf16 product would do it every time.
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
from rlhf.models.layers import forwards, is_plain_lora, matrix_of

FEWEST_STEPS = 8  # that repay making the copies
MEMORY_SHARE = 0.25
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def prepacked(model: nn.Module, dtype: torch.dtype, rows: int, steps: int) -> Iterator[None]:
    """Within this, a model's linear layers use such copies, if that pays and they fit."""
    groups = list(_groups(model))
    weights = [_base(layer).weight for group in groups for layer in group]
    size = sum(weight.numel() for weight in weights) * dtype.itemsize
    suits = dtype == torch.bfloat16 and all(weight.is_cpu for weight in weights) and steps >= FEWEST_STEPS
    use = suits and size < MEMORY_SHARE * psutil.virtual_memory().available and _works()
    joined = [(group, Joined(group, rows)) for group in groups if use]
    with forwards({layer: partial(each.part, at) for group, each in joined for at, layer in enumerate(group)}):
        yield


def _base(layer: Any) -> Any:
    return layer.base_layer if is_plain_lora(layer) else layer


def _groups(module: nn.Module) -> Iterator[list[nn.Module]]:
    linear = {}
    for name, child in module.named_children():
        if type(_base(child)) in (nn.Linear, Conv1D):
            linear[name] = child
        elif not name.startswith("lora_"):
            yield from _groups(child)
    for names in SIBLINGS:
        if all(name in linear for name in names):
            yield [linear.pop(name) for name in names]
    yield from ([layer] for layer in linear.values())


class Joined:
    """[x, x A'] times [W, B]', for several layers at once. The first to see an input computes every layer's part."""

    def __init__(self, layers: Sequence[Any], rows: int) -> None:
        bases = [_base(layer) for layer in layers]
        weights = [matrix_of(base) for base in bases]
        self.sizes = [len(weight) for weight in weights]
        columns, biases, self.down = [_cat(weights, 0).bfloat16()], None, None
        if downs := [layer.lora_A["default"].weight for layer in layers if is_plain_lora(layer)]:
            self.down = _product(torch.cat(downs), None, rows)
            columns.append(torch.block_diag(*map(_up, layers, self.sizes)).bfloat16())
        if any(base.bias is not None for base in bases):
            pairs = zip(bases, self.sizes, strict=True)
            biases = torch.cat([torch.zeros(size) if base.bias is None else base.bias for base, size in pairs])
        self.whole = _product(_cat(columns, 1), biases, rows)
        self.seen: Tensor | None = None
        self.parts: Sequence[Tensor] = ()

    def part(self, at: int, x: Tensor) -> Tensor:
        if x is not self.seen:
            row = x.bfloat16()
            whole = self.whole(torch.cat([row, self.down(row)], -1) if self.down else row)
            if len(self.sizes) == 1:
                return whole
            self.seen, self.parts = x, whole.split_with_sizes(self.sizes, -1)
        return self.parts[at]


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if tensors[1:] else tensors[0]


def _up(layer: Any, size: int) -> Tensor:
    return layer.lora_B["default"].weight * layer.scaling["default"] if is_plain_lora(layer) else torch.zeros(size, 0)


def _product(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """Through the operators that torch.compile itself uses for frozen weights."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16(), rows)
    bias, linear = None if bias is None else bias.detach().bfloat16(), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")


@cache
def _works() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    layer, x = nn.utils.skip_init(nn.Linear, 24, 40), torch.arange(72.0).view(3, 24).cos()
    layer.weight.data, layer.bias.data = torch.arange(960.0).view(40, 24).sin(), torch.ones(40)
    otherwise = "Decoding does not prepack its weights"
    return matches_plain(lambda: [Joined([layer], 3).part(0, x)], [layer(x)], torch.bfloat16, otherwise)
