"""How a reward model does on its test pairs."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.ticker import PercentFormatter

from rlhf.report.plots import BLUE, GREY, Plot, new_axes
from rlhf.runs.folder import LogRow
from rlhf.runs.results.base import RewardResult


def reward_plots(result: RewardResult) -> Iterator[Plot]:
    if result.calibration:
        yield _calibration(result.calibration)
    if result.length_bias:
        yield _length_bias(result.length_bias)
    if result.negatives:
        yield _negatives(result.negatives)


def _calibration(bins: Sequence[LogRow]) -> Plot:
    axes = new_axes("the model's confidence in its favourite", "pairs that it got right")
    places = [(row["confidence"], row["observed"]) for row in bins]
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, linewidth=1, label="perfect")
    axes.plot(*zip(*places, strict=True), "o-", color=BLUE, label="model")
    for row, place in zip(bins, places, strict=True):
        axes.annotate(str(row["pairs"]), place, (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.margins(0.05, 0.14)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return Plot("Calibration on test pairs", "Is it right as often as it is sure? The numbers count pairs.", axes)


def _length_bias(bins: Sequence[LogRow]) -> Plot:
    axes, places = new_axes("typical gap in length, characters", "longer reply preferred"), np.arange(len(bins))
    for shift, key, colour, label in ((-0.19, "votes", GREY, "in the data"), (0.19, "model", BLUE, "by the model")):
        axes.bar(places + shift, [row[key] for row in bins], 0.36, color=colour, label=label)
    axes.axhline(0.5, color="0.3", linewidth=0.8)
    axes.set_xticks(places, [f"{row['gap']:.0f}" for row in bins])
    axes.set_yticks(np.linspace(0, 1, 5))
    axes.grid(False, axis="x")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return Plot("Length bias on test pairs", "Blue above grey: the model likes length more than its data does.", axes)


def _negatives(kinds: dict[str, dict[str, float]]) -> Plot:
    axes = new_axes("", "preferred reply wins")
    rates, lows, highs = (np.array([each[key] for each in kinds.values()]) for key in ("accuracy", "low", "high"))
    names = [f"{kind.replace('_', '-')}\n{each['pairs']:,} pairs" for kind, each in kinds.items()]
    errors = np.abs([rates - lows, highs - rates])
    axes.bar(range(len(kinds)), rates, 0.55, yerr=errors, color=BLUE, ecolor=GREY, capsize=3)
    axes.axhline(0.5, color="0.3", linewidth=0.8)
    axes.set_xticks(range(len(kinds)), names)
    axes.set_yticks(np.linspace(0, 1, 5))
    axes.grid(False, axis="x")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return Plot("Against spoiled replies", "A low bar is a flaw that PPO can exploit. Guessing gets 50%.", axes)
