import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from zoapmc.commands import main
from zoapmc.samplers.surrogate.strategies.characterization import TAIL_POINT_COUNT

JOB = """\
unknown: {shape: [3]}
simulator: {type: python, function: model.py:forward}
measurement: {file: y.npy, noise_std: 1e-1}
prior: {type: normal, mean: 0, std: 1}
"""
MODEL = """\
import numpy as np

def forward(x):
    return np.array([x[0] + x[1], x[2], 2 * x[0], 0.5 * x[1]])

def broken(x):
    raise ValueError("the mesh is tangled")

def short(x):
    return x

def nothing(x):
    pass

def log_density(x):
    return -((x - 2) ** 2).sum(1) / 2
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(JOB)
    (tmp_path / "model.py").write_text(MODEL)
    np.save("y.npy", [1.0, 0.5, 0.6, 0.35])
    return tmp_path


def run_command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_solve_writes_the_output_directory(directory):
    run = run_command("solve job.yaml -o out --set sampler.samples=300")
    assert run.exit_code == 0 and "300 samples" in run.stdout and "sampling" in run.stderr
    with h5py.File("out/result.h5") as file:
        assert file["samples"].shape == (300, 3)
        np.testing.assert_allclose(file["mean"], [0.3, 0.7, 0.5], atol=0.05)
    assert 0 < json.loads((directory / "out/summary.json").read_text())["queries"] < 30 + TAIL_POINT_COUNT
    assert (directory / "out/report.html").exists() and (directory / "out/overview.png").exists()
    assert run_command("solve job.yaml -o out").exit_code == 2


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ("simulator.function=model.py:broken", 1, "ValueError: the mesh is tangled"),
        ("simulator.function=model.py:short", 2, "returns the shape (3,), but the measurement has (4,)"),
        ("simulator.function=model.py:nothing", 2, "should return an array of numbers, not None"),
        ("simulator.function=model.py:foward", 2, "did you mean 'forward'"),
        ("simulator.function=absent.py:f", 2, "absent.py does not exist"),
        ("measurement.file=absent.npy", 2, "absent.npy"),
        (
            "measurement.noise_std=y_std.npy",
            2,
            "noise_std should be positive and finite, but is 0 at entry (2,)",
        ),
        ("measurement.noise_std=null", 2, "noise_std is missing"),
        ("truth=y.npy", 2, "y.npy"),
    ],
)
def test_an_error_gives_one_message_and_the_corrected_job_runs(change, status, message, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    np.save("y_std.npy", [1.0, 1, 0, 1])
    run = run_command(f"solve job.yaml -o out --set {change}")
    assert run.exit_code == status and message in run.stderr
    assert "Traceback" not in run.output and run.stderr.count("Error: ") <= 2
    assert run_command("solve job.yaml -o out").exit_code == 0


def test_a_flat_text_measurement_is_read_in_row_major_order(directory):
    (directory / "model.py").write_text("def forward(x):\n    return x\n")
    (directory / "y.txt").write_text("1\n2\n3\n4\n5\n6\n")
    assert (
        run_command("solve job.yaml -o out --set measurement.file=y.txt --set unknown.shape=[2,3]").exit_code
        == 0
    )
    with h5py.File("out/result.h5") as file:
        np.testing.assert_allclose(file["mean"], [[1, 2, 3], [4, 5, 6]], atol=0.1)


def test_sample_takes_a_target_or_the_prior_alone(directory):
    target = "{type: python, function: model.py:log_density, batched: true}"
    (directory / "target.yaml").write_text(
        f"unknown: {{shape: [2]}}\ntarget: {target}\nsampler: {{steps: 300}}"
    )
    for name, mean in (("target", 2), ("job", 0)):
        assert run_command(f"sample {name}.yaml -o {name}").exit_code == 0
        with h5py.File(f"{name}/result.h5") as file:
            np.testing.assert_allclose(file["mean"], mean, atol=0.2)


def test_simulate_is_noiseless_by_default():
    np.save("x.npy", [1.0, 2, 3])
    assert run_command("simulate job.yaml --input x.npy --output clean.npy").exit_code == 0
    assert run_command("simulate job.yaml --input x.npy --output noisy.npy --noise").exit_code == 0
    np.testing.assert_array_equal(np.load("clean.npy"), [3, 3, 2, 1])
    assert 0.01 < np.std(np.load("noisy.npy") - np.load("clean.npy")) < 0.3


def test_check_reports_on_the_simulator_and_no_run_imports_nothing(directory):
    lines = dict((line[:20].strip(), line[20:]) for line in run_command("check job.yaml").stdout.splitlines())  # noqa: C402
    assert (lines["linear"], lines["repeatable"]) == ("yes", "yes") and "about" in lines["forecast queries"]
    assert run_command("check job.yaml --set simulator.function=model.py:broken").exit_code == 1
    (directory / "model.py").write_text("open('imported', 'w')")
    run = run_command("check job.yaml --no-run")
    assert run.exit_code == 0 and "model.py:forward" in run.stdout and not (directory / "imported").exists()


@pytest.mark.parametrize(
    "keys",
    [
        "simulator.function=model.py:short",
        "simulator.function=model.py:broken",
        "measurement.file=model.py",
        "truth=y.npy",
        "sampler.max_queries=5",
        "sampler.estimator=page --set sampler.max_queries=5",
        "sampler.type=fors --set sampler.max_queries=5",
        "sampler.samples=100000000000",
    ],
)
def test_check_and_solve_exit_with_the_same_status(keys):
    checked, solved = (
        run_command(f"{command} job.yaml --set {keys}") for command in ("check", "solve -o out")
    )
    assert checked.exit_code == solved.exit_code != 0
    assert "valid" not in checked.stdout


def test_init_lists_and_copies_examples_without_overwriting():
    assert "mri" in run_command("init").stdout
    assert run_command("init mri").exit_code == 2
    assert (
        run_command("init mri -o mine").exit_code
        == run_command("check mine/job.yaml --no-run").exit_code
        == 0
    )


def test_the_mri_example_beats_zero_filling(directory):
    assert run_command("solve example:mri -o out --set sampler.steps=60").exit_code == 0
    summary = json.loads((directory / "out/summary.json").read_text())
    assert summary["queries"] < 150 and 0.8 < summary["chi2"] < 1.3
    assert summary["metrics"]["psnr"] > 24 and 0.7 < summary["metrics"]["spread_over_error"] < 1.3


def test_help_imports_no_large_library():
    code = "import sys; from zoapmc.commands import main; main(['--help'], standalone_mode=False)"
    code += "; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "solve" in modules and not {"torch", "numpy", "pydantic"} & set(modules)
