"""Read tables as people save them, with any delimiter, a title above the header, or blank rows."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from rlhf.data.io.textfile import lines
from rlhf.data.names import is_known, side_mark
from rlhf.data.row import MAX_ROW_CHARACTERS, ErrorValue, Malformed, Parsed, Row, Unusable, plain, unpacked
from rlhf.data.source import COLUMN_SETTINGS, DataSource, listed
from rlhf.errors import UserError

HEADER_WITHIN = 30  # rows that are not blank
MAX_NAME_LENGTH = 200
NO_DELIMITER = "\0"
# How a conversation starts when it has been saved in a cell.
MESSAGES = tuple(f"[{{{quote}{key}{quote}:" for key in ("role", "content", "from") for quote in "\"'")
# A CSV file has only the text of an error value, in the language of the program that saved it.
ERROR_VALUES = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!"}
    | {"#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#GETTING_DATA", "#ERROR!"}
    | {"#NV", "#BEZUG!", "#WERT!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#NUL!", "#RIF!", "#VALORE!", "#NOME?"}
    | {"#N/D", "#¡REF!", "#¡VALOR!", "#¡DIV/0!", "#¿NOMBRE?", "#¡NUM!", "#VALOR!", "#NÚM!"}
    | {"#N/B", "#VERW!", "#WAARDE!", "#DEEL/0!", "#NAAM?", "#GETAL!"}
    | {f"Err:{code}" for code in range(501, 541)}  # LibreOffice
)

Cells = tuple[int, list[str]]  # a row's line and its cells


class Header(NamedTuple):
    known: list[str]  # the names that a known format or one of the user's flags refers to
    width: int
    line: int
    names: list[str]
    padded: bool  # typed by hand, with a space after each delimiter

    @property
    def likelihood(self) -> tuple[int, int]:
        return len(set(self.known)), self.width


def header_of(row: Cells, source: DataSource) -> Header:
    line, cells = row
    named = {plain(name) for setting in COLUMN_SETTINGS for name in listed(getattr(source, setting))}
    names = [cell.strip().strip('"') for cell in cells]
    known = [plain(name) for name in names if len(name) < MAX_NAME_LENGTH and (plain(name) in named or is_known(name))]
    return Header(known, sum(map(bool, names)), line, names, any(cell.startswith(" ") for cell in cells[1:]))


def find_header(top: list[Cells], source: DataSource) -> Header:
    """Pick the first wide row with two known column names, else the first row with one, else the first wide row."""
    headers = [header_of(row, source) for row in top]
    widest = max((header.width for header in headers), default=0)
    wide = [header for header in headers if 2 * header.width > widest]
    sure = (header for header in wide if len(set(header.known)) >= 2)
    # "A" or "left" alone is more likely a vote than a column's name.
    worded = (header for header in headers if any(not side_mark(name, ("",)) for name in header.known))
    return next(chain(sure, worded, wide), Header([], 0, 0, [], False))


def csv_header(path: str, source: DataSource) -> tuple[Header, str]:
    """Find the header and the delimiter, by trying each delimiter and keeping the most plausible header."""
    headers = {}
    for delimiter in "\t,;|" if ".tsv" in path.lower() else ",;\t|":
        top: list[Cells] = []
        with suppress(UserError):  # a wrong delimiter garbles quotes; a real error recurs when the rows are read
            top.extend(islice(_csv_cells(path, source, delimiter), HEADER_WITHIN))
        headers[delimiter] = find_header(top, source)
    delimiter = max(headers, key=lambda delimiter: headers[delimiter].likelihood)
    return headers[delimiter], delimiter if len(headers[delimiter].names) != 1 else NO_DELIMITER


def csv_rows(path: str, source: DataSource) -> Iterator[Parsed]:
    header, delimiter = csv_header(path, source)
    return named_rows(_csv_cells(path, source, delimiter, header.padded), header, path)


def _csv_cells(path: str, source: DataSource, delimiter: str, padded: bool = False) -> Iterator[Cells]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines(path, source.encoding), delimiter=delimiter, strict=True, skipinitialspace=padded)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != ["```"]:  # a table copied from a chat may have a code fence
                yield line, [ErrorValue(cell) if cell.strip() in ERROR_VALUES else cell for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: a quoted cell is not closed properly ({error}). "
            'Put the whole cell in quotes, and double each quote inside it: "say ""hi""".'
        ) from error


def named_rows(table: Iterable[Cells | tuple[int, Unusable]], header: Header, where: str) -> Iterator[Parsed]:
    names = header.names
    if twice := [name for name, count in Counter(header.known).items() if count > 1]:
        raise UserError(f"{where}:{header.line}: two columns are named {twice[0]!r}. Rename or remove one.")
    last_named = max((n for n, name in enumerate(names, 1) if name), default=0)
    for line, cells in table:
        if line <= header.line:
            continue
        if isinstance(cells, Unusable):
            yield f"{where}:{line}", cells
        elif cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
            continue  # the header is repeated where files were concatenated
        elif len(cells) > len(names) and any(map(str.strip, cells[last_named:])):
            problem = f"the row has {len(cells)} cells and the header {len(names)}; quote cells that hold the delimiter"
            yield f"{where}:{line}", Malformed(problem)
        else:
            values = [unpacked(cell) if cell.startswith(MESSAGES) else cell for cell in cells]
            fields = dict(zip(names, values, strict=False))
            fields.pop("", None)
            yield Row(fields, f"{where}:{line}")
