"""On a CPU, a bf16 product first reorders its weight. For a decode step's few rows that is most of its time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.engine.shortcuts import agrees
from rlhf.models.layers import forwards

FEWEST_STEPS = 8  # that repay making the copies
MEMORY_SHARE = 0.25


@contextmanager
def prepacked(model: nn.Module, dtype: torch.dtype, rows: int, steps: int) -> Iterator[None]:
    """Within this, a model's linear layers use reordered copies of their weights, if that pays and they fit."""
    layers: list[Any] = [
        m for name, m in model.named_modules() if type(m) in (nn.Linear, Conv1D) and "lora_" not in name
    ]
    size = sum(layer.weight.numel() for layer in layers) * dtype.itemsize
    suits = dtype == torch.bfloat16 and all(layer.weight.is_cpu for layer in layers) and steps >= FEWEST_STEPS
    use = suits and size < MEMORY_SHARE * psutil.virtual_memory().available and _works()
    with forwards({layer: _product(layer, rows) for layer in layers if use}):
        yield


def _product(layer: Any, rows: int) -> Callable[[Tensor], Tensor]:
    """Through the operators that torch.compile itself uses for frozen weights."""
    weight = (layer.weight.t() if type(layer) is Conv1D else layer.weight).detach().bfloat16()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    bias, linear = (
        None if layer.bias is None else layer.bias.detach().bfloat16(),
        torch.ops.mkldnn._linear_pointwise.default,
    )
    return lambda x: linear(x.bfloat16(), packed, bias, "none", [], "")


@cache
def _works() -> bool:
    layer, x = nn.utils.skip_init(nn.Linear, 24, 40), torch.arange(72.0).view(3, 24).cos()
    layer.weight.data, layer.bias.data = torch.arange(960.0).view(40, 24).sin(), torch.ones(40)
    return agrees(lambda: [_product(layer, 3)(x)], [layer(x)], torch.bfloat16, "Decoding does not prepack its weights")
