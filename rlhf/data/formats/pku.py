"""PKU-SafeRLHF: the index of the better reply and of the safer one. They can disagree, so the user picks."""

from collections.abc import Iterator

from rlhf.data.formats.base import FIRST, SECOND, Format, Outcome, cell_replies, ranks_from_code
from rlhf.data.formats.table import Table
from rlhf.data.messages import as_prompt
from rlhf.data.records import Comparison
from rlhf.data.row import Row, Sample, plain
from rlhf.data.source import DataSource, flag, listed
from rlhf.errors import UserError

REPLIES = ("response_0", "response_1")
LABELS = ("better_response_id", "safer_response_id")


class Pku(Format):
    name = "pku"
    aliases = ("pku-saferlhf", "saferlhf")
    settings = frozenset({"winner"})
    prompt_reader = Table.prompt_reader

    def __init__(self, sample: Sample, source: DataSource) -> None:
        super().__init__(sample, source)
        named = [plain(name).removesuffix("responseid") + "responseid" for name in listed(source.winner)]
        labels = [name for name in LABELS if (plain(name) in named if named else sample.has(name))]
        if len(labels) != 1:
            raise UserError(
                f"{sample.place}: the more helpful reply and the safer one can differ. "
                f"Choose {' or '.join(LABELS)} with {flag('winner')}."
            )
        self.label = labels[0]

    @staticmethod
    def recognises(sample: Sample) -> bool:
        return sample.has(*REPLIES) and sample.column(*LABELS) is not None

    def votes(self, row: Row) -> Iterator[Outcome]:
        prompt = as_prompt(row.need("prompt"), self.source.is_chat)
        ranks = ranks_from_code(row, self.label, {0: FIRST, 1: SECOND})
        yield Comparison(prompt, cell_replies(prompt, [row.need(side) for side in REPLIES]), ranks)
