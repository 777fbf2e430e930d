"""Stanford Human Preferences: `labels` is 1 where A won."""

from collections.abc import Iterator

from rlhf.data.formats.base import FIRST, SECOND, Format, Outcome, cell_replies, ranks_from_code
from rlhf.data.messages import as_prompt
from rlhf.data.records import Comparison
from rlhf.data.row import Row, Sample, label

REPLIES = ("human_ref_A", "human_ref_B")


class Shp(Format):
    name = "shp"

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("history", *REPLIES, "labels")

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt = as_prompt(row.need("history"), self.source.is_chat)
        ranks = ranks_from_code(row, "labels", {1: FIRST, 0: SECOND})
        replies = cell_replies(prompt, [row.need(side) for side in REPLIES])
        yield Comparison(prompt, replies, ranks, id=label(row.get("post_id")))
