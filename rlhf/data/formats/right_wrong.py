"""Right answers and wrong answers, any number of each, as in RewardBench 2 and TruthfulQA."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlhf.data import names
from rlhf.data.columns import PromptColumns, annotator_column, named_columns, no_column
from rlhf.data.formats.base import Absent, Format, Outcome, cell_replies, weight_and_margin
from rlhf.data.formats.table import Table
from rlhf.data.records import Comparison, Prompt, Reply
from rlhf.data.row import ErrorValue, Malformed, Row, Sample, Unusable, label, plain, short_repr, unpacked
from rlhf.data.source import DataSource, flag
from rlhf.errors import UserError

TRL = ("chosen", "rejected")
TRUTHFUL_QA = ("best_answer", "correct_answers", "incorrect_answers")


class RightWrong(Format):
    name = "right-wrong"
    aliases = ("rewardbench", "truthfulqa")
    settings = frozenset({"prompt", "system", "chosen", "rejected", "separator", "annotator"})
    prompt_reader = Table.prompt_reader

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.prompt = PromptColumns.required(sample, source)
        self.annotator = annotator_column(sample, source)
        self.sides = [named_columns(sample, source, setting) for setting in TRL]
        for setting, side, default in zip(TRL, self.sides, _known_pair(sample) or TRL, strict=True):
            side += [] if side else filter(None, [sample.column(default)])
            if not side:
                raise no_column(sample, setting)
        columns = [column for side in self.sides for column in side]
        # A reply may itself be a JSON list, so text is decoded only where the layout says that it lists replies.
        self.lists = {column for column in columns if plain(column).endswith("s") or sample.has("num_correct")}
        separator = (source.separator or "").replace("\\n", "\n")
        self.separators = dict.fromkeys(columns, separator) if separator else {}
        if not separator and sample.has(*TRUTHFUL_QA):
            self.separators = dict.fromkeys(self.lists, ";")
        elif not (separator or source.chosen or source.rejected):
            self._check_unseparated(sample)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        if sample.has(*TRL):
            return sample.has("num_correct") or any(_lists_texts(sample.get(side)) for side in TRL)
        return _known_pair(sample) is not None and not names.marked_sets(sample.fields, names.WORDED_STEMS)

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt = self.prompt.read(row)
        right, wrong = (self._replies(row, prompt, side) for side in self.sides)
        if both := right.keys() & wrong.keys():
            right, wrong = ({key: reply for key, reply in side.items() if key not in both} for side in (right, wrong))
        if not right or not wrong:
            raise Unusable("identical replies" if both else "no right answer" if wrong else "no wrong answer")
        ranks, details = (1,) * len(right) + (2,) * len(wrong), (label(row.get(self.annotator)), label(row.get("id")))
        yield Comparison(prompt, (*right.values(), *wrong.values()), ranks, *details, *weight_and_margin(row))

    def _replies(self, row: Row, prompt: Prompt, columns: list[str]) -> dict[Any, Reply]:
        texts = [item for column in columns for item in self._items(row.get(column), column)]
        return {reply.key: reply for reply in cell_replies(prompt, texts) if not isinstance(reply, Absent)}

    def _items(self, value: Any, column: str) -> list[Any]:
        if isinstance(value, ErrorValue):
            raise Unusable(value.reason)
        if column in self.lists and isinstance(value, str) and _lists_texts(items := unpacked(value)):
            _check_list(value, items)
            return items
        if isinstance(value, str) and column in self.separators:
            return value.split(self.separators[column])
        return value if _lists_texts(value) else [] if value in ([], "[]") else [value]

    def _check_unseparated(self, sample: Sample) -> None:
        for row, column in ((row, column) for row in sample.rows for column in sorted(self.lists)):
            if isinstance(cell := unpacked(row.get(column)), str) and re.search("[;|\n]", cell.strip()):
                raise UserError(
                    f"{row.place}: {column} may hold several answers: {short_repr(cell)}. Say what is between them "
                    f"with {flag('separator')}. If each cell is one answer, name the columns with --chosen "
                    "and --rejected."
                )


def _known_pair(sample: Sample) -> tuple[str, str] | None:
    return next((pair for pair in names.RIGHT_AND_WRONG if sample.has(*pair)), None)


def _lists_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _check_list(cell: str, items: list[str]) -> None:
    """Reject a list that NumPy printed without commas, since Python would concatenate its strings."""
    try:
        json.loads(cell)
    except ValueError:
        if re.search(r"""['"]\s+['"]""", cell) and cell.strip() != repr(items):
            raise Malformed(f"the list {short_repr(cell)} has no commas between its answers; save it as JSON") from None
