"""HelpSteer2 and HelpSteer3: a preference from -3 to 3, where negative means the first reply."""

import re
from collections.abc import Iterator

from rlhf.data import names
from rlhf.data.formats.base import FIRST, SECOND, TIE, Format, Outcome, cell_replies, ranks_from_code
from rlhf.data.messages import as_prompt, conversation, turn
from rlhf.data.records import Comparison, Prompt
from rlhf.data.row import Row, Sample, number, text

STRENGTH = ("preference_strength", "overall_preference")
MEANINGS = {-3: FIRST, -2: FIRST, -1: FIRST, 0: TIE, 1: SECOND, 2: SECOND, 3: SECOND}
SPEAKER = re.compile(r"<extra_id_1>(User|Assistant)\n")


class HelpSteer(Format):
    name = "helpsteer"
    aliases = ("helpsteer2", "helpsteer3")

    @staticmethod
    def recognises(sample: Sample) -> bool:
        # A table with a winner column is not HelpSteer, even if it also has an unsigned strength.
        has_winner = sample.column(*names.WINNER) is not None
        return sample.has("response1", "response2") and sample.column(*STRENGTH) is not None and not has_winner

    def votes(self, row: Row) -> Iterator[Outcome]:
        column = row.column(*STRENGTH) or STRENGTH[0]
        ranks, prompt = ranks_from_code(row, column, MEANINGS), self._prompt(row)
        replies = cell_replies(prompt, [row.need("response1"), row.need("response2")])
        yield Comparison(prompt, replies, ranks, meta={"strength": int(abs(number(row.get(column)) or 0))})

    def _prompt(self, row: Row) -> Prompt:
        if not row.has("prompt"):
            return conversation(row.need("context"))
        first, *later = SPEAKER.split(text(row.need("prompt")))
        if not later:
            return as_prompt(first, self.source.is_chat)
        return [
            turn("user", first),
            *(turn(role.lower(), content) for role, content in zip(later[::2], later[1::2], strict=True)),
        ]
