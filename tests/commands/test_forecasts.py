"""Forecasts from `solve`, and the commands `predict` and `export`."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import zoapmc
from tests.report.synthetic_results import make_result
from zoapmc.commands import main
from zoapmc.formats.arrays import read_array
from zoapmc.formats.results import write_result
from zoapmc.jobs.examples import get_example_directory, list_examples
from zoapmc.jobs.job import load_job, parse_job
from zoapmc.runs.assembly import open_problem

JOB = """\
unknown: {shape: [2]}
simulator: {type: python, function: model.py:forward}
measurement: {file: y.csv, columns: value, name: name, group: group, time: t, noise_std: 0.1}
prior: {type: normal}
sampler: {samples: 200}
"""
TABLE = "name,group,t,value\n=later,b,3,\nfirst,a,1,1.0\n<second>,a,2,0.5\nthird,b,2,1.6\n"
MODEL = """\
import os
from pathlib import Path

import numpy as np

def forward(x):
    with open("calls", "a") as file:
        file.write(".")
    if os.path.getsize("calls") == int(os.environ.get("STOP_AT", 0)):
        raise KeyboardInterrupt
    return np.array([x[0] - x[1], x[0], x[1], x[0] + x[1]])

def pumped(x):
    if x[0] > 1.1:
        raise ValueError("the well ran dry")
    return np.array([3 * x[0], 1e30 if x[1] > 0.5 else x[1]])

def broken(x):
    raise ValueError("the mesh is tangled")
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"job.yaml": JOB, "y.csv": TABLE, "model.py": MODEL}.items():
        Path(name).write_text(text)


@pytest.fixture
def solved():
    result = zoapmc.run("job.yaml", "out")
    Path("calls").unlink()
    return result


def run_command(line, status=0):
    outcome = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return outcome.output


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def write_scenario(function):
    Path("other.yaml").write_text(f"simulator: {{type: python, function: 'model.py:{function}'}}")


def test_solve_stores_complete_outputs_and_reports_by_name(solved):
    with h5py.File("out/result.h5") as file:
        values, x = file["outputs/values"][()], file["samples"][()][file["outputs/rows"][()]]
    assert_allclose(values[:, 0], x[:, 0] - x[:, 1])
    (row,) = read_rows("out/forecasts.csv")
    assert (row["name"], int(row["runs"])) == ("'=later", len(values))
    assert float(row["mean"]) == pytest.approx(values[:, 0].mean())
    page = Path("out/report.html").read_text()
    assert all(words in page for words in ("Fit by group", "Fit against time", "&lt;second&gt;", "=later"))
    assert zoapmc.read_result("out").fit.names.tolist() == ["first", "<second>", "third"]


def test_predict_runs_every_sample_and_optionally_the_prior(solved):
    assert "=later" in run_command("predict out -o ahead --prior 300")
    assert (
        Path("calls").stat().st_size == json.loads(Path("ahead/summary.json").read_text())["queries"] == 501
    )  # with one that rechecks the simulator
    (row,) = read_rows("ahead/forecasts.csv")
    assert float(row["q95"]) == pytest.approx(np.quantile(solved.samples @ [1, -1], 0.95))
    assert float(row["prior_q95"]) == pytest.approx(1.645 * 2**0.5, rel=0.2)
    assert "Prior 95%" in Path("ahead/report.html").read_text()
    assert "already holds" in run_command("predict out -o ahead", 2)
    run_command("predict out -o ahead --prior 300 --resume")
    assert Path("calls").stat().st_size == 502
    run_command("predict out -o ahead --samples 7 --overwrite --set simulator.workers=2")
    assert_allclose(zoapmc.read_result("ahead").outputs.values[:, 1:3], solved.samples[:7])


def test_the_report_lists_prior_data_conflicts(solved):
    run_command("predict out -o ahead --prior 100")
    assert not zoapmc.read_result("ahead").conflicts
    assert "data conflict" not in Path("ahead/report.html").read_text()

    Path("y.csv").write_text(TABLE.replace("0.5", "-5").replace("1.6", "-4"))
    (unknown,) = zoapmc.run("job.yaml", "far").conflicts
    assert "x[1]" in unknown and "below" in unknown
    assert "x[1]" in Path("far/report.html").read_text()
    run_command("predict far -o further --prior 100")
    assert zoapmc.read_result("further").conflicts[0] == unknown
    (observation,) = zoapmc.read_result("further").conflicts[1:]
    assert observation.startswith("<second> was measured as -5, but 100 draws")
    assert "&lt;second&gt; was measured" in Path("further/report.html").read_text()


