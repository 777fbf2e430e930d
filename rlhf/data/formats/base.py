"""The `Format` base class, and helpers that turn a row's values into a `Comparison`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rlhf.data.formats.winners import NO_VOTE
from rlhf.data.messages import reply_of
from rlhf.data.records import Comparison, Prompt, Reply
from rlhf.data.row import ErrorValue, Malformed, Row, Sample, Unusable, label, number, short_repr
from rlhf.data.source import DataSource

type Outcome = Comparison | Unusable
type PromptReader = tuple[Iterable[Row], Callable[[Row], Iterable[Prompt | Unusable]]]


FIRST, SECOND, TIE = (1, 2), (2, 1), (1, 1)


@dataclass(frozen=True, slots=True)
class Absent(Reply):
    """A placeholder for a missing reply. It keeps the other replies' positions until the vote has been read."""

    reason: str = "missing reply"


@dataclass(frozen=True, slots=True)
class Blank(Absent):
    """A blank cell, which is either an empty reply or no reply at all."""


class Format:
    """Reads the preference data in one file. A subclass registers itself by having a `name`."""

    known: ClassVar[list[type["Format"]]] = []

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    generality: ClassVar[int] = 0  # formats are tried in increasing order of this
    settings: ClassVar[frozenset[str]] = frozenset()  # the column settings that it uses

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Format.known.append(cls)

    def __init__(self, sample: Sample, source: DataSource) -> None:
        self.source = source
        self.warnings: list[str] = []

    @staticmethod
    def recognises(sample: Sample) -> bool:
        raise NotImplementedError

    def gather(self, rows: Iterator[Row]) -> Iterable[Row]:
        """Group the rows of each comparison, for formats that spread one over several rows."""
        return rows

    def votes(self, row: Row) -> Iterator[Outcome]:
        """One item for each vote in the row. May raise Malformed or Unusable for the row as a whole."""
        raise NotImplementedError

    @classmethod
    def prompt_reader(cls, sample: Sample, rows: Iterator[Row], source: DataSource) -> PromptReader:
        """The rows, and a function that gives a row's prompts. Override it if prompts can be read without votes."""
        layout = cls(sample, source)
        return layout.gather(rows), lambda row: (v if isinstance(v, Unusable) else v.prompt for v in layout.votes(row))

    def finish(self) -> None:
        """Raise `UserError` for problems that show only after the whole file has been read."""


def replies_to(prompt: Prompt, texts: Iterable[Any], models: Sequence[Any] = ()) -> tuple[Reply, ...]:
    return tuple([_reply(value, prompt, label(models[n]) if models else None) for n, value in enumerate(texts)])


def _reply(value: Any, prompt: Prompt, model: str | None) -> Reply:
    if isinstance(value, ErrorValue):
        return Absent("", model, reason=value.reason)
    return Absent("", model) if value is None or value != value else reply_of(value, prompt, model)


def cell_replies(prompt: Prompt, cells: Sequence[Any], models: Sequence[Any] = ()) -> tuple[Reply, ...]:
    """`replies_to` for a layout with a column for each reply."""
    replies = zip(cells, replies_to(prompt, cells, models), strict=True)
    return tuple([Blank(r.text, r.model) if isinstance(cell, str) and not cell.strip() else r for cell, r in replies])


def without_absent_replies(vote: Comparison, named_blanks: bool) -> Outcome:
    """Remove a vote's missing replies. A blank cell counts as an empty reply if it alone is ranked last.

    With `named_blanks`, it also counts as an empty reply if its model is named.
    """
    absent = [reply for reply in vote.replies if isinstance(reply, Absent)]
    if not absent:
        return vote
    kept, next_to_last = [], sorted(vote.ranks)[-2]
    for reply, rank in zip(vote.replies, vote.ranks, strict=True):
        if isinstance(reply, Blank) and (rank > next_to_last or (named_blanks and reply.model)):
            kept.append((Reply(reply.text, reply.model), rank))
        elif not isinstance(reply, Absent):
            kept.append((reply, rank))
    ranks = [rank for _, rank in kept]
    if len(kept) < 2 or min(vote.ranks) < min(ranks) == max(ranks):  # both losing to a missing reply is not a tie
        return Unusable(min(absent, key=lambda reply: isinstance(reply, Blank)).reason)
    return replace(vote, replies=tuple([reply for reply, _ in kept]), ranks=ranks_from(ranks))


def ranks_from(values: Sequence[float]) -> tuple[int, ...]:
    """Dense ranks: 1 for the lowest value, equal ranks for equal values, and no gaps."""
    ranks = {value: rank for rank, value in enumerate(sorted(set(values)), 1)}
    return tuple([ranks[value] for value in values])


def comparison_from(
    prompt: Prompt, replies: Sequence[Reply], values: Sequence[Any], *, highest_wins: bool, **details: Any
) -> Outcome:
    """Build a comparison from scores or ranks, leaving out the replies that have none."""
    if len(values) != len(replies):
        raise Malformed(f"there are {len(replies)} replies but {len(values)} scores or ranks")
    numbers = [None if isinstance(value, ErrorValue) else number(value) for value in values]
    marked = [(reply, value) for reply, value in zip(replies, numbers, strict=True) if value is not None]
    if len(marked) < 2:
        if errors := [value.reason for value in values if isinstance(value, ErrorValue)]:
            return Unusable(errors[0])
        return Unusable("fewer than two replies were judged" if marked else NO_VOTE)
    ranks = ranks_from([-value if highest_wins else value for _, value in marked])
    return Comparison(prompt, tuple([reply for reply, _ in marked]), ranks, **details)


def ranks_from_code(row: Row, column: str, meanings: Mapping[int, tuple[int, ...]]) -> tuple[int, ...]:
    """Look up the ranks for the numeric code in a column."""
    if (code := number(row.need(column))) is None:
        raise Unusable(NO_VOTE)
    if code not in meanings:
        raise Malformed(f"{column} is {short_repr(row.get(column))}, not one of {', '.join(map(str, meanings))}")
    return meanings[int(code)]


def weight_and_margin(row: Row) -> tuple[float, float]:
    weight, margin = number(row.fields.get("weight")), number(row.fields.get("margin"))
    if weight is not None and weight < 0:
        raise Malformed(f"the weight is {weight:g}, and cannot be negative")
    if weight == 0:
        raise Unusable("weight 0")
    return weight or 1.0, margin or 0.0
