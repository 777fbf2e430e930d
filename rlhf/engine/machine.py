"""The device, the precision and the other ranks, as accelerate finds them."""

import atexit
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from torch import Tensor

from rlhf.engine.memory import keep_freed_memory
from rlhf.errors import UserError

T = TypeVar("T")
SHARDED = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)


class Machine:
    def __init__(self, precision: str = "auto", *, on_cpu: bool = False) -> None:
        # Ranks on CPU find each other only if accelerate is told that they are on CPU.
        self.accelerator = Accelerator(cpu=not torch.accelerator.is_available())
        if (kind := self.accelerator.distributed_type) in SHARDED:
            raise UserError(f"{kind.value} is not supported; launch with a plain multi-GPU accelerate config.")
        self.device: torch.device = torch.device("cpu") if on_cpu else self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.ranks: int = self.accelerator.num_processes
        if self.ranks > 1:  # a group that is still open when Python exits can abort a run that has succeeded
            atexit.register(self.accelerator.state.destroy_process_group)
        if self.device.type == "cpu":
            keep_freed_memory()
        bf16 = precision == "bf16" or (precision == "auto" and has_bf16(self.device))
        self.dtype = torch.bfloat16 if bf16 else torch.float32

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def share(self, items: Sequence[T]) -> list[T]:
        """This rank's part of what every rank holds."""
        return list(items[self.rank :: self.ranks])

    def gather(self, part: list[T]) -> list[T]:
        """The inverse of `share`, on every rank."""
        parts = gather_object([part])
        return [parts[at % self.ranks][at // self.ranks] for at in range(sum(map(len, parts)))]

    def total(self, numbers: Tensor) -> Tensor:
        """The sum over all ranks, where `numbers` was."""
        if self.ranks == 1:
            return numbers
        return self.accelerator.reduce(numbers.to(self.device), "sum").to(numbers.device)

    def once(self, action: Callable[[], T]) -> T:
        """Act on the first rank alone. Every rank gets the result or the user's error, so none is left waiting."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = gather_object([outcome])[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
