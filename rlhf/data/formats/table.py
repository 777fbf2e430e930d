"""Any table or JSON with a column for each reply, and a winner column or a score or rank for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from rlhf.data import names
from rlhf.data.columns import PromptColumns, annotator_column, named_columns, only_column
from rlhf.data.formats.base import Format, Outcome, PromptReader, cell_replies, comparison_from
from rlhf.data.formats.winners import NO_SIDE, WinnerParser
from rlhf.data.records import Comparison, Prompt, Reply
from rlhf.data.row import Malformed, Row, Sample, Unusable, label, plain, shown, unpacked
from rlhf.data.source import DataSource, flag
from rlhf.errors import UserError

MAX_MODEL_NAME_LENGTH = 80


@dataclass(frozen=True)
class Ranking:
    """A vote that ranks the replies. Each option names a reply in the same way as a winner column does."""

    options: list[str]
    ranks: list[object]


class Table(Format):
    name = "table"
    aliases: ClassVar[tuple[str, ...]] = ("csv", "spreadsheet")
    generality = 3
    settings = frozenset(
        {"prompt", "system", "replies", "winner", "winner_values", "scores", "ranks", "models", "annotator"}
    )

    def __init__(self, sample: Sample, source: DataSource, in_columns: bool = True) -> None:
        """`in_columns` says that the labeller may have seen the replies in the order in which the file has them."""
        super().__init__(sample, source)
        self.sample = sample
        self.replies = reply_columns(sample, source)
        self.prompt = PromptColumns.required(sample, source)
        self.winners = WinnerParser(self.replies, source, list(sample.fields) if in_columns else [])
        self.models = self._for_each_reply("models", names.MODEL)
        self.annotator = annotator_column(sample, source)
        self.id = sample.column("id")
        self.winner, self.scores, self.ranks = self.verdict_columns()

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return bool(names.marked_sets(sample.fields, names.REPLY_STEMS))

    @classmethod
    def prompt_reader(cls, sample: Sample, rows: Iterator[Row], source: DataSource) -> PromptReader:
        prompt = PromptColumns.required(sample, source)
        return rows, lambda row: [prompt.read(row)]

    def texts(self, row: Row) -> tuple[Prompt, tuple[Reply, ...]]:
        prompt = self.prompt.read(row)
        cells = [*map(row.need, self.replies[:2]), *map(row.get, self.replies[2:])]
        return prompt, cell_replies(prompt, cells, [row.get(column) for column in self.models])

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt, replies = self.texts(row)
        annotator, id_ = label(row.get(self.annotator)), label(row.get(self.id))
        if not self.winner:
            values = [row.get(column) for column in self.scores or self.ranks]
            yield comparison_from(prompt, replies, values, highest_wins=bool(self.scores), annotator=annotator, id=id_)
        for column in self.winner:
            try:
                yield self._vote(row, column, prompt, replies, column if len(self.winner) > 1 else annotator, id_)
            except Unusable as reason:
                yield reason

    def finish(self) -> None:
        self.winners.finish()

    def _vote(
        self, row: Row, column: str, prompt: Prompt, replies: tuple[Reply, ...], annotator: str | None, id_: str | None
    ) -> Outcome:
        if not isinstance(value := row.get(column), Ranking):
            return Comparison(prompt, replies, self.winners.ranks(value, replies, row.place), annotator, id_)
        sides = [self.winners.side(option, row.place) for option in value.options]
        if NO_SIDE in sides or len(set(sides)) < len(sides):
            raise Malformed(f"the ranking {shown(value.options)} does not name each reply once")
        ranks = dict(zip(sides, value.ranks, strict=True))
        values = [ranks.get(side) for side in range(len(replies))]
        return comparison_from(prompt, replies, values, highest_wins=False, annotator=annotator, id=id_)

    def verdict_columns(self) -> tuple[list[str], list[str], list[str]]:
        """The winner, score and rank columns, of which only one kind is used."""
        sample, source = self.sample, self.source
        if len(given := [name for name in ("winner", "scores", "ranks") if getattr(source, name)]) > 1:
            raise UserError(f"{flag(given[0])} and {flag(given[1])} both say who won. Give one of them.")
        if given in ([], ["winner"]) and (winner := named_columns(sample, source, "winner") or winner_columns(sample)):
            self._check_not_pairs(winner[0])
            return winner, [], []
        scores = [] if source.ranks else self._for_each_reply("scores", _beside_replies(names.SCORE))
        ranks = [] if source.scores else self._for_each_reply("ranks", _beside_replies(names.RANK))
        if bool(scores) == bool(ranks) or source.winner_values:
            raise UserError(
                f"{sample.place}: cannot tell which of the columns {shown(sample.fields)} says who won. Name it with "
                f"{flag('winner')}, or give a column for each reply with --scores or --ranks."
            )
        return [], scores, ranks

    def _check_not_pairs(self, winner: str) -> None:
        votes, count = unpacked(self.sample.get(winner)), len(self.replies)
        if count > 2 and isinstance(votes, list) and len(votes) == count * (count - 1) // 2:
            raise UserError(
                f"{self.sample.place}: {winner} lists {len(votes)} votes. If there is one for each pair of replies, "
                f"say which with {flag('pairs')}: `all` is 1-2, 1-3, ..., 2-3, and so on."
            )

    def _for_each_reply(self, setting: str, stems: tuple[str, ...]) -> list[str]:
        """The columns that hold a value for each reply, in the replies' order: `score_b` goes with `answer_b`."""
        marks = self.winners.marks or []
        if named := named_columns(self.sample, self.source, setting):
            if len(named) != len(self.replies):
                raise UserError(f"{flag(setting)} needs one column for each of {shown(self.replies)}.")
            named_marks = names.marks_of(named) or []
            if not named_marks or sorted(named_marks) != sorted(marks) or named_marks == marks:
                return named
            raise UserError(f"{flag(setting)} lists {shown(named)}. List them in the order of {shown(self.replies)}.")
        candidates = names.marked_sets(self.sample.fields, stems)
        sets = [by_mark for by_mark in candidates if marks and set(marks) <= set(by_mark)]
        return [sets[0][mark] for mark in marks] if len(sets) == 1 else []


