"""Figure readability: logarithmic fields, a std far below the error, and many parts."""

import numpy as np
import pytest
from matplotlib.colors import LogNorm
from PIL import Image

from tests.report.synthetic_results import make_field, make_result
from zoapmc.report.figures import draw_figures
from zoapmc.report.page import write_report


def get_images(result):
    return [ax.images[0] for ax in next(draw_figures(result)).figure.axes if ax.images]


@pytest.mark.parametrize("transform", ["log", "log10"])
@pytest.mark.parametrize("name", ["x", "conductivity"])
def test_log_field_uses_log_scale(transform, name):
    section = {"transform": transform}
    job = {"unknown": section if name == "x" else {"parts": {name: section}}}
    samples = make_field((10, 12))[0]
    mean, deviation = get_images(make_result({name: 10**samples}, job=job))
    assert isinstance(mean.norm, LogNorm)
    np.testing.assert_allclose(deviation.get_array(), samples.std(0, ddof=1))
    curve = next(draw_figures(make_result({name: 10 ** make_field((40,))[0]}, job=job))).figure
    assert curve.axes[0].get_yscale() == "log"


def test_std_far_below_error_uses_separate_scale():
    samples, truth = make_field((10, 12))
    *_, deviation, error = get_images(make_result({"x": samples}, {"x": truth}))
    assert deviation.norm.vmax == error.norm.vmax
    result = make_result({"x": samples}, {"x": truth + 5})
    *_, deviation, error = get_images(result)
    assert np.median(deviation.norm(deviation.get_array().data).data) > 0.3 and error.norm.vmax > 5
    assert "its own scale" in next(draw_figures(result)).caption


def test_overview_height_is_limited_with_many_parts(tmp_path):
    rng = np.random.default_rng(0)
    fields = {f"layer {i}": make_field((8, 8) if i % 2 else (20,), 40)[0] for i in range(14)}
    scalars = {f"k{i}": rng.normal(size=40) * (0.01 if i == 150 else 1) for i in range(171)}
    prior = {name: rng.normal(size=500) for name in scalars}
    result = make_result(fields | scalars, prior_samples=prior, warnings=["word " * 2700] * 9)
    write_report(result, tmp_path)
    assert Image.open(tmp_path / "overview.png").height <= 1560
    assert "Further fields, from layer 8" in (tmp_path / "report.html").read_text()
    titles = {
        report_figure.title: [ax.get_title() or ax.get_title("left") for ax in report_figure.figure.axes]
        for report_figure in draw_figures(result)
    }
    assert titles["Parameters"][0] == "k150"
    assert titles["Further fields, from layer 8"] == list(fields)[8:]
