"""Label Studio's JSON, JSON-MIN and CSV exports, with Pairwise, Choices, Ranker or Rating controls."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data import names
from rlhf.data.columns import PromptColumns, no_column
from rlhf.data.formats.base import Outcome, comparison_from, replies_to
from rlhf.data.formats.label_studio_config import read_labeling_config
from rlhf.data.formats.labeling_tool import Answers, LabelingTool
from rlhf.data.formats.winners import NO_VOTE, names_a_side
from rlhf.data.messages import turn
from rlhf.data.row import (
    Malformed,
    Row,
    Sample,
    Unusable,
    is_blank,
    is_true,
    label,
    plain,
    sequence,
    shown,
    text,
    unpacked,
)
from rlhf.data.source import DataSource, flag, listed
from rlhf.errors import UserError

MAX_CHOICE_LENGTH = 40
RLHF_KEY = "rlhf"  # the hidden field in which `rlhf sample` stores a task's original prompt and its models


class _Side(str):
    """The answer to a Pairwise control."""


@dataclass(frozen=True)
class _Order:
    """The answer to a Ranker: lists of item ids, under the control's name or under its buckets'."""

    lists: dict[str, Any]


class LabelStudio(LabelingTool):
    name = "label-studio"
    settings = LabelingTool.settings | {"labeling_config"}

    def __init__(self, sample: Sample, source: DataSource) -> None:
        self.ours = sample.has(RLHF_KEY, "reply1") or sample.get(f"data.{RLHF_KEY}") is not None
        if self.ours and not source.prompt:
            # As in our own format, a string prompt is raw text unless `chat` is set.
            source = replace(source, prompt=f"{RLHF_KEY}.prompt", chat=bool(source.chat))
        super().__init__(sample, source)
        self.config = read_labeling_config(source.labeling_config) if source.labeling_config else None
        self.named = {
            plain(name) for setting in (source.winner, source.scores, source.ranks) for name in listed(setting)
        }
        self.named |= set(map(plain, self.config.controls if self.config else ()))
        self.choices = self._flat_choices(sample)
        self.ranker: tuple[str, PromptColumns] | None = None

    @staticmethod
    def recognises(sample: Sample) -> bool:
        if isinstance(sample.get("data"), dict):
            return bool(sample.column("annotations", "completions", "predictions") or sample.get(f"data.{RLHF_KEY}"))
        is_flat = sample.has("annotation_id") and sample.column("lead_time", "annotator") is not None
        return (
            is_flat
            or sample.has(RLHF_KEY, "reply1")
            or any(isinstance(_control(value), _Side | _Order) for value in sample.fields.values())
        )

    def task(self, row: Row) -> Row:
        fields = {"id": row.get("id")} | row.fields["data"] if _is_nested(row) else dict(row.fields)
        if self.ours:
            fields[RLHF_KEY] = row.inner(fields.get(RLHF_KEY)).fields
            messages = sequence(fields[RLHF_KEY].get("replies"))
            fields.update(zip(("reply1", "reply2"), messages, strict=False))
            # In our tasks, a blank side is an empty reply rather than a missing one.
            fields |= {side: turn("assistant", "") for side in ("reply1", "reply2") if fields.get(side) == ""}
        return Row(fields, row.place)

    def answers(self, row: Row) -> Iterator[Answers]:
        if not _is_nested(row):
            yield from self._flat_answers(row)
            return
        column = row.column("annotations", "completions")
        for annotation in row.each(column) if column else ():
            if _is_cancelled(annotation):
                yield Unusable("skipped")
                continue
            results = annotation.each("result") if annotation.has("result") else []
            answers = {text(result.get("from_name")): _answer(result.get("value")) for result in results}
            yield _person(annotation.get("completed_by")), {name: a for name, a in answers.items() if a is not None}

    def is_decisive(self, answer: Any) -> bool:
        return isinstance(answer, _Side | _Order)

    def read(self, row: Row, annotator: str | None, answers: dict[str, Any]) -> Iterator[Outcome]:
        if self.ranker is None and self.table is None:
            asked = self.questions_asked(row)
            _, (question, *_) = self.deciding_questions(asked, row.place)
            if any(isinstance(answer, _Order) for answer in asked.get(question, ())):
                tasks = self.tasks([*self.sample.rows, row])
                self.ranker = question, PromptColumns(tasks, self.table_source(tasks, self.source, None))
                if not self.ranker[1].columns:
                    raise no_column(tasks, "prompt")
        if self.ranker is None:
            return super().read(row, annotator, answers)
        return iter([self._ranking(self.task(row), annotator, answers.get(self.ranker[0]))])

    def table_source(self, tasks: Sample, source: DataSource, answer: Any) -> DataSource:
        replies = source.replies
        if self.config and isinstance(answer, _Side):
            replies = self.config.pairs.get(self.questions[0])
            if replies is None:
                raise UserError(
                    f"{source.labeling_config}: has no Pairwise named {self.questions[0]!r}, as the export has."
                )
            if source.replies and list(map(plain, source.replies)) != list(map(plain, replies)):
                raise UserError(f"{source.labeling_config}: shows {shown(replies)}, unlike {flag('replies')}.")
        if self.config:
            others = [key for key in self.config.shown if key not in (replies or _marked(tasks))]
            obvious = [key for key in others if plain(key) in names.PROMPT]
            source = replace(source, prompt=source.prompt or (others if len(others) == 1 else None))
            shown_replies = [key for key in self.config.shown if key not in (listed(source.prompt) or obvious)]
            marked = [key for key in shown_replies if key in _marked(tasks)]
            replies = replies or marked or (shown_replies if source.prompt or obvious else None)
        if self.ours and not source.models and (replies or ["reply1", "reply2"]) == ["reply1", "reply2"]:
            models = [f"{RLHF_KEY}.models.{side}" for side in (0, 1)]
            source = replace(source, models=models if tasks.get(models[1], ...) is not ... else None)
        if not isinstance(answer, _Side):
            return replace(source, replies=replies)
        if len(replies := replies or _marked(tasks)) != 2:
            raise UserError(
                f"{tasks.place}: the export does not say which of {shown(tasks.fields)} was on the left. Give the "
                f"project's XML with {flag('labeling_config')}, or name the two with --replies LEFT RIGHT."
            )
        return replace(source, replies=replies, winner_values=source.winner_values or ["left", "right"])

    def finish(self) -> None:
        super().finish()
        if self.orders == {(True,)}:
            self.check_orders("a Ranker that is submitted untouched stores the order that it was given")

    def _flat_choices(self, sample: Sample) -> set[str]:
        """The columns of a flat export that hold bare choices, which look like any other field."""
        votes = {
            name
            for row in ([] if self.named else sample.rows)
            for name, value in row.fields.items()
            if isinstance(value, str) and len(value) <= MAX_CHOICE_LENGTH and names_a_side(value)
        }
        fields = (*names.REPLY_STEMS, *names.MODEL)
        return {name for name in votes if not names.side_mark(name, fields) and plain(name) not in names.ANNOTATOR}

    def _flat_answers(self, row: Row) -> Iterator[Answers]:
        if _is_cancelled(row):
            yield Unusable("skipped")
            return
        answers = {}
        for name, value in row.fields.items():
            if (answer := _control(value)) is not None:
                answers[name] = answer
            elif (name in self.choices or plain(name) in (self.named or names.WINNER)) and not is_blank(value):
                answers[name] = value
        yield _person(row.get("annotator")), answers

    def _ranking(self, task: Row, annotator: str | None, order: Any) -> Outcome:
        assert self.ranker
        question, prompts = self.ranker
        if not isinstance(order, _Order) or not order.lists:
            return Unusable(NO_VOTE)
        if len(order.lists) > 1 or (self.config and question in self.config.with_buckets):
            return Unusable("sorted into buckets, not ranked")
        ranks = {label(id_): rank for rank, id_ in enumerate(sequence(*order.lists.values()))}
        items = _ranked_items(task, set(ranks), listed(self.source.replies))
        if question not in order.lists and len(ranks) < len(items):
            return Unusable("sorted into buckets, not ranked")
        values = [ranks.get(label(item.get("id"))) for item in items]
        self.note_order((values == list(range(len(items))),))
        prompt = prompts.read(task)
        texts = [item.get(item.column("body", "text", "html", "title")) for item in items]
        replies = replies_to(prompt, texts, [item.get("model") for item in items])
        task_id = label(task.get("id"))
        return comparison_from(prompt, replies, values, highest_wins=False, annotator=annotator, id=task_id)


def _is_nested(row: Row) -> bool:
    return isinstance(row.fields.get("data"), dict)


def _is_cancelled(annotation: Row) -> bool:
    return any(is_true(annotation.fields.get(name)) for name in ("was_cancelled", "skipped"))


def _person(value: Any) -> str | None:
    return label(value.get("email") or value.get("id") if isinstance(value, dict) else value)


def _marked(tasks: Sample) -> list[str]:
    """The numbered or lettered fields, which can be assumed to have been shown in that order."""
    sets = names.marked_sets(tasks.fields, names.WORDED_STEMS) or names.marked_sets(
        [name for name in tasks.fields if not names.side_mark(name, names.MODEL + names.SCORE)], (r"[a-z]*?",)
    )
    return list(sets[0].values()) if len(sets) == 1 else []


def _answer(value: Any) -> Any:
    """A control's value, as a table's cell would hold it."""
    if not isinstance(value, dict):
        return None
    if "selected" in value:
        return _Side(text(value["selected"]))
    if isinstance(value.get("ranker"), dict):
        return _Order(value["ranker"])
    if choices := sequence(value.get("choices")):
        return " & ".join(map(text, choices))
    return value.get("rating", value.get("number"))


def _control(cell: Any) -> Any:
    """The answer in a flat export's cell, or None if the cell does not have the shape of a control's value."""
    if isinstance(cell, str) and not cell.startswith(("[{", "[ {", '{"', "{'")):
        return None
    value = unpacked(cell)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    is_control = (
        isinstance(value, dict) and len(value) == 1 and value.keys() & {"selected", "ranker", "rating", "number"}
    )
    return _answer(value) if is_control else None


def _ranked_items(task: Row, ids: set[str | None], named: list[str]) -> list[Row]:
    for name in named or task.fields:
        value = unpacked(task.get(name))
        if isinstance(value, list) and value and all(isinstance(item, dict) and "id" in item for item in value):
            items = [task.inner(item) for item in value]
            if ids <= (known := {label(item.get("id")) for item in items}) and len(known) == len(items):
                return items
    raise Malformed(f"no list in the task has one item for each of the ranked ids {shown(ids)}")
