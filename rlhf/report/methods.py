"""A run's methods beside each other, from methods.json."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlhf.report.plots import BLUE, GREEN, GREY, ORANGE, Plot, new_axes, render
from rlhf.runs.folder import LogRow
from rlhf.runs.results import methods_in_words
from rlhf.runs.results.policy import Matchup

COSTS = {"KL": ("KL from the start, nats per reply", "kl", 1), "time": ("minutes of training", "seconds", 60)}


def methods_view(methods: dict[str, Any]) -> dict[str, Any]:
    matchups = {
        row["name"]: Matchup("reference", "judge", *(row["wins"][name] for name in Matchup._fields[2:]))
        for row in methods["models"]
        if row["wins"]
    }
    charts = render(method_plots(methods["models"]))
    return methods | {"headline": methods_in_words(methods)[0], "matchups": matchups, "charts": charts}


def method_plots(methods: Sequence[LogRow]) -> Iterator[Plot]:
    """Each method's reward, and its judge's score where that is another, against what it cost."""
    scores = {"reward": "Reward", "score": "Judge's score"}
    if all(
        None not in (row["reward"], row["score"]) and np.isclose(row["reward"], row["score"], atol=0.01)
        for row in methods
    ):
        del scores["score"]
    for score, title in scores.items():
        if methods[0][score] is not None:
            yield from (_scatter(f"{title} against {name}", methods, score, *cost) for name, cost in COSTS.items())


def _scatter(title: str, methods: Sequence[LogRow], score: str, unit: str, cost: str, divisor: float) -> Plot:
    axes = new_axes(unit)
    for row, colour, marker in zip(methods, (GREY, GREEN, ORANGE, BLUE), "sD^o", strict=False):
        spread = (row[f"{score}_high"] or row[score]) - row[score]
        place = (row[cost] or 0) / divisor, row[score]
        axes.errorbar(*place, spread, color=colour, marker=marker, linestyle="", capsize=3, label=row["name"])
    axes.margins(0.08)
    return Plot(title, "Up and left is better.", axes)
