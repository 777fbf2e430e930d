"""One reply per row, with a score or a rank. Rows with the same prompt and annotator form one comparison."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from rlhf.data import names
from rlhf.data.columns import (
    PromptColumns,
    annotator_column,
    named_columns,
    no_column,
    only_column,
    optional_column,
    reply_column,
)
from rlhf.data.formats.base import Format, Outcome, cell_replies, comparison_from
from rlhf.data.formats.table import Table
from rlhf.data.formats.winners import NO_VOTE
from rlhf.data.io.grouping import Groups
from rlhf.data.messages import check_prompt
from rlhf.data.records import Prompt, Reply
from rlhf.data.row import ErrorValue, Malformed, Row, Sample, Unusable, label, number
from rlhf.data.source import DataSource, flag, listed
from rlhf.errors import UserError


class _Judgement(Row):
    """The rows of one group, already read."""


class Long(Format):
    name = "long"
    aliases = ("rows",)
    generality = 4
    settings = frozenset({"prompt", "system", "reply", "replies", "scores", "ranks", "models", "annotator", "group"})
    prompt_reader = Table.prompt_reader

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.prompt = PromptColumns(sample, source)
        reply = reply_column(sample, replace(source, reply=source.reply or next(iter(listed(source.replies)), None)))
        if not self.prompt.columns or reply is None:
            raise no_column(sample, "prompt" if reply else "reply")
        scores, ranks = named_columns(sample, source, "scores"), named_columns(sample, source, "ranks")
        if not scores and not ranks and (column := only_column(sample, names.SCORE + names.RANK, "scores")):
            (ranks if column == sample.column(*names.RANK) else scores).append(column)
        if len(scores + ranks) != 1:
            raise UserError(f"{sample.place}: with one reply a row, name one column with {flag('scores')} or --ranks.")
        self.reply, self.value, self.highest_wins = reply, (scores + ranks)[0], bool(scores)
        self.model = optional_column(sample, source, "models", names.MODEL)
        self.group = optional_column(sample, source, "group", names.GROUP)
        self.annotator = annotator_column(sample, source)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return bool(sample.column(*names.REPLY) and sample.column(*names.SCORE, *names.RANK))

    def gather(self, rows: Iterator[Row]) -> Iterator[Row]:
        with closing(Groups()) as groups:
            for row in rows:
                try:
                    key, reply, value = self._read(row)
                except (Malformed, Unusable):
                    yield row  # `votes` raises the same error, which is then reported with this row's line
                else:
                    groups.add(key, (key, reply, value, row.place))
            for members in groups:
                yield _Judgement({"members": members}, members[0][-1])

    def votes(self, row: Row) -> Iterator[Outcome]:
        if not isinstance(row, _Judgement):
            self._read(row)
        keys, replies, values, _ = zip(*row.fields["members"], strict=True)
        prompt, annotator, group = keys[0]
        yield comparison_from(prompt, replies, values, highest_wins=self.highest_wins, annotator=annotator, id=group)

    def _read(self, row: Row) -> tuple[tuple[Prompt, str | None, str | None], Reply, Any]:
        check_prompt(prompt := self.prompt.read(row))
        (reply,) = cell_replies(prompt, [row.need(self.reply)], [row.get(self.model)])
        if isinstance(group := row.get(self.group), ErrorValue):
            raise Unusable(group.reason)
        if (value := number(row.get(self.value))) is None:
            raise Unusable(NO_VOTE)
        return (prompt, label(row.get(self.annotator)), label(group)), reply, value
