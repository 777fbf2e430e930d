"""Read battle logs, in which each row has two model names and a winner, but no replies."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from rlhf.data import names
from rlhf.data.columns import named_columns, no_column, only_column
from rlhf.data.formats.base import weight_and_margin
from rlhf.data.formats.winners import WinnerParser
from rlhf.data.records import Reply
from rlhf.data.row import Malformed, Row, Sample, Unusable, is_blank, label, plain, short_repr, shown, text
from rlhf.data.source import DataSource
from rlhf.data.splits import PrefixKeys, prefix_keys
from rlhf.errors import UserError
from rlhf.ratings.votes import LOSS, SAME_MODEL, TIE, WIN, Vote

MAX_NAME_LENGTH = 200
NAME_STEMS = (*names.MODEL, "system", "player")
WINNER = (*names.WINNER, "result", "outcome")
# In order of preference. Ids come last because Chatbot Arena gives a question a new id each time it is asked.
PROMPT = (*names.PROMPT, "conversation_a", "prompt_id", "question_id")


def is_battle_log(sample: Sample, source: DataSource) -> bool:
    """Whether the rows name two models and have no reply columns. Files with replies go to `read_comparisons`."""
    if source.format or source.replies or source.scores or source.ranks or source.labeling_config:
        return False
    models = {column for pair in _name_columns(sample, source) for column in pair}
    replies = names.marked_sets(sample.fields.keys() - models, names.WORDED_STEMS)
    return bool(models) and not replies and not sample.has("chosen", "rejected")


class BattleLog:
    """Reads one battle log. It uses `WinnerParser`, so `rlhf rate` and `rlhf import` interpret votes alike."""

    def __init__(self, sample: Sample, source: DataSource) -> None:
        self.winner = named_columns(sample, source, "winner") or [_winner_column(sample)]
        self.models = self._choose(_name_columns(sample, source), sample)
        self.winners = WinnerParser(self.models, source, list(sample.fields))
        self.prompt = named_columns(sample, source, "prompt") or list(filter(None, [sample.column(*PROMPT)]))
        self.weight = sample.column("weight")

    def votes(self, row: Row) -> Iterator[Vote | Unusable]:
        """One item for each winner column."""
        first, second = [_name(row, column) for column in self.models]
        asked = [_questions(row.get(column)) for column in self.prompt]
        prompt = _keys(tuple("\n".join(turns) for turns in zip_longest(*asked, fillvalue="")))
        weight = weight_and_margin(Row({"weight": row.get(self.weight)}, row.place))[0] if self.weight else 1.0
        for column in self.winner:
            try:
                if column in self.models:  # a winner and a loser column
                    side = self.models.index(column)
                else:
                    side = self.winners.side(row.get(column), row.place, (_stub(first), _stub(second)))
            except Unusable as reason:
                yield reason
            else:
                score = WIN if side == 0 else LOSS if side == 1 else TIE
                yield Unusable(SAME_MODEL) if first == second else Vote(first, second, score, prompt, weight)

    def finish(self) -> None:
        self.winners.finish()

    def _choose(self, pairs: list[list[str]], sample: Sample) -> list[str]:
        """Pick the pair of columns that the winner values refer to, if a log has both model ids and model names."""

        def is_meant(pair: list[str], row: Row) -> bool:
            handles = [*pair, *(names.marks_of(pair) or []), *(str(row.get(column)) for column in pair)]
            return plain(str(row.get(self.winner[0]))) in [plain(h) for h in handles if not h.isdecimal()]

        meant = pairs if len(pairs) == 1 else [p for p in pairs if any(is_meant(p, row) for row in sample.rows)]
        if len(meant) != 1:
            choices = ", or in ".join(" and ".join(map(short_repr, pair)) for pair in pairs)
            raise UserError(f"{sample.place}: the names could be in {choices}. Choose with --models FIRST SECOND.")
        return meant[0]


def _name_columns(sample: Sample, source: DataSource) -> list[list[str]]:
    """Every pair of columns that might hold the two model names."""
    if named := named_columns(sample, source, "models"):
        return [named] if len(named) == 2 else []
    sets = [by_mark for by_mark in names.marked_sets(sample.fields, NAME_STEMS) if len(by_mark) == 2]
    pairs = [list(by_mark.values()) for by_mark in sets]
    for first, second in (("left", "right"), ("winner", "loser")):
        columns = [sample.column(first) or "", sample.column(second) or ""]
        if all(columns) and not any(first in by_mark for by_mark in sets) and not (pairs and first == "winner"):
            pairs.append(columns)
    return pairs


def _winner_column(sample: Sample) -> str:
    if (column := sample.column("winner") or only_column(sample, WINNER, "winner")) is None:
        raise no_column(sample, "winner")
    return column


def _name(row: Row, column: str) -> str:
    name = label(row.need(column)) or ""
    if not name or len(name) > MAX_NAME_LENGTH or "\n" in name:
        choices = shown(row.fields)
        raise Malformed(f"{column!r} is {short_repr(name)}, not a model's name; --models chooses among {choices}")
    return name


@lru_cache(maxsize=1024)
def _stub(model: str) -> Reply:
    return Reply("", model)  # `WinnerParser` matches votes to the replies' model names


def _questions(value: Any) -> list[str]:
    if not isinstance(value, list):
        return ["" if is_blank(value) else str(value)]
    return [
        str(turn) for turn in value if not isinstance(turn, dict) or turn.get("role") not in ("system", "assistant")
    ]


@lru_cache(maxsize=4096)
def _keys(questions: tuple[str, ...]) -> PrefixKeys | None:
    if not "".join(questions).strip():
        return None
    return prefix_keys([{"role": "user", "content": text(question)} for question in questions])
