"""A stage's curves: its training batches, beside the checks that chose its checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rlhf.report.plots import BLUE, ORANGE, RED, Plot, new_axes
from rlhf.runs.folder import LogRow

type Rows = Sequence[LogRow]

POINTS = 300  # the most in a curve; a longer one is averaged in bins
# Each metric's title and caption. A stage gets the curves that its logs have.
REPLIES = {
    "kl": ("KL from the reference", "How far the model has moved, in nats per reply."),
    "length": ("Length", "Tokens per reply."),
    "finished": ("Replies that finish", "The rest were cut off at the token limit."),
    "diversity": ("Diversity", "The share of token pairs that are distinct."),
    "repetition": ("Repetition", "How much of a reply repeats itself."),
}
SUPERVISED = {
    "loss": ("Loss", "Lower is better. If validation rises while training falls, the model is overfitting."),
    "accuracy": ("Accuracy", "How often the preferred reply gets the higher score."),
    **REPLIES,
    "grad_norm": ("Gradient norm", "Before clipping."),
    "learning_rate": ("Learning rate", ""),
}
PPO = {
    "reward": ("Reward", "The score that training pushes up."),
    "judge": ("Judge's score", "A second opinion, which training does not push up."),
    **REPLIES,
    "unfinished_penalty": ("Penalty for being cut off", "Subtracted from such a reply's scaled reward in training."),
    "reward_scale": ("Reward scale", "Training divides the reward by this, its spread in the first iterations."),
    "disagreement": ("The ensemble's disagreement", "It rises when the policy exploits one reward model's flaws."),
    "pretrain_loss": ("Loss on the pretraining mix", "It rises when the model forgets."),
    "entropy": ("Entropy", "How unpredictable the replies are, in nats per token."),
    "explained_variance": ("Critic's explained variance", "How well the critic predicts returns: 1 is perfect."),
}
INERT = {"unfinished_penalty": 0, "reward_scale": 1}  # a metric that stays at this value gets no curve
PERCENTAGES = ("diversity", "repetition", "accuracy", "finished")
MARKS: dict[str, dict[str, Any]] = {
    "unhealthy": {"marker": "X", "color": RED, "markersize": 7},
    "kept": {"marker": "o", "color": "k", "markersize": 9, "mfc": "none"},
}


def training_plots(kind: str, metrics: Rows, checks: Rows) -> Iterator[Plot]:
    metrics = [
        row | {"finished": 1 - row["unfinished"]} if row.get("unfinished") is not None else row for row in metrics
    ]
    curves = dict(PPO if kind == "ppo" else SUPERVISED)
    if len(terms := [key for row in metrics[:1] for key in row if key.startswith("reward/")]) > 1:
        curves |= {key: (f"Reward: {key.removeprefix('reward/')}", "One part of the reward.") for key in terms}
    if kind == "ppo" and metrics:
        yield _reward_against_kl(metrics, checks)
    for key, (title, caption) in curves.items():
        if any(row.get(key) not in (None, INERT.get(key)) for row in (*metrics, *checks)):
            yield Plot(title, caption, _curve(key, "iteration" if kind == "ppo" else "step", metrics, checks))


def is_penalised(checks: Rows) -> bool:
    """Whether checkpoints were ranked by less than their reward."""
    return any(not np.isclose(row["earned"], row["reward"]) for row in checks if "earned" in row)


def _points(rows: Rows, x: str, y: str) -> np.ndarray:
    """[2, points], without the rows that lack either metric."""
    pairs = np.array([(row[x], row[y]) for row in rows if None not in (row.get(x), row.get(y))])
    bins = np.array_split(pairs, min(len(pairs), POINTS)) if len(pairs) else []
    return np.array([each.mean(0) for each in bins]).reshape(-1, 2).T


def _draw_checks(axes: Axes, checks: Rows, x: str, y: str) -> None:
    if not any(y in row for row in checks):
        return
    line: dict[str, Any] = {"color": ORANGE, "markersize": 3.5, "linewidth": 1.2}
    if y == "reward" and is_penalised(checks):  # the ring must sit on the curve that chose it
        axes.plot(*_points(checks, x, y), ".:", alpha=0.55, label="before penalty", **line)
        y = "earned"
    axes.plot(*_points(checks, x, y), "o-", label="validation", **line)
    marked = {
        "unhealthy": [row for row in checks if row.get("symptoms")],
        "kept": [row for row in checks if row["kept"]][-1:],
    }
    for name, rows in marked.items():
        if rows:
            axes.plot(*_points(rows, x, y), linestyle="", label=name, **MARKS[name])


def _curve(key: str, unit: str, metrics: Rows, checks: Rows) -> Axes:
    axes = new_axes(unit)
    if (points := _points(metrics, "step", key)).size:
        axes.plot(*points, ".-" if points.shape[1] < 10 else "-", color=BLUE, linewidth=1.2, label="training")
    _draw_checks(axes, checks, "step", key)
    axes.margins(y=0.08)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if key == "learning_rate":
        axes.yaxis.set_major_formatter("{x:.1e}")
    if key in PERCENTAGES:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        top = min(max(axes.get_ylim()[1], 0.2), 1)
        axes.set_ylim(-0.05 * top, 1.08 * top)
    return axes


def _reward_against_kl(metrics: Rows, checks: Rows) -> Plot:
    axes = new_axes("KL from the reference, nats per reply", "reward")
    axes.plot(*_points(metrics, "kl", "reward"), ".", color=BLUE, alpha=0.45, label="training")
    _draw_checks(axes, checks, "kl", "reward")
    axes.margins(y=0.08)
    return Plot("Reward against KL", "What the model gained, against how far it moved. Up and left is better.", axes)
