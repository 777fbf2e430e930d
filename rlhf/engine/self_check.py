"""A fast path is used only after it has matched the plain one here, on this machine and these library versions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.console import say_once


def matches_plain(
    fast: Callable[[], Sequence[Tensor]], plain: Sequence[Tensor], dtype: torch.dtype, otherwise: str
) -> bool:
    """Whether `fast` runs, and gives `plain` to within `dtype`'s rounding. If not, one line says `otherwise`."""
    try:
        pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(fast(), plain, strict=True)]
        error = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
    except Exception as failure:  # a kernel that is missing, or will not compile, can raise anything
        cause = next(iter(str(failure).strip().splitlines()), "")
        say_once(f"{otherwise}: the fast path failed with {type(failure).__name__}: {cause[:200]}")
        return False
    if not (close := error < (1e-3 if dtype == torch.float32 else 0.1)):
        say_once(f"{otherwise}: the fast path differs by {error:.1%}.")
    return close
