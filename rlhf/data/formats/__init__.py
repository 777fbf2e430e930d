"""The formats of preference data. To add one, put a module here with a subclass of `Format`."""

import importlib
import pkgutil
from functools import cache

from rlhf.data.formats.base import Format
from rlhf.data.formats.long import Long
from rlhf.data.formats.pairwise import Pairwise
from rlhf.data.formats.right_wrong import RightWrong
from rlhf.data.formats.table import Table
from rlhf.data.row import Sample, plain
from rlhf.data.source import COLUMN_SETTINGS, DataSource, flag, listed
from rlhf.errors import UserError


@cache
def formats() -> list[type[Format]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Format.known, key=lambda reader: (reader.generality, reader.name))


def recognise(sample: Sample, source: DataSource) -> type[Format] | None:
    """The format that the user named, or the most specific one that fits the fields and uses every flag given."""
    if source.format is None:
        fitting = (reader for reader in formats() if not _unused(reader, source) and reader.recognises(sample))
        return next(fitting, None)
    for reader in formats():
        if plain(source.format) in map(plain, (reader.name, *reader.aliases)):
            return reader
    raise UserError(f"there is no format {source.format!r}. The formats are {', '.join(f.name for f in formats())}.")


def open_format(sample: Sample, source: DataSource) -> Format:
    """Create a file's reader. An unrecognised file is read as a table, whose errors say which column is missing."""
    reader = recognise(sample, source)
    if reader is None and (source.pairs or source.chosen or source.rejected or source.separator):
        reader = Pairwise if source.pairs else RightWrong
    elif reader is None or (reader is Long and source.format is None and len(listed(source.replies)) > 1):
        one_per_row = source.reply or source.group or 1 in (len(listed(source.scores)), len(listed(source.ranks)))
        reader = Long if one_per_row and len(listed(source.replies)) < 2 else Table
    if unused := _unused(reader, source):
        raise UserError(f"{sample.place}: this is read as the {reader.name} format, which has no {flag(unused[0])}.")
    return reader(sample, source)


def _unused(reader: type[Format], source: DataSource) -> list[str]:
    settings = (*COLUMN_SETTINGS, "winner_values", "labeling_config", "separator", "pairs")
    return [name for name in settings if getattr(source, name) and name not in reader.settings]
