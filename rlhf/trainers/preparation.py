"""From a stage's data to encoded splits. Large data is encoded once, and then mapped from a cache."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers

from rlhf.data.encoding import Encoder, TokenSequence
from rlhf.data.io.arrow import CachedRow, CachedRows, write_cached_rows
from rlhf.data.io.cache import cached, file_digest, large_files
from rlhf.data.read import Data
from rlhf.data.records import Message
from rlhf.data.reward_columns import NO_COLUMNS, RewardColumns
from rlhf.data.splits import Keys, Seen, Splits, past_common_openings, split_rows
from rlhf.data.tally import Tally
from rlhf.data.write import to_json
from rlhf.errors import UserError
from rlhf.jsonvalues import digest

LARGE_BYTES, LARGE_ROWS = 4 << 20, 10_000
SPLITS = ("train", "validation", "test")
ENCODING_SETTINGS = ("chat", "split", "max_new_tokens")  # beside those that the encoder holds


class Encodes[Item](ABC):
    """What a trainer says about its rows."""

    name: ClassVar[str]
    config: Any
    encoder: Encoder
    read: Callable[..., Iterator[Any]]

    @staticmethod
    @abstractmethod
    def keys(row: Any, /) -> Keys:
        """The `prefix_keys` of a row that `read` gives."""

    def check(self, conversation: list[Message]) -> None:
        self.encoder.template.check(conversation)

    @abstractmethod
    def encode(self, rows: Sequence[Any], tally: Tally) -> Iterator[Item]:
        """Rows as the algorithm takes them, counting those that are dropped or shortened."""

    @staticmethod
    @abstractmethod
    def shelved(item: Item, /) -> CachedRow:
        """An item as the cache stores it."""

    @staticmethod
    @abstractmethod
    def unshelved(sequences: list[TokenSequence], rest: Any, /) -> Item:
        """The inverse of `shelved`."""


@dataclass(frozen=True)
class Prepared[Item]:
    splits: Splits[Item]
    trained_on: np.ndarray  # prefix keys
    digest: str  # of the rows' roles and text
    fields: str  # of the rows as they were read
    columns: str | None  # of the columns that rewards want
    judged_on: list[int]  # the prefix keys of eval_data
    chat: bool
    reply_limit: int  # a max_new_tokens that suits replies like these
    summary: dict[str, Any]
    account: str  # the same in words


class Keyed(NamedTuple):
    row: Any
    keys: Keys
    conversation: int


class Preparation[Item]:
    """`judged` are the keys of prompts that other stages are judged on, and `seen` is what earlier ones trained on.

    With `by_first_turn`, as in a stage of settings format 2, common openings are not looked past.
    """

    def __init__(
        self,
        trainer: Encodes[Item],
        data: Data,
        eval_data: Data | None,
        judged: Collection[int],
        wanted: RewardColumns = NO_COLUMNS,
        seen: Seen | None = None,
        by_first_turn: bool = False,
    ) -> None:
        self.wanted, self.seen, self.by_first_turn = wanted, seen or Seen(), by_first_turn
        self.trainer, self.data, self.eval_data, self.judged = trainer, data, eval_data, judged
        self.tally, self.eval_tally = Tally(), Tally()

    def result(self) -> Prepared[Item]:
        """Files are known by their bytes, so a cached one is not even parsed. Other data is known by its rows."""
        files = large_files([self.data] if self.eval_data is None else [self.data, self.eval_data], LARGE_BYTES)
        if not files and len(self._rows.train) < LARGE_ROWS:
            return self._in_memory()
        known_by = files or [self._fields, self._columns, str(self.tally), str(self.eval_tally)]
        around = [sorted(self.judged), sorted(self.seen.prefixes), sorted(self.seen.openings), self.by_first_turn]
        if not (folder := cached(digest([known_by, around, asdict(self.wanted), *self._method()]), self._write)):
            options = self.judged, self.wanted, self.seen, self.by_first_turn
            return Preparation(self.trainer, self.data, self.eval_data, *options)._in_memory()  # with fresh tallies
        facts = json.loads((folder / "facts.json").read_bytes())
        return Prepared(self._shelves(folder), np.load(folder / "trained_on.npy"), **facts)

    def _in_memory(self) -> Prepared[Item]:
        splits = Splits(*(list(self._encoded(split)) for split in SPLITS))
        return Prepared(splits, self._trained_on(), **self._facts(splits))

    def _keyed(self, data: Data, tally: Tally) -> list[Keyed]:
        wanted = {"wanted": self.wanted} if self.wanted else {}
        rows = list(self.trainer.read(data, tally, chat=self.trainer.config.chat, check=self.trainer.check, **wanted))
        keys = list(map(self.trainer.keys, rows))
        conversations = [each[0] for each in keys] if self.by_first_turn else past_common_openings(keys)
        return list(map(Keyed, rows, keys, conversations))

    @cached_property
    def _split(self) -> Splits[Keyed]:
        key = attrgetter("conversation")
        given = [] if self.eval_data is None else sorted(self._keyed(self.eval_data, self.eval_tally), key=key)
        judged = {*self.judged, *(key for each in given for key in each.keys)}
        rows = split_rows(self._keyed(self.data, self.tally), key, self.trainer.config.split, judged, self.tally)
        # The run's test rows still may not be trained on.
        return Splits(rows.train, [*rows.validation, *rows.test], given) if given else rows

    @cached_property
    def _rows(self) -> Splits[Any]:
        return Splits(*([each.row for each in getattr(self._split, split)] for split in SPLITS))

    def _stored(self) -> Iterator[dict[str, Any]]:
        return map(to_json, [*self._rows.train, "", *self._rows.validation, "", *self._rows.test])

    @cached_property
    def _fields(self) -> str:
        return digest(self._stored())

    @cached_property
    def _columns(self) -> str | None:
        return digest(row.columns for split in SPLITS for row in getattr(self._rows, split)) if self.wanted else None

    def _encoded(self, split: str) -> Iterator[Item]:
        tally = self.eval_tally if split == "test" and self.eval_data is not None else self.tally
        rows = getattr(self._rows, split)
        if split == "test":
            rows = [each.row for each in self._split.test if not self.seen.has(each.keys, each.conversation)]
            if len(rows) < len(self._split.test):
                tally.drop("an earlier model was trained on it", count=len(self._split.test) - len(rows))
        return self.trainer.encode(rows, tally)

    def _trained_on(self) -> np.ndarray:
        return np.fromiter((key for each in self._split.train for key in each.keys), np.uint64)

    def _facts(self, splits: Splits[Item]) -> dict[str, Any]:
        name, tally, given = self.trainer.name, self.tally, self.eval_data is not None
        if not splits.train:
            held = f"; all {tally.kept} that are kept are held out, so add rows or lower `split`" if tally.kept else ""
            raise UserError(f"{name} has nothing to train on: {tally}{held}.")
        if given and not splits.test:
            raise UserError(f"{name} has nothing to be judged on in eval_data: {self.eval_tally}.")
        sizes = {split: len(getattr(splits, split)) for split in SPLITS}
        counts = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        return {
            "digest": digest(map(_roles_and_text, self._stored())),
            "fields": self._fields,
            "columns": self._columns,
            "judged_on": [key for each in self._split.test for key in each.keys] if given else [],
            "chat": any(not isinstance(row.prompt, str) for row in self._rows.train),
            "reply_limit": self.trainer.encoder.reply_limit(self._rows.train if name == "sft" else []),
            "summary": tally.as_dict() | sizes | ({"eval_data": self.eval_tally.as_dict()} if given else {}),
            "account": f"{tally} ({counts})." + (f" eval_data: {self.eval_tally}." if given else ""),
        }

    def _write(self, folder: Path) -> None:
        for split in SPLITS:
            write_cached_rows(folder / f"{split}.arrow", map(self.trainer.shelved, self._encoded(split)))
        np.save(folder / "trained_on.npy", self._trained_on())
        (folder / "facts.json").write_text(json.dumps(self._facts(self._shelves(folder))))

    def _shelves(self, folder: Path) -> Splits[Item]:
        return Splits(*(CachedRows(folder / f"{split}.arrow", self.trainer.unshelved) for split in SPLITS))

    def _method(self) -> Iterator[Any]:
        """All else that the encoding depends on, down to this package's code, so that no cache can be stale."""
        encoder, settings = self.trainer.encoder, asdict(self.trainer.config)
        tokenizer = encoder.tokenizer
        yield from (self.trainer.name, encoder.max_length, [settings.get(name) for name in ENCODING_SETTINGS])
        yield from (transformers.__version__, tokenizer.special_tokens_map, tokenizer.chat_template)
        yield tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        yield from map(file_digest, sorted(Path(__file__).parents[1].rglob("*.py")))


def _roles_and_text(row: dict[str, Any]) -> dict[str, Any]:
    """All that a stage stored by an earlier release knows of a row, so that its data is still recognised."""
    plain = {key: value for key, value in row.items() if key != "tools"}
    for key in ("prompt", "messages"):
        if isinstance(row.get(key), list):
            plain[key] = [{"role": each["role"], "content": each["content"].strip()} for each in row[key]]
    if "replies" in row and isinstance(row["prompt"], list):
        models = [{"model": each["model"]} if "model" in each else {} for each in row["replies"]]
        plain["replies"] = [
            {"text": each["text"].strip()} | model for each, model in zip(row["replies"], models, strict=True)
        ]
    return plain
