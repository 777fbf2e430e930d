"""A stage's two newest checkpoints. Each is one file of whole tensors, so it suits any number of ranks."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.atomic import replacing
from rlhf.console import say
from rlhf.errors import UserError
from rlhf.jsonvalues import check_format
from rlhf.runs.folder import CHECKPOINTS

FORMAT = 2


class Checkpoints:
    """A checkpoint is its tensors and its `place`, in JSON values."""

    def __init__(self, folder: Path) -> None:
        self.newest, self.previous = (folder / name for name in CHECKPOINTS)

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.newest, self.previous) if path.exists()]

    def save(self, tensors: dict[str, Tensor], place: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, **place})
        for leftover in self.newest.parent.glob(".tmp*"):  # safetensors' own draft, from a save that was killed
            leftover.unlink()
        with replacing(self.newest) as draft:
            save_file(tensors, draft, {"rlhf": text, "crc32": _checksum(tensors, text)})
            if self.newest.exists():
                self.newest.replace(self.previous)

    def find(self) -> Path | None:
        """The newest that is whole. A damaged one before it is renamed, so that it never displaces a good one."""
        paths = self.paths
        whole = next(filter(_is_whole, paths), None)
        if paths and not whole:
            names = " and ".join(map(str, paths))
            raise UserError(f"there is no whole checkpoint, only the damaged {names}. Delete that to begin again.")
        if whole and whole != paths[0]:
            say(f"{paths[0]} is damaged, so the checkpoint before it is used.", "yellow")
            paths[0].replace(paths[0].with_suffix(".damaged"))
        return whole


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    check_format(place := json.loads(_metadata(path)["rlhf"]), FORMAT, path)
    return load_file(path), place


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _is_whole(path: Path) -> bool:
    try:
        metadata = _metadata(path)
        return metadata["crc32"] == _checksum(load_file(path), metadata["rlhf"])
    except (SafetensorError, KeyError):
        return False


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].numpy().data, zlib.crc32(name.encode(), total))
    return str(total)
