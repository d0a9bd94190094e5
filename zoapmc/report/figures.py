"""Selection of a result's figures, and composition of the overview image."""

from collections.abc import Iterator
from dataclasses import replace
from textwrap import wrap

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from zoapmc.report.fields import Field, draw_field_figures, draw_thumbnails
from zoapmc.report.fit import draw_fit_figures
from zoapmc.report.marginals import Parameter, draw_parameter_figures
from zoapmc.report.style import FIGURE_WIDTH, GRAY, ReportFigure, render_figure
from zoapmc.result import Result

_MAX_PARAMETER_VECTOR_LENGTH = 12
"""A vector up to this length is drawn as separate parameters, not as a curve."""
_MAX_FIELDS = 8
"""The number of fields drawn in full; the others get thumbnails."""
_MAX_OVERVIEW_FIELDS = 2
"""The number of those fields that the overview includes."""
_MAX_WARNINGS = 3
_MAX_WARNING_LINES = 3
"""The warning limits apply to the overview only. The page shows all warnings in full."""
_MAX_HEIGHT = 1560
"""The height limit of the overview in pixels, equal to its width."""


def draw_figures(result: Result) -> Iterator[ReportFigure]:
    parameters, fields = [], []
    for name, samples in result.parts.items():
        shape = tuple(size for size in samples.shape[1:] if size > 1)
        truth = result.truth[name].reshape(shape) if name in result.truth else None
        samples = samples.reshape(len(samples), *shape)
        if len(shape) > 1 or samples[0].size > _MAX_PARAMETER_VECTOR_LENGTH:
            unknown = result.job.get("unknown") or {}
            section = (unknown.get("parts") or {}).get(name, unknown)
            prior = section.get("prior") or result.job.get("prior") or {}
            is_log = section.get("transform") in ("log", "log10")
            is_image = prior.get("type") in ("diffusers", "vq")
            fields.append(Field(name if result.has_parts else "", samples, truth, is_log, is_image))
            continue
        for index in np.ndindex(shape):
            values = samples[(slice(None), *index)]
            if np.isfinite(values).all():
                true_value = float(truth[index]) if truth is not None and np.isfinite(truth[index]) else None
                prior_samples = None if index else result.prior_samples.get(name)
                parameters.append(Parameter(f"{name}{list(index) or ''}", values, true_value, prior_samples))
    for field_index, field in enumerate(fields[:_MAX_FIELDS]):
        for report_figure in draw_field_figures(field, gallery_rows=1 if result.job.get("simulator") else 2):
            is_excluded = len(fields) > _MAX_OVERVIEW_FIELDS and (
                field_index >= _MAX_OVERVIEW_FIELDS or report_figure.title == field.format_title("Samples")
            )
            yield replace(report_figure, is_overview=False) if is_excluded else report_figure
    yield from draw_thumbnails(fields[_MAX_FIELDS:])
    if parameters:
        yield from draw_parameter_figures(parameters)
    yield from draw_fit_figures(result)


def compose_overview(
    title: str, headline: str, warnings: list[str], images: list[Image.Image]
) -> Image.Image:
    """Return the `images` that fit `_MAX_HEIGHT`, stacked under `title`, `headline` and `warnings`."""
    lines = [(title, 14, "bold", None), (headline, 10.5, "normal", GRAY)]
    for text in warnings[:_MAX_WARNINGS]:
        wrapped = wrap(f"⚠ {text}", 140, max_lines=_MAX_WARNING_LINES, placeholder=" …")
        lines += [(line, 10.5, "normal", "#b42318") for line in wrapped]
    if len(warnings) > _MAX_WARNINGS:
        lines.append((f"The report has {len(warnings) - _MAX_WARNINGS:,} more.", 10.5, "normal", "#b42318"))
    heading = Figure(figsize=(FIGURE_WIDTH, 0.25 + 0.27 * len(lines)))
    for row, (text, size, weight, text_color) in enumerate(lines):
        y = 1 - (0.36 + 0.27 * row) / heading.get_figheight()
        heading.text(0.16 / FIGURE_WIDTH, y, text, size=size, weight=weight, color=text_color)
    images = [render_figure(heading), *images]
    while len(images) > 3 and sum(image.height for image in images) > _MAX_HEIGHT:
        del images[-2]  # the last one is the fit
    canvas = Image.new("RGB", (images[0].width, sum(image.height for image in images)), "white")
    top = 0
    for image in images:
        canvas.paste(image, (0, top))
        top += image.height
    return canvas
