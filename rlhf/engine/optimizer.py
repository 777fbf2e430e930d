"""The one optimiser step: gradients summed over ranks, clipped, and applied only if finite."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.config import StageConfig
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.loss_scale import LossScale
from rlhf.engine.sharding import gathered, is_sharded, placed_like
from rlhf.errors import UserError

BUCKET = 1 << 25  # gradient elements in one collective
MAX_SKIPPED = 10  # steps in a row


@dataclass(frozen=True)
class ParameterGroup:
    """Weights that share a rate, a schedule and a clipping norm."""

    named: Mapping[str, nn.Parameter]
    rate: float
    steps: int
    loss_scale: LossScale | None = None  # of its model, in fp16

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.named.values())


def rate_factor(step: int, steps: int, config: StageConfig) -> float:
    """The share of the peak rate at a step. No step, first or last, is wasted at 0."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = (min(step, steps - 1) - warmup) / max(steps - warmup, 1)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]


class Optimizer:
    """Losses must already be divided by the whole step's count over all ranks, since gradients are only added up."""

    def __init__(self, dist: DistributedContext, config: StageConfig, parts: Mapping[str, ParameterGroup]) -> None:
        self.dist, self.config, self.parts = dist, config, parts
        self.named = {f"{role}.{name}": each for role, part in parts.items() for name, each in part.named.items()}
        self.parameters = list(self.named.values())
        self.adam = torch.optim.AdamW(
            [
                {"params": [p for p in part.parameters if (p.ndim > 1) == matrix], "weight_decay": decay, "part": name}
                for name, part in parts.items()
                for matrix, decay in ((True, config.weight_decay), (False, 0.0))
            ],
            fused=True,
        )
        self.taken = dict.fromkeys(parts, 0)
        self.skipped = 0

    def step(self, names: Collection[str] | None = None) -> dict[str, float]:
        """Step these parts, or all. The first part's figures are `grad_norm` and `learning_rate`; others' are named."""
        parts = {name: part for name, part in self.parts.items() if names is None or name in names}
        self._sum_over_ranks([parameter for part in parts.values() for parameter in part.parameters])
        figures: dict[str, float] = {}
        rates = {}
        for name, part in parts.items():
            prefix = "" if name == next(iter(self.parts)) else f"{name}_"
            norm: Any = nn.utils.get_total_norm([p.grad for p in part.parameters])  # type: ignore[misc]
            norm = norm.full_tensor() if is_sharded(norm) else norm
            nn.utils.clip_grads_with_norm_(part.parameters, self.config.max_grad_norm, norm)
            rates[name] = self.rate(name)
            figures |= {f"{prefix}grad_norm": norm.item(), f"{prefix}learning_rate": rates[name]}
            figures |= {f"{prefix}loss_scale": part.loss_scale.scale} if part.loss_scale else {}
            self.taken[name] += 1
        # Every rank has the same sums, so all take this decision alike.
        finite = all(map(math.isfinite, figures.values()))
        if finite:
            for group in self.adam.param_groups:
                group["lr"] = rates.get(group["part"], 0.0)
            self.adam.step()
        self.adam.zero_grad()
        self.skipped = 0 if finite else self.skipped + 1
        if self.skipped >= MAX_SKIPPED:
            raise UserError(f"{MAX_SKIPPED} steps in a row had non-finite gradients; lower learning_rate, or use fp32.")
        return figures | {"skipped": float(not finite)}

    def rate(self, name: str) -> float:
        """Of that part's next step."""
        return self.parts[name].rate * rate_factor(self.taken[name], self.parts[name].steps, self.config)

    def _sum_over_ranks(self, parameters: list[nn.Parameter]) -> None:
        buckets: list[list[Tensor]] = []
        size = BUCKET
        for parameter in parameters:
            if parameter.grad is None:  # this rank had no rows, or the layer was not reached
                parameter.grad = torch.zeros_like(parameter)
            if is_sharded(parameter):  # summed in its backward pass
                continue
            if size >= BUCKET:
                buckets.append([])
                size = 0
            buckets[-1].append(parameter.grad)
            size += parameter.numel()
        for bucket in buckets if self.dist.world_size > 1 else []:
            sums = self.dist.all_reduce(torch.cat([gradient.flatten() for gradient in bucket]))
            for gradient, total in zip(bucket, sums.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))

    def state(self) -> dict[str, Tensor]:
        """The trained weights and all that their next step depends on. Every rank must ask, and the first gets it."""
        keeps, tensors = self.dist.rank == 0, {"counts": torch.tensor([self.skipped, *self.taken.values()])}
        for key, parameter in self.named.items():
            for name, value in {"weight": parameter, **self.adam.state.get(parameter, {})}.items():
                if keeps or is_sharded(value):
                    tensors[f"{key}.{name}"] = gathered(value)
        for name, part in self.parts.items():
            if part.loss_scale:
                tensors[f"loss_scale.{name}"] = torch.tensor([part.loss_scale.scale, part.loss_scale.good_steps])
        return tensors

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        stored = {
            key.removesuffix(".weight")
            for key in tensors
            if key.partition(".")[0] in self.parts and key.endswith(".weight")
        }
        if odd := sorted(stored ^ self.named.keys()):
            raise UserError(f"the checkpoint's weights are not those that now train: only one side has {odd[0]}.")
        self.skipped, *taken = tensors["counts"].tolist()
        self.taken = dict(zip(self.parts, taken, strict=True))
        for name, part in self.parts.items():
            # With `precision: auto`, the checkpoint may be from a card that needed no scale.
            if part.loss_scale and (saved := tensors.get(f"loss_scale.{name}")) is not None:
                part.loss_scale.scale, part.loss_scale.good_steps = float(saved[0]), int(saved[1])
        for key, parameter in self.named.items():
            parameter.copy_(placed_like(tensors[f"{key}.weight"], parameter))
            if f"{key}.step" in tensors:
                moments = {n: placed_like(tensors[f"{key}.{n}"], parameter) for n in ("exp_avg", "exp_avg_sq")}
                self.adam.state[parameter] = {"step": tensors[f"{key}.step"].to(parameter.device, copy=True), **moments}
