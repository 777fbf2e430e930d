"""The layouts of preference data. A new one is a module here with a subclass of `Format`."""

import importlib
import pkgutil
from functools import cache

from rlhf.data.formats.base import Format
from rlhf.data.row import Row, plain
from rlhf.data.source import COLUMN_SETTINGS, DataSource, flag
from rlhf.errors import UserError


@cache
def formats() -> list[type[Format]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Format.known, key=lambda layout: (layout.generality, layout.name))


def recognise(sample: Row, source: DataSource) -> type[Format] | None:
    """The format that the user named, or the most specific one that fits the fields and uses every flag given."""
    given = {name for name in (*COLUMN_SETTINGS, "winner_values", "labeling_config") if getattr(source, name)}
    if source.format is None:
        return next((layout for layout in formats() if given <= layout.settings and layout.recognises(sample)), None)
    for layout in formats():
        if plain(source.format) in map(plain, (layout.name, *layout.aliases)):
            if unused := sorted(given - layout.settings):
                raise UserError(f"the {layout.name} format does not use {flag(unused[0])}. Leave one of them out.")
            return layout
    raise UserError(f"there is no format {source.format!r}. The formats are {', '.join(f.name for f in formats())}.")