def reply_columns(sample: Sample, source: DataSource) -> list[str]:
    if named := named_columns(sample, source, "replies"):
        if len(set(named)) < max(2, len(named)):
            raise UserError(f"{flag('replies')} needs two or more different columns, not {shown(named)}.")
        return named
    worded = names.marked_sets(sample.fields, names.WORDED_STEMS)
    sets = [list(by_mark.values()) for by_mark in worded or names.marked_sets(sample.fields, ("",))]
    if not worded and _sides_are_names(sample, source, sets):
        raise UserError(
            f"{sample.place}: this looks like a battle log, with models' names but not their replies. `rlhf rate` "
            f"ranks the models. To train on it, add the texts with {flag('join')}; if they are here, name their "
            f"columns with --prompt and --replies. The columns are {shown(sample.fields)}."
        )
    if len(sets) != 1:
        raise UserError(
            f"{sample.place}: cannot tell which of the columns {shown(sample.fields)} hold the replies that were "
            f"compared. Name them with {flag('replies')}; with one reply a row, give --reply and --scores."
        )
    return sets[0]


def winner_columns(sample: Sample) -> list[str]:
    if column := sample.column("winner") or only_column(sample, names.WINNER, "winner"):
        return [column]
    several = names.marked_sets(sample.fields, ("vote", "winner", *names.VOTER))
    return list(several[0].values()) if len(several) == 1 and next(iter(several[0])).isdecimal() else []


def _beside_replies(stems: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(stem + reply for stem in stems for reply in names.REPLY_STEMS)


def _sides_are_names(sample: Sample, source: DataSource, bare: list[list[str]]) -> bool:
    """Whether the two sides hold model names. `left` and `right` may hold replies, but names recur across prompts."""
    if not bare:
        return bool(names.marked_sets(sample.fields, names.MODEL))
    if plain(bare[0][0]) != "left":
        return False
    if not (prompt := PromptColumns(sample, source).columns):
        return sample.has("winner") and all(map(_could_be_name, _cells(sample, bare[0])))
    prompts: dict[str, set[str]] = {}
    for row in sample.rows:
        for column in bare[0]:
            prompts.setdefault(str(row.get(column)), set()).add(str(row.get(prompt[0])))
    numbered = all(cell.isdecimal() for cell in _cells(sample, prompt))
    recur = 2 * sum(len(seen) > 1 for seen in prompts.values()) >= len(prompts)
    return all(map(_could_be_name, prompts)) and (numbered or recur)


def _cells(sample: Sample, columns: list[str]) -> list[str]:
    return [str(row.get(column)) for row in sample.rows for column in columns]


def _could_be_name(cell: str) -> bool:
    return len(cell) <= MAX_MODEL_NAME_LENGTH and not cell.endswith((".", "!", "?"))
