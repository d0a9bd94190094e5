"""Figures of scalar parameters: marginal histograms and pairwise scatter plots."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes

from zoapmc.report.style import (
    BLUE,
    LIGHT_GRAY,
    ORANGE,
    ReportFigure,
    create_axes_grid,
    set_ticks,
    truncate_text,
)

_MAX_MARGINALS = 24
_TOP_MARGINAL_COUNT = 12
"""The number of marginals drawn when there are more than `_MAX_MARGINALS` parameters."""
_MAX_PAIRS = 8
_MAX_POINTS = 4000
_MAX_COLUMNS = 4


@dataclass(frozen=True)
class Parameter:
    name: str
    samples: np.ndarray
    truth: float | None = None
    prior_samples: np.ndarray | None = None

    @property
    def prior_mass_in_interval(self) -> float:
        """The fraction of prior samples within the posterior's 90% interval; infinite if unknown."""
        if self.prior_samples is None or not np.ptp(self.prior_samples):
            return math.inf
        low, high = np.quantile(self.samples, [0.05, 0.95])
        return float(((self.prior_samples >= low) & (self.prior_samples <= high)).mean())

    @property
    def scale(self) -> str:
        low, high = np.quantile(self.samples, [0.05, 0.95])
        return (
            "log"
            if self.samples.min() > 0 and high > 20 * low and high > 4 * np.median(self.samples)
            else "linear"
        )


def draw_parameter_figures(parameters: list[Parameter]) -> Iterator[ReportFigure]:
    displayed = parameters
    if len(parameters) > _MAX_MARGINALS:
        displayed = sorted(parameters, key=lambda parameter: parameter.prior_mass_in_interval)[
            :_TOP_MARGINAL_COUNT
        ]
    figure, axes = create_axes_grid(
        len(displayed), min(max(len(displayed), 3), _MAX_COLUMNS), 1.5, (0.3, 0.3, 0.42, 0.38)
    )
    for parameter, ax in zip(displayed, axes, strict=True):
        _draw_marginal(parameter, ax)
    caption = "The samples of each parameter. The bar under them spans 5 to 95%, with a dot at the median."
    if any(parameter.prior_samples is not None for parameter in displayed):
        caption += " The prior is grey."
    if any(parameter.truth is not None for parameter in displayed):
        caption += " The truth is orange."
    if len(displayed) < len(parameters):
        if math.isfinite(displayed[-1].prior_mass_in_interval):
            caption += f" These are the {len(displayed)} of {len(parameters):,} that the data narrowed most."
        else:
            caption += f" These are {len(displayed)} of {len(parameters):,}."
    yield ReportFigure("Parameters", caption, figure)
    varying = [parameter for parameter in displayed if np.ptp(parameter.samples) > 0]
    if len(varying) > 1:
        yield _draw_pairs(varying)


def _draw_marginal(parameter: Parameter, ax: Axes) -> None:
    samples = parameter.samples
    forward, inverse = (np.log, np.exp) if parameter.scale == "log" else (np.positive, np.positive)
    limits = np.append(
        np.quantile(samples, [0.001, 0.999]), [] if parameter.truth is None else parameter.truth
    )
    limits = forward(limits[limits > 0] if parameter.scale == "log" else limits)
    margin = 0.15 * np.ptp(limits) or 0.1 * abs(limits[0]) or 1
    bins = int(np.clip(1.5 * np.sqrt(len(samples)), 8, 60))
    edges = inverse(np.linspace(limits.min() - margin, limits.max() + margin, bins + 1))
    if samples.dtype.kind in "biu":
        edges = np.arange(samples.min() - 0.5, samples.max() + 1)
    for values, fill_color, alpha in ((parameter.prior_samples, LIGHT_GRAY, 1), (samples, BLUE, 0.6)):
        if values is not None:
            ax.stairs(
                np.histogram(values, edges)[0] / len(values), edges, fill=True, color=fill_color, alpha=alpha
            )
    low, median, high = np.quantile(samples, [0.05, 0.5, 0.95])
    top = ax.get_ylim()[1]
    ax.plot([low, median, high], [-0.06 * top] * 3, color=BLUE, lw=2, marker="o", ms=5, markevery=[1])
    if parameter.truth is not None:
        ax.axvline(parameter.truth, color=ORANGE, lw=1.6)
    ax.set(title=truncate_text(parameter.name), xscale=parameter.scale, yticks=[])
    ax.set(xlim=(edges[0], edges[-1]), ylim=(-0.13 * top, top))
    ax.spines["left"].set_visible(False)
    set_ticks(ax.xaxis, 3)


def _draw_pairs(parameters: list[Parameter]) -> ReportFigure:
    ranks = [parameter.samples.argsort().argsort() for parameter in parameters]
    correlation = np.asarray(np.corrcoef(ranks))
    pairs = sorted(combinations(range(len(parameters)), 2), key=lambda pair: -abs(correlation[pair]))
    displayed = pairs[:_MAX_PAIRS]
    columns = 2 if len(displayed) == 1 else 3 if len(displayed) <= 6 else _MAX_COLUMNS
    figure, axes = create_axes_grid(len(displayed), columns, 8 / columns, (0.9, 0.15, 0.4, 0.58))
    for (i, j), ax in zip(displayed, axes, strict=True):
        x, y = parameters[i], parameters[j]
        alpha = float(np.clip(12 / np.sqrt(len(x.samples[:_MAX_POINTS])), 0.15, 0.8))
        ax.plot(x.samples[:_MAX_POINTS], y.samples[:_MAX_POINTS], "o", color=BLUE, ms=3, mew=0, alpha=alpha)
        if x.truth is not None and y.truth is not None:
            ax.plot(x.truth, y.truth, "P", color=ORANGE, ms=10, mec="white")
        ax.set(xlabel=truncate_text(x.name), ylabel=truncate_text(y.name), xscale=x.scale, yscale=y.scale)
        ax.set_title(f"Rank correlation {correlation[i, j]:+.2f}", fontsize=9)
        set_ticks(ax.xaxis, 3)
        set_ticks(ax.yaxis)
    caption = "Each dot is a sample. Along a narrow ridge, one parameter can stand in for the other."
    if len(displayed) < len(pairs):
        caption += f" These are the {len(displayed)} most correlated of {len(pairs)} pairs."
    return ReportFigure("Pairs", caption, figure, is_overview=len(parameters) <= 3)
