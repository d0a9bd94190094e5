"""Generation of report.html and overview.png from a result, with no other input."""

import base64
import io
import threading
import warnings
from dataclasses import replace
from importlib.metadata import entry_points
from importlib.resources import files
from itertools import islice
from pathlib import Path

import jinja2
import matplotlib.style
import yaml
from PIL import Image

from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.forecasts import build_forecast_row, iter_forecasts
from zoapmc.formats.parameters import build_parameter_rows, get_parameter_names, split_named_parameters
from zoapmc.report.figures import compose_overview, draw_figures
from zoapmc.report.forecasts import draw_forecast_figures
from zoapmc.report.observations import compute_group_fits, find_worst_observations
from zoapmc.report.style import RC_PARAMS, ReportFigure, format_number, render_figure
from zoapmc.result import Result

REPORT_FILE = "report.html"
OVERVIEW_FILE = "overview.png"

_MATPLOTLIB_LOCK = threading.Lock()
"""Matplotlib's settings are global, and a cluster's worker runs several jobs in threads."""
_MAX_FIELDS = 80
_MAX_NAMED_PARAMETERS = 24
_MAX_FORECASTS = 50
_MAX_PARAMETERS = 500
_HEADLINE_METRICS = {
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "accuracy": "Accuracy",
    "spread_over_error": "Spread over error",
    "log_z": "log Z",
    "elbo": "ELBO",
}


def write_report(result: Result, output_directory: Path) -> list[str]:
    """Write the page, the overview and the simulator's exports. Return notes on anything omitted."""
    title, headline_values = _format_title(result), _format_headline_values(result)
    verdict = (result.verdict or "no verdict").capitalize()
    extra_warnings = [warning for warning in result.warnings if warning not in result.reason]
    first_forecasts = list(islice(iter_forecasts(result), _MAX_FORECASTS))
    if result.outputs and result.outputs.names is None and len(result.outputs.forecasts) > _MAX_FORECASTS:
        first_forecasts = []  # such as masked elements, whose first few are uninformative
    displayed, omission_notes = _limit_field_count(
        (
            split_named_parameters(result)
            if len(get_parameter_names(result)) <= _MAX_NAMED_PARAMETERS
            else result
        ).as_real(with_magnitudes=True)
    )
    with _MATPLOTLIB_LOCK, matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        rendered = [
            (report_figure, render_figure(report_figure.figure))
            for report_figure in (*draw_forecast_figures(first_forecasts), *draw_figures(displayed))
        ]
        headline = "   ·   ".join(f"{label} {value}" for label, value in headline_values.items())
        overview_warnings = (
            extra_warnings if result.verdict == "verified" else [result.reason, *extra_warnings]
        )
        images = [image for report_figure, image in rendered if report_figure.is_overview]
        overview_image = compose_overview(f"{verdict}   ·   {title}", headline, overview_warnings, images)
        with matplotlib.rc_context({"text.parse_math": True}):
            simulator_figures, exports, notes = _collect_simulator_outputs(result)
    rendered[1:1] = simulator_figures
    notes += omission_notes
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["cell"] = _format_cell
    page = environment.from_string((files(__package__) / "page.jinja").read_text("utf-8")).render(
        title=title,
        verdict=verdict,
        warnings=extra_warnings,
        headline_values=headline_values,
        result=result,
        notes=notes,
        figures=[
            (report_figure, base64.b64encode(_encode_png(image)).decode(), image.width)
            for report_figure, image in rendered
        ],
        parameters=build_parameter_rows(result)[:_MAX_PARAMETERS],
        forecasts=list(map(build_forecast_row, first_forecasts)),
        groups=compute_group_fits(result.fit),
        worst=find_worst_observations(result.fit),
        job=yaml.safe_dump(result.job, sort_keys=False, allow_unicode=True, default_flow_style=None),
    )
    for name, content in {
        **exports,
        OVERVIEW_FILE: _encode_png(overview_image),
        REPORT_FILE: page.encode(errors="replace"),
    }.items():
        with replace_atomically(Path(output_directory) / Path(name).name) as path:
            path.write_bytes(content)
    return notes


def _limit_field_count(result: Result) -> tuple[Result, list[str]]:
    """Return `result` with at most `_MAX_FIELDS` fields, and a note if any were dropped.

    Even a thumbnail takes time to draw.
    """
    fields = [name for name, samples in result.parts.items() if samples[0].size > 12 or samples.ndim > 2]
    if len(fields) <= _MAX_FIELDS:
        return result, []
    parts = {name: samples for name, samples in result.parts.items() if name not in fields[_MAX_FIELDS:]}
    note = f"The first {_MAX_FIELDS} of {len(fields):,} fields are drawn. result.h5 has them all."
    return replace(result, parts=parts), [note]


def _collect_simulator_outputs(
    result: Result,
) -> tuple[list[tuple[ReportFigure, Image.Image]], dict[str, bytes], list[str]]:
    """Return the rendered figures, exported files and notes of the simulator or target plug-in.

    If the plug-in is missing or fails, only its figures and files are omitted from the report.
    """
    for section, group in (("simulator", "zoapmc.simulators"), ("target", "zoapmc.targets")):
        name = (result.job.get(section) or {}).get("type")
        # The built-in back ends have no figures, and importing one would import torch.
        if name and not any(p.module.startswith("zoapmc.") for p in entry_points(group=group, name=name)):
            from zoapmc.blackbox.simulator import SimulatorSpec

            try:
                spec = SimulatorSpec.lookup(name, group)
                rendered = [
                    (ReportFigure(title, "", f), render_figure(f))
                    for title, f in spec.build_figures(result).items()
                ]
                return rendered, spec.build_exports(result), []
            except Exception as error:
                return [], {}, [f"The figures and files of the '{name}' {section} are left out: {error}"]
    return [], {}, []


def _format_title(result: Result) -> str:
    count = len(next(iter(result.parts.values())))
    source = "Posterior" if result.job.get("simulator") else "Target" if result.job.get("target") else "Prior"
    return f"{source}: {count:,} sample{'s' * (count != 1)}"


def _format_headline_values(result: Result) -> dict[str, str]:
    headline_values = {"Queries": f"{result.queries:,}"}
    if result.failed_queries:
        headline_values["Failed"] = f"{result.failed_queries:,}"
    unit, size = ("h", 3600) if result.seconds > 7200 else ("min", 60) if result.seconds > 180 else ("s", 1)
    headline_values["Time"] = f"{result.seconds / size:.1f} {unit}"
    if result.chi2 is not None:
        headline_values["Reduced χ²"] = format_number(result.chi2)
    metrics = result.metrics
    return headline_values | {
        label: format_number(metrics[key]) for key, label in _HEADLINE_METRICS.items() if key in metrics
    }


def _format_cell(value: object, digits: int = 4) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return format_number(value, digits) if isinstance(value, float) else str(value)


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