def test_an_interrupted_prediction_repeats_only_the_run_in_flight(solved, monkeypatch):
    monkeypatch.setenv("STOP_AT", "90")
    run_command("predict out -o ahead", 130)
    write_scenario("pumped")
    assert "another prediction" in run_command("predict out --job other.yaml -o ahead", 2)
    run_command("predict out -o ahead")
    assert Path("calls").stat().st_size == 204  # with rechecks of the fit, twice, and of the journal
    assert_array_equal(zoapmc.read_result("ahead").outputs.values[:, 1:3], solved.samples)


def test_a_scenario_needs_only_a_simulator_and_its_failures_are_reported(solved):
    write_scenario("broken")
    assert "tangled" in run_command("predict out --job other.yaml -o ahead", 1)
    write_scenario("pumped")
    assert "ran dry" in run_command("predict out --job other.yaml -o ahead")
    successful = solved.samples[solved.samples[:, 0] <= 1.1]
    first, second = read_rows("ahead/forecasts.csv")
    assert (first["name"], float(first["mean"])) == ("y[0]", pytest.approx(3 * successful[:, 0].mean()))
    assert int(second["runs"]) == (successful[:, 1] <= 0.5).sum() and float(second["q95"]) <= 0.5
    assert "may be biased" in zoapmc.read_result("ahead").reason


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict out -o out --overwrite", "separate directory"),
        ("predict out -o ahead --set unknown.shape=3", "the samples have the shape [2]"),
        ("predict old -o ahead", "--job"),
        ("predict out -o mine", "not written by zoapmc"),
        ("solve job.yaml -o mine", "not written by zoapmc"),
        ("export out --to decks -o decks", "command or pest"),
        ("export out --to pests -o x", "did you mean 'pest'"),
        ("export out --to npy -o x.csv", "end it with .npy"),
        ("export out --to csv -o y.csv", "already exists"),
        ("export out --to h5 -o out/result.h5 --overwrite", "the result itself"),
        ("export old --to npy -o x", "--part"),
    ],
)
def test_invalid_commands_are_rejected(solved, line, message):
    shutil.copytree(Path(__file__).parents[1] / "formats/format-1", "old")
    Path("mine").mkdir()
    Path("mine/forecasts.csv").write_text("mine")
    assert message in run_command(line, 2)
    assert not Path("calls").exists()


@pytest.mark.parametrize(
    ("sampler", "reserve"),
    [
        ("{max_queries: 250}", 50),
        ("{max_queries: 2000}", 100),
        ("{max_queries: 250, samples: 32}", 32),
        ("{max_queries: 250, verify: 3}", 3),
        ("{max_queries: 250, max_time: 60}", 8),
    ],
)
def test_queries_are_reserved_for_named_forecasts(sampler, reserve):
    with open_problem(load_job("example:pest", [f"sampler={sampler}"]), torch.device("cpu")) as problem:
        assert problem.simulator.reserved_queries == reserve


@pytest.mark.parametrize("name", list_examples())
def test_a_resolved_job_round_trips_through_json(name):
    job = load_job(f"example:{name}")
    assert (
        parse_job(json.loads(json.dumps(job.to_resolved_dict())), job.directory).to_resolved_dict()
        == job.to_resolved_dict()
    )


