"""The optimiser step: gradients are accumulated, all-reduced, clipped, and applied if finite."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.config import StageConfig
from rlhf.engine.cpu.workers import run_concurrently
from rlhf.engine.distributed import DistributedContext
from rlhf.engine.loss_scale import LossScale
from rlhf.engine.sharding import gather_to_cpu, is_sharded, shard_like
from rlhf.errors import UserError

BUCKET = 1 << 25  # gradient elements in one collective
MAX_SKIPPED = 10  # steps in a row


class ParameterGroup:
    """A model's trained weights, which share a learning rate, a schedule of `steps` and a clipping norm."""

    def __init__(self, model: Any, learning_rate: float, steps: int) -> None:
        self.named: Mapping[str, nn.Parameter] = model.named_parameters
        self.loss_scale: LossScale | None = model.loss_scale  # in fp16
        self.parameters, self.learning_rate, self.steps = list(self.named.values()), learning_rate, steps
        self.scale = 1.0  # of the learning rate, which a trainer may set before any step


def schedule_factor(step: int, steps: int, config: StageConfig) -> float:
    """The fraction of the peak learning rate at a step. Neither the first step nor the last is wasted at 0."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = (min(step, steps - 1) - warmup) / max(steps - warmup, 1)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]


def backward[T](
    workers: int,
    losses: Callable[[T], Tensor],
    batches: Sequence[T],
    parameters: Sequence[nn.Parameter],
    scale: float = 1.0,
) -> list[Tensor]:
    """Accumulate the gradients of `scale * losses(batch)[0]`. Returns each batch's loss and metrics, detached."""

    def work(batch: T) -> tuple[Tensor, Sequence[Tensor | None]]:
        outputs = losses(batch)
        if outputs.requires_grad and workers > 1:
            return outputs.detach(), torch.autograd.grad(outputs[0] * scale, parameters, allow_unused=True)
        if outputs.requires_grad:
            (outputs[0] * scale).backward()
        return outputs.detach(), ()

    def accumulate(result: tuple[Tensor, Sequence[Tensor | None]]) -> Tensor:
        pairs = [(p, gradient) for p, gradient in zip(parameters, result[1], strict=False) if gradient is not None]
        for parameter, _ in pairs:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if pairs:  # one call, because each call has to take the GIL back from the workers
            torch._foreach_add_([p.grad for p, _ in pairs], [gradient for _, gradient in pairs])  # type: ignore[misc]
        return result[0]

    return run_concurrently(workers, work, batches, accumulate)


class Optimizer:
    """Losses must already be divided by the whole step's count over all ranks, since gradients are only added up."""

    def __init__(self, dist: DistributedContext, config: StageConfig, groups: Mapping[str, ParameterGroup]) -> None:
        self.dist, self.config, self.groups = dist, config, groups
        self.named = {f"{role}.{name}": each for role, group in groups.items() for name, each in group.named.items()}
        self.parameters = list(self.named.values())
        self.adam = torch.optim.AdamW(
            [
                {"params": [p for p in group.parameters if (p.ndim > 1) == matrix], "weight_decay": decay, "name": name}
                for name, group in groups.items()
                for matrix, decay in ((True, config.weight_decay), (False, 0.0))
            ],
            fused=True,
        )
        self.steps_taken = dict.fromkeys(groups, 0)
        self.skipped = 0

    def step(self, names: Collection[str] | None = None) -> dict[str, float]:
        """Step these groups, or all. The metrics of each but the first have its name as a prefix."""
        groups = {name: group for name, group in self.groups.items() if names is None or name in names}
        self._all_reduce_gradients([parameter for group in groups.values() for parameter in group.parameters])
        metrics: dict[str, float] = {}
        rates = {}
        for name, group in groups.items():
            prefix = "" if name == next(iter(self.groups)) else f"{name}_"
            norm: Any = nn.utils.get_total_norm([p.grad for p in group.parameters])  # type: ignore[misc]
            norm = norm.full_tensor() if is_sharded(norm) else norm
            nn.utils.clip_grads_with_norm_(group.parameters, self.config.max_grad_norm, norm)
            rates[name] = self.learning_rate(name)
            metrics |= {f"{prefix}grad_norm": norm.item(), f"{prefix}learning_rate": rates[name]}
            metrics |= {f"{prefix}loss_scale": group.loss_scale.scale} if group.loss_scale else {}
            self.steps_taken[name] += 1
        # Every rank has the same sums, so all take this decision alike.
        finite = all(map(math.isfinite, metrics.values()))
        if finite:
            for adam_group in self.adam.param_groups:
                adam_group["lr"] = rates.get(adam_group["name"], 0.0)
            self.adam.step()
        self.adam.zero_grad()
        self.skipped = 0 if finite else self.skipped + 1
        if self.skipped >= MAX_SKIPPED:
            raise UserError(f"{MAX_SKIPPED} steps in a row had non-finite gradients; lower learning_rate, or use fp32.")
        return metrics | {"skipped": float(not finite)}

    def learning_rate(self, name: str) -> float:
        """For that group's next step."""
        group = self.groups[name]
        return group.scale * group.learning_rate * schedule_factor(self.steps_taken[name], group.steps, self.config)

    def _all_reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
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
        """The trained weights and Adam's state. Every rank must call this, and the main process gets the result."""
        keeps, tensors = self.dist.rank == 0, {"counts": torch.tensor([self.skipped, *self.steps_taken.values()])}
        for key, parameter in self.named.items():
            for name, value in {"weight": parameter, **self.adam.state.get(parameter, {})}.items():
                if keeps or is_sharded(value):
                    tensors[f"{key}.{name}"] = gather_to_cpu(value)
        for name, group in self.groups.items():
            if group.loss_scale:
                tensors[f"loss_scale.{name}"] = torch.tensor([group.loss_scale.scale, group.loss_scale.good_steps])
        return tensors

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        weights = (key for key in tensors if key.partition(".")[0] in self.groups and key.endswith(".weight"))
        stored = {key.removesuffix(".weight") for key in weights}
        if odd := sorted(stored ^ self.named.keys()):
            raise UserError(f"the checkpoint's weights are not those that now train: only one side has {odd[0]}.")
        self.skipped, *steps_taken = tensors["counts"].tolist()
        self.steps_taken = dict(zip(self.groups, steps_taken, strict=True))
        for name, group in self.groups.items():
            # With `precision: auto`, the checkpoint may be from a GPU that needed no scale.
            if group.loss_scale and (saved := tensors.get(f"loss_scale.{name}")) is not None:
                group.loss_scale.scale, group.loss_scale.good_steps = float(saved[0]), int(saved[1])
        for key, parameter in self.named.items():
            parameter.copy_(shard_like(tensors[f"{key}.weight"], parameter))
            if f"{key}.step" in tensors:
                moments = {n: shard_like(tensors[f"{key}.{n}"], parameter) for n in ("exp_avg", "exp_avg_sq")}
                self.adam.state[parameter] = {"step": tensors[f"{key}.step"].to(parameter.device, copy=True), **moments}
