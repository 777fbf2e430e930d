"""A leaderboard as a picture: a dot and an interval for each model."""

from pathlib import Path

from matplotlib.figure import Figure

from rlhf.console import printable
from rlhf.errors import UserError
from rlhf.ratings.elo import MEAN
from rlhf.ratings.leaderboard import LEVEL, Leaderboard

SUFFIXES = (".png", ".svg", ".pdf")
LONGEST_NAME = 48
INCHES_A_MODEL = 0.24
BLUE = "#2456c7"


def check_plot_path(path: Path) -> None:
    """Refuses before the votes are read, and keeps a slip of the hand from writing a picture over them."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: a plot's name must end in {', '.join(SUFFIXES)}.")


def draw(board: Leaderboard) -> Figure:
    ratings, rows = board.ratings, range(len(board.ratings))
    figure = Figure(figsize=(8, 1.3 + INCHES_A_MODEL * len(ratings)), layout="constrained")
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
    """One short line. The middle goes, as checkpoints' names often differ only at the end."""
    name = printable(" ".join(name.split()))
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME // 2]}…{name[1 - LONGEST_NAME // 2 :]}"