def test_a_pest_model_from_calibration_to_decks_and_ensembles():
    pyemu, arviz = pytest.importorskip("pyemu"), pytest.importorskip("arviz")
    shutil.copytree(get_example_directory("pest"), "aquifer")
    run_command("solve aquifer/job.yaml -o result --set sampler.samples=12 --set sampler.max_queries=120")
    assert [row["name"] for row in read_rows("result/forecasts.csv")] == ["head_at_well", "flow_with_well"]
    assert [row["name"] for row in read_rows("result/parameters.csv")] == ["t1", "t2", "t3", "t4", "recharge"]
    run_command("predict result -o ahead --prior 2")
    result = zoapmc.read_result("ahead")

    run_command("export ahead --to decks -o aquifer/decks")
    subprocess.run(["python3", "aquifer.py"], cwd="aquifer/decks/sample-11", check=True)
    reader = pyemu.pst_utils.InstructionFile("aquifer/aquifer.lst.ins")
    read = reader.read_output_file("aquifer/decks/sample-11/aquifer.lst").obsval
    assert_allclose(read[result.outputs.names], result.outputs.values[11])
    run_command("export ahead --to decks -o again")
    assert not Path("again/sample-00/decks").exists()

    run_command("export ahead --to pest -o ensemble.csv")
    ensemble = pyemu.ParameterEnsemble.from_csv(pyemu.Pst("aquifer/aquifer.pst"), "ensemble.csv")
    assert_allclose(ensemble._df[["t1", "t2", "t3", "t4", "recharge"]], result.samples)

    run_command("export ahead --to arviz -o samples.nc")
    data = arviz.from_netcdf("samples.nc")
    assert_array_equal(data.posterior.x.sel(x_dim_0="recharge")[0], result.samples[:, 4])
    assert_array_equal(data.predictions.forecast.sel(name="head_at_well")[0], result.outputs.values[:, 10])


@pytest.mark.parametrize("name", ["mri", "blackhole", "worker", "facies"])
def test_the_truth_of_an_example_is_predicted_as_it_is_simulated(name):
    job = load_job(f"example:{name}")
    truth = job.truth.read(job.unknown.shape)
    np.save("truth.npy", truth)
    run_command(f"simulate example:{name} --input truth.npy --output y.npy")
    samples = np.stack([truth, truth]).astype(int if name == "facies" else float)
    write_result(
        make_result({"x": samples}, job=job.to_resolved_dict(), job_folder=str(job.directory)), Path("made")
    )
    run_command("predict made -o ahead")
    assert_allclose(
        zoapmc.read_result("ahead").outputs.values[1].ravel(), np.load("y.npy").ravel(), atol=1e-6
    )


@pytest.mark.skipif(not shutil.which("mf6"), reason="mf6 is not on PATH")
def test_decks_run_in_modflow_unchanged_and_give_the_stored_outputs():
    keys = (
        "sampler.max_queries=30",
        "sampler.samples=3",
        "sampler.verify=3",
        "simulator.workers=1",
        "truth=null",
    )
    run_command(f"solve example:modflow -o result --set {' --set '.join(keys)}")
    run_command("export result --to decks -o decks")
    outputs = zoapmc.read_result("result").outputs
    assert outputs.rows.tolist() == [0, 1, 2] and outputs.values.std(0).min() > 0
    for row, stored in enumerate(outputs.values):
        deck = Path(f"decks/sample-{row}")
        assert not (deck / "heads.csv").exists()
        subprocess.run(["mf6"], cwd=deck, check=True, capture_output=True)
        assert_array_equal(np.loadtxt(deck / "heads.csv", delimiter=",", skiprows=1)[:, 1:], stored)


def test_decks_of_a_command():
    Path("k.in").write_text("rate {{rate}}\n")
    keys = {
        "type": "command",
        "command": ["absent"],
        "inputs": {"k.txt": "k"},
        "render": ["k.in"],
        "output": "y",
    }
    parts = {"k": np.arange(6.0).reshape(2, 3), "rate": np.array([0.5, 0.25])}
    write_result(make_result(parts, job={"simulator": keys}, job_folder=str(Path.cwd())), Path("made"))
    run_command("export made --to decks -o decks")
    assert_array_equal(np.loadtxt("decks/sample-1/k.txt"), [3, 4, 5])
    assert Path("decks/sample-1/k.in").read_text().split() == ["rate", "0.25"]
    assert "new or empty directory" in run_command("export made --to decks -o decks --overwrite", 2)
    run_command("export made --to pest -o ensemble.csv")
    assert list(read_rows("ensemble.csv")[0]) == ["real_name", "k_0", "k_1", "k_2", "rate"]


SAMPLES = np.arange(60.0).reshape(3, 4, 5) ** 0.5


def export_samples(model, name, options=""):
    write_result(make_result({"x": SAMPLES}, job={"unknown": {"mask": {"file": model}}}), Path("made"))
    return run_command(f"export made --to {name.partition('.')[2]} -o {name} {options}")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5", "x.mat", "x.csv", "x.tif", "x.cfl"])
