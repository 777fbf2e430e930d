"""QLoRA's frozen base (Dettmers et al., 2023): linear layers in bitsandbytes' 4-bit NF4, with double quantisation."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rlhf.errors import UserError
from rlhf.models.targets import is_inside_state_space

QUANT_METHOD = "rlhf_nf4"
# Live 4-bit layers, shared among models. They are keyed by origin, so that a match is never quantised again.
_shared_layers: WeakValueDictionary[tuple, Any] = WeakValueDictionary()


@cache
def import_bnb_safely() -> None:
    """Import bitsandbytes before peft does, with `kernels` hidden, or it would download and run code from the Hub."""
    if find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # hide its warning about the missing kernel
        kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
        try:
            import_module("bitsandbytes")
            if mps_ops := sys.modules.get("bitsandbytes.backends.mps.ops"):
                mps_ops._get_kernel()  # it would download on first use, but remembers this failure
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": kernels} if kernels else {})


def library() -> Any:
    import_bnb_safely()
    try:
        return import_module("bitsandbytes")
    except ImportError as error:
        raise UserError("a 4-bit model needs bitsandbytes, which the `4bit` extra installs.") from error


class Linear4bit(nn.Module):
    """Replaces bitsandbytes' layer, which repacks its weight on a CPU in eval mode and then has no backward pass."""

    def __init__(self, packed: Tensor, quant_state: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed, self.quant_state = packed, quant_state
        self.quant_state.dtype = dtype  # the dtype to dequantise to
        self.matmul, self.dtype = library().matmul_4bit, dtype
        self.bias: Tensor | None = None

    @classmethod
    def of(cls, layer: nn.Module, weight: Tensor, device: torch.device, dtype: torch.dtype) -> "Linear4bit":
        # Always quantise from bf16, so that every role and every later load gets the same 4-bit values.
        matrix = _transposed_for(layer, weight.detach()).to(device, torch.bfloat16).contiguous()
        packed, quant_state = library().functional.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
        return cls(packed, quant_state, dtype)

    def dequantize_into(self, layer: Any) -> None:
        values = library().functional.dequantize_4bit(self.packed, self.quant_state).to(layer.weight.dtype)
        layer.weight.data = _transposed_for(layer, values).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(x.to(self.dtype), self.packed, self.quant_state, bias=self.bias)


def shared_4bit_layer(
    identity: tuple, layer: nn.Module, weight: Tensor, device: torch.device, dtype: torch.dtype
) -> Linear4bit:
    """Quantise `weight` for `layer`, or reuse the live 4-bit layer that has the same `identity`."""
    key = (*identity, device, dtype)
    _shared_layers[key] = layer_4bit = _shared_layers.get(key) or Linear4bit.of(layer, weight, device, dtype)
    return layer_4bit


def quantize(
    core: Any, ready: Mapping[nn.Module, Linear4bit], digest: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Replace the backbone's linear layers with 4-bit ones. `ready` has those that were quantised while loading."""
    for name, layer in list(linear_layers(core)):
        identity = (core.name_or_path, digest, name.replace(".base_layer", ""))
        layer_4bit = ready.get(layer) or shared_4bit_layer(identity, layer, layer.weight, device, dtype)
        layer_4bit.bias = _bias_of(layer, device, dtype)
        core.set_submodule(name, layer_4bit)


def fake_quantize(core: Any) -> None:
    """Quantise and dequantise the linear layers, to get the weights that a QLoRA adapter was trained on."""
    for _, layer in linear_layers(core):
        Linear4bit.of(layer, layer.weight, torch.device("cpu"), torch.float32).dequantize_into(layer)


def extract_4bit_layers(core: Any, dtype: torch.dtype) -> dict[nn.Module, Linear4bit]:
    """Swap a pre-quantised checkpoint's bitsandbytes layers for placeholders, and map each to its 4-bit layer."""
    stored: dict[nn.Module, Linear4bit] = {}
    for name, layer in list(core.named_modules()):
        if isinstance(layer, library().nn.Linear4bit):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = nn.Parameter(torch.zeros((), dtype=dtype).expand(plain.weight.shape), requires_grad=False)
            plain.bias, stored[plain] = layer.bias, Linear4bit(layer.weight.data, layer.weight.quant_state, dtype)
            core.set_submodule(name, plain)
    core.hf_quantizer.remove_quantization_config(core)
    core.is_loaded_in_4bit = False
    return stored


def install_4bit_layers(
    core: Any, stored: Mapping[nn.Module, Linear4bit], digest: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Replace the placeholders of `extract_4bit_layers` with their 4-bit layers, on the device."""
    for name, layer in list(core.named_modules()):
        if (layer_4bit := stored.get(layer)) is not None:
            key = (core.name_or_path, digest, name.replace(".base_layer", ""), device, dtype)
            layer_4bit = _shared_layers.setdefault(key, layer_4bit)
            layer_4bit.packed, layer_4bit.bias = layer_4bit.packed.to(device), _bias_of(layer, device, dtype)
            layer_4bit.quant_state.to(device)
            core.set_submodule(name, layer_4bit)


def _bias_of(layer: Any, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    return None if layer.bias is None else layer.bias.detach().to(device, dtype)


def linear_layers(core: Any) -> Iterator[tuple[str, Any]]:
    """The backbone's layers to quantise. Skips adapters, an encoder's pooler and state-space inner projections."""
    for name, layer in core.base_model.named_modules(prefix=core.base_model_prefix):
        read_directly = is_inside_state_space(core.base_model, name.partition(".")[2])
        if type(layer) in (nn.Linear, Conv1D) and "lora_" not in name and "pooler" not in name and not read_directly:
            yield name, layer


def _transposed_for(layer: nn.Module, weight: Tensor) -> Tensor:
    return weight.t() if type(layer) is Conv1D else weight


def is_placeholder(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.stride() == (0, 0)


@register_quantization_config(QUANT_METHOD)
class StreamingQuantizationConfig(QuantizationConfigMixin):
    """A `quantization_config` that calls `callback(key, layer, weight)` on each linear layer's weight as it is read.

    The model keeps a placeholder of the same shape, which takes no memory, so that peft can still add an adapter.
    transformers' own 4-bit loading would not expose the weights for the digest, nor let models share the result.
    """

    def __init__(self, callback: Callable[[str, nn.Module, Tensor], None]) -> None:
        self.quant_method, self.callback = QUANT_METHOD, callback


@register_quantizer(QUANT_METHOD)
class _Quantizer(HfQuantizer, ConversionOps):
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.layers = {f"{name}.weight": layer for name, layer in linear_layers(model)}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.layers

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        placeholders = {}
        for key, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            self.quantization_config.callback(key, self.layers[key], weight)
            placeholders[key] = weight.new_zeros(()).expand_as(weight)
        return placeholders

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)
