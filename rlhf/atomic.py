"""Atomic file generates: however the process stops, a file has either its old content or all of its new content."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def temp_path(path: Path, tag: str = "") -> Path:
    return path.with_name(f".{path.name[:100]}{tag}.partial")


def process_tag(path: Path) -> str:
    """A per-process tag for a writer that holds no lock. Also removes temporary files left by dead processes."""
    import psutil

    for temp in path.parent.glob(".*.partial"):
        pid = temp.suffixes[-2][1:] if len(temp.suffixes) > 1 else ""
        if pid.isdecimal() and len(pid) < 10 and temp == temp_path(path, f".{pid}") and not psutil.pid_exists(int(pid)):
            temp.unlink(missing_ok=True)
    return f".{os.getpid()}"


def flush(path: Path) -> Path:
    """Wait until the file is on disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return path


@contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to, then rename it to `path` atomically and durably.

    Its name is fixed, so a file left by a killed process is reused. A writer that holds no lock passes a unique `tag`.
    """
    temp = temp_path(path, tag)
    try:
        temp.write_bytes(b"")
        if path.exists():
            shutil.copymode(path, temp)
        yield temp
        flush(temp).replace(path)
    finally:
        temp.unlink(missing_ok=True)
    if os.name == "posix":  # syncing the folder makes the rename durable; Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
