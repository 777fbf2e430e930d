"""QLoRA's frozen base (Dettmers et al., 2023): linear layers in bitsandbytes' 4-bit NF4, with quantised scales."""

import logging
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.models.layers import matrix_of

_layers: WeakValueDictionary[tuple, nn.Module] = WeakValueDictionary()


@cache
def import_safely() -> None:
    """peft imports bitsandbytes if it is installed, and that would fetch a kernel from the Hub and run it."""
    if find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # its warning that it could not
        kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
        try:
            import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": kernels} if kernels else {})


def library() -> Any:
    import_safely()
    try:
        return import_module("bitsandbytes")
    except ImportError as error:
        raise UserError("a 4-bit model needs bitsandbytes, which the extra named 4bit installs.") from error


class Linear4bit(nn.Module):
    """bitsandbytes' own layer repacks its weight on a CPU in eval mode, after which it cannot be trained through."""

    def __init__(self, layer: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        # From bf16 whatever the precision, so that every role and every later load rounds alike.
        weight = matrix_of(layer).to(device, torch.bfloat16).contiguous()
        self.packed, self.scales = library().functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=True
        )
        self.scales.dtype = dtype  # what it is unpacked to
        self.product = library().matmul_4bit
        self.bias, self.dtype = None if layer.bias is None else layer.bias.detach().to(device, dtype), dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.to(self.dtype), self.packed, self.scales, bias=self.bias)


def quantize(core: Any, identity: tuple, device: torch.device, dtype: torch.dtype) -> None:
    """Put the backbone's linear layers in 4 bits. Models of one `identity` share them."""
    for name, parent, child in linear_layers(core):
        slot = (*identity, name.replace(".base_layer", ""), device, dtype)
        _layers[slot] = layer = _layers.get(slot) or Linear4bit(getattr(parent, child), device, dtype)
        setattr(parent, child, layer)


def round_as_quantized(core: Any) -> None:
    """Give the same layers the values that 4 bits hold, which are what an adapter was trained on."""
    for _, parent, child in linear_layers(core):
        layer = getattr(parent, child)
        small = Linear4bit(layer, torch.device("cpu"), torch.float32)
        values = library().functional.dequantize_4bit(small.packed, small.scales).to(layer.weight.dtype)
        layer.weight.data = (values.t() if type(layer) is Conv1D else values).contiguous()


def linear_layers(core: Any) -> Iterator[tuple[str, nn.Module, str]]:
    """The pretrained linear layers within the backbone: not adapters, nor an encoder's pooler, which may be new."""
    for prefix, parent in list(core.base_model.named_modules(prefix=core.base_model_prefix)):
        for child, layer in list(parent.named_children()):
            name = f"{prefix}.{child}"
            if type(layer) in (nn.Linear, Conv1D) and "lora_" not in name and "pooler" not in name:
                yield name, parent, child
