"""The cache of tokenised data: one folder per key in Hugging Face's assets cache. Any folder can be deleted."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import cached_assets_path

from rlhf.atomic import flush
from rlhf.console import say_once
from rlhf.data.rows import Data, as_source
from rlhf.data.source import listed

UNUSED_DAYS = 30


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def large_files_fingerprint(sources: Iterable[Data], min_bytes: int) -> list[Any] | None:
    """A fingerprint of the settings and file contents, or None unless all are local files totalling `min_bytes`."""
    settings = [as_source(data) for data in sources]
    named = (path for s in settings for path in (*listed(s.path), s.join, s.labeling_config) if path)
    paths = [os.path.expanduser(path) for path in named]
    local = all(source.path for source in settings) and all(map(os.path.isfile, paths))
    if not (local and sum(map(os.path.getsize, paths)) >= min_bytes):
        return None
    return [*map(asdict, settings), *map(file_digest, paths)]


def cached(key: str, write: Callable[[Path], None]) -> Path | None:
    """Return the key's cache folder, calling `write` to fill it if it is new, or None if it cannot be written.

    If several processes ask for the same key, one writes it and the others wait.
    """
    try:
        root = cached_assets_path("rlhf", subfolder="data")
        folder, draft = root / key, root / f"{key}.partial"
        with FileLock(root / f"{key}.lock"):
            if not folder.exists():
                shutil.rmtree(draft, ignore_errors=True)
                _prune(root)
                draft.mkdir(mode=0o700)  # it holds the user's text
                write(draft)
                for path in draft.iterdir():
                    flush(path)
                draft.rename(folder)
            folder.touch()
    except OSError as error:
        say_once(f"The prepared data stays in memory, since it cannot be cached: {error}. HF_ASSETS_CACHE sets where.")
        return None
    return folder


def _prune(root: Path) -> None:
    for folder in root.iterdir():
        if folder.is_dir() and time.time() - folder.stat().st_mtime > UNUSED_DAYS * 86400:
            shutil.rmtree(folder, ignore_errors=True)
