"""Read rows from Parquet files and from `datasets`. Both libraries are slow to import, so they are imported lazily."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from rlhf.data.row import Row
from rlhf.data.source import DataSource
from rlhf.errors import UserError

BATCH_ROWS = 1024


def parquet_rows(path: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            records = (record for batch in file.iter_batches(BATCH_ROWS) for record in batch.to_pylist())
            yield from (Row(record, f"{path} (row {n})") for n, record in enumerate(records, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({error}). Export it again.") from error


def hub_rows(path: str, source: DataSource) -> Iterator[Row]:
    """Read a data set from the Hub or from a local folder. `datasets` does not run any code that comes with it."""
    for number, record in enumerate(_load(path, source), 1):
        yield Row(record, f"{path} (row {number})")


def _load(path: str, source: DataSource) -> Any:
    import datasets

    logging.getLogger("datasets").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # otherwise it reports every load, even of a local folder
    try:
        if any(os.path.exists(os.path.join(path, name)) for name in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(path)
            return saved[source.split] if isinstance(saved, datasets.DatasetDict) else saved
        return datasets.load_dataset(path, source.name, data_dir=source.data_dir, split=source.split)
    except Exception as error:  # datasets and its HTTP client share no base class
        what = "this folder" if os.path.isdir(path) else "there is no such file, and the Hub data set of that name"
        raise UserError(
            f"{path}: {what} did not load: {type(error).__name__}: {error}\n"
            "Check the path, and the data set's `name`, `split` and `data_dir`."
        ) from error
