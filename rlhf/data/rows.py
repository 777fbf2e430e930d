"""Read rows from any file type, Hub data set or in-memory data, without interpreting their columns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from rlhf.data.io.hub import hub_rows, parquet_rows
from rlhf.data.io.jsonfile import as_row, json_rows, jsonl_rows
from rlhf.data.io.spreadsheet import csv_header, csv_rows
from rlhf.data.io.textfile import lines
from rlhf.data.row import Malformed, Parsed, Row, Unusable, label
from rlhf.data.source import FILE_TYPES, DataSource, flag, is_hub_name, listed, source_from
from rlhf.data.tally import Tally
from rlhf.errors import UserError

# A path, a DataSource or a dict of its keys, a list of paths, or rows in memory: dicts or a datasets.Dataset.
type Data = str | os.PathLike[str] | DataSource | Mapping[str, Any] | Iterable[Any]

IN_MEMORY = "data"


def as_source(data: Data) -> DataSource:
    """The settings for reading this data. Rows in memory have the defaults, and no path."""
    if isinstance(data, DataSource):
        return data
    if isinstance(data, Mapping):
        if type(data).__name__.endswith("DatasetDict"):
            raise UserError(f"data has the splits {', '.join(data)}. Pass one of them, such as data['train'].")
        return source_from(data)
    if isinstance(data, str | os.PathLike):
        return DataSource(os.fspath(data))
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        return DataSource([os.fspath(item) for item in data])
    return DataSource([])


def rows(data: Data, tally: Tally | None = None) -> Iterator[Row]:
    """Every row of the data, in order, whatever the kind of file.

    `row.fields` is a dict; a spreadsheet's values are strings or messages. `row.get("model_a")` also finds a column
    "Model A", `row.column(...)` gives the file's spelling of the first name that it has, and `row.place` is
    "file:line", for messages and `Tally.drop`. A row that cannot be parsed raises UserError or, with
    `skip_malformed`, is counted in `tally` as read and dropped. The caller counts the rows that are yielded.
    """
    return chain.from_iterable(files(data, tally or Tally()))


def files(data: Data, tally: Tally) -> Iterator[Iterator[Row]]:
    """A separate iterator of rows for each file, since files may differ in format."""
    source = as_source(data)
    paths = [os.path.expanduser(path) for path in listed(source.path)]
    for path in paths:
        if not os.path.exists(path) and not is_hub_name(path):
            raise UserError(f"{path}: no such file.")
    parts = [_parse(path, source, tally) for path in paths]
    if not paths and not isinstance(data, DataSource | Mapping):
        parts = [_in_memory(data)]
    extra = _join_table(source) if source.join else None
    for part in parts:
        yield _valid_rows(part if extra is None else _joined(part, extra, source), source, tally)


def reject(problem: Malformed, place: str, source: DataSource, tally: Tally) -> None:
    """Stop at a malformed row, or count it if the user asked to skip such rows."""
    if not source.skip_malformed:
        raise UserError(f"{place}: {problem}. Fix the row, or skip such rows with {flag('skip_malformed')}.")
    tally.read += 1
    tally.drop("malformed", place)


def _valid_rows(parsed: Iterable[Parsed], source: DataSource, tally: Tally) -> Iterator[Row]:
    for row in parsed:
        if isinstance(row, Row):
            yield row
        elif isinstance(row[1], Unusable):
            tally.read += 1
            tally.drop(str(row[1]), row[0])
        else:
            reject(row[1], row[0], source, tally)


def _in_memory(items: Any) -> Iterator[Parsed]:
    if hasattr(items, "iterrows"):  # iterating over a pandas frame would give its column names
        items = items.to_dict("records")
    if not isinstance(items, Iterable):
        raise UserError(f"data is a path, a list of dicts or a datasets.Dataset, not {type(items).__name__}.")
    return (as_row(item, f"{IN_MEMORY}[{index}]") for index, item in enumerate(items))


def _parse(path: str, source: DataSource, tally: Tally) -> Iterator[Parsed]:
    if os.path.isdir(path) or is_hub_name(path):
        return hub_rows(path, source)
    match os.path.splitext(path.lower().removesuffix(".gz"))[1]:
        case ".jsonl" | ".ndjson":
            return jsonl_rows(path, source.encoding)
        case ".json":
            return json_rows(path, source.encoding)
        case ".csv" | ".tsv":
            return csv_rows(path, source)
        case ".xlsx" | ".xlsm":
            from rlhf.data.io.workbook import xlsx_rows  # openpyxl is slow to import

            return xlsx_rows(path, source, tally)
        case ".parquet":
            return parquet_rows(path)
        case ".txt":
            return _text_rows(path, source)
    raise UserError(f"{path}: cannot read this type of file. Save or rename it as one of {', '.join(FILE_TYPES)}.")


def _text_rows(path: str, source: DataSource) -> Iterator[Parsed]:
    header, delimiter = csv_header(path, source)
    if delimiter == "\t" and len(header.known) >= 2:  # Excel saves tab-separated tables as .txt
        return csv_rows(path, source)
    numbered = enumerate(lines(path, source.encoding), 1)
    return (Row({"text": line.removesuffix("\n")}, f"{path}:{n}") for n, line in numbered if not line.isspace())


def _join_table(source: DataSource) -> dict[str | None, dict[str, Any]]:
    assert source.join
    table: dict[str | None, dict[str, Any]] = {}
    for row in rows(DataSource(source.join, encoding=source.encoding, chat=source.chat)):
        try:
            key = label(row.need(source.join_on))
        except Malformed as problem:
            raise UserError(f"{row.place}: {problem}. Name the shared column with {flag('join_on')}.") from None
        if key is not None and table.setdefault(key, row.fields) != row.fields:
            raise UserError(f"{row.place}: an earlier row has the same {source.join_on}, {key!r}. Keep one of them.")
    return table


def _joined(parsed: Iterable[Parsed], extra: dict[str | None, dict[str, Any]], source: DataSource) -> Iterator[Parsed]:
    for row in parsed:
        if isinstance(row, Row):
            try:
                if (key := label(row.need(source.join_on))) not in extra:
                    raise Malformed(f"{source.join} has no row whose {source.join_on} is {key!r}")
                row = Row(extra[key] | row.fields, row.place)
            except Malformed as problem:
                row = row.place, problem
        yield row
