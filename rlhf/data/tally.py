"""Counts of what happened to the rows of a data set: read = kept + dropped."""

from collections import Counter
from dataclasses import dataclass, field
from os.path import basename
from typing import Any

PLACES_KEPT = 5


@dataclass
class Tally:
    read: int = 0
    shortened: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)  # the first few "file:line" for each drop reason
    noted: Counter[str] = field(default_factory=Counter)  # the number of kept rows that each note applies to
    warnings: list[str] = field(default_factory=list)  # possible problems with rows that were kept

    @property
    def kept(self) -> int:
        return self.read - self.dropped.total()

    def drop(self, reason: str, place: str | None = None, count: int = 1) -> None:
        """Count rows that were read and are not used."""
        self.dropped[reason] += count
        if place is not None and len(places := self.places.setdefault(reason, [])) < PLACES_KEPT:
            places += [place] if place not in places else []

    def as_dict(self) -> dict[str, Any]:
        counts = {"read": self.read, "kept": self.kept, "dropped": dict(self.dropped), "shortened": self.shortened}
        return counts | ({"noted": dict(self.noted)} if self.noted else {})

    def __str__(self) -> str:
        parts = [f"{self.kept:,} of {self.read:,} rows kept"]
        if self.shortened:
            parts.append(f"{self.shortened:,} shortened")
        for reason, count in self.dropped.most_common():
            where = f" ({', '.join(map(basename, self.places[reason]))})" if reason in self.places else ""
            parts.append(f"{count:,} dropped: {reason}{where}")
        parts += [f"{count:,} {note}" for note, count in self.noted.most_common()]
        return "; ".join(parts + self.warnings)
