"""OpenAI's summarize-from-feedback: `choice` is the index of the better summary."""

from collections.abc import Iterator

from rlhf.data.formats.base import Format, Outcome, ranks_from_code, replies_to
from rlhf.data.messages import as_prompt
from rlhf.data.records import Comparison
from rlhf.data.row import Row, Sample, Unusable, label, text


class Summarize(Format):
    name = "summarize"
    aliases = ("summarize-from-feedback",)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("info", "summaries", "choice")

    def votes(self, row: Row) -> Iterator[Outcome]:
        info, summaries = row.inner(row.need("info")), row.each("summaries")
        if not (body := text(info.get("post") or info.get("article")).strip()):
            raise Unusable("empty prompt")
        prompt = as_prompt(f"{text(info.get('title'))}\n\n{body}\n\nTL;DR:".lstrip(), self.source.is_chat)
        replies = replies_to(prompt, [s.need("text") for s in summaries], [s.get("policy") for s in summaries])
        sides = range(len(replies))
        meanings = {best: tuple(1 + (side != best) for side in sides) for best in sides[:2]}
        ranks = ranks_from_code(row, "choice", meanings)
        yield Comparison(prompt, replies, ranks, label(row.get("worker")), label(info.get("id")))
