"""Cache tokenised rows in a memory-mapped Arrow file, which all ranks and later runs share."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa

from rlhf.data.encoding import TokenSequence

# A row's token sequences, and any other data about it as a JSON value.
type CachedRow = tuple[Sequence[TokenSequence], Any]

ARRAYS = {"ids": pa.int32(), "output_positions": pa.int32(), "segments": pa.int8()}
SCHEMA = pa.schema({name: pa.list_(pa.list_(kind)) for name, kind in ARRAYS.items()} | {"rest": pa.string()})
BATCH = 1000


def write_cached_rows(path: Path, rows: Iterable[CachedRow]) -> None:
    with pa.ipc.new_file(str(path), SCHEMA) as file:
        for batch in batched(rows, BATCH):
            columns = {name: [[getattr(seq, name) for seq in sequences] for sequences, _ in batch] for name in ARRAYS}
            file.write_batch(pa.record_batch(columns | {"rest": [json.dumps(rest) for _, rest in batch]}, SCHEMA))


class CachedRows[T](Sequence[T]):
    def __init__(self, path: Path, build: Callable[[list[TokenSequence], Any], T]) -> None:
        self.columns, self.build = pa.ipc.open_file(pa.memory_map(str(path))).read_all().columns, build

    def __len__(self) -> int:
        return len(self.columns[0])

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        *arrays, rest = (column[index] for column in self.columns)
        sequences = [TokenSequence(*map(_array, parts)) for parts in zip(*arrays, strict=True)]
        return self.build(sequences, json.loads(rest.as_py()))


def _array(scalar: Any) -> Any:
    return np.array(scalar.values) if scalar.is_valid else None
