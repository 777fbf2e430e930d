"""Our own format: a prompt, replies and ranks. A string prompt is raw text, unless `chat` is set."""

from collections.abc import Iterator
from typing import Any

from rlhf.data.formats.base import Format, Outcome, PromptReader, ranks_from, replies_to, weight_and_margin
from rlhf.data.formats.winners import NO_VOTE
from rlhf.data.messages import as_prompt
from rlhf.data.records import Candidates, Comparison
from rlhf.data.row import Malformed, Row, Sample, Unusable, label, number, sequence, short_repr
from rlhf.data.source import DataSource
from rlhf.errors import UserError


class Record(Format):
    name = "rlhf"
    aliases = ("record", "comparisons")
    ranked = False
    unranked: str | None = None

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has("prompt") and isinstance(sample.get("replies"), list)

    def votes(self, row: Row) -> Iterator[Outcome]:
        record = candidates(row, self.source)
        if not (values := sequence(row.get("ranks"))):
            self.unranked = self.unranked or row.place
            raise Unusable(NO_VOTE)
        self.ranked = True
        ranks = [rank for rank in map(number, values) if rank is not None and rank >= 1]
        if not len(ranks) == len(values) == len(record.replies):
            raise Malformed(f"ranks is {short_repr(values)}; it needs a number from 1 (best) for each of the replies")
        get = row.fields.get
        details = label(get("annotator")), label(get("id")), *weight_and_margin(row), get("meta")
        yield Comparison(record.prompt, record.replies, ranks_from(ranks), *details)

    @classmethod
    def prompt_reader(cls, sample: Sample, rows: Iterator[Row], source: DataSource) -> PromptReader:
        return rows, lambda row: [candidates(row, source).prompt]

    def finish(self) -> None:
        if self.unranked and not self.ranked:
            raise UserError(f"{self.unranked}: these replies have no ranks. Judge them with `rlhf label`.")


def stored_reply(answer: Any, fields: dict[str, Any]) -> Any:
    """The reply as plain text, or as a message if it has reasoning, tool calls or a `cut_off` mark."""
    more = {name: fields[name] for name in ("reasoning", "tool_calls", "cut_off") if fields.get(name)}
    return {"role": "assistant", "content": answer, **more} if more else answer


def candidates(row: Row, source: DataSource) -> Candidates:
    prompt = as_prompt(row.need("prompt"), chat=bool(source.chat))
    items = [item if isinstance(item, dict) else {"text": item} for item in sequence(row.need("replies"))]
    texts = [stored_reply(Row(item, row.place).need("text"), item) for item in items]
    return Candidates(prompt, replies_to(prompt, texts, [item.get("model") for item in items]))
