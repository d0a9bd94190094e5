"""The figure of the forecast intervals: the posterior's, and the prior's if it was simulated."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from zoapmc.formats.forecasts import Forecast
from zoapmc.report.style import BLUE, GRAY, ReportFigure, create_axes_grid, set_ticks, truncate_text

_MAX_PANELS = 12


def draw_forecast_figures(forecasts: list[Forecast]) -> Iterator[ReportFigure]:
    displayed = [forecast for forecast in forecasts if len(forecast.posterior)][:_MAX_PANELS]
    if not displayed:
        return
    figure, axes = create_axes_grid(
        len(displayed), min(max(len(displayed), 3), 4), 1.0, (0.85, 0.3, 0.42, 0.38)
    )
    for forecast, ax in zip(displayed, axes, strict=True):
        _draw_intervals(forecast, ax)
    caption = "Outputs that were not observed. Bars span 5 to 95% and 25 to 75%, with a dot at the median."
    if not any(len(forecast.prior) for forecast in displayed):
        caption += " For the prior's beside them, use zoapmc predict with --prior."
    yield ReportFigure("Forecasts", caption, figure)


def _draw_intervals(forecast: Forecast, ax: Axes) -> None:
    rows = [("Posterior", forecast.posterior, BLUE), ("Prior", forecast.prior, GRAY)]
    rows = [row for row in rows if len(row[1])]
    for height, (_, values, line_color) in enumerate(rows):
        low, lower, median, upper, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
        ax.hlines([height] * 2, [low, lower], [high, upper], color=line_color, linewidths=[2, 8])
        ax.plot(median, height, "o", color="white", mec=line_color, ms=6)
    ax.set_yticks(range(len(rows)), [row[0] for row in rows])
    ax.set(title=truncate_text(forecast.name), ylim=(-0.6, len(rows) - 0.4))
    set_ticks(ax.xaxis, 3)
