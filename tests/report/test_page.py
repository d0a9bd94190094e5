import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from PIL import Image

from tests.report.synthetic_results import RESULT_FACTORIES, make_field, make_result
from zoapmc.blackbox.simulator import SimulatorSpec
from zoapmc.commands import main
from zoapmc.report.figures import draw_figures
from zoapmc.report.page import write_report
from zoapmc.report.style import render_figure

ESTIMATE = "Estimate and uncertainty"
FIT = "Fit to the data"


class PageParser(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("kind", "titles"),
    [
        ("image", [ESTIMATE, "Samples", FIT]),
        ("colour", [ESTIMATE, "Samples", FIT]),
        ("categories", [ESTIMATE, "Samples", FIT]),
        ("curve", [ESTIMATE, FIT]),
        ("parameters", ["Parameters", "Pairs", FIT]),
        (
            "volume",
            [
                *(f"{ESTIMATE}, {sliced}" for sliced in ("[:, :, 6]", "[15, :, :]", "[:, 20, :]")),
                "Samples",
                FIT,
            ],
        ),
    ],
)
def test_figure_titles_by_result_kind(kind, titles):
    assert [report_figure.title for report_figure in draw_figures(RESULT_FACTORIES[kind]())] == titles


def test_panel_values_match_titles():
    samples, truth = make_field((10, 12))
    figure = next(draw_figures(make_result({"x": samples}, {"x": truth}))).figure
    displayed = {
        ax.get_title() or ax.get_title("left"): ax.images[0].get_array() for ax in figure.axes if ax.images
    }
    mean, std = samples.mean(0), samples.std(0, ddof=1)
    expected = {"Mean": mean, "Truth": truth, "Standard deviation": std, "Absolute error": abs(mean - truth)}
    np.testing.assert_equal(displayed, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "samples",
    [
        np.zeros((1, 5, 5)),
        np.full((1, 2), 3.0),
        np.ones((2, 20), int),
        np.arange(8).reshape(4, 2) % 3,
        1e-30 * make_field((2, 300))[0],
        make_field((2, 5, 6, 7))[0],
        1e12 + np.arange(30.0),
        np.where(np.arange(30) < 4, np.nan, make_field((30,))[0]),
    ],
    ids=lambda samples: f"{samples.dtype}{samples.shape}",
)
def test_degenerate_samples_are_drawn(samples):
    result = make_result({"x": samples}, fit=None, chi2=None, history=np.empty((0, 2)))
    assert np.asarray(render_figure(next(draw_figures(result)).figure)).std() > 5


def test_page_is_self_contained_and_escapes_text(tmp_path):
    text = "<script>$\\nope{$</script>"
    result = RESULT_FACTORIES["aquifer"]()
    result = replace(
        result, parts=result.parts | {text: result.parts["recharge"]}, warnings=[text], job={"note": text}
    )
    assert write_report(result, tmp_path) == []
    page = PageParser(tmp_path)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "iframe", "a"}
    assert [keys["src"][:14] for tag, keys in page.tags if tag == "img"] == ["data:image/png"] * 5
    assert page.text.index(text) < page.text.index("4,200")
    assert page.text.index("Approximate. Raise the budget.") < page.text.index(text)
    assert Image.open(tmp_path / "overview.png").width == 1560


def test_simulator_adds_figures_and_exports(tmp_path, monkeypatch):
    class CustomSimulatorSpec(SimulatorSpec):
        build_figures = classmethod(lambda cls, result: {"The sky": Figure()})
        build_exports = classmethod(lambda cls, result: {"mean.fits": b"bytes"})

    monkeypatch.setattr(SimulatorSpec, "lookup", lambda name, group: CustomSimulatorSpec)
    write_report(replace(RESULT_FACTORIES["curve"](), job={"simulator": {"type": "own"}}), tmp_path)
    assert "The sky" in PageParser(tmp_path).text
    assert (tmp_path / "mean.fits").read_bytes() == b"bytes"


def test_missing_plugin_adds_note(tmp_path):
    (note,) = write_report(
        replace(RESULT_FACTORIES["curve"](), job={"simulator": {"type": "sonar"}}), tmp_path
    )
    assert re.search("'sonar' simulator are left out", note)
    assert note in PageParser(tmp_path).text


def test_report_command_needs_only_the_result(tmp_path):
    assert CliRunner().invoke(main, ["report", str(tmp_path)]).exit_code == 2
    (tmp_path / "result.h5").write_bytes(
        (Path(__file__).parents[1] / "formats/format-1/result.h5").read_bytes()
    )
    assert CliRunner().invoke(main, ["report", str(tmp_path)]).exit_code == 0
    text = PageParser(tmp_path).text
    assert "A warning." in text and "No verdict." in text and "Verified" not in text
