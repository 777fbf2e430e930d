"""Plot a leaderboard, with a dot and a confidence interval for each model."""

from pathlib import Path

from matplotlib.figure import Figure

from rlhf.console import printable
from rlhf.errors import UserError
from rlhf.ratings.elo import MEAN
from rlhf.ratings.leaderboard import LEVEL, Leaderboard

SUFFIXES = (".png", ".svg", ".pdf")
MAX_LENGTH = 48  # of a model's name
INCHES_PER_MODEL = 0.24
BLUE = "#2456c7"


def check_plot_path(path: Path) -> None:
    """Called before the votes are read. It also stops a mistyped command from overwriting them with a plot."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: a plot's name must end in {', '.join(SUFFIXES)}.")


def draw(board: Leaderboard) -> Figure:
    ratings, rows = board.ratings, range(len(board.ratings))
    figure = Figure(figsize=(8, 1.3 + INCHES_PER_MODEL * len(ratings)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(MEAN, color="0.6", linewidth=0.8)
    axes.hlines(rows, [r.low for r in ratings], [r.high for r in ratings], color=BLUE, alpha=0.45, linewidth=2.5)
    axes.plot([r.rating for r in ratings], rows, "o", color=BLUE, markersize=5)
    # Without parse_math, a name with two dollar signs would be typeset as a formula.
    axes.set_yticks(rows, [_label(r.name) for r in ratings], parse_math=False, fontsize=9)
    axes.set_ylim(len(ratings) - 0.3, -0.7)
    axes.set_title(board.title, loc="left", fontsize=11)
    axes.set_xlabel(f"Rating on the Elo scale, with its {LEVEL:.0%} interval")
    axes.tick_params(length=0, labeltop=len(ratings) > 25)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    return figure


def save_plot(board: Leaderboard, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(board).savefig(path, dpi=150)
    except OSError as error:
        raise UserError(f"{path}: cannot write the plot ({error.strerror}). Choose another place.") from error


def _label(name: str) -> str:
    """Shorten a name to one line by cutting its middle, since checkpoint names often differ only at the end."""
    name = printable(" ".join(name.split()))
    return name if len(name) <= MAX_LENGTH else f"{name[: MAX_LENGTH // 2]}…{name[1 - MAX_LENGTH // 2 :]}"