def test_arrays(name):
    export_samples("absent.tif", name)
    export_samples("absent.tif", f"mean-{name}", "--what mean")
    assert_allclose(read_array(Path(name)).reshape(SAMPLES.shape), SAMPLES, rtol=1e-6)
    assert_allclose(read_array(Path(f"mean-{name}")), SAMPLES.mean(0), rtol=1e-6)


def test_nifti_keeps_the_inputs_affine():
    nibabel, affine = pytest.importorskip("nibabel"), np.diag([2.0, -3, 4, 1])
    nibabel.Nifti1Image(np.ones((4, 5, 1), np.uint8), affine).to_filename("mask.nii")
    assert "geometry" in export_samples("mask.nii", "x.nii.gz")
    image = nibabel.load("x.nii.gz")
    assert_array_equal(image.affine, affine)
    assert_array_equal(image.get_fdata()[:, :, 0, 2], SAMPLES[2])


def test_fits_keeps_the_inputs_coordinates():
    fits = pytest.importorskip("astropy.io.fits")
    fits.PrimaryHDU(np.ones((4, 5)), fits.Header({"CRVAL1": 187.7, "CDELT1": 0.5})).writeto("sky.fits")
    export_samples("absent", "x.fits", "--like sky.fits")
    assert (fits.getval("x.fits", "CRVAL1"), fits.getval("x.fits", "CDELT1")) == (187.7, 0.5)
    assert_array_equal(fits.getdata("x.fits"), SAMPLES)


def test_geotiff_keeps_the_inputs_tags():
    import tifffile

    tags = [(33550, 12, 3, (30.0, 30.0, 0.0), True), (34737, 2, 0, "WGS 84|", True)]
    tifffile.imwrite("map.tif", np.ones((4, 5)), extratags=tags)
    export_samples("map.tif", "x.tif")
    with tifffile.TiffFile("x.tif") as file:
        assert [file.pages.first.tags[code].value for code in (33550, 34737)] == [(30, 30, 0), "WGS 84|"]
        assert_array_equal(file.asarray(), SAMPLES)


def test_samples_of_a_multiband_geotiff_are_bands_of_one_page():
    import tifffile

    samples, tags = np.stack([SAMPLES, -SAMPLES]), [(33550, 12, 3, (30.0, 30.0, 0.0), True)]
    tifffile.imwrite("map.tif", SAMPLES, photometric="minisblack", planarconfig="separate", extratags=tags)
    write_result(make_result({"x": samples}), Path("made"))
    run_command("export made --to tif -o x.tif --like map.tif")
    with tifffile.TiffFile("x.tif") as file:
        assert len(file.pages) == 1
        assert_array_equal(file.pages.first.asarray(), samples.reshape(6, 4, 5))


def test_a_netcdf_variable_is_named_even_beside_a_coordinate_of_its_name():
    import xarray as xr

    xr.DataArray(np.ones((4, 5)), {"x": np.arange(5)}, ["y", "x"], name="k").to_netcdf("grid.nc")
    export_samples("grid.nc", "x.nc")
    assert_array_equal(xr.load_dataset("x.nc")["x_values"], SAMPLES)


def test_netcdf_keeps_the_inputs_coordinates():
    import xarray as xr

    xr.DataArray(np.ones((4, 5)), {"north": [9, 7, 5, 3]}, ["north", "east"], name="k").to_netcdf("grid.nc")
    export_samples("grid.nc", "x.nc")
    assert_array_equal(xr.load_dataarray("x.nc").sel(north=7), SAMPLES[:, 1])


def test_output_for_185_parts_is_truncated():
    from PIL import Image

    parts = {f"zone{i}": {"shape": [13] if i < 20 else None} for i in range(185)}
    keys = {
        "unknown": {"parts": parts},
        "prior": {"type": "normal"},
        "sampler": {"samples": 8},
        "simulator": {"type": "python", "function": "zones.py:forward"},
        "measurement": {"file": "y.csv", "columns": "value", "noise_std": 1},
        "truth": {name: 1.0 for name, part in parts.items() if not part["shape"]},
    }
    Path("zones.py").write_text("def forward(x):\n    return x['zone0'][:4]\n")
    Path("zones.yaml").write_text(json.dumps(keys))
    assert len(run_command("solve zones.yaml -o zones")) < 1200
    assert Image.open("zones/overview.png").height <= 1560
