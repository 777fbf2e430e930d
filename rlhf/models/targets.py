"""The LoRA target modules for `all-linear`: the text decoder's linear layers, including those of shared experts.

It leaves out routers, since a small change there sends a token to other experts; vision and audio towers, which text
never reaches; and the projections whose weights a state-space kernel reads directly, where an adapter would do nothing.
Routed experts are adapted only if `lora.experts` is set.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.classes import text_decoder

ROUTERS = {"gate", "router", "shared_expert_gate"}


@dataclass(frozen=True)
class Targets:
    layers: list[str]
    expert_weights: list[str]  # 3-D parameters that stack one matrix per routed expert
    left_out: list[str]  # descriptions for the user


def default_targets(model: Any, experts: bool) -> Targets:
    text_modules, layers, expert_weights = set(text_decoder(model).modules()), [], []
    left_out: dict[str, None] = {}
    for name, module in model.named_modules():
        parts = name.split(".")
        routed = any(part in ("experts", "input_linear", "output_linear") for part in parts)
        stacked = [f"{name}.{key}" for key, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
        stacked = stacked if routed and module in text_modules else []
        if not (stacked or _is_plain_linear(module)) or (module not in text_modules and len(parts) == 1):
            continue
        if module not in text_modules:
            left_out["vision or audio towers"] = None
        elif ROUTERS & set(parts):
            left_out["routers"] = None
        elif (stacked or "experts" in parts) and not experts:
            left_out["routed experts (lora.experts: true adapts them)"] = None
        elif stacked:
            expert_weights += stacked
        elif is_inside_state_space(model, name):
            left_out["the inner projections of state-space layers"] = None
        else:
            layers.append(name)
    if any(ROUTERS & set(name.split(".")) for name, _ in model.named_modules()):
        left_out["routers"] = None
    return Targets(layers, expert_weights, list(left_out))


def is_inside_state_space(model: Any, name: str) -> bool:
    """Whether this is an inner projection of a Mamba mixer, which is recognised by its skip weight, D."""
    owner, _, layer = name.rpartition(".")
    return layer != "in_proj" and hasattr(model.get_submodule(owner), "D")


def _is_plain_linear(module: nn.Module) -> bool:
    """Excludes the subclasses of Linear that hold one matrix per group, because LoRA's shapes do not fit them."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    return isinstance(module, nn.Linear) and not any("group" in name for name in vars(module))
