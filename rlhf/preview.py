"""A recipe's rows as each stage will read them. No weights are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from rlhf.data import read as readers
from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.parsing import decode_after
from rlhf.data.records import Comparison, Demonstration, replies_of
from rlhf.data.scoring import check_scorable, stored_scoring_sequences
from rlhf.data.tally import Tally
from rlhf.models.folders import resolve
from rlhf.models.tokenizers import encoder_for
from rlhf.recipe.sections import Recipe, Section
from rlhf.stages import STAGES

ROWS_READ = 200

type Spans = list[tuple[str, bool]]  # text, and whether it gets loss


@dataclass(frozen=True)
class ShownRow:
    sequences: list[tuple[str, Spans]]  # each with a title
    remarks: list[str]


def preview(recipe: Recipe, stage: str, count: int) -> tuple[list[ShownRow], Tally]:
    """Some of the stage's first rows: one of each kind of conversation, and then the others in order."""
    section, tally = recipe.stages[stage], Tally()
    generates = section.kind != "reward"
    # SFT's model has the recipe's tokenizer, with the same settings written into its template.
    encoder = encoder_for(resolve(section.model or recipe.model), section.config, generates=generates)
    earlier = [recipe.stages[name].data for name in ("sft", "reward") if name in recipe.stages]
    check = encoder.template.check if generates else lambda conversation: check_scorable(encoder, conversation)
    read = getattr(readers, STAGES[section.kind].reader)
    rows = list(islice(read(section.data or earlier[0], tally, chat=section.config.chat, check=check), ROWS_READ))
    firsts = {_kind_of(row): at for at, row in reversed(list(enumerate(rows)))}
    chosen = list(dict.fromkeys([*sorted(firsts.values()), *range(len(rows))]))[:count]
    return [_shown(encoder, section, rows[at]) for at in chosen], tally


def _kind_of(row: Any) -> tuple:
    messages = [] if isinstance(row.prompt, str) else row.prompt
    fields = {key for message in messages for key in message} | {key for r in replies_of(row) for key in r.fields}
    return frozenset(message["role"] for message in messages), frozenset(fields)


def _shown(encoder: Encoder, section: Section, row: Any) -> ShownRow:
    scores = section.kind == "reward"
    if isinstance(row, Demonstration):
        sequences, shortened = encoder.demonstration(row)
        titles = [f"sequence {n} of {len(sequences)}" * (len(sequences) > 1) for n in range(1, len(sequences) + 1)]
    elif isinstance(row, Comparison):
        sequences, shortened = (stored_scoring_sequences if scores else Encoder.alternatives)(
            encoder, row.prompt, row.replies
        )
        titles = [f"rank {rank}" for rank in row.ranks]
    else:
        ids, shortened = encoder.fit_prompt(row.prompt, section.config.reply_limit)
        sequences, titles = [TokenSequence.of_completion(ids, [])] if ids else [], [""]
    remarks = ["shortened to fit max_length"] * shortened if sequences else ["dropped: it does not fit max_length"]
    remarks += [] if scores else encoder.remarks(row.prompt, replies_of(row))
    spans = [list(_spans(encoder, sequence, scores)) for sequence in sequences]
    return ShownRow(list(zip(titles, spans, strict=False)), remarks)


def _spans(encoder: Encoder, sequence: TokenSequence, scores: bool) -> Iterator[tuple[str, bool]]:
    """A policy's loss is on the token after each output position, and a reward model's at that position."""
    ids, marked = sequence.ids.tolist(), set((sequence.output_positions + (not scores)).tolist())
    for has_loss, group in groupby(range(len(ids)), marked.__contains__):
        places = list(group)
        yield decode_after(encoder.tokenizer, ids[: places[0]], ids[places[0] : places[-1] + 1]), has_loss
