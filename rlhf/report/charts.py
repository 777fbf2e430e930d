"""The report's charts, each an SVG picture in a data URL."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rlhf.runs.folder import LogRow

BLUE, ORANGE, RED, GREEN, GREY = "#2456c7", "#c76a12", "#b42323", "#1a7f4b", "#8a92a0"
STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, which is smaller and quicker than outlines
    "svg.hashsalt": "rlhf",  # so that a run's report repeats
    "text.parse_math": False,
    "font.size": 9,
    "axes.edgecolor": "0.8",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.93",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
POINTS = 300  # the most in a curve; a longer one is averaged in bins
CURVES = {
    "supervised": {
        "loss": "Training loss",
        "accuracy": "Training accuracy",
        "grad_norm": "Gradient norm",
        "learning_rate": "Learning rate",
    },
    "ppo": {
        "reward": "Reward",
        "judge": "Judge's score",
        "kl": "KL from the reference, nats per reply",
        "length": "Length, tokens",
        "diversity": "Diversity",
        "repetition": "Repetition",
        "disagreement": "The ensemble's disagreement",
        "pretrain_loss": "Loss on the pretraining mix",
        "entropy": "Entropy, nats per token",
        "explained_variance": "Critic's explained variance",
    },
}
PERCENTAGES = ("diversity", "repetition", "accuracy")


class Chart(NamedTuple):
    title: str
    url: str


def stage_charts(stage: str, metrics: Sequence[LogRow], checks: Sequence[LogRow], summary: LogRow) -> list[Chart]:
    with rc_context(STYLE):
        return list(_charts(stage, metrics, checks, summary))


def method_charts(methods: Sequence[LogRow]) -> list[Chart]:
    """Each method's reward, and its judge's score where that is another, against what it cost."""
    scores = {"reward": "Reward", "score": "Judge's score"}
    if all(
        None not in (row["reward"], row["score"]) and np.isclose(row["reward"], row["score"], atol=0.01)
        for row in methods
    ):
        del scores["score"]
    costs = {"KL": ("KL from the start, nats per reply", "kl", 1), "time": ("minutes of training", "seconds", 60)}
    with rc_context(STYLE):
        return [
            _methods(f"{title} against {name}", methods, score, *cost)
            for score, title in scores.items()
            for name, cost in costs.items()
            if methods[0][score] is not None
        ]


def _methods(title: str, methods: Sequence[LogRow], score: str, unit: str, cost: str, divisor: float) -> Chart:
    axes = _axes(unit)
    for row, colour, marker in zip(methods, (GREY, GREEN, ORANGE, BLUE), "sD^o", strict=False):
        spread = (row[f"{score}_high"] or row[score]) - row[score]
        place = (row[cost] or 0) / divisor, row[score]
        axes.errorbar(*place, spread, color=colour, marker=marker, linestyle="", capsize=3, label=row["name"])
    axes.margins(0.08)
    axes.set_position((0.17, 0.19, 0.79, 0.68))  # the key goes above, where its marks cannot pass for points
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, columnspacing=0.8, handletextpad=0, borderaxespad=0)
    return _chart(title, axes)


def _charts(stage: str, metrics: Sequence[LogRow], checks: Sequence[LogRow], summary: LogRow) -> Iterator[Chart]:
    if stage == "ppo" and metrics:
        yield _reward_against_kl(metrics, checks)
    curves = CURVES.get(stage, CURVES["supervised"])
    terms = [key for row in metrics[:1] for key in row if key.startswith("reward/")]
    for key, title in (curves | {key: f"Reward: {key[7:]}" for key in terms if len(terms) > 1}).items():
        if any(row.get(key) is not None for row in (*metrics, *checks)):
            yield _curve(key, title, "iteration" if stage == "ppo" else "step", metrics, checks)
    if summary.get("calibration"):
        yield _calibration(summary["calibration"])
    if summary.get("length_bias"):
        yield _length_bias(summary["length_bias"])


def _axes(x: str, y: str = "") -> Axes:
    figure = Figure(figsize=(3.7, 2.4))
    axes = figure.add_axes((0.17, 0.19, 0.79, 0.77), xlabel=x, ylabel=y)
    axes.tick_params(length=0)
    axes.locator_params(nbins=5)
    return axes


def _chart(title: str, axes: Axes) -> Chart:
    if len(axes.get_legend_handles_labels()[0]) > 1 and not axes.get_legend():
        axes.legend()
    picture = io.BytesIO()
    axes.figure.savefig(picture, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))  # type: ignore[union-attr]
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode())


def _points(rows: Sequence[LogRow], x: str, y: str) -> np.ndarray:
    """[2, points], without the rows that lack either metric."""
    pairs = np.array([(row[x], row[y]) for row in rows if None not in (row.get(x), row.get(y))])
    bins = np.array_split(pairs, min(len(pairs), POINTS)) if len(pairs) else []
    return np.array([each.mean(0) for each in bins]).reshape(-1, 2).T


def _draw_checks(axes: Axes, checks: Sequence[LogRow], x: str, y: str, *, labelled: bool = False) -> None:
    if not any(y in row for row in checks):
        return
    axes.plot(*_points(checks, x, y), "o-", color=ORANGE, markersize=3.5, linewidth=1.2, label="checks")
    marks: dict[str, Any] = {
        "unhealthy": ([row for row in checks if row.get("symptoms")], {"marker": "X", "color": RED, "markersize": 7}),
        "kept": (
            [row for row in checks if row["kept"]][-1:],
            {"marker": "o", "color": "k", "markersize": 9, "mfc": "none"},
        ),
    }
    for label, (rows, style) in marks.items():
        if rows:
            axes.plot(*_points(rows, x, y), linestyle="", label=label if labelled else None, **style)


def _curve(key: str, title: str, unit: str, metrics: Sequence[LogRow], checks: Sequence[LogRow]) -> Chart:
    axes = _axes(unit)
    if (points := _points(metrics, "step", key)).size:
        axes.plot(*points, ".-" if points.shape[1] < 10 else "-", color=BLUE, linewidth=1.2, label="training")
    _draw_checks(axes, checks, "step", key)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if key == "learning_rate":
        axes.yaxis.set_major_formatter("{x:.1e}")
    if key in PERCENTAGES:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        top = max(axes.get_ylim()[1], 0.2)
        axes.set_ylim(-0.05 * top, 1.08 * top)
    return _chart(title, axes)


def _reward_against_kl(metrics: Sequence[LogRow], checks: Sequence[LogRow]) -> Chart:
    axes = _axes("KL from the reference, nats per reply", "reward")
    axes.plot(*_points(metrics, "kl", "reward"), ".", color=BLUE, alpha=0.45, label="training")
    _draw_checks(axes, checks, "kl", "reward", labelled=True)
    return _chart("Reward against KL", axes)


def _calibration(bins: Sequence[LogRow]) -> Chart:
    axes = _axes("the model's confidence in its favourite", "votes that it won")
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, linewidth=1, label="perfect")
    axes.plot(*_points(bins, "confidence", "observed"), "o-", color=BLUE, label="model (pairs)")
    for row in bins:
        place = (row["confidence"], row["observed"])
        axes.annotate(str(row["pairs"]), place, (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.margins(0.05, 0.14)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _chart("Calibration on test pairs", axes)


def _length_bias(bins: Sequence[LogRow]) -> Chart:
    axes, places = _axes("typical gap in length, characters", "longer reply preferred"), np.arange(len(bins))
    for shift, key, colour in ((-0.19, "votes", GREY), (0.19, "model", BLUE)):
        axes.bar(places + shift, [row[key] for row in bins], 0.36, color=colour, label=f"by the {key}")
    axes.axhline(0.5, color="0.3", linewidth=0.8)
    axes.set_xticks(places, [f"{row['gap']:.0f}" for row in bins])
    axes.set_yticks(np.linspace(0, 1, 5))
    axes.set_ylim(0, 1.25)
    axes.grid(False, axis="x")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _chart("Length bias on test pairs", axes)
