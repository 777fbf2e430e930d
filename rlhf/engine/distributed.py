"""This process's device, precision and rank, as accelerate detects them, and the collective operations."""

import atexit
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs, gather_object, parse_flag_from_env
from torch import Tensor

from rlhf.allocator import keep_freed_memory
from rlhf.engine.devices import DTYPES, best_dtype, check_device, check_for_unusable_gpu
from rlhf.engine.memory import oom_as_user_error
from rlhf.errors import UserError

UNSUPPORTED_BACKENDS = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
COLLECTIVE_TIMEOUT = timedelta(hours=2)  # the main process may be writing a large checkpoint meanwhile


class _SharedError(UserError):
    """A user error that is raised on every process."""


class DistributedContext:
    def __init__(self, precision: str = "auto", *, on_cpu: bool = False) -> None:
        for flag, name in UNSUPPORTED_BACKENDS.items():
            if parse_flag_from_env(flag):
                raise UserError(
                    f"{name} is not supported; to shard a model, launch with recipes/accelerate/fsdp2.yaml."
                )
        if fsdp := parse_flag_from_env("ACCELERATE_USE_FSDP"):
            # When this is on, transformers loads weights on the main process only, even for a frozen, unsharded model.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        # CPU processes form a process group only if accelerate is told that they run on the CPU.
        cpu, group_options = not torch.accelerator.is_available(), InitProcessGroupKwargs(timeout=COLLECTIVE_TIMEOUT)
        self.accelerator = Accelerator(cpu=cpu, kwargs_handlers=[group_options])
        if cpu and not (on_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")):
            check_for_unusable_gpu()
        self.device = torch.device("cpu") if on_cpu else check_device(self.accelerator.device)
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.fsdp = fsdp and self.world_size > 1
        if self.world_size > 1:
            atexit.register(_destroy_process_group)
        if self.device.type == "cpu":
            keep_freed_memory()
        self.dtype = best_dtype(self.device) if precision == "auto" else DTYPES[precision]

    def in_fp32(self) -> Self:
        precise = copy.copy(self)
        precise.dtype = torch.float32
        return precise

    def autocast(self) -> AbstractContextManager:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def local_slice[T](self, items: Sequence[T]) -> list[T]:
        """This process's slice of a list that every process holds."""
        return list(items[self.rank :: self.world_size])

    def all_gather[T](self, part: list[T]) -> list[T]:
        """Reassemble the full list from each process's `local_slice`, on every process."""
        parts = gather_object([part])
        return [parts[i % self.world_size][i // self.world_size] for i in range(sum(map(len, parts)))]

    def balanced_indices(self, costs: Sequence[int]) -> list[int]:
        """The indices for this process, when items are assigned costliest first, each to the least loaded process."""
        loads, indices = [0] * self.world_size, []
        for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
            rank = loads.index(min(loads))
            loads[rank] += costs[i]
            if rank == self.rank:
                indices.append(i)
        return sorted(indices)

    def all_reduce_max(self, number: int) -> int:
        if self.world_size == 1:
            return number
        return int(self.accelerator.gather(torch.tensor([int(number)], device=self.device)).max())

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over all processes. The result is on the same device as the input."""
        if self.world_size == 1:
            return tensor
        return self.accelerator.reduce(tensor.to(self.device), "sum").to(tensor.device)

    def on_every_process[T](self, action: Callable[[], T]) -> T:
        """Run `action` on every process. A user error or out-of-memory error on one is raised on all, so none hangs."""
        outcome: Any = None
        try:
            with oom_as_user_error():
                outcome = action()
        except UserError as error:
            if self.world_size == 1:
                raise
            outcome = error
        if self.all_reduce_max(isinstance(outcome, UserError)):
            raise _SharedError(gather_object([str(outcome)] if isinstance(outcome, UserError) else [])[0])
        return outcome

    def raised_on_every_process(self, error: Exception) -> bool:
        return self.world_size == 1 or isinstance(error, _SharedError)

    def on_main_process[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the main process only, and broadcast its result or its user error."""
        return gather_object([self.on_every_process(lambda: action() if self.rank == 0 else None)])[0]

    @contextmanager
    def exit_on_local_error(self) -> Iterator[None]:
        """Wrap code that has collectives. A process that fails alone exits, and the launcher then ends the others."""
        try:
            with oom_as_user_error():
                yield
        except Exception as error:
            if not isinstance(error, _SharedError):
                atexit.unregister(_destroy_process_group)  # closing the group would block on the other processes
            raise


def _destroy_process_group() -> None:
    """A process group that is still open when Python exits can abort a run that has succeeded."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
