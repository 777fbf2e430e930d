"""WebGPT's comparisons: two answers, of which the higher score wins."""

from collections.abc import Iterator

from rlhf.data.formats.base import Format, Outcome, cell_replies, comparison_from
from rlhf.data.messages import as_prompt
from rlhf.data.row import Row, Sample, label, unpacked

REPLIES = ("answer_0", "answer_1")
SCORES = ("score_0", "score_1")


class WebGpt(Format):
    name = "webgpt"

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has(*REPLIES, *SCORES) and isinstance(unpacked(sample.get("question")), dict)

    def votes(self, row: Row) -> Iterator[Outcome]:
        question = row.inner(row.need("question"))
        prompt = as_prompt(question.need("full_text"), self.source.is_chat)
        replies = cell_replies(prompt, [row.need(side) for side in REPLIES])
        scores = [row.need(score) for score in SCORES]
        yield comparison_from(prompt, replies, scores, highest_wins=True, id=label(question.get("id")))
