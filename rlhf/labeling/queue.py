"""The queue that assigns pairs to labellers and records their answers. It writes to disk before updating memory."""

import time
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlhf.data.formats.base import FIRST, SECOND, TIE
from rlhf.data.records import Comparison
from rlhf.data.write import to_json
from rlhf.errors import UserError
from rlhf.labeling.pairs import Pair, id_of, turns
from rlhf.labeling.store import Store
from rlhf.validation import Validated, bounded

RANKS = {"left": FIRST, "right": SECOND, "tie": TIE}
MAX_NAME_LENGTH = 64
MAX_LABELLERS = 1000
HOLD_SECONDS = 600  # for this long, a pair on one labeller's screen has lower priority for the others


@dataclass(frozen=True)
class LabelConfig(Validated):
    """How pairs are assigned to labellers.

    Args:
        votes_per_pair: Stop offering a pair once it has this many votes. By default everybody may label everything.
        overlap: The fraction of pairs that go to every labeller, so that agreement can be measured.
        pairs_per_prompt: Use at most this many pairs of each prompt. By default, every two replies are a pair.
        seed: Seeds the order of the pairs and their sides.
    """

    votes_per_pair: int | None = bounded(None, ge=1)
    overlap: float = bounded(0.1, ge=0, le=1)
    pairs_per_prompt: int | None = bounded(None, ge=1)
    seed: int = 0


@dataclass
class Labeller:
    name: str
    spellings: list[str]  # every spelling of the name in the stored records
    # Maps each answered pair's position to whether it was skipped, oldest first.
    answers: dict[int, bool] = field(default_factory=dict)
    on_screen: int | None = None
    since: float = 0.0


