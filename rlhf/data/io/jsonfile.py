"""Rows from JSON Lines and JSON, a record at a time, so that a large file takes little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlhf.data.io.textfile import PIECE, lines, pieces, too_long
from rlhf.data.row import MAX_ROW_CHARACTERS, Malformed, Row, short_repr
from rlhf.errors import UserError

WRAPPERS = ("data", "rows", "records", "items", "examples", "results", "train", "votes", "comparisons", "prompts")
MAX_TOKEN_LENGTH = 16  # of JSON tokens other than strings; an error this near the window's end may just need more input
SPACE = re.compile(r"\s*")


def jsonl_rows(path: str, encoding: str) -> Iterator[Row | tuple[str, Malformed]]:
    first_line = next((piece.strip() for piece in pieces(path, encoding) if piece.strip()), "")
    # A JSON file may be misnamed as .jsonl.
    if first_line in ("[", "{") or re.match(r'\[\s*\{(?!\s*"(role|from|content)")', first_line):
        yield from json_rows(path, encoding)
        return
    for number, line in enumerate(lines(path, encoding), 1):
        if not line.isspace():
            place = f"{path}:{number}"
            try:
                yield as_row(json.loads(line), place)
            except (ValueError, RecursionError) as error:
                yield place, Malformed(_problem(error))


def json_rows(path: str, encoding: str) -> Iterator[Row | tuple[str, Malformed]]:
    """The items of a list, a list under a key such as `data`, or objects one after another."""
    stream = _Stream(path, encoding)
    while character := stream.peek():
        if character == "[":
            yield from _items(stream)
            continue
        place, value = f"{path}:{stream.line}", stream.value()
        if (key := _wrapper(value)) is None:
            yield as_row(value, place)
        else:
            yield from (as_row(item, f"{path} ({key} item {n})") for n, item in enumerate(value[key], 1))


def as_row(value: Any, place: str) -> Row | tuple[str, Malformed]:
    if isinstance(value, dict):
        return Row(value, place)
    if isinstance(value, str):
        return Row({"text": value}, place)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return Row({"messages": value}, place)
    return place, Malformed(f"expected an object with named fields, not {short_repr(value)}")


def _wrapper(value: Any) -> str | None:
    keys = [key for key in WRAPPERS if isinstance(value, dict) and isinstance(value.get(key), list)]
    return keys[0] if len(keys) == 1 and not value.keys() & {"prompt", "question", "instruction"} else None


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return f"not valid JSON ({getattr(error, 'msg', error)})"


def _items(stream: "_Stream") -> Iterator[Row | tuple[str, Malformed]]:
    stream.advance()
    number = 0
    while stream.peek() != "]":
        number += 1
        place = f"{stream.path}:{stream.line} (item {number})"
        yield as_row(stream.value(), place)
        if stream.peek() == ",":
            stream.advance()
        elif stream.peek() != "]":
            raise UserError(
                f"{stream.path}:{stream.line}: not valid JSON (expected ',' or ']'). Is the file cut short?"
            )
    stream.advance()


class _Stream:
    """A window on a JSON file that slides forward, and grows until it holds a whole value."""

    def __init__(self, path: str, encoding: str) -> None:
        self.path, self.line = path, 1
        self._pieces, self._decoder = pieces(path, encoding), json.JSONDecoder()
        self._window, self._offset = "", 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = SPACE.match(self._window, self._offset)
            assert space
            self.advance(space.end() - self._offset)
            if self._offset < len(self._window) or not self._grow():
                return self._window[self._offset : self._offset + 1]

    def advance(self, count: int = 1) -> None:
        self.line += self._window.count("\n", self._offset, self._offset + count)
        self._offset += count

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._offset)
            except (ValueError, RecursionError) as error:
                position = getattr(error, "pos", self._offset)
                line = self.line + self._window.count("\n", self._offset, position)
                at_edge = "Unterminated string" in str(error) or len(self._window) - position < MAX_TOKEN_LENGTH
                if at_edge and len(self._window) - self._offset > MAX_ROW_CHARACTERS:
                    raise too_long(f"{self.path}:{self.line}") from error
                if not at_edge or not self._grow():
                    raise UserError(f"{self.path}:{line}: {_problem(error)}. Fix it, or export it again.") from error
            else:
                self.advance(end - self._offset)
                return value

    def _grow(self) -> bool:
        """At least double the unread part of the window, so that parsing with retries takes linear time."""
        parts = [self._window[self._offset :]]
        needed = max(PIECE, len(parts[0]))
        while needed > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            needed -= len(piece)
        self._window, self._offset = "".join(parts), 0
        return len(parts) > 1
