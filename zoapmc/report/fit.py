"""Figures of the fit to the data, and of the misfit against the query count."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from zoapmc.report.observations import compute_group_fits
from zoapmc.report.style import (
    BLUE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    ReportFigure,
    add_legend_above,
    create_axes_grid,
    set_ticks,
    truncate_text,
)
from zoapmc.result import Fit, Result

_MAX_POINTS_BY_INDEX = 200
_MAX_POINTS = 5000
_MAX_SERIES = 9


def draw_fit_figures(result: Result) -> Iterator[ReportFigure]:
    fit = result.fit
    history = result.history[np.isfinite(result.history).all(1)]
    has_outputs = fit is not None and fit.outputs.size > 0 and fit.outputs.shape[1:] == fit.data.shape
    has_residuals = fit is not None and bool(np.isfinite(fit.residuals).any())
    panel_count = has_outputs + has_residuals + bool(len(history))
    if not panel_count:
        return
    figure, axes = create_axes_grid(panel_count, max(panel_count, 2), 2.5, (0.85, 0.2, 0.42, 0.58))
    captions = []
    if fit and has_outputs:
        _draw_outputs(fit, axes[0])
        captions.append(f"The simulator was run on {len(fit.outputs):,} of the returned samples.")
    if fit and has_residuals:
        _draw_residuals(fit.residuals[np.isfinite(fit.residuals)], axes[has_outputs])
        captions.append("Residuals that are only noise follow the curve.")
    if len(history):
        _draw_history(history, result, axes[-1])
    for ax in axes:
        set_ticks(ax.xaxis)
        set_ticks(ax.yaxis)
    yield ReportFigure("Fit to the data" if fit else "Progress", " ".join(captions), figure)
    if fit and fit.times is not None and np.isfinite(fit.times).any():
        yield _draw_time_series(fit, fit.times)


def _draw_time_series(fit: Fit, times: np.ndarray) -> ReportFigure:
    groups = np.full(len(times), "Data") if fit.groups is None else fit.groups
    has_time = np.isfinite(times)
    fit_with_times = replace(fit, groups=groups[has_time], residuals=fit.residuals[:, has_time])
    names = [str(row["name"]) for row in compute_group_fits(fit_with_times)][:_MAX_SERIES]
    figure, axes = create_axes_grid(len(names), min(max(len(names), 2), 3), 1.7, (0.85, 0.2, 0.42, 0.58))
    for name, ax in zip(names, axes, strict=True):
        members = np.flatnonzero(has_time & (groups == name))
        members = members[times[members].argsort(kind="stable")]
        low, median, high = np.quantile(fit.outputs[:, members], [0.05, 0.5, 0.95], axis=0)
        if len(np.unique(times[members])) == len(members) > 1:
            ax.fill_between(times[members], low, high, color=BLUE, alpha=0.3, lw=0)
            ax.plot(times[members], median, color=BLUE, lw=1.2)
        else:  # several series in one group, which no line should join
            ax.errorbar(times[members], median, np.stack([median - low, high - median]), fmt="_", color=BLUE)
        ax.plot(times[members], fit.data[members], "o", color=TEXT_COLOR, ms=3)
        ax.set(title=truncate_text(name), xlabel="Time")
        set_ticks(ax.xaxis)
        set_ticks(ax.yaxis)
        if fit.has_dates:
            locator = AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    caption = "The measurements, over the samples' median and 90% range. The worst groups come first."
    return ReportFigure("Fit against time", caption, figure, is_overview=False)


def _draw_outputs(fit: Fit, ax: Axes) -> None:
    if len(fit.data) <= _MAX_POINTS_BY_INDEX:
        index = np.arange(len(fit.data))
        ax.plot(index, fit.data, "o", color=TEXT_COLOR, ms=3, label="Measured")
        ax.plot(index, fit.outputs[:8].T, color=BLUE, lw=0.8, alpha=0.5)[0].set_label("Simulated")
        add_legend_above(ax)
        ax.set(title="Data", xlabel="Index among the observed values")
        return
    # Subsample uniformly by rank, so that the extreme values are included.
    plotted_indices = fit.data.argsort()[np.linspace(0, len(fit.data) - 1, _MAX_POINTS).astype(int)]
    outputs = fit.outputs[np.arange(_MAX_POINTS) % len(fit.outputs), plotted_indices]
    ax.plot(fit.data[plotted_indices[[0, -1]]], fit.data[plotted_indices[[0, -1]]], color=GRAY, lw=0.8)
    ax.plot(fit.data[plotted_indices], outputs, "o", color=BLUE, ms=3, mew=0, alpha=0.5)
    ax.set(title="Data", xlabel="Measured", ylabel="Simulated")


def _draw_residuals(residuals: np.ndarray, ax: Axes) -> None:
    half_width = max(4.0, 1.1 * float(np.quantile(abs(residuals), 0.995)))
    bins = int(np.clip(np.sqrt(residuals.size), 12, 60))
    ax.stairs(
        *np.histogram(residuals, bins, (-half_width, half_width), density=True),
        fill=True,
        color=BLUE,
        alpha=0.6,
    )
    z = np.linspace(-4, 4, 100)
    top = ax.get_ylim()[1]
    ax.plot(z, np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), color=TEXT_COLOR, lw=1.2)
    ax.set(title="Residuals", xlabel="In standard deviations of the noise", ylabel="Density")
    ax.set_ylim(0, max(top, min(0.44, 3 * top)))


def _draw_history(history: np.ndarray, result: Result, ax: Axes) -> None:
    queries, misfit = history.T
    ax.plot(queries, misfit, color=BLUE, lw=1.6, marker="o" if len(history) < 20 else "", ms=3)
    if result.chi2 is not None:
        ax.axhline(1, color=GRAY, lw=0.8, ls="--", label="Noise level")
        ax.plot(result.queries, result.chi2, "o", color=ORANGE, label="Returned samples", clip_on=False)
        ax.legend(handlelength=1.4)
    ax.set(title="Misfit against queries", xlabel="Queries", xlim=(0, None))
    ax.set(ylabel="Misfit" if result.chi2 is None else "Reduced χ²")
    ax.set_yscale("log" if misfit.min() > 0 else "linear")
