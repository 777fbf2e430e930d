"""A fast path is used only after it has matched the plain path on this machine, with these library versions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.console import say_once


def matches_plain(
    fast: Callable[[], Sequence[Tensor]], plain: Sequence[Tensor], dtype: torch.dtype, fallback: str
) -> bool:
    """Whether `fast` runs and returns `plain` to within `dtype`'s rounding. If not, print `fallback` and the reason."""
    try:
        pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(fast(), plain, strict=True)]
        error = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
    except Exception as failure:  # a missing kernel or a failed compilation can raise anything
        cause = next(iter(str(failure).strip().splitlines()), "")
        say_once(f"{fallback}: the fast path failed with {type(failure).__name__}: {cause[:200]}")
        return False
    if not (close := error < (1e-3 if dtype == torch.float32 else 0.1)):
        say_once(f"{fallback}: the fast path differs by {error:.1%}.")
    return close
