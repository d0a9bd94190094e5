"""Figures of a part that is a field: a curve, an image, a colour image, a volume, or categories."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, LogNorm, Normalize
from matplotlib.figure import Figure

from zoapmc.report.metrics import compute_mode
from zoapmc.report.style import (
    BLUE,
    FIGURE_WIDTH,
    LIGHT_GRAY,
    ORANGE,
    TEXT_COLOR,
    ReportFigure,
    add_legend_above,
    create_axes_grid,
    format_number,
    set_ticks,
    truncate_text,
)

_GALLERY_COLUMN_COUNT = 6
_THUMBNAILS_PER_FIGURE = 36
_MAX_POINTS = 2000
_MAX_SHARED_SCALE_RATIO = 3
"""The std and the error share a colour scale unless their ratio exceeds this."""


@dataclass(frozen=True)
class Field:
    name: str
    """Empty if the field is the entire unknown."""
    samples: np.ndarray
    truth: np.ndarray | None
    is_log: bool
    is_image: bool
    """Whether the values are image intensities, drawn in grayscale or as RGB."""

    def format_title(self, text: str) -> str:
        return f"{self.name}: {text.lower()}" if self.name else text


@dataclass(frozen=True)
class _Panel:
    title: str
    values: np.ndarray
    """Shape (height, width), or (3, height, width) for colour."""
    colormap: Colormap
    norm: Normalize


def draw_field_figures(field: Field, gallery_rows: int) -> Iterator[ReportFigure]:
    samples = field.samples
    is_categorical = samples.dtype.kind in "biu"
    if samples.ndim == 2 and not is_categorical:
        yield _draw_curve(field)
        return
    is_color = samples.ndim == 4 and samples.shape[1] == 3 and field.is_image and not is_categorical
    views = [("", (...,))] if is_color else _select_slices(samples.shape[1:])
    displayed = samples[: _GALLERY_COLUMN_COUNT * gallery_rows]
    scale = _build_category_scale(field) if is_categorical else _build_value_scale(field, is_color)
    for index, (label, view) in enumerate(views):
        view_samples = samples[(slice(None), *view)]
        truth = None if field.truth is None else field.truth[view]
        panels, caption = (_build_category_panels if is_categorical else _build_moment_panels)(
            view_samples, truth, scale
        )
        prefix = ", ".join(filter(None, [truncate_text(field.name, 16), label]))
        title = field.format_title("Estimate and uncertainty") + (f", {label}" if label else "")
        yield ReportFigure(
            title, "" if index else caption, _draw_panels(panels, max(len(panels), 3), prefix), index == 0
        )
    label, view = views[0]
    panels = [_Panel(f"Sample {i + 1}", sample[view], *scale) for i, sample in enumerate(displayed)]
    caption = f"{len(displayed)} of {len(samples):,}, on the colour scale above{label and f', at {label}'}."
    yield ReportFigure(
        field.format_title("Samples"),
        caption,
        _draw_panels(panels, _GALLERY_COLUMN_COUNT, has_colorbars=False),
    )


def draw_thumbnails(fields: list[Field]) -> Iterator[ReportFigure]:
    """Yield figures with one thumbnail per field, for a result with too many fields to draw in full."""
    for start in range(0, len(fields), _THUMBNAILS_PER_FIGURE):
        displayed = fields[start : start + _THUMBNAILS_PER_FIGURE]
        figure, axes = create_axes_grid(len(displayed), _GALLERY_COLUMN_COUNT, 1.3, (0.55, 0.1, 0.34, 0.1))
        for field, ax in zip(displayed, axes, strict=True):
            samples = field.samples
            if samples.ndim == 2:
                samples = samples[:, :: -(-samples.shape[1] // _MAX_POINTS)]
                band = np.quantile(samples.astype(float), [0.05, 0.95], 0)
                ax.fill_between(range(samples.shape[1]), *band, color=BLUE, alpha=0.15, lw=0)
                ax.plot(samples.mean(0), color=BLUE, lw=1.2)
                ax.set(xticks=[], yscale="log" if field.is_log else "linear")
                set_ticks(ax.yaxis, 3)
            else:
                mean = samples[(slice(None), *_select_slices(samples.shape[1:])[0][1])].mean(0)
                image = ax.imshow(mean, *_build_value_scale(field, False), aspect="auto")
                colorbar_axes = ax.inset_axes((-0.08, 0, 0.05, 1))
                figure.colorbar(image, colorbar_axes, ticklocation="left").outline.set_visible(False)
                set_ticks(colorbar_axes.yaxis, 3)
                ax.set_axis_off()
            ax.set_title(truncate_text(field.name, 20), fontsize=9)
        caption = "The mean of each; a curve also has the band that holds nine samples in ten."
        yield ReportFigure(f"Further fields, from {displayed[0].name}", caption, figure, is_overview=False)


def _select_slices(shape: tuple[int, ...]) -> list[tuple[str, tuple[Any, ...]]]:
    """Return (label, index) of each plane to show: up to four channels, or the central slices."""
    if len(shape) <= 2:
        return [("", (...,) if len(shape) == 2 else (None, ...))]
    if len(shape) == 3 and min(shape) <= 4:
        axis = int(np.argmin(shape))
        views = [tuple(i if a == axis else slice(None) for a in range(3)) for i in range(shape[axis])]
    else:
        third, second, first = np.argsort(shape, kind="stable")[-3:]
        planes = [(first, second), (first, third), (second, third)]
        views = [
            tuple(slice(None) if a in plane else n // 2 for a, n in enumerate(shape)) for plane in planes
        ]
    return [(f"[{', '.join(':' if isinstance(i, slice) else str(i) for i in v)}]", v) for v in views]


def _get_colormap(name: str) -> Colormap:
    return colormaps[name].with_extremes(bad=LIGHT_GRAY)


def _compute_color_limits(*arrays: np.ndarray | None) -> tuple[float, float]:
    """Return the 0.1% and 99.9% quantiles of the finite values of `arrays`, widened if they are equal."""
    values = np.concatenate([array[np.isfinite(array)] for array in arrays if array is not None])
    low, high = np.quantile(values, [0.001, 0.999]) if values.size else (0, 0)
    if low == high and values.size:
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + (abs(low) or 1))


def _build_value_scale(field: Field, is_color: bool) -> tuple[Colormap, Normalize]:
    low, high = _compute_color_limits(field.samples[:_GALLERY_COLUMN_COUNT], field.truth)
    if field.is_log and low > 0:
        return _get_colormap("viridis"), LogNorm(low, high)
    if min(-low, high) > 0.4 * max(-low, high) and not is_color:
        return _get_colormap("RdBu_r"), Normalize(-max(-low, high), max(-low, high))
    return _get_colormap("gray" if field.is_image else "viridis"), Normalize(low, high)


def _build_category_scale(field: Field) -> tuple[Colormap, Normalize]:
    first, last = min(int(field.samples.min()), 0), max(int(field.samples.max()), 1)
    count = last - first + 1
    return _get_colormap("cividis" if count == 2 else "viridis").resampled(count), Normalize(
        first - 0.5, last + 0.5
    )


def _build_moment_panels(
    samples: np.ndarray, truth: np.ndarray | None, scale: tuple[Colormap, Normalize]
) -> tuple[list[_Panel], str]:
    panels = [_Panel("Mean", samples.mean(0, dtype=float), *scale)]
    caption, unit = "The mean of the samples, and how much they differ.", ""
    if truth is not None:
        panels.append(_Panel("Truth", truth, *scale))
        caption += " Where the uncertainty is honest, it is about as large as the error."
    if isinstance(scale[1], LogNorm):
        with np.errstate(all="ignore"):
            samples, truth, unit = np.log10(samples), None if truth is None else np.log10(truth), " of log₁₀"
    error_maps = {f"Standard deviation{unit}": samples.std(0, ddof=int(len(samples) > 1), dtype=float)}
    if truth is not None:
        error_maps[f"Absolute error{unit}"] = abs(samples.mean(0, dtype=float) - truth)
    if samples.ndim == 4:
        error_maps = {title: np.sqrt((values**2).mean(0)) for title, values in error_maps.items()}
    upper_limits = [_compute_color_limits(values, np.zeros(1))[1] for values in error_maps.values()]
    if max(upper_limits) <= _MAX_SHARED_SCALE_RATIO * min(upper_limits) or not all(
        np.nan_to_num(v).any() for v in error_maps.values()
    ):
        upper_limits = [_compute_color_limits(*error_maps.values(), np.zeros(1))[1]] * len(upper_limits)
    else:
        ratio = format_number(upper_limits[0] / upper_limits[1], 2)
        caption += f" Here it is about {ratio} times the error, so each has its own scale."
    for (title, values), top in zip(error_maps.items(), upper_limits, strict=True):
        panels.append(_Panel(title, values, _get_colormap("magma"), Normalize(0, top)))
    return panels, caption


def _build_category_panels(
    samples: np.ndarray, truth: np.ndarray | None, scale: tuple[Colormap, Normalize]
) -> tuple[list[_Panel], str]:
    mode, mode_fraction = compute_mode(samples)
    panels = [_Panel("Commonest category", mode, *scale)]
    error_fractions = {"Share that disagree": 1 - mode_fraction}
    if truth is not None:
        panels.append(_Panel("Truth", truth, *scale))
        error_fractions["Share that are wrong"] = (samples != truth).mean(0)
    panels += [
        _Panel(title, values, _get_colormap("magma"), Normalize(0, 1))
        for title, values in error_fractions.items()
    ]
    return panels, "The category that most samples give each cell, and the share that give it another."


def _draw_panels(panels: list[_Panel], columns: int, prefix: str = "", has_colorbars: bool = True) -> Figure:
    """Return a figure of `panels`. Pixels are square, unless the field would be too thin to see."""
    pixel_rows, pixel_columns = panels[0].values.shape[-2:]
    side_margin = 0.16 if has_colorbars else 0.06
    width = FIGURE_WIDTH / columns - 2 * side_margin
    aspect = float(np.clip(pixel_rows / pixel_columns, 0.15, 3))
    height = min(width * aspect, 1.15 * width)
    top, bottom = (0.56 if prefix else 0.38, 0.52) if has_colorbars else (0.3, 0.08)
    figure, axes = create_axes_grid(
        len(panels), columns, height, (side_margin, width + side_margin - height / aspect, top, bottom)
    )
    for panel, ax in zip(panels, axes, strict=True):
        values = panel.values
        if values.ndim == 3:
            values = np.nan_to_num(np.moveaxis(np.clip(panel.norm(values), 0, 1), 0, -1), nan=1)
        interpolation = "nearest" if pixel_columns <= width * figure.dpi else "auto"
        ax.imshow(values, panel.colormap, panel.norm, aspect="auto", interpolation=interpolation)
        ax.set_axis_off()
        ax.set_title(f"{prefix}\n{panel.title}".strip(), fontsize=11 if has_colorbars else 9)
        if has_colorbars and values.ndim == 2:
            colorbar_axes = ax.inset_axes((0.04, -0.17 / height, 0.92, 0.08 / height))
            figure.colorbar(ax.images[0], colorbar_axes, orientation="horizontal").outline.set_visible(False)
            set_ticks(colorbar_axes.xaxis, 4 if aspect < 1.5 else 2)
            if panel.colormap.N <= 12:
                colorbar_axes.set_xticks(range(panel.colormap.N))
    return figure


def _draw_curve(field: Field) -> ReportFigure:
    indices = np.arange(0, field.samples.shape[1], -(-field.samples.shape[1] // _MAX_POINTS))
    samples = field.samples[:, indices]
    truth = None if field.truth is None else field.truth[indices]
    is_log = field.is_log and np.nanmin(samples) > 0
    scaled, unit = (np.log10, " of log₁₀") if is_log else (np.positive, "")
    mean, std = samples.mean(0, dtype=float), scaled(samples).std(0, ddof=int(len(samples) > 1), dtype=float)
    figure, (values, std_axes) = create_axes_grid(2, 2, 2.9, (0.8, 0.2, 0.42, 0.55))
    values.fill_between(
        indices, *np.quantile(samples, [0.05, 0.95], 0), color=BLUE, alpha=0.15, lw=0, label="5–95%"
    )
    values.plot(indices, samples[:5].T, color=BLUE, alpha=0.35, lw=0.6)
    values.plot(indices, mean, color=BLUE, lw=2, label="Mean")
    std_axes.fill_between(indices, std, color=BLUE, alpha=0.3, lw=0, label="Standard deviation")
    if truth is not None:
        values.plot(indices, truth, color=ORANGE, lw=1.4, label="Truth")
        with np.errstate(all="ignore"):
            error = abs(scaled(samples).mean(0, dtype=float) - scaled(truth))
        std_axes.plot(indices, error, color=TEXT_COLOR, lw=0.9, label="Absolute error")
    values.set(
        title=truncate_text(field.format_title("Mean and samples"), 50), yscale="log" if is_log else "linear"
    )
    std_axes.set(title=f"Uncertainty{unit}", ylim=(0, None))
    for ax in (values, std_axes):
        ax.set(xlabel="Index", xlim=(0, indices[-1]))
        add_legend_above(ax)
        set_ticks(ax.yaxis, 5)
    caption = "The mean, the band that holds nine samples in ten, and a few samples as thin lines."
    return ReportFigure(field.format_title("Estimate and uncertainty"), caption, figure)
