"""Quicker forward passes for a few common layers. Each gives the same function, and has a test that it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

# Those that are weight * x / rms(x). Gemma's adds 1 to its weight.
RMS_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Phi3RMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "SmolLM3RMSNorm")
GATED_MLPS = ("LlamaMLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP", "SmolLM3MLP")


def fuse_layers(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        if is_plain_lora(layer):
            layer.forward = _adapted(layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight)
        elif type(layer).__name__ in RMS_NORMS:
            layer.forward = partial(_rms_norm, layer)
        elif type(layer).__name__ in GATED_MLPS and type(layer.act_fn) is SiLUActivation:
            layer.forward = partial(_gated, layer.gate_proj, layer.up_proj, layer.down_proj)
        elif type(layer) is NewGELUActivation:  # which is eight operations, each keeping a tensor
            layer.forward = partial(nn.functional.gelu, approximate="tanh")


@contextmanager
def adapters_in(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For many passes with no update between them: cast the adapters once, and not in every pass."""
    layers: list[Any] = [layer for layer in model.modules() if is_plain_lora(layer)]
    down, up = ([getattr(layer, part)["default"].weight.to(dtype) for layer in layers] for part in ("lora_A", "lora_B"))
    with forwards(dict(zip(layers, map(_adapted, layers, down, up), strict=True))):
        yield


@contextmanager
def forwards(replacements: dict[nn.Module, Callable]) -> Iterator[None]:
    """Give these layers other forward passes for a while."""
    own = {layer: vars(layer).get("forward") for layer in replacements}
    try:
        for layer, forward in replacements.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer, earlier in own.items():
            del vars(layer)["forward"]
            vars(layer).update({"forward": earlier} if earlier else {})


def matrix_of(layer: Any) -> Tensor:
    """A linear layer's weight as [out, in], which GPT-2's holds the other way round."""
    return layer.weight.detach().t() if type(layer) is Conv1D else layer.weight.detach()


def is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None


def _adapted(layer: Any, down: Tensor, up: Tensor) -> Callable[[Tensor], Tensor]:
    """LoRA with its scaling and sum folded into the second product, and without peft's trip through fp32."""
    base, scale = layer.base_layer, layer.scaling["default"]

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        result = base(rows)
        result.addmm_(nn.functional.linear(rows, down), up.to(result.dtype).t(), alpha=scale)
        return result.view(*x.shape[:-1], -1)

    return forward


def _gated(gate: nn.Module, up: nn.Module, down: nn.Module, x: Tensor) -> Tensor:
    return down(_SwiGLU.apply(gate(x), up(x)))


class _SwiGLU(torch.autograd.Function):
    """silu(gate) * up, which computes the first factor again instead of keeping it: an eighth of a layer's memory."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(slope * up, gate), nn.functional.silu(gate).mul_(slope)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    weight, epsilon = layer.weight, layer.variance_epsilon  # sharding swaps the weight
    if x.is_cpu and not weight.requires_grad and x.requires_grad:
        return _FrozenRMSNorm.apply(x, weight.to(x.dtype), epsilon)
    with nullcontext() if x.is_cpu else torch.autocast(x.device.type, enabled=False):  # CUDA's would go to fp32
        return nn.functional.rms_norm(x, weight.shape, weight.to(x.dtype), epsilon)


class _FrozenRMSNorm(torch.autograd.Function):
    """torch fuses this only on CUDA. On a CPU its backward pass is a dozen fp32 operations on saved fp32 copies."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(x, weight)
        context.epsilon = epsilon
        return nn.functional.rms_norm(x, weight.shape, weight, epsilon)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        x, weight = context.saved_tensors
        size, slope = len(weight), slope * weight
        inverse = 1 / (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) ** 2 / size + context.epsilon
        )
        along = (slope * x).sum(-1, keepdim=True) * inverse / size
        return slope.addcmul_(x, along.to(x.dtype), value=-1).mul_(inverse.sqrt().to(x.dtype)), None, None
