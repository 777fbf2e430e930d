"""Helpers for the JSON that a run stores: strict values, atomic writes, digests and format versions."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlhf.atomic import replacing
from rlhf.errors import UserError


def digest(rows: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for row in rows:
        hasher.update(json.dumps(row, default=str).encode())
    return hasher.hexdigest()[:16]


def strict(value: Any) -> Any:
    """Replace NaN and infinity, which JSON does not allow, with None."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temp:
        temp.write_text(json.dumps(strict(value), indent=2) + "\n")


def check_format(stored: Mapping[str, Any], known: int, where: object) -> None:
    if stored.get("format", 0) > known:
        raise UserError(f"{where} was written by a newer release of rlhf; upgrade to open it.")
