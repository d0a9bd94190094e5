import csv
import dataclasses
import json
import resource
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from tests.report.synthetic_results import RESULT_FACTORIES, make_result
from zoapmc.errors import JobError
from zoapmc.formats.results import read_result, write_result

FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("kind", RESULT_FACTORIES)
def test_result_round_trip(tmp_path, kind):
    result = RESULT_FACTORIES[kind]()
    write_result(result, tmp_path)
    loaded = read_result(tmp_path)
    assert_equal(dataclasses.asdict(loaded), dataclasses.asdict(result))
    assert list(loaded.parts) == list(result.parts)


def test_hdf5_layout(tmp_path):
    samples = np.array([[1.0, 2.0], [3.0, 6.0]])
    write_result(make_result({"x": samples}), tmp_path / "one")
    write_result(make_result({"k": samples, "r": samples[:, 0]}), tmp_path / "two")
    with h5py.File(tmp_path / "one/result.h5") as one, h5py.File(tmp_path / "two/result.h5") as two:
        assert (one.attrs["format_version"], one.attrs["seed"]) == (1, 7)
        assert json.loads(one.attrs["job"])["simulator"]["type"] == "python"
        assert_array_equal(one["samples"], samples)
        assert_array_equal(one["mean"], [2, 4])
        assert_allclose(two["std/k"], [2**0.5, 8**0.5])
        assert two["mean/r"][()] == 2
    assert not (tmp_path / "one/parameters.csv").exists()


def test_summary_is_strict_json(tmp_path):
    metrics = {"psnr": np.inf, "ssim": np.float32(0.5)}
    result = make_result(
        {"x": np.ones((2, 3))}, chi2=np.nan, metrics=metrics, diagnostics={"linear": np.True_}
    )
    write_result(result, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary.keys() >= {"queries", "failed_queries", "prior_evaluations", "seconds", "warnings"}
    assert summary["chi2"] is None
    assert summary["metrics"] == {"psnr": None, "ssim": 0.5}
    assert summary["diagnostics"] == {"linear": True}
    assert (summary["verdict"], summary["reason"]) == ("approximate", "Raise the budget.")
    checks = [[check[key] for key in ("name", "figure", "limit", "passed")] for check in summary["checks"]]
    assert checks == [["fit", 1.04, 1.5, True], ["halves", None, 1, False]]


def test_parameter_table(tmp_path):
    steps = np.linspace(0, 100, 101)
    parts = {"=SUM(A1)/2": steps, "minus": -steps, "field": np.ones((101, 2))}
    write_result(make_result(parts, prior_samples={"minus": 4 * steps}), tmp_path)
    first, second = csv.DictReader((tmp_path / "parameters.csv").read_text().splitlines())
    assert first["name"] == "'=SUM(A1)/2"
    assert [float(second[key]) for key in ("q05", "median", "q95", "narrowing")] == [-95, -50, -5, 4]
    assert list(read_result(tmp_path).parts) == list(parts)


def test_format_1_opens():
    result = read_result(FORMAT_1)
    assert_array_equal(result.samples["conductivity"], np.arange(24.0).reshape(4, 2, 3))
    assert_array_equal(result.mean["recharge"], 2.5)
    assert_array_equal(result.truth["recharge"], 2)
    assert_array_equal(result.details["wells"], [1 + 2j])
    assert (result.queries, result.chi2, result.seed, result.warnings) == (4200, 1.04, 7, ["A warning."])
    assert result.fit.outputs.shape == (4, 5)
    assert result.verdict is None and not result.checks


def test_unreadable_result_raises(tmp_path):
    with pytest.raises(JobError, match="holds no result"):
        read_result(tmp_path)
    shutil.copy(FORMAT_1 / "result.h5", tmp_path)
    with h5py.File(tmp_path / "result.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(JobError, match=r"format 2.*upgrade"):
        read_result(tmp_path)
    (tmp_path / "result.h5").write_bytes((FORMAT_1 / "result.h5").read_bytes()[:3000])
    with pytest.raises(JobError, match="damaged"):
        read_result(tmp_path)


@pytest.mark.parametrize("max_file_bytes", [0, 3000, 100_000])
def test_full_disk_preserves_previous_result(tmp_path, max_file_bytes):
    write_result(RESULT_FACTORIES["curve"](), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    larger, limits = RESULT_FACTORIES["image"](), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*/result\.h5"):
            write_result(larger, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
