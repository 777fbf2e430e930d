"""Prodigy's choice interface. Options are shuffled, so the accepted ones are matched by id."""

from collections.abc import Iterator

from rlhf.data.columns import PromptColumns
from rlhf.data.formats.base import Format, Outcome, comparison_from, replies_to
from rlhf.data.formats.winners import NO_VOTE, is_tie
from rlhf.data.row import Malformed, Row, Sample, Unusable, label, sequence, shown
from rlhf.data.source import DataSource


class Prodigy(Format):
    name = "prodigy"
    settings = frozenset({"prompt", "system"})

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.prompt = PromptColumns.required(sample, source, ["input.text"] if sample.get("input.text") else None)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("options", "accept")

    def votes(self, row: Row) -> Iterator[Outcome]:
        if row.get("answer") != "accept":
            raise Unusable("not accepted")
        if not (accepted := {label(id_) for id_ in sequence(row.get("accept"))}):
            raise Unusable(NO_VOTE)
        listed = row.each("options")
        options = {label(option.need("id")): option for option in listed}
        if not accepted <= options.keys() or len(options) < len(listed):
            raise Malformed(
                f"accept is {shown(accepted)}, but the options' ids are {shown(o.get('id') for o in listed)}"
            )
        options = {id_: option for id_, option in options.items() if not is_tie(id_)}  # a "tie" button is no reply
        prompt = self.prompt.read(row)
        replies = replies_to(prompt, [option.need("text") for option in options.values()])
        annotator = label(row.get("_annotator_id") or row.get("_session_id"))
        scores = [id_ in accepted for id_ in options]
        yield comparison_from(prompt, replies, scores, highest_wins=True, annotator=annotator)
