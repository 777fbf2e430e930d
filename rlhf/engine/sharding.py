"""Sharding a model whose weights all train, with torch's FSDP2. Every rank must make the same calls here."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.distributed import DistributedContext
from rlhf.models.loading import decoder_layers


class _Root(nn.Module):
    """A whole pass runs inside `forward`, so the weights outside the layers are at hand for all of it."""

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
        self.twin = copy.deepcopy(core, empty | configs).to(dist.device)
        mesh = init_device_mesh(dist.device.type, (dist.world_size,))
        products = MixedPrecisionPolicy(param_dtype=dist.dtype, reduce_dtype=torch.float32)
        layers = decoder_layers(core, "sharding")
        for layer in layers:
            fully_shard(layer, mesh=mesh, mp_policy=products)
        self.root: Any = _Root(core)
        fully_shard(self.root, mesh=mesh)
        units: list[Any] = [*layers, self.root]
        for unit in units:
            unit.set_gradient_divide_factor(1.0)  # losses are already divided by the whole step's count
            unit.set_force_sum_reduction_for_comms(True)

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        result = self.root(work)
        if not result.requires_grad:  # otherwise the backward pass does this
            self.root.reshard()
        return result

    @contextmanager
    def unsharded(self, saving: bool) -> Iterator[Any]:
        """A plain copy of the model: on each device to run; or, to save, in fp32 on the first rank's CPU."""
        own: dict[str, Any] = dict(self.core.named_parameters())
        self.twin.generation_config = getattr(self.core, "generation_config", None)
        try:
            for name, parameter in self.twin.named_parameters():
                shard = own[name].detach()
                parameter.data = gathered(shard) if saving else shard.to(self.dist.dtype).full_tensor()
            yield self.twin
        finally:
            for parameter in self.twin.parameters():
                parameter.data = torch.empty(0)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """On the CPU. Only the first rank keeps the whole of a sharded tensor; the others get an empty one."""
    if not is_sharded(tensor):
        return tensor.detach().cpu().contiguous()
    whole = tensor.detach().full_tensor()
    return whole.cpu().contiguous() if tensor.device_mesh.get_local_rank() == 0 else torch.empty(0)


def placed_like(whole: Tensor, parameter: Any) -> Tensor:
    """The inverse of `gathered`: a copy on the parameter's device, sharded from the first rank if the parameter is."""
    if not is_sharded(parameter):
        return torch.empty_like(parameter).copy_(whole)
    from torch.distributed.tensor import distribute_tensor

    source = torch.empty(parameter.shape, device=parameter.device)
    if parameter.device_mesh.get_local_rank() == 0:
        source.copy_(whole)
    return distribute_tensor(source, parameter.device_mesh, parameter.placements)
