"""From a stage's data to tokenised splits. Large data is tokenised once, and then memory-mapped from a cache."""

import json
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from rlhf.data.io.arrow import CachedRows, write_cached_rows
from rlhf.data.io.cache import cached, file_digest, large_files_fingerprint
from rlhf.data.read import Data
from rlhf.data.splits import PrefixKeys, SeenPrompts, Splits, conversation_keys_from, split_rows
from rlhf.data.tally import Tally
from rlhf.data.write import to_json
from rlhf.errors import UserError
from rlhf.jsonvalues import digest
from rlhf.runs.migrations import roles_and_text
from rlhf.trainers.datasets import Dataset, row_keys

LARGE_BYTES, LARGE_ROWS = 4 << 20, 10_000
SPLITS = ("train", "validation", "test")
ENCODING_SETTINGS = ("chat", "split", "max_new_tokens")  # beside those that the encoder holds


@dataclass(frozen=True)
class Prepared[Item]:
    splits: Splits[Item]
    trained_on: np.ndarray  # prefix keys
    digest: str  # of the rows' roles and text
    fields: str  # of the rows as they were read
    columns: str | None  # of the columns that rewards read
    eval_keys: list[int]  # the prefix keys of eval_data
    chat: bool
    reply_limit: int  # a max_new_tokens that suits replies like these
    summary: dict[str, Any]
    description: str  # the same in words


class Keyed(NamedTuple):
    row: Any
    keys: PrefixKeys
    conversation: int


@dataclass
class Preparation[Item]:
    name: str
    dataset: Dataset[Item]
    data: Data
    eval_data: Data | None
    eval_keys: Collection[int]  # of prompts that other stages are evaluated on, to keep out of training
    seen: SeenPrompts = field(default_factory=SeenPrompts)  # by earlier models, to keep out of the test
    by_first_turn: bool = False  # split as settings format 2 did, also where many conversations open alike

    def __post_init__(self) -> None:
        self.tally, self.eval_tally = Tally(), Tally()

    def result(self) -> Prepared[Item]:
        """A file is identified by its bytes, so a cached one is not even parsed. Other data is hashed by row."""
        sources = [self.data] if self.eval_data is None else [self.data, self.eval_data]
        files = large_files_fingerprint(sources, LARGE_BYTES)
        if not files and len(self._rows.train) < LARGE_ROWS:
            return self._in_memory()
        contents = files or [self._fields, self._columns, str(self.tally), str(self.eval_tally)]
        exclusions = [*map(sorted, (self.eval_keys, self.seen.prefixes, self.seen.openings)), self.by_first_turn]
        if not (
            folder := cached(
                digest([contents, exclusions, asdict(self.dataset.columns), *self._dependencies()]), self._write
            )
        ):
            return replace(self)._in_memory()  # with fresh tallies
        metadata = json.loads((folder / "metadata.json").read_bytes())
        return Prepared(self._cached_splits(folder), np.load(folder / "trained_on.npy"), **metadata)

    def _in_memory(self) -> Prepared[Item]:
        splits = Splits(*(list(self._encoded(split)) for split in SPLITS))
        return Prepared(splits, self._trained_on(), **self._metadata(splits))

    def _keyed(self, data: Data, tally: Tally) -> list[Keyed]:
        rows = list(self.dataset.read(data, tally))
        keys = list(map(row_keys, rows))
        conversations = [each[0] for each in keys] if self.by_first_turn else conversation_keys_from(keys)
        return list(map(Keyed, rows, keys, conversations))

    @cached_property
    def _split(self) -> Splits[Keyed]:
        key = attrgetter("conversation")
        given = [] if self.eval_data is None else sorted(self._keyed(self.eval_data, self.eval_tally), key=key)
        excluded = {*self.eval_keys, *(key for each in given for key in each.keys)}
        rows = split_rows(self._keyed(self.data, self.tally), key, self.dataset.config.split, excluded, self.tally)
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
        rows = (row for split in SPLITS for row in getattr(self._rows, split))
        return digest(row.columns for row in rows) if self.dataset.columns else None

    def _encoded(self, split: str) -> Iterator[Item]:
        tally = self.eval_tally if split == "test" and self.eval_data is not None else self.tally
        rows = getattr(self._rows, split)
        if split == "test":
            rows = [each.row for each in self._split.test if not self.seen.has(each.keys, each.conversation)]
            if len(rows) < len(self._split.test):
                tally.drop("an earlier model was trained on it", count=len(self._split.test) - len(rows))
        return self.dataset.encode(rows, tally)

    def _trained_on(self) -> np.ndarray:
        return np.fromiter((key for each in self._split.train for key in each.keys), np.uint64)

    def _metadata(self, splits: Splits[Item]) -> dict[str, Any]:
        name, tally, given = self.name, self.tally, self.eval_data is not None
        if not splits.train:
            held = f"; all {tally.kept} that are kept are held out, so add rows or lower `split`" if tally.kept else ""
            raise UserError(f"{name} has nothing to train on: {tally}{held}.")
        if given and not splits.test:
            raise UserError(f"{name} has nothing to be evaluated on in eval_data: {self.eval_tally}.")
        sizes = {split: len(getattr(splits, split)) for split in SPLITS}
        counts = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        return {
            "digest": digest(map(roles_and_text, self._stored())),
            "fields": self._fields,
            "columns": self._columns,
            "eval_keys": [key for each in self._split.test for key in each.keys] if given else [],
            "chat": any(not isinstance(row.prompt, str) for row in self._rows.train),
            "reply_limit": self.dataset.encoder.reply_limit(self._rows.train if name == "sft" else []),
            "summary": tally.as_dict() | sizes | ({"eval_data": self.eval_tally.as_dict()} if given else {}),
            "description": f"{tally} ({counts})." + (f" eval_data: {self.eval_tally}." if given else ""),
        }

    def _write(self, folder: Path) -> None:
        for split in SPLITS:
            write_cached_rows(folder / f"{split}.arrow", map(self.dataset.to_cache, self._encoded(split)))
        np.save(folder / "trained_on.npy", self._trained_on())
        (folder / "metadata.json").write_text(json.dumps(self._metadata(self._cached_splits(folder))))

    def _cached_splits(self, folder: Path) -> Splits[Item]:
        return Splits(*(CachedRows(folder / f"{split}.arrow", self.dataset.from_cache) for split in SPLITS))

    def _dependencies(self) -> Iterator[Any]:
        """All else that the encoding depends on, down to this package's code, so that no cache can be stale."""
        encoder, settings = self.dataset.encoder, asdict(self.dataset.config)
        tokenizer = encoder.tokenizer
        yield from (self.name, encoder.max_length, [settings.get(name) for name in ENCODING_SETTINGS])
        yield from (transformers.__version__, tokenizer.special_tokens_map, tokenizer.chat_template)
        yield tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        yield from map(file_digest, sorted(Path(__file__).parents[1].rglob("*.py")))
