"""Read xlsx rows as their author sees them: values as displayed, and a merged cell's value in every row it covers."""

import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from datetime import date, time, timedelta
from itertools import islice
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError, iterparse

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHEET_MAIN_NS

from rlhf.data.io.number_format import format_date, format_number, format_text
from rlhf.data.io.spreadsheet import HEADER_WITHIN, Cells, Header, find_header, header_of, named_rows
from rlhf.data.io.textfile import reading
from rlhf.data.names import marks_of
from rlhf.data.row import ErrorValue, FormattedNumber, Parsed, Unusable, plain, shown
from rlhf.data.source import DataSource, flag, listed
from rlhf.data.tally import Tally
from rlhf.errors import UserError

MAX_WORKBOOK_BYTES = 2_000_000_000  # unpacked
ROW, FORMULA, VALUE, MERGE = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "f", "v", "mergeCell"))


class Merge(NamedTuple):
    columns: range  # from 0
    lines: range  # from 1


class Uncomputed(ErrorValue):
    reason = "a formula with no saved result (open the workbook and save it)"


class Sheet:
    """A worksheet, with what openpyxl leaves out when it streams one: merges, hidden rows, uncomputed formulas."""

    def __init__(self, sheet: Any) -> None:
        self.sheet = sheet
        self.merges: list[Merge] = []
        self.hidden: list[int] = []
        self.uncomputed: dict[int, list[int]] = defaultdict(list)
        sheet.reset_dimensions()  # some programs record a wrong size, and openpyxl would stop there

    def scan(self) -> None:
        """Collect those three in a separate pass over the XML, since merges are stored after the rows."""
        line = 0
        with self.sheet._get_source() as xml:
            for _, element in iterparse(xml):
                if element.tag == MERGE:
                    left, top, right, bottom = range_boundaries(element.get("ref"))
                    self.merges.append(Merge(range(left - 1, right), range(top, bottom + 1)))
                elif element.tag == ROW:
                    line = int(float(element.get("r", line + 1)))
                    self.hidden += [line] * (element.get("hidden") in ("1", "true"))
                    for i, cell in enumerate(element):
                        if cell.find(FORMULA) is not None and not cell.findtext(VALUE) and cell.get("t") != "str":
                            column = coordinate_to_tuple(cell.get("r"))[1] - 1 if cell.get("r") else i
                            self.uncomputed[line].append(column)
                    element.clear()

    def cells(self) -> Iterator[Cells]:
        """Yield the rows that are not blank. A merged cell's value is repeated down its first column."""
        starting = defaultdict(list)
        for merge in self.merges:
            starting[merge.lines.start].append(merge)
        covering: list[tuple[Merge, str]] = []
        for line, row in enumerate(self.sheet.iter_rows(), 1):
            cells = [_displayed(cell) for cell in row]
            for column in self.uncomputed.get(line, ()):
                cells[column] = Uncomputed("=")
            covering = [(merge, value) for merge, value in covering if line in merge.lines]
            for merge in starting.get(line, ()):
                covering.append((merge, cells[merge.columns.start] if merge.columns.start < len(cells) else ""))
            for merge, value in covering:  # LibreOffice keeps the old values of the cells that a merge hides
                cells += [""] * (merge.columns.start + 1 - len(cells))
                for column in range(merge.columns.start, min(merge.columns.stop, len(cells))):
                    cells[column] = value if (line, column) == (merge.lines.start, merge.columns.start) else ""
            if any(map(str.strip, cells)):
                for merge, value in covering:
                    cells[merge.columns.start] = value
                yield line, cells

    def header(self, source: DataSource) -> Header:
        """Find the header. It spans two rows, such as Answer above A and B, if a known name is merged downwards."""
        top = list(islice(self.cells(), HEADER_WITHIN))
        header = find_header(top, source)
        merges = [merge for merge in self.merges if merge.lines.start == header.line]
        upper = header.names
        tall = [upper[merge.columns.start] for merge in merges if len(merge.lines) == 2]
        lower = [cell.strip() for cell in dict(top).get(header.line + 1, ())]
        if not lower or not set(map(plain, tall)) & set(header.known):
            return header
        above = dict(enumerate(upper)) | {i: upper[m.columns.start] for m in merges for i in m.columns[: len(lower)]}
        counts = Counter(lower)
        names = [f"{above.get(i, '')} {name}" if name and counts[name] > 1 else name for i, name in enumerate(lower)]
        names = [name or top for name, top in zip(names, upper + [""] * len(names), strict=False)] + upper[len(names) :]
        return header_of((header.line + 1, names), source)


