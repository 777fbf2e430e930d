"""Argilla 2: `to_json`, and the flat layout of `to_datasets`. Suggestions are not votes."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from rlhf.data.formats.base import Outcome
from rlhf.data.formats.labeling_tool import Answers, LabelingTool
from rlhf.data.formats.table import Ranking
from rlhf.data.formats.winners import names_a_side
from rlhf.data.row import Malformed, Row, Sample, Unusable, label, sequence, text
from rlhf.data.source import DataSource

FLAT = ".responses"
NOT_COMPLETED = "not completed"


class _BareRanking(Ranking):
    """A list of options with no ranks, as the SDK writes it."""


class Argilla(LabelingTool):
    name = "argilla"

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.response_counts: Counter[int] = Counter()  # completed records with no statuses, by number of responses

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return isinstance(sample.get("fields"), dict) or any(name.endswith(FLAT) for name in map(str, sample.fields))

    def task(self, row: Row) -> Row:
        if isinstance(row.get("fields"), dict):
            metadata = row.get("metadata")
            fields = (metadata if isinstance(metadata, dict) else {}) | {"id": row.get("id")} | row.get("fields")
            return Row(fields, row.place)
        return Row({name: value for name, value in row.fields.items() if "." not in name}, row.place)

    def answers(self, row: Row) -> Iterator[Answers]:
        people: dict[tuple[str | int, str], dict[str, Any]] = {}
        # `to_json` has a status only for the record, which is pending until enough responses are submitted.
        unstated = NOT_COMPLETED if row.get("status") == "pending" else "submitted"
        for question, position, value, user, status in _responses(row):
            answers = people.setdefault((label(user) or position, text(status) or unstated), {})
            if value is not None:
                answers[question] = _answer(value)
        for (user, status), answers in people.items():
            if status == "submitted":
                yield user if isinstance(user, str) else None, answers
            else:
                yield Unusable(status if status in ("draft", "discarded", NOT_COMPLETED) else "not submitted")

    def votes(self, row: Row) -> Iterator[Outcome]:
        if row.get("status") == "completed" and not any(status for *_, status in _responses(row)):
            self.response_counts[len(list(self.answers(row)))] += 1
        return super().votes(row)

    def is_decisive(self, answer: Any) -> bool:
        # A multi-label question also has a bare list as its answer.
        if isinstance(answer, _BareRanking):
            fields = self.tasks(self.sample.rows[:1])
            return all(names_a_side(option) or fields.has(option) for option in answer.options)
        return super().is_decisive(answer)

    def read(self, row: Row, annotator: str | None, answers: dict[str, Any]) -> Iterator[Outcome]:
        yield from super().read(row, annotator, answers)
        if isinstance(answer := answers.get(self.questions[0]), _BareRanking):
            self.note_order(tuple(answer.options))

    def finish(self) -> None:
        super().finish()
        self.check_orders("the SDK can drop the ranks without sorting by them; export from the server instead")
        # Every completed record has the required number of submitted responses, so only extra ones may be drafts.
        if doubtful := self.response_counts.total() - self.response_counts[min(self.response_counts, default=0)]:
            self.warnings.append(
                f"{self.sample.place}: some completed records have more responses than others ({doubtful:,} do), and "
                "this export does not say which are drafts; `to_datasets` does"
            )


def _responses(row: Row) -> Iterator[tuple[str, int, Any, Any, Any]]:
    """Yield each response's question, index, value, user and status."""
    if isinstance(row.get("fields"), dict):
        responses = row.inner(row.get("responses") or {})
        for question in responses.fields:
            for n, response in enumerate(responses.each(question)):
                yield question, n, response.need("value"), response.get("user_id"), response.get("status")
        return
    for column in row.fields:
        if column.endswith(FLAT):
            values, users, statuses = (sequence(row.fields.get(column + end)) for end in ("", ".users", ".status"))
            if any(len(parallel) not in (0, len(values)) for parallel in (users, statuses)):
                raise Malformed(f"{column} and its users or statuses differ in length")
            for n, response_parts in enumerate(zip_longest(values, users, statuses)):
                yield column.removesuffix(FLAT), n, *response_parts


def _answer(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"value", "rank"}:  # Arrow stores a list of objects as columns
        options, ranks = sequence(value["value"]), sequence(value["rank"])
        value = [{"value": option, "rank": rank} for option, rank in zip_longest(options, ranks)]
    if not isinstance(value, list):
        return value
    if value and all(isinstance(item, dict) and "value" in item for item in value):
        return Ranking([text(item["value"]) for item in value], [item.get("rank") for item in value])
    if len(value) > 1 and all(isinstance(item, str) for item in value):
        return _BareRanking(value, list(range(len(value))))
    return value
