"""Faster forward passes for a few common layers. Each computes the same function as the original, and is tested."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

# The norms that compute weight * x / rms(x). Gemma's is left out, because it adds 1 to its weight.
RMS_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Phi3RMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "SmolLM3RMSNorm")
GATED_MLPS = ("LlamaMLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP", "SmolLM3MLP")


def fuse_layers(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        if is_plain_lora(layer):
            layer.forward = _fused_lora_forward(layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight)
        elif type(layer).__name__ in RMS_NORMS:
            layer.forward = partial(_rms_norm, layer)
        elif type(layer).__name__ in GATED_MLPS and type(layer.act_fn) is SiLUActivation:
            layer.forward = partial(_gated_mlp, layer.gate_proj, layer.up_proj, layer.down_proj)
        elif type(layer) is NewGELUActivation:  # the original is eight operations, each saving a tensor
            layer.forward = partial(nn.functional.gelu, approximate="tanh")


@contextmanager
def cast_adapters(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Cast the LoRA weights to `dtype` once, for a series of forward passes with no update between them."""
    layers: list[Any] = [layer for layer in model.modules() if is_plain_lora(layer)]
    down, up = ([getattr(layer, part)["default"].weight.to(dtype) for layer in layers] for part in ("lora_A", "lora_B"))
    with patched_forwards(dict(zip(layers, map(_fused_lora_forward, layers, down, up), strict=True))):
        yield


@contextmanager
def patched_forwards(replacements: dict[nn.Module, Callable]) -> Iterator[None]:
    """Temporarily replace these layers' `forward` methods."""
    originals = {layer: vars(layer).get("forward") for layer in replacements}
    try:
        for layer, forward in replacements.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer, original in originals.items():
            del vars(layer)["forward"]
            vars(layer).update({"forward": original} if original else {})


def weight_matrix(layer: Any) -> Tensor:
    """A linear layer's weight as [out, in]. GPT-2's Conv1D stores it transposed."""
    return layer.weight.detach().t() if type(layer) is Conv1D else layer.weight.detach()


def is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None


def _fused_lora_forward(layer: Any, down: Tensor, up: Tensor) -> Callable[[Tensor], Tensor]:
    """LoRA with the scaling and the addition fused into the second matmul, and without peft's cast to fp32."""
    base, scale = layer.base_layer, layer.scaling["default"]

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        result = base(rows)
        result.addmm_(nn.functional.linear(rows, down), up.to(result.dtype).t(), alpha=scale)
        return result.view(*x.shape[:-1], -1)

    return forward


def _gated_mlp(gate: nn.Module, up: nn.Module, down: nn.Module, x: Tensor) -> Tensor:
    return down(_SwiGLU.apply(gate(x), up(x)))


class _SwiGLU(torch.autograd.Function):
    """silu(gate) * up. Recomputing silu(gate) in the backward pass saves an eighth of a layer's activation memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), nn.functional.silu(gate).mul_(grad)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    weight, epsilon = layer.weight, layer.variance_epsilon  # read on each call, because FSDP swaps the weight
    if x.is_cpu and not weight.requires_grad and x.requires_grad:
        return _FrozenRMSNorm.apply(x, weight.to(x.dtype), epsilon)
    with nullcontext() if x.is_cpu else torch.autocast(x.device.type, enabled=False):  # autocast would use fp32
        return nn.functional.rms_norm(x, weight.shape, weight.to(x.dtype), epsilon)


class _FrozenRMSNorm(torch.autograd.Function):
    """RMSNorm with a frozen weight. torch's CPU backward pass is unfused, and works on saved fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return nn.functional.rms_norm(x, weight.shape, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        size, grad = len(weight), grad * weight
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = 1 / (norm**2 / size + ctx.epsilon)
        projection = (grad * x).sum(-1, keepdim=True) * inverse / size
        return grad.addcmul_(x, projection.to(x.dtype), value=-1).mul_(inverse.sqrt().to(x.dtype)), None, None
