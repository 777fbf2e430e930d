"""Sharding a model with torch's FSDP2, for full fine-tuning. Every process must make the same calls here."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.distributed import DistributedContext
from rlhf.models.loading import decoder_layers


class _Root(nn.Module):
    """The root FSDP unit. All the work runs inside `forward`, so the embeddings and the head stay unsharded for it."""

    def __init__(self, core: nn.Module) -> None:
        super().__init__()
        self.core = core

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class Shards:
    def __init__(self, core: Any, dist: DistributedContext) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.core, self.dist = core, dist
        empty: dict = {id(p): nn.Parameter(torch.empty(0), requires_grad=False) for p in core.parameters()}
        configs = {id(module.config): module.config for module in core.modules() if hasattr(module, "config")}
        self.replica = copy.deepcopy(core, empty | configs).to(dist.device)
        mesh = init_device_mesh(dist.device.type, (dist.world_size,))
        mixed_precision = MixedPrecisionPolicy(param_dtype=dist.dtype, reduce_dtype=torch.float32)
        layers = decoder_layers(core, "sharding")
        for layer in layers:
            fully_shard(layer, mesh=mesh, mp_policy=mixed_precision)
        self.root: Any = _Root(core)
        fully_shard(self.root, mesh=mesh)
        units: list[Any] = [*layers, self.root]
        for unit in units:
            unit.set_gradient_divide_factor(1.0)  # losses are already divided by the global token or example count
            unit.set_force_sum_reduction_for_comms(True)

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        result = self.root(work)
        if not result.requires_grad:  # otherwise the backward pass does this
            self.root.reshard()
        return result

    @contextmanager
    def unsharded(self, saving: bool) -> Iterator[Any]:
        """Yield an unsharded copy of the model: on every device, or if `saving`, in fp32 on the main process's CPU."""
        sharded: dict[str, Any] = dict(self.core.named_parameters())
        self.replica.generation_config = getattr(self.core, "generation_config", None)
        try:
            for name, parameter in self.replica.named_parameters():
                shard = sharded[name].detach()
                parameter.data = gather_to_cpu(shard) if saving else shard.to(self.dist.dtype).full_tensor()
            yield self.replica
        finally:
            for parameter in self.replica.parameters():
                parameter.data = torch.empty(0)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gather_to_cpu(tensor: Any) -> Tensor:
    """The full tensor, on the CPU. If it is sharded, only the main process gets it; the others get an empty one."""
    if not is_sharded(tensor):
        return tensor.detach().cpu().contiguous()
    full = tensor.detach().full_tensor()
    return full.cpu().contiguous() if tensor.device_mesh.get_local_rank() == 0 else torch.empty(0)


def shard_like(full: Tensor, parameter: Any) -> Tensor:
    """The inverse of `gather_to_cpu`: a copy on the parameter's device, scattered from rank 0 if it is sharded."""
    if not is_sharded(parameter):
        return torch.empty_like(parameter).copy_(full)
    from torch.distributed.tensor import distribute_tensor

    source = torch.empty(parameter.shape, device=parameter.device)
    if parameter.device_mesh.get_local_rank() == 0:
        source.copy_(full)
    return distribute_tensor(source, parameter.device_mesh, parameter.placements)
