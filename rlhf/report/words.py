"""Counts, lists and durations as English."""

from collections.abc import Iterable

LISTED = 4


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listing(items: Iterable[str]) -> str:
    """The distinct items as "a, b and c", shortened if there are many."""
    shown = list(dict.fromkeys(items))
    if len(shown) > LISTED + 1:
        shown[LISTED:] = [f"{len(shown) - LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
