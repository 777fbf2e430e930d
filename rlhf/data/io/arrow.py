"""Encoded rows in a memory-mapped Arrow file, which every rank and every later run shares."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa

from rlhf.data.encoding import TokenSequence

# A row as it is stored: its passages, and whatever else it needs, in JSON values.
type CachedRow = tuple[Sequence[TokenSequence], Any]

ARRAYS = {"ids": pa.int32(), "output_positions": pa.int32(), "segments": pa.int8()}
SCHEMA = pa.schema({name: pa.list_(pa.list_(kind)) for name, kind in ARRAYS.items()} | {"rest": pa.string()})
BATCH = 1000


def write_cached_rows(path: Path, rows: Iterable[CachedRow]) -> None:
    rows = iter(rows)
    with pa.ipc.new_file(str(path), SCHEMA) as file:
        while batch := list(islice(rows, BATCH)):
            columns = {name: [[getattr(each, name) for each in sequences] for sequences, _ in batch] for name in ARRAYS}
            file.write_batch(pa.record_batch(columns | {"rest": [json.dumps(rest) for _, rest in batch]}, SCHEMA))


class CachedRows[T](Sequence[T]):
    def __init__(self, path: Path, build: Callable[[list[TokenSequence], Any], T]) -> None:
        self.columns, self.build = pa.ipc.open_file(pa.memory_map(str(path))).read_all().columns, build

    def __len__(self) -> int:
        return len(self.columns[0])

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> list[T]: ...
    def __getitem__(self, at: int | slice) -> T | list[T]:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        *arrays, rest = (column[at] for column in self.columns)
        sequences = [TokenSequence(*map(_array, parts)) for parts in zip(*arrays, strict=True)]
        return self.build(sequences, json.loads(rest.as_py()))


def _array(scalar: Any) -> Any:
    return np.array(scalar.values) if scalar.is_valid else None
