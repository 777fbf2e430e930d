"""Tuning how glibc's malloc treats freed memory, for training on a CPU."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # glibc's malloc.h


@cache
def keep_freed_memory() -> None:
    """By default glibc returns every large freed tensor to the system, and the page faults then take 20% of a step."""
    # oneDNN caches kernels for the last 1,024 shapes (about 0.5 GB), but the shape of a packed row rarely repeats.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_ARENA_MAX, 1)  # otherwise each worker thread keeps an arena of its own
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return free pages to the system. Small, long-lived tensors fragment the heap, so glibc could not reuse them."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