def xlsx_rows(path: str, source: DataSource, tally: Tally) -> Iterator[Parsed]:
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise UserError(f"{path}: unpacks to over {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles, which do not matter here
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet = _choose_sheet(book, path, source)
            where = path if len(book.worksheets) == 1 else f"{path}[{sheet.sheet.title}]"
            yield from _rows(sheet, source, where, tally)
    except (zipfile.BadZipFile, KeyError, ValueError, ParseError) as error:
        raise UserError(f"{path}: not a readable workbook ({error}). Save it as xlsx, with no password.") from error


def _choose_sheet(book: Any, path: str, source: DataSource) -> Sheet:
    if source.sheet is None:
        sheets = [Sheet(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]
    else:
        sheets = [Sheet(sheet) for sheet in book.worksheets if plain(sheet.title) == plain(str(source.sheet))]
    if not sheets:
        raise UserError(f"{path}: has no sheet {source.sheet!r}. Its sheets are {shown(book.sheetnames)}.")
    headers = {sheet: sheet.header(source) for sheet in sheets}
    tables = (
        [sheet for sheet in sheets if len(headers[sheet].known) >= 2]
        or [sheet for sheet in sheets if headers[sheet].known]
        or [sheet for sheet in sheets if headers[sheet].width]
        or sheets[:1]
    )
    if len(tables) > 1:
        titles = shown(table.sheet.title for table in tables)
        raise UserError(f"{path}: several sheets hold a table: {titles}. Choose one with {flag('sheet')}.")
    return tables[0]


def _rows(sheet: Sheet, source: DataSource, where: str, tally: Tally) -> Iterator[Parsed]:
    sheet.scan()
    header = sheet.header(source)
    width, named = len(header.names), [i for i, name in enumerate(header.names) if name]
    waiting = sorted((merge for merge in sheet.merges if len(merge.columns) > 1), key=lambda m: -m.lines.start)
    hidden, hidden_read = set(sheet.hidden), []

    def table() -> Iterator[Cells | tuple[int, Unusable]]:
        wide: list[Merge] = []
        for line, cells in sheet.cells():
            while waiting and waiting[-1].lines.start <= line:
                wide.append(waiting.pop())
            wide = [merge for merge in wide if line in merge.lines]
            if len(named) > 1 and any(named[0] in merge.columns and named[-1] in merge.columns for merge in wide):
                yield line, Unusable("a heading across the table")
                continue
            cells = (cells + [""] * width)[:width]
            for merge in wide:
                for i in _merge_targets([i for i in named if i in merge.columns], header.names, source):
                    cells[i] = cells[merge.columns.start]
            hidden_read.extend([line] * (line in hidden and line > header.line))
            yield line, cells

    yield from named_rows(table(), header, where)
    if hidden_read:
        tally.warnings.append(
            f"{where}: hidden or filtered rows were read too ({len(hidden_read):,}, from row {hidden_read[0]})"
        )


def _merge_targets(covered: list[int], names: list[str], source: DataSource) -> list[int]:
    """The columns that get a merged cell's value: the first, and any of the same kind, such as both scores."""
    lists = [set(map(plain, listed(value))) for value in (source.replies, source.scores, source.ranks, source.winner)]

    def alike(first: str, other: str) -> bool:
        return bool(marks_of([first, other])) or any({plain(first), plain(other)} <= columns for columns in lists)

    return [i for i in covered if i == covered[0] or alike(names[covered[0]], names[i])]


def _displayed(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ErrorValue(value)
    if isinstance(value, str):
        return format_text(unescape(value).replace("\r\n", "\n"), cell.number_format)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        return format_date(value, cell.number_format)
    return FormattedNumber.of(format_number(value, cell.number_format), value)
