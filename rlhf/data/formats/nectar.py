"""A list of replies in each row, with a rank or score in each reply (Nectar) or in a list beside it (distilabel)."""

from collections.abc import Iterator
from typing import Any

from rlhf.data import names
from rlhf.data.columns import PromptColumns, annotator_column
from rlhf.data.formats.base import Format, Outcome, comparison_from, replies_to
from rlhf.data.formats.table import Table
from rlhf.data.row import Row, Sample, label, sequence, shown, unpacked
from rlhf.data.source import DataSource
from rlhf.errors import UserError

LISTS = ("answers", "responses", "completions", "generations", "candidates", "outputs")
TEXT = (*names.REPLY[:5], "text", "content")
RANKS = (*names.RANK, "ranks", "rankings")
SCORES = (*names.SCORE, "scores", "ratings")
MODELS = (*names.MODEL, "models", "generation_models")


class Nectar(Format):
    name = "nectar"
    aliases = ("distilabel",)
    generality = 2
    settings = frozenset({"prompt", "system", "annotator"})
    prompt_reader = Table.prompt_reader

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.prompt = PromptColumns.required(sample, source)
        if (column := _list_column(sample)) is None:
            raise UserError(f"{sample.place}: expected a list of ranked or scored replies in one of {shown(LISTS)}.")
        self.column, self.annotator = column, annotator_column(sample, source)
        self.highest_wins = _for_each(sample, column, RANKS) is None

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return _list_column(sample) is not None

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt, items = self.prompt.read(row), sequence(row.need(self.column))
        texts = _inside(row, self.column, TEXT) or items
        models = _for_each(row, self.column, MODELS) or []
        replies = replies_to(prompt, texts, models if len(models) == len(items) else ())
        values = _for_each(row, self.column, SCORES if self.highest_wins else RANKS) or [None] * len(items)
        details = {"annotator": label(row.get(self.annotator)), "id": label(row.get("id"))}
        yield comparison_from(prompt, replies, values, highest_wins=self.highest_wins, **details)


def _list_column(sample: Sample) -> str | None:
    lists = (column for column in map(sample.column, LISTS) if column and _items(sample, column))
    return next((column for column in lists if _for_each(sample, column, RANKS + SCORES)), None)


def _items(row: Row, column: str | None) -> list[Any]:
    return value if isinstance(value := unpacked(row.get(column)), list) else []


def _inside(row: Row, column: str, keys: tuple[str, ...]) -> list[Any] | None:
    """One field of each listed object, if any of them has it."""
    items = [Row(item if isinstance(item, dict) else {}, row.place) for item in _items(row, column)]
    key = next(filter(None, (item.column(*keys) for item in items)), None)
    return None if key is None else [item.get(key) for item in items]


def _for_each(row: Row, column: str, keys: tuple[str, ...]) -> list[Any] | None:
    """A value for each reply, from inside the replies or from a list beside them."""
    return _inside(row, column, keys) or next(filter(None, (_items(row, key) for key in keys)), None)
