"""The base class for labelling tools' exports, which hold a task's fields and each annotator's answers to questions.

One annotator's answers are joined with the task's fields to make a row, which `Table` then reads.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlhf.data import names
from rlhf.data.formats.base import Format, Outcome, PromptReader
from rlhf.data.formats.table import Ranking, Table
from rlhf.data.formats.winners import NO_VOTE, names_a_side
from rlhf.data.row import Malformed, Row, Sample, Unusable, plain, shown
from rlhf.data.source import DataSource, flag, listed
from rlhf.errors import UserError

# An annotator and their answer to each question, or the reason why this is not a vote.
type Answers = tuple[str | None, dict[str, Any]] | Unusable

ANNOTATOR = "(annotator)"
ASKS_FOR_THE_LOSER = re.compile("wors[et]|los(er|ing)|reject|less|least")
SAME_ORDER_WARNS, SAME_ORDER_STOPS = 2, 10  # how many identical rankings give a warning, and an error


class LabelingTool(Format):
    settings = Table.settings

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.sample = sample
        self.table: Table | None = None
        self.questions: list[str] = []
        self.orders: set[tuple[Any, ...]] = set()
        self.rankings = 0

    def task(self, row: Row) -> Row:
        """The fields that the annotator was shown."""
        raise NotImplementedError

    def answers(self, row: Row) -> Iterator[Answers]:
        raise NotImplementedError

    def is_decisive(self, answer: Any) -> bool:
        """Whether this kind of answer can only be a comparison of replies."""
        return isinstance(answer, Ranking)

    def table_source(self, tasks: Sample, source: DataSource, answer: Any) -> DataSource:
        """The settings for the `Table`, given an example answer to the question that picks the winner."""
        return source

    @classmethod
    def prompt_reader(cls, sample: Sample, rows: Iterator[Row], source: DataSource) -> PromptReader:
        tool = cls(sample, source)
        tasks = tool.tasks(sample.rows)
        _, prompts = Table.prompt_reader(tasks, rows, tool.table_source(tasks, tool.source, None))
        return rows, lambda row: prompts(tool.task(row))

    def tasks(self, rows: list[Row]) -> Sample:
        tasks = []
        for row in rows:
            try:
                tasks.append(self.task(row))
            except (Malformed, Unusable):  # the error is reported later, when this row's votes are read
                tasks.append(Row({}, row.place))
        return Sample.of(tasks)

    def votes(self, row: Row) -> Iterator[Outcome]:
        for answers in list(self.answers(row)) or [Unusable("not labelled")]:
            if isinstance(answers, Unusable):
                yield answers
            elif not answers[1]:
                yield Unusable(NO_VOTE)
            else:
                yield from self.read(row, *answers)

    def read(self, row: Row, annotator: str | None, answers: dict[str, Any]) -> Iterator[Outcome]:
        self.table = self.table or self._open_table(row)
        verdict = {question: answers.get(question) for question in self.questions}
        return self.table.votes(Row(self.task(row).fields | verdict | {ANNOTATOR: annotator}, row.place))

    def note_order(self, order: tuple[Any, ...]) -> None:
        self.rankings += 1
        if len(self.orders) < 2:
            self.orders.add(order)

    def check_orders(self, cause: str) -> None:
        if len(self.orders) == 1 and self.rankings >= SAME_ORDER_WARNS:
            problem = f"all {self.rankings:,} rankings are in the same order, which is suspect: {cause}"
            warning = f"{self.sample.place}: {problem}"
            if self.rankings >= SAME_ORDER_STOPS and self.source.format is None:
                raise UserError(f"{warning}. If the order is real, say so with --format {self.name}.")
            self.warnings.append(warning)

    def finish(self) -> None:
        if self.table:
            self.table.finish()

    def questions_asked(self, row: Row) -> dict[str, list[Any]]:
        """The answers to each question in the file's first rows, and in this one in case those are unlabelled."""
        asked: dict[str, list[Any]] = {}
        for example in [*self.sample.rows, row]:
            try:
                people = [answers[1] for answers in self.answers(example) if not isinstance(answers, Unusable)]
            except (Malformed, Unusable):
                continue
            for question, answer in (item for answers in people for item in answers.items()):
                asked.setdefault(question, []).append(answer)
        return asked

    def deciding_questions(self, asked: dict[str, list[Any]], place: str) -> tuple[str, list[str]]:
        """The setting that applies (winner, scores or ranks), and its questions."""
        questions = Row(asked, place)
        for setting in ("winner", "scores", "ranks"):
            if named := listed(getattr(self.source, setting)):
                if not any(map(questions.has, named)):
                    raise UserError(f"{place}: no question is named {shown(named)}. The questions are {shown(asked)}.")
                return setting, [questions.column(name) or name for name in named]
        choices = [name for name, given in asked.items() if all(isinstance(answer, str) for answer in given)]
        ratings = sorted(name for name, given in asked.items() if all(isinstance(a, int | float) for a in given))
        winner = (
            [name for name, given in asked.items() if any(map(self.is_decisive, given))]
            or [name for name in choices if plain(name) in names.WINNER or any(map(names_a_side, asked[name]))]
            or (choices if len(asked) == 1 else [])
        )
        if len(winner) == 1 and not ASKS_FOR_THE_LOSER.search(re.sub(r"\wless", "", winner[0].lower())):
            return "winner", winner
        if not winner and len(ratings) > 1 and (marks := names.marks_of(ratings)):
            ratings = [ratings[marks.index(mark)] for mark in names.family_of(marks[0]) if mark in marks]
            return "ranks" if "rank" in plain(ratings[0]) else "scores", ratings
        raise UserError(
            f"{place}: cannot tell which of the questions {shown(asked)} says which reply is better. Name it with "
            f"{flag('winner')}, or name a rating question for each reply with --scores."
        )

    def _open_table(self, row: Row) -> Table:
        asked = self.questions_asked(row)
        setting, self.questions = self.deciding_questions(asked, row.place)
        tasks = self.tasks([*self.sample.rows, row])
        for name in asked:  # a flat export mixes the answers with the task's fields
            tasks.fields.pop(name, None)
        settings: dict[str, Any] = {setting: self.questions, "annotator": self.source.annotator or ANNOTATOR}
        answer = next((a for a in asked.get(self.questions[0], ()) if a is not None), None)
        source = self.table_source(tasks, replace(self.source, **settings), answer)
        tasks.fields |= dict.fromkeys([*self.questions, ANNOTATOR])
        return Table(tasks, source, in_columns=False)
