"""Drop SFT rows that are marked as bad examples, for instance by a thumbs-down."""

from collections.abc import Collection
from typing import Any

from rlhf.data.columns import named_columns
from rlhf.data.row import Malformed, Row, Sample, Unusable, is_blank, plain, short_repr, text, unformatted
from rlhf.data.source import NO_FEEDBACK, DataSource, flag
from rlhf.errors import UserError

# Normalised names of feedback columns. "True" means a good reply in the first set and a bad one in the second.
# A column in the third set may hold a class or a rating scale instead.
GOOD_COLUMNS = {"ktotag", "feedback", "userfeedback", "thumbs", "thumbsup", "liked", "desirable", "approved", "keep"}
GOOD_COLUMNS |= {"good", "isgood", "correct", "iscorrect"}
BAD_COLUMNS = {"thumbsdown", "disliked", "undesirable", "bad", "isbad"}
BAD_COLUMNS |= {"rejected", "isrejected", "deleted", "isdeleted"}
AMBIGUOUS_COLUMNS = {"label", "rating", "vote", "status"}

GOOD = {"true", "good", "up", "thumbsup", "👍", "like", "liked", "desirable", "correct"}
GOOD |= {"accept", "accepted", "approved"}
BAD = {"false", "bad", "down", "thumbsdown", "👎", "dislike", "disliked", "undesirable", "incorrect", "wrong"}
BAD |= {"reject", "rejected"}
# These values count as feedback only if the whole column is binary.
YES, NO = {"1", "yes", "y", "positive"}, {"0", "-1", "no", "n", "negative"}
MARKS = GOOD | BAD | YES | NO | {""}


class Feedback:
    """Reads the feedback columns of one file."""

    def __init__(self, sample: Sample, source: DataSource) -> None:
        self.sample, self.ignored = sample, source.feedback == NO_FEEDBACK
        self.named = [] if self.ignored else named_columns(sample, source, "feedback")
        self.columns: dict[tuple[str, ...], list[str]] = {}
        self.binary: dict[str, bool] = {}

    def check(self, row: Row, texts: Collection[str | None]) -> None:
        """Raise `Unusable` if the row is marked as bad. `texts` names the prompt and reply columns, to skip them."""
        for column in self.named or self._infer_columns(row):
            if column not in texts and self._is_bad(row, column):
                raise Unusable(f"marked bad in {column!r}")

    def _infer_columns(self, row: Row) -> list[str]:
        if (key := tuple(row.fields)) not in self.columns:
            known = set() if self.ignored else GOOD_COLUMNS | BAD_COLUMNS | AMBIGUOUS_COLUMNS
            if row.column("chosen", "good"):  # the other reply of a pair
                known -= {"rejected", "bad"}
            self.columns[key] = [column for column in key if plain(column) in known]
        return self.columns[key]

    def _is_bad(self, row: Row, column: str) -> bool:
        mark = _mark(value := row.get(column))
        if self.named and text(value).strip() and mark not in MARKS:
            raise Malformed(
                f"{column} is {short_repr(value)}; feedback is true or false, 1 or 0, good or bad, up or down"
            )
        if plain(column) in BAD_COLUMNS:
            return mark in {"true", *YES} and self._is_binary(column)
        if mark not in NO or not self._is_binary(column):
            return mark in BAD
        if not self.named and plain(column) in AMBIGUOUS_COLUMNS:
            raise UserError(
                f"{row.place}: {column} is {short_repr(value)}, which may mark a bad reply. To drop such rows, name "
                f"the column with {flag('feedback')}. To train on every row, set that to {NO_FEEDBACK}."
            )
        return True

    def _is_binary(self, column: str) -> bool:
        if column not in self.binary:
            self.binary[column] = bool(self.named) or {_mark(row.get(column)) for row in self.sample.rows} <= MARKS
        return self.binary[column]


def _mark(value: Any) -> str:
    word = "" if is_blank(value) else str(unformatted(value)).strip().removesuffix(".0")
    if word.startswith(("👍", "👎")):  # in any skin tone
        return word[0]
    return plain(word) if word[:1].isalpha() else word.removeprefix("+")
