"""Group rows that are scattered through a file, without holding the file in memory."""

import hashlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any


class Groups:
    """Items grouped by key, in order of each key's first appearance. The items are kept in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        self._offsets: dict[bytes, list[int]] = {}
        self._size = 0

    def add(self, key: Any, item: Any) -> None:
        digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
        self._offsets.setdefault(digest, []).append(self._size)
        self._size += self._file.write(pickle.dumps(item))

    def __iter__(self) -> Iterator[list[Any]]:
        return (list(self._load(offsets)) for offsets in self._offsets.values())

    def close(self) -> None:
        self._file.close()

    def _load(self, offsets: Iterable[int]) -> Iterator[Any]:
        for offset in offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)
