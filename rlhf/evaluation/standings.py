"""A run's methods.json in words. No torch is needed."""

from collections.abc import Mapping
from typing import Any

from rlhf.evaluation.results import share_range


def methods_in_words(methods: Mapping[str, Any]) -> list[str]:
    """Which method leads, and then each one's wins."""
    first, *others = methods["models"]
    best, second = methods["ratings"][:2]
    by = f"By {methods['judge']['name']}, on {methods['prompts']['kept']:,} held-out prompts,"
    close = best["low"] <= second["high"]
    lines = [f"{by} {best['name']} leads" + (f", but not clearly ahead of {second['name']}." if close else ".")]
    for each in others:
        wins = share_range(*(each["wins"][key] for key in ("win_rate", "low", "high")))
        lines.append(f"Against {first['name']}, {each['name']} wins {wins}, at a KL of {each['kl'] or 0:.1f}.")
    return lines + methods["notes"]