class LabelQueue:
    """Each method returns the next state of that labeller's page, which never names a model. Not thread-safe."""

    def __init__(self, pairs: Sequence[Pair], store: Store, config: LabelConfig) -> None:
        self.pairs, self.store, self.config, self.clock = pairs, store, config, time.monotonic
        self.position = {pair.id: i for i, pair in enumerate(pairs)}
        self.votes = np.zeros(len(pairs), dtype=np.int64)
        self.for_everybody = np.diff(np.floor(np.arange(len(pairs) + 1) * config.overlap)) > 0
        self.labellers: dict[str, Labeller] = {}
        self._resume()

    def next(self, name: str) -> dict[str, Any]:
        return self._view(self._labeller(name))

    def vote(self, name: str, shown: str, choice: str, seconds: float = 0.0) -> dict[str, Any]:
        """Record left, right, tie or skip for the pair that was shown under that id."""
        person = self._labeller(name)
        position, flipped = self._find(shown)
        if choice != "skip" and choice not in RANKS:
            raise UserError(f"The choice must be {', '.join(RANKS)} or skip.")
        if position is None:
            return self._view(person, "Not saved: that pair is no longer in this round")
        if position in person.answers:  # from a second tab, or a retry after the response was lost
            return self._view(person, "Not saved: you had already answered that pair, and the first answer stands")
        pair = self.pairs[position]
        meta = {"time": datetime.now(UTC).isoformat(timespec="microseconds"), "seconds": round(seconds, 1)}
        if choice == "skip":
            self.store.skips.add({"id": pair.id, "annotator": person.name, "meta": meta})
        else:
            vote = Comparison(pair.prompt, pair.shown(flipped), RANKS[choice], person.name, pair.id, meta=meta)
            self.store.votes.add(to_json(vote))
        self._remember(person, position, choice == "skip")
        return self._view(person)

    def undo(self, name: str, shown: str) -> dict[str, Any]:
        """Remove an answer and show its pair again. The request names the pair, so that a retry is harmless."""
        person = self._labeller(name)
        position, _ = self._find(shown)
        if position is None or position not in person.answers:
            return self._view(person, "Nothing to undo: that answer was not saved, or was already undone")
        ids = {self.pairs[position].id}
        self.store.skips.remove(person.spellings, ids)
        self.votes[position] -= self.store.votes.remove(person.spellings, ids)
        del person.answers[position]
        person.on_screen, person.since = position, self.clock()
        return self._view(person)

    def revisit(self, name: str) -> dict[str, Any]:
        """Put the pairs that this labeller skipped back in their queue, except those that now have enough votes."""
        person, available = self._labeller(name), self._needs_votes()
        reopened = [position for position, skipped in person.answers.items() if skipped and available[position]]
        self.store.skips.remove(person.spellings, {self.pairs[position].id for position in reopened})
        for position in reopened:
            del person.answers[position]
        return self._view(person)

    def _resume(self) -> None:
        entries = []
        for file in (self.store.votes, self.store.skips):
            for record in file.records():
                position = self.position.get(str(record.get("id")))
                name, meta = record.get("annotator"), record.get("meta")
                if position is not None and isinstance(name, str):
                    when = str(meta.get("time")) if isinstance(meta, dict) else ""
                    entries.append((when, position, name, file is self.store.skips))
        for _, position, name, skipped in sorted(entries, key=lambda entry: entry[0]):
            # Keep using the stored spelling, so that a labeller's earlier and later votes have the same annotator.
            person = self.labellers.setdefault(_name_key(name), Labeller(name, []))
            if name not in person.spellings:
                person.spellings.append(name)
            self._remember(person, position, skipped)

    def _remember(self, person: Labeller, position: int, skipped: bool) -> None:
        # A file may hold a vote and a skip under two spellings of one name. The vote counts.
        person.answers[position] = skipped and person.answers.get(position, True)
        self.votes[position] += not skipped

    def _labeller(self, name: str) -> Labeller:
        name, key = unicodedata.normalize("NFC", " ".join(name.split())), _name_key(name)
        if not key or len(name) > MAX_NAME_LENGTH or any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
            raise UserError(f"Give a name of 1 to {MAX_NAME_LENGTH} printable characters.")
        if key not in self.labellers and len(self.labellers) >= MAX_LABELLERS:
            raise UserError(f"One output takes at most {MAX_LABELLERS:,} labellers. Use a name that it already has.")
        return self.labellers.setdefault(key, Labeller(name, [name]))

    def _needs_votes(self) -> NDArray[np.bool_]:
        return self.for_everybody | (self.votes < (self.config.votes_per_pair or np.inf))

    def _open_to(self, person: Labeller) -> NDArray[np.bool_]:
        available = self._needs_votes()
        if person.on_screen is not None:
            available[person.on_screen] = True
        available[list(person.answers)] = False
        return available

    def _pick(self, available: NDArray[np.bool_]) -> int | None:
        """The first open pair with the fewest votes, so that labellers cover different pairs."""
        load = self.votes.astype(float)
        for other in self.labellers.values():
            if other.on_screen is not None and self.clock() - other.since < HOLD_SECONDS:
                load[other.on_screen] += 1
        load[self.for_everybody] = 0
        return int(np.where(available, load, np.inf).argmin()) if available.any() else None

    def _view(self, person: Labeller, notice: str | None = None) -> dict[str, Any]:
        available = self._open_to(person)
        if person.on_screen is None or not available[person.on_screen]:
            person.on_screen, person.since = self._pick(available), self.clock()
        skipped = [position for position, is_skip in person.answers.items() if is_skip]
        return {
            "name": person.name,
            "pair": None if person.on_screen is None else self._blind(self.pairs[person.on_screen], person),
            "last": self.pairs[next(reversed(person.answers))].id if person.answers else None,
            "voted": len(person.answers) - len(skipped),
            "skipped": len(skipped),
            "covered": int((~self._needs_votes()[skipped]).sum()),  # skipped here, and since voted on by others
            "file": self.store.votes.path.name if person.on_screen is None else None,
            "remaining": int(available.sum()),
            "notice": notice,
        }

    def _blind(self, pair: Pair, person: Labeller) -> dict[str, Any]:
        """The id records which side is which, so a vote is read correctly even after a restart with another seed."""
        flipped = int(id_of(self.config.seed, _name_key(person.name), pair.id), 16) % 2 == 1
        left, right = pair.shown(flipped)
        shown = f"{pair.id}-flipped" if flipped else pair.id
        cut_off = {"left": left.cut_off, "right": right.cut_off}
        return {"id": shown, "turns": turns(pair.prompt), "left": left.shown, "right": right.shown, "cut_off": cut_off}

    def _find(self, shown: str) -> tuple[int | None, bool]:
        return self.position.get(shown.removesuffix("-flipped")), shown.endswith("-flipped")


def _name_key(name: str) -> str:
    """Equal for names that differ only in case, Unicode form, spacing or invisible characters."""
    visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", visible).casefold()).split())
