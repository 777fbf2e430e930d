"""Rows from CSV, TSV and xlsx as people save them: any delimiter, a title above the header, blank rows."""

import csv
import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from rlhf.data.names import is_known, side_mark
from rlhf.data.row import MAX_ROW_CHARACTERS, Malformed, Row, plain, shown, unpacked
from rlhf.data.source import COLUMN_SETTINGS, DataSource, flag, listed
from rlhf.data.textfile import lines, reading
from rlhf.errors import UserError

HEADER_WITHIN = 30  # rows that are not blank
LONGEST_NAME = 200
MAX_WORKBOOK_BYTES = 2_000_000_000  # unpacked
NO_DELIMITER = "\0"
# How a conversation starts when it has been saved in a cell.
MESSAGES = tuple(f"[{{{quote}{key}{quote}:" for key in ("role", "content", "from") for quote in "\"'")

Cells = tuple[int, list[str]]  # a row's line and its cells


class Header(NamedTuple):
    known: list[str]  # those of its names that some layout or the user's flags use
    width: int
    line: int
    names: list[str]
    padded: bool  # typed by hand, with a space after each delimiter

    @property
    def likelihood(self) -> tuple[int, int]:
        return len(set(self.known)), self.width


def find_header(top: list[Cells], source: DataSource) -> Header:
    """The first wide row that names two known columns, or any that names one; failing that, the first wide row."""
    named = {plain(name) for setting in COLUMN_SETTINGS for name in listed(getattr(source, setting))}
    headers = []
    for line, cells in top:
        names = [cell.strip().strip('"') for cell in cells]
        known = [plain(name) for name in names if len(name) < LONGEST_NAME and (plain(name) in named or is_known(name))]
        padded = any(cell.startswith(" ") for cell in cells[1:])
        headers.append(Header(known, sum(map(bool, names)), line, names, padded))
    widest = max((header.width for header in headers), default=0)
    wide = [header for header in headers if 2 * header.width > widest]
    sure = (header for header in wide if len(set(header.known)) >= 2)
    # "A" or "left" alone is more likely a vote than a column's name.
    worded = (header for header in headers if any(not side_mark(name, ("",)) for name in header.known))
    return next(chain(sure, worded, wide), Header([], 0, 0, [], False))


def csv_header(path: str, source: DataSource) -> tuple[Header, str]:
    """The header, and the delimiter that shows it best."""
    headers = {}
    for delimiter in "\t,;|" if ".tsv" in path.lower() else ",;\t|":
        top: list[Cells] = []
        with suppress(UserError):  # a wrong delimiter garbles quotes; a real fault comes up again when rows are read
            top.extend(islice(_csv_cells(path, source, delimiter), HEADER_WITHIN))
        headers[delimiter] = find_header(top, source)
    delimiter = max(headers, key=lambda delimiter: headers[delimiter].likelihood)
    return headers[delimiter], delimiter if len(headers[delimiter].names) != 1 else NO_DELIMITER


def csv_rows(path: str, source: DataSource) -> Iterator[Row | tuple[str, Malformed]]:
    header, delimiter = csv_header(path, source)
    return _named(_csv_cells(path, source, delimiter, header.padded), header, path)


def _csv_cells(path: str, source: DataSource, delimiter: str, padded: bool = False) -> Iterator[Cells]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines(path, source.encoding), delimiter=delimiter, strict=True, skipinitialspace=padded)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != ["```"]:  # a table copied from a chat keeps its fence
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: a quoted cell is not closed properly ({error}). "
            'Put the whole cell in quotes, and double each quote inside it: "say ""hi""".'
        ) from error


def _named(table: Iterable[Cells], header: Header, where: str) -> Iterator[Row | tuple[str, Malformed]]:
    names = header.names
    if twice := [name for name, count in Counter(header.known).items() if count > 1]:
        raise UserError(f"{where}:{header.line}: two columns are named {twice[0]!r}. Rename or remove one.")
    last_named = max((n for n, name in enumerate(names, 1) if name), default=0)
    for line, cells in table:
        if line <= header.line or (cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names):
            continue  # a header comes again where files were pasted together
        if len(cells) > len(names) and any(map(str.strip, cells[last_named:])):
            problem = f"the row has {len(cells)} cells and the header {len(names)}; quote cells that hold the delimiter"
            yield f"{where}:{line}", Malformed(problem)
        else:
            values = [unpacked(cell) if cell.startswith(MESSAGES) else cell for cell in cells]
            fields = dict(zip(names, values, strict=False))
            fields.pop("", None)
            yield Row(fields, f"{where}:{line}")


def xlsx_rows(path: str, source: DataSource) -> Iterator[Row | tuple[str, Malformed]]:
    from xml.etree.ElementTree import ParseError

    import openpyxl

    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise UserError(f"{path}: unpacks to over {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles, which do not matter here
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet, header = _choose_sheet(book, path, source)
            width = len(header.names)
            table = ((line, list(islice(chain(cells, [""] * width), width))) for line, cells in _sheet_cells(sheet))
            yield from _named(table, header, path if len(book.worksheets) == 1 else f"{path}[{sheet.title}]")
    except (zipfile.BadZipFile, KeyError, ValueError, ParseError) as error:
        raise UserError(f"{path}: not a readable workbook ({error}). Save it as xlsx, with no password.") from error


def _choose_sheet(book: Any, path: str, source: DataSource) -> tuple[Any, Header]:
    if source.sheet is None:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    else:
        sheets = [sheet for sheet in book.worksheets if plain(sheet.title) == plain(str(source.sheet))]
    if not sheets:
        raise UserError(f"{path}: has no sheet {source.sheet!r}. Its sheets are {shown(book.sheetnames)}.")
    tables = [(sheet, find_header(list(islice(_sheet_cells(sheet), HEADER_WITHIN)), source)) for sheet in sheets]
    tables = (
        [table for table in tables if len(table[1].known) >= 2]
        or [table for table in tables if table[1].known]
        or [table for table in tables if table[1].width]
        or tables[:1]
    )
    if len(tables) > 1:
        titles = shown(sheet.title for sheet, _ in tables)
        raise UserError(f"{path}: several sheets hold a table: {titles}. Choose one with {flag('sheet')}.")
    return tables[0]


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record a wrong size, and openpyxl would stop there
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [unescape(_displayed(cell)).replace("\r\n", "\n") for cell in row]
        if any(map(str.strip, cells)):
            yield line, cells


def _displayed(cell: Any) -> str:
    """A cell as text. Excel stores a typed 007, 15% or 2.50 as a number and a format."""
    value = cell.value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if style := re.fullmatch(r"(0+)(%?)", cell.number_format):
        scaled = round(value * 100 if style[2] else value, 10)
        return f"{scaled:0{len(style[1])}.15g}{style[2]}"
    if style := re.fullmatch(r"0\.(0+)(%?)", cell.number_format):
        scaled = round(value * 100 if style[2] else value, 10)
        if round(scaled, len(style[1])) == scaled:  # never hide digits that tell two scores apart
            return f"{scaled:.{len(style[1])}f}{style[2]}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
