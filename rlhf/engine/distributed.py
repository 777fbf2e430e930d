"""The device, the precision and the other world_size, as accelerate finds them."""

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
from rlhf.engine.devices import DTYPES, best_dtype, check_no_gpu_is_missed, checked
from rlhf.engine.memory import explaining_memory
from rlhf.errors import UserError

REFUSED = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
PATIENCE = timedelta(hours=2)  # of a rank in a collective: the first may be writing a large checkpoint


class _SharedError(UserError):
    """One that every rank raises."""


class DistributedContext:
    def __init__(self, precision: str = "auto", *, on_cpu: bool = False) -> None:
        for flag, name in REFUSED.items():
            if parse_flag_from_env(flag):
                raise UserError(
                    f"{name} is not supported; to shard a model, launch with recipes/accelerate/fsdp2.yaml."
                )
        if sharding := parse_flag_from_env("ACCELERATE_USE_FSDP"):
            # With this on, transformers gives weights to the first rank alone, even those of a model that is frozen.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        # Ranks on CPU find each other only if accelerate is told that they are on CPU.
        cpu, patient = not torch.accelerator.is_available(), InitProcessGroupKwargs(timeout=PATIENCE)
        self.accelerator = Accelerator(cpu=cpu, kwargs_handlers=[patient])
        if cpu and not (on_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")):
            check_no_gpu_is_missed()
        self.device = torch.device("cpu") if on_cpu else checked(self.accelerator.device)
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.fsdp = sharding and self.world_size > 1
        if self.world_size > 1:
            atexit.register(_close_group)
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
        """This rank's part of what every rank holds."""
        return list(items[self.rank :: self.world_size])

    def all_gather[T](self, part: list[T]) -> list[T]:
        """The inverse of `local_slice`, on every rank."""
        parts = gather_object([part])
        return [parts[at % self.world_size][at // self.world_size] for at in range(sum(map(len, parts)))]

    def balanced_indices(self, costs: Sequence[int]) -> list[int]:
        """This rank's indices, in order, when the costliest item goes to the least loaded rank, and so on."""
        loads, mine = [0] * self.world_size, []
        for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
            rank = loads.index(min(loads))
            loads[rank] += costs[at]
            mine += [at] * (rank == self.rank)
        return sorted(mine)

    def all_reduce_max(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        if self.world_size == 1:
            return number
        return int(self.accelerator.gather(torch.tensor([int(number)], device=self.device)).max())

    def all_reduce(self, numbers: Tensor) -> Tensor:
        """The sum over all world_size, where `numbers` was."""
        if self.world_size == 1:
            return numbers
        return self.accelerator.reduce(numbers.to(self.device), "sum").to(numbers.device)

    def on_every_process[T](self, action: Callable[[], T]) -> T:
        """Act on every rank. If one meets a user's error or runs out of memory, all raise it, and none waits."""
        outcome: Any = None
        try:
            with explaining_memory():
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
        """Act on the first rank alone. Every rank gets the result or the user's error."""
        return gather_object([self.on_every_process(lambda: action() if self.rank == 0 else None)])[0]

    @contextmanager
    def exit_on_local_error(self) -> Iterator[None]:
        """Around work with collectives in it. A rank that fails there alone exits, and the launcher ends the rest."""
        try:
            with explaining_memory():
                yield
        except Exception as error:
            if not isinstance(error, _SharedError):
                atexit.unregister(_close_group)  # which would wait for them
            raise


def _close_group() -> None:
    """A group that is still open when Python exits can abort a run that has succeeded."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
