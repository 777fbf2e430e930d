"""What all charts share: their style, their axes, and becoming an SVG picture in a data URL."""

import base64
import io
from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, RED, GREEN, GREY = "#2456c7", "#c76a12", "#b42323", "#1a7f4b", "#8a92a0"
STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, which is smaller and quicker than outlines
    "svg.hashsalt": "rlhf",  # so that a run's report repeats
    "savefig.transparent": True,  # the dark theme inverts the picture over its own background
    "text.parse_math": False,
    "font.size": 9,
    "axes.edgecolor": "0.7",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.5",
    "grid.alpha": 0.15,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.columnspacing": 0.9,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.2,
    "legend.borderaxespad": 0.1,
}


class Plot(NamedTuple):
    title: str
    caption: str
    axes: Axes


class Chart(NamedTuple):
    title: str
    caption: str
    url: str


def new_axes(x: str, y: str = "") -> Axes:
    axes = Figure(figsize=(3.7, 2.6)).add_axes((0.18, 0.17, 0.78, 0.68), xlabel=x, ylabel=y)
    axes.tick_params(length=0)
    axes.locator_params(nbins=5)
    return axes


def render(plots: Iterable[Plot]) -> list[Chart]:
    """`plots` should be lazy, so that each is drawn in the style."""
    with rc_context(STYLE):
        return [Chart(plot.title, plot.caption, _data_url(plot.axes)) for plot in plots]


def _data_url(axes: Axes) -> str:
    if entries := len(axes.get_legend_handles_labels()[0]):
        # The key goes above the axes, where its marks cannot pass for points.
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4 if entries <= 4 else 3)
    picture = io.BytesIO()
    axes.figure.savefig(picture, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
