"""The style of all figures. They share one width and a fixed layout, so they stack and render quickly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

FIGURE_WIDTH = 12.0
"""In inches."""
DPI = 130
TEXT_COLOR = "#1c2430"
GRAY = "#66707f"
LIGHT_GRAY = "#dfe3e9"
BLUE = "#2563b8"
ORANGE = "#e0701a"

RC_PARAMS: dict[Any, Any] = {
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.edgecolor": "#aab1bc",
    "axes.labelcolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": "#aab1bc",
    "ytick.color": "#aab1bc",
    "xtick.labelcolor": GRAY,
    "ytick.labelcolor": GRAY,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@dataclass(frozen=True)
class ReportFigure:
    """A figure of the report, with its title and caption."""

    title: str
    caption: str
    figure: Figure
    is_overview: bool = True
    """Whether it is also part of overview.png."""


def create_axes_grid(
    count: int, columns: int, height: float, margins: tuple[float, float, float, float]
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `count` axes of `height` inches, with (left, right, top, bottom) `margins`.

    A single incomplete row is centred.
    """
    left, right, top, bottom = margins
    column_width, row_height = FIGURE_WIDTH / columns, height + top + bottom
    figure_height = row_height * -(-count // columns)
    indent = column_width * max(columns - count, 0) / 2
    figure = Figure(figsize=(FIGURE_WIDTH, figure_height), dpi=DPI)
    axes = []
    for index in range(count):
        row, column = divmod(index, columns)
        x, y = indent + column * column_width + left, figure_height - (row + 1) * row_height + bottom
        axes.append(
            figure.add_axes(
                (
                    x / FIGURE_WIDTH,
                    y / figure_height,
                    (column_width - left - right) / FIGURE_WIDTH,
                    height / figure_height,
                )
            )
        )
    return figure, axes


def set_ticks(axis: Axis, count: int = 4) -> None:
    """Set about `count` ticks on `axis`, labelled without an offset. The axis limits must be final."""
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log" and high > 30 * low:
        axis.set_major_locator(LogLocator(numticks=count + 2))
    else:
        axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 5, 10]))
    axis.set_minor_locator(NullLocator())
    digits = 3 + int(np.clip(np.log10(max(-low, high) / (high - low)), 0, 12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value, digits)))


def add_legend_above(ax: Axes) -> None:
    ax.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=3, handlelength=1.2, columnspacing=1)


def format_number(value: float, digits: int = 3) -> str:
    """Return `value` in compact notation, with at least `digits` significant digits."""
    if 10**digits <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:,.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def truncate_text(text: str, length: int = 26) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def render_figure(figure: Figure) -> Image.Image:
    figure.set_dpi(DPI * FIGURE_WIDTH / max(figure.get_figwidth(), 0.8 * FIGURE_WIDTH))
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
