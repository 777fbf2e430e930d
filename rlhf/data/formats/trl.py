"""TRL's `chosen` and `rejected`, as strings or messages, with the prompt beside them or inside both.

ShareGPT's and LLaMA-Factory's pairs are the same layout under other names.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from rlhf.data.columns import PromptColumns, annotator_column
from rlhf.data.formats.base import FIRST, Format, Outcome, cell_replies, weight_and_margin
from rlhf.data.messages import conversation, join_turns, split_replies
from rlhf.data.records import Comparison, Prompt
from rlhf.data.row import Malformed, Row, Sample, Unusable, label, plain, text
from rlhf.data.source import DataSource, flag

SIDES = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)


class Trl(Format):
    name = "trl"
    aliases = ("pairs", "sharegpt", "llama-factory")
    generality = 1
    settings = frozenset({"prompt", "system", "annotator"})

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        self.sides = next((sides for sides in SIDES if sample.has(*sides)), SIDES[0])
        self.prompt = PromptColumns(sample, source)
        self.winner = sample.column("winner")
        self.annotator = annotator_column(sample, source)

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return any(sample.has(*sides) for sides in SIDES)

    def votes(self, row: Row) -> Iterator[Outcome]:
        if self.winner and plain(str(row.get(self.winner))) == plain(self.sides[1]):
            raise Malformed(f"the rejected reply is the winner; name the columns with {flag('replies')} and --winner")
        prompt, texts = self._split(row, [row.need(side) for side in self.sides])
        get = row.fields.get
        replies = cell_replies(prompt, texts, (get("chosen_model"), get("rejected_model")))
        yield Comparison(
            prompt, replies, FIRST, label(row.get(self.annotator)), label(get("id")), *weight_and_margin(row)
        )

    def _split(self, row: Row, sides: list[Any]) -> tuple[Prompt, list[Any]]:
        if not all(isinstance(side, list | dict) for side in sides):
            return (self.prompt.read(row), sides) if self.prompt.columns else _split_implicit_prompt(*map(text, sides))
        prompt = self.prompt.read(row) if self.prompt.columns else []
        return split_replies([join_turns(prompt, conversation(side)) for side in sides])


def _split_implicit_prompt(chosen: str, rejected: str) -> tuple[str, list[str]]:
    """Split two texts into an implicit raw-text prompt, which is their common leading words, and two completions."""
    if chosen == rejected:
        raise Unusable("identical replies")
    shared = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False)))
    if any(side[len(shared) : len(shared) + 1].strip() for side in (chosen, rejected)):
        last_word = re.match(r"\S*\s+", shared[::-1])
        shared = shared[: -last_word.end()] if last_word else shared * (not shared.isascii())
    if not shared.strip():
        raise Malformed(f"chosen and rejected start with no common prompt; name its column with {flag('prompt')}")
    return shared, [chosen[len(shared) :], rejected[len(shared) :]]
