"""Read text files, which may be gzipped, and turn every failure into a `UserError`."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from rlhf.data.row import MAX_ROW_CHARACTERS
from rlhf.data.source import flag
from rlhf.errors import UserError

PIECE = 1 << 20


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def open_text(path: str, encoding: str) -> IO[str]:
    opener = gzip.open if path.lower().endswith(".gz") else open
    try:
        return opener(path, "rt", encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except LookupError:
        raise UserError(f"there is no text encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None


def pieces(path: str, encoding: str, size: int = PIECE) -> Iterator[str]:
    """A file's lines, with those longer than `size` in several pieces."""
    line = 1
    with reading(path), open_text(path, encoding) as file:
        try:
            while piece := file.readline(size):
                if "\0" in piece:
                    raise UnicodeError("it holds a NUL character")
                yield piece
                line += piece[-1] == "\n"
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise UserError(
                f"{path}:{line}: this is not {encoding} text ({getattr(error, 'reason', error)}). "
                f"Save the file as UTF-8, or name its encoding with "
                f"{flag('encoding')}: Excel on Windows writes cp1252, or utf-16 for Unicode text."
            ) from error


def lines(path: str, encoding: str) -> Iterator[str]:
    for number, line in enumerate(pieces(path, encoding, MAX_ROW_CHARACTERS + 1), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{path}:{number}")
        yield line


def too_long(place: str) -> UserError:
    return UserError(f"{place}: a row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Put one record a line.")
