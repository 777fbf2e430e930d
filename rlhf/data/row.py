"""A row of user data, converters for its values, and the two exceptions that reject a row."""

import ast
import json
import math
import reprlib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from warnings import catch_warnings

MAX_ROW_CHARACTERS = 64_000_000
VALUES_SHOWN = 30


class Malformed(Exception):
    """The row is broken. This is an error unless the user asked to skip such rows."""


class Unusable(Exception):
    """The row is valid but has nothing to learn from. It is dropped, and counted with this message as the reason."""


class ErrorValue(str):
    """A spreadsheet error such as #N/A or #REF!. The row is dropped only if this column is used."""

    reason = "a spreadsheet error such as #N/A"


class FormattedNumber(str):
    """A workbook number as it is displayed, which may be rounded. Scores use the exact value in `stored`."""

    stored: float

    @classmethod
    def of(cls, displayed: str, stored: float) -> "FormattedNumber":
        cell = cls(displayed)
        cell.stored = stored
        return cell


@dataclass(slots=True)
class Row:
    """A row's fields and its "file:line". Column names match regardless of case, spaces and punctuation."""

    fields: dict[str, Any]
    place: str

    def column(self, *names: str) -> str | None:
        """The row's own spelling of the first of these names that it has."""
        spellings = _spellings(tuple(self.fields))
        for name in names:
            if name in self.fields:
                return name
            if (spelling := spellings.get(plain(name))) is not None:
                return spelling
        return None

    def has(self, *names: str) -> bool:
        return all(self.column(name) is not None for name in names)

    def get(self, name: str | None, default: Any = None) -> Any:
        """A column's value. Dots reach into objects and lists: `answers.0.text`."""
        if name is None:
            return default
        if name in self.fields:
            return self.fields[name]
        if (column := self.column(name)) is not None:
            return self.fields[column]
        value: Any = self.fields
        for step in name.split("."):
            if isinstance(value, dict) and step in value:
                value = value[step]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return default
        return value

    def need(self, name: str) -> Any:
        if (value := self.get(name, ...)) is ...:
            raise Malformed(f"{name!r} is missing; the row has {shown(self.fields) or 'nothing'}")
        return value

    def inner(self, value: Any) -> "Row":
        """Wrap an object that is nested in this row as a `Row`."""
        if not isinstance(value := unpacked(value), dict):
            raise Malformed(f"expected an object, not {short_repr(value)}")
        return Row(value, self.place)

    def each(self, name: str) -> list["Row"]:
        """Wrap each object in a column's list as a `Row`."""
        return [self.inner(item) for item in sequence(self.need(name))]


# A parsed row, or the location of a rejected row and the reason.
type Parsed = Row | tuple[str, Malformed | Unusable]


@dataclass(slots=True)
class Sample(Row):
    """A file's first rows, for detecting its format. `fields` holds the first non-empty value of each column."""

    rows: list[Row]

    @classmethod
    def of(cls, rows: list[Row]) -> "Sample":
        fields: dict[str, Any] = {}
        for row in rows:
            fields.update({name: value for name, value in row.fields.items() if _is_empty(fields.get(name))})
        return cls(fields, rows[0].place, rows)


def _is_empty(value: Any) -> bool:
    return not value if isinstance(value, list | dict) else is_blank(value)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Normalise a name to lower-case letters and digits, so that `Answer A` matches `answer_a`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", str(name)).casefold())) or name


@lru_cache(maxsize=256)
def _spellings(columns: tuple[str, ...]) -> dict[str, str]:
    return {plain(column): column for column in reversed(columns)}


def short_repr(value: Any) -> str:
    return reprlib.Repr(maxstring=60, maxlevel=2).repr(value)


def shown(values: Iterable[Any]) -> str:
    values = list(values)
    return ", ".join(map(short_repr, values[:VALUES_SHOWN])) + (", ..." if len(values) > VALUES_SHOWN else "")


def is_blank(value: Any) -> bool:
    # NaN is how pandas writes a missing value.
    return not value.strip() if isinstance(value, str) else value is None or value != value


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "yes")


def unformatted(value: Any) -> Any:
    return value.stored if isinstance(value, FormattedNumber) else value


def text(value: Any) -> str:
    """Convert a value to text. Numbers and booleans are accepted, since a reply such as 42 is often stored unquoted."""
    if isinstance(value, str):
        if isinstance(value, ErrorValue):
            raise Unusable(value.reason)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise Malformed(f"{short_repr(value)} holds half of a character (a lone surrogate)") from None
        return str(value)
    if isinstance(value, list | dict | bytes):
        raise Malformed(f"expected text, not {short_repr(value)}")
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if is_blank(value) else str(value)


def label(value: Any) -> str | None:
    """Convert a value to an id or a name, or None if it is blank. Both 7 and 7.0 give "7"."""
    if isinstance(value, FormattedNumber) and value.replace(",", "") == str(value.stored):
        value = value.stored
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if isinstance(value, ErrorValue) else text(value).strip() or None


def number(value: Any) -> float | None:
    """A finite number, or None if the value is blank or N/A. Commas are refused: 1,200 could be 1.2 or 1200."""
    if isinstance(value := unformatted(value), ErrorValue):
        raise Unusable(value.reason)
    if is_blank(value) or (isinstance(value, str) and plain(value) in ("na", "nan", "null", "none")):
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(result := float(value)):
            return result
    raise Malformed(f"expected a number such as 3 or 4.5, not {short_repr(value)}")


def unpacked(value: Any) -> Any:
    """Decode a cell that holds a list or an object as JSON or as a Python literal. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError), catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    return value


def sequence(value: Any) -> list[Any]:
    if is_blank(value):
        return []
    if isinstance(value, ErrorValue):
        raise Unusable(value.reason)
    if not isinstance(value := unpacked(value), list | tuple):
        raise Malformed(f"expected a list, not {short_repr(value)}")
    return list(value)
