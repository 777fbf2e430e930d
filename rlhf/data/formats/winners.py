"""Interpret the values of a winner column. Nothing is guessed: the user must explain any value that is ambiguous."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

from rlhf.data.names import MODEL, REPLY_STEMS, family_of, marks_of, side_mark
from rlhf.data.records import Reply
from rlhf.data.row import VALUES_SHOWN, Malformed, Unusable, plain, short_repr, shown, text, unformatted
from rlhf.data.source import DataSource, flag
from rlhf.errors import UserError

NO_VOTE = "no vote"
NO_SIDE = -1  # a tie, in place of the winning reply's index

TIE_WORDS = frozenset(
    {"tie", "tied", "draw", "equal", "same", "both", "neither", "nopreference", "aboutthesame", "=", "a=b"}
    | {"tiebothbad", "tiebothgood", "bothbad", "bothgood", "botharebad", "botharegood", "equallygood", "equallybad"}
)
NO_VOTE_WORDS = frozenset({"", "skip", "skipped", "none", "null", "n/a", "na", "nan", "unsure", "?"})


@lru_cache(maxsize=1024)
def _normalise(value: str) -> str:
    """Normalise a vote's case and white space, and give equal numbers the same spelling."""
    value = " ".join(value.casefold().split())
    return f"{float(value) + 0:.15g}" if re.fullmatch(r"[+-]?\d{1,15}(\.\d*)?", value) else value


def _word(token: str) -> str:
    return re.sub(r"[\s_.()#-]", "", token)


def is_tie(value: Any) -> bool:
    return _word(_normalise(text(value))) in TIE_WORDS


def names_a_side(value: Any) -> bool:
    return _mark(_word(_normalise(str(value)))) is not None


@lru_cache(maxsize=1024)
def _mark(word: str) -> str | None:
    """The "b" in "Answer B is better". A bare number has no mark: 1 may count from 0 or from 1, or mean "A wins"."""
    word = re.sub(r"(is)?(much|slightly)?(better|best|preferred|wins?)$", "", word)
    found = side_mark(word, (*REPLY_STEMS, *MODEL)) if word.isalnum() and not word.isdecimal() else None
    return found and found[1]


class WinnerParser:
    """Parses one file's votes on the replies in `columns`. `file_order` lists all the file's columns in order."""

    def __init__(self, columns: Sequence[str], source: DataSource, file_order: Sequence[str] = ()) -> None:
        self.columns, self.skip_malformed = list(columns), source.skip_malformed
        self.marks = marks_of(columns)
        self.marks_ascend = not self.marks or self.marks == sorted(self.marks, key=family_of(self.marks[0]).index)
        self.in_file_order = [name for name in file_order if name in columns] in ([], self.columns)
        self.given = [_normalise(text(value)) for value in source.winner_values or ()]
        if self.given and not len(columns) <= len(set(self.given)) == len(self.given):
            raise UserError(
                f"{flag('winner_values')} needs a different value for each of {shown(columns)}, then any for a tie. "
                f"It has {shown(self.given)}."
            )
        self.meanings = {v: n if n < len(columns) else NO_SIDE for n, v in enumerate(self.given)}
        self.seen: Counter[str] = Counter()
        self.first_unclear: tuple[str, str] | None = None

    def ranks(self, value: Any, replies: Sequence[Reply], place: str) -> tuple[int, ...]:
        side = self.side(value, place, replies)
        return tuple([1 if side in (n, NO_SIDE) else 2 for n in range(len(self.columns))])

    def side(self, value: Any, place: str, replies: Sequence[Reply] = ()) -> int:
        """The index of the reply that a value names, or NO_SIDE."""
        token = _normalise(text(value))
        if token not in self.meanings:  # a workbook may show the vote -1 as (1)
            token = _normalise(text(unformatted(value)))
        if (side := self.meanings.get(token)) is None:
            if _word(token) in NO_VOTE_WORDS:
                raise Unusable(NO_VOTE)
            side = NO_SIDE if is_tie(token) else None if self.given else self._infer_side(_word(token))
            if side is not None:
                self.meanings[token] = side
        if not self.given and (side is None or (replies and replies[0].model)):
            side = self._by_name(token, side, replies)
        if token in self.seen or len(self.seen) <= VALUES_SHOWN:
            self.seen[token] += 1
        if side is None:
            self._unclear(token, place)
        return side

    def finish(self) -> None:
        if self.first_unclear is None:
            return
        place, token = self.first_unclear
        counts = sorted(self.seen.items())[:VALUES_SHOWN]
        seen = ", ".join(f"{short_repr(value)} ({count:,})" for value, count in counts)
        slots = "FIRST SECOND" if len(self.columns) == 2 else "FIRST SECOND ..."
        raise UserError(
            f"{place}: cannot tell which reply wins when the vote is {short_repr(token)}. Values seen: {seen}.\n"
            f"Say what they mean with --winner-values {slots} [TIE] (in a recipe's data, `winner_values:`): "
            f"the value for each of {shown(self.columns)}, in that order, then any for a tie."
        )

    def _unclear(self, token: str, place: str) -> NoReturn:
        if self.given:
            raise Malformed(f"the vote {short_repr(token)} is not among the winner values {shown(self.given)}")
        # Values that look like sides cannot be skipped: without "Reply 0", "Reply 1" would be read as the first.
        if self.skip_malformed and not re.search(r"\d", token) and not names_a_side(token):
            raise Malformed(f"the vote {short_repr(token)} names no reply")
        self.first_unclear = self.first_unclear or (place, token)
        if len(self.seen) > VALUES_SHOWN:
            self.finish()
        raise Unusable("unclear vote")  # reading continues, so that `finish` can list every value

    def _infer_side(self, word: str) -> int | None:
        named = [n for n, column in enumerate(self.columns) if plain(column) == word and not word.isdecimal()]
        if named:
            return named[0]
        if (mark := _mark(word)) is None:
            return None
        family = family_of(mark)
        if self.marks and self.marks[0] in family:
            # With columns response_0 and response_1, "Answer 1" could mean either.
            return self.marks.index(mark) if mark in self.marks and "0" not in self.marks else None
        # The mark is a position, which is safe only if every way of ordering the replies agrees.
        is_visual = not self.marks or family[0] in ("left", "first")
        position = family.index(mark) - mark.isdecimal()
        if not self.marks_ascend or (is_visual and not self.in_file_order) or family[0] == "x":
            return None
        if family[0] == "left" and len(self.columns) != 2:
            return None
        return position if 0 <= position < len(self.columns) else None

    @staticmethod
    def _by_name(token: str, side: int | None, replies: Sequence[Reply]) -> int | None:
        """Match a vote to a reply's model name or text. "A" is ambiguous if a model called "A" is on another side."""
        if not re.search(r"[^\W\d]", token):
            return side
        named = [n for n, reply in enumerate(replies) if reply.model and _normalise(reply.model) == token]
        if not named and side is None and not names_a_side(token) and token not in ("true", "false", "yes", "no"):
            named = [n for n, reply in enumerate(replies) if " ".join(reply.text.casefold().split()) == token]
        if len(named) != 1:
            return side
        return named[0] if side in (None, named[0]) else None
