"""End-to-end runs with external simulators."""

import json
import shutil
import signal
import tempfile

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from benchmarks import kill_and_resume as resumption
from tests.blackbox.programs import IDENTITY_SCRIPT, make_shell_section, read_lines
from zoapmc.blackbox.counted_simulator import MAX_INITIAL_FAILURES
from zoapmc.blackbox.journal import MIN_OUTAGE_FAILURES
from zoapmc.commands import main
from zoapmc.formats.arrays import write_array
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.fingerprint import compute_fingerprint
from zoapmc.jobs.job import load_job, parse_job
from zoapmc.runs.loop import run_job

Y, NOISE = np.array([0.5, -1.0, 2.0]), 0.1


@pytest.fixture(scope="module", autouse=True)
def _redirect_temporary_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
        yield


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def write_job(directory, simulator):
    """Write a job for `simulator` and return its path. With `IDENTITY_SCRIPT`, the posterior is known."""
    np.savetxt(directory / "y.txt", Y)
    job = {
        "unknown": {"shape": [3]},
        "simulator": simulator,
        "measurement": {"file": "y.txt", "noise_std": NOISE},
        "prior": {"type": "normal", "mean": 0, "std": 1},
        "sampler": {"max_queries": 150},
    }
    (directory / "job.yaml").write_text(yaml.safe_dump(job))
    return directory / "job.yaml"


def invoke_cli(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def solve_job(job, *overrides):
    return run_job(load_job(job, overrides), device="cpu")


def assert_matches_posterior(samples):
    np.testing.assert_allclose(samples.mean(0), Y / (1 + NOISE**2), atol=0.4 * NOISE)
    np.testing.assert_allclose(samples.std(0), NOISE, rtol=0.3)


@pytest.mark.parametrize("fault", ["exit 1", "echo 1 nan 1 > y.txt"])
def test_one_query_in_ten_fails_and_is_counted(tmp_path, fault):
    script = f"""
        echo >> "$1/runs"; {IDENTITY_SCRIPT}
        if [ $(($(wc -l < "$1/runs") % 10)) = 3 ]; then echo >> "$1/faults"; {fault}; fi"""
    result = solve_job(write_job(tmp_path, make_shell_section(script, retries=0)))
    assert result.queries == len(read_lines(tmp_path / "runs")) <= 150
    assert result.failed_queries == len(read_lines(tmp_path / "faults")) > 0
    assert_matches_posterior(result.parts["x"])


def test_transient_license_failures_do_not_change_the_samples(tmp_path):
    baseline = solve_job(write_job(tmp_path, make_shell_section(IDENTITY_SCRIPT)))
    script = f'if mkdir "$1/first" || mkdir "$1/second"; then exit 1; fi; {IDENTITY_SCRIPT}'
    result = solve_job(write_job(tmp_path, make_shell_section(script, backoff=0.01, workers=2)))
    assert result.failed_queries == 2
    np.testing.assert_array_equal(result.parts["x"], baseline.parts["x"])


def test_run_stops_early_when_every_query_fails_and_resumes_after_a_fix(tmp_path):
    script = f"""
        echo >> "$1/runs"; [ -e "$1/fixed" ] && exec {IDENTITY_SCRIPT}
        echo bad deck | tr a-z A-Z; echo no licence | tr a-z A-Z >&2; exit 1"""
    arguments = ("solve", write_job(tmp_path, make_shell_section(script)), "-o", tmp_path / "out")
    failed = invoke_cli(*arguments)
    assert failed.exit_code == 1
    assert all(text in failed.stderr for text in ["sh -c", "BAD DECK", "NO LICENCE"])
    assert any(
        str(kept_directory) in failed.stderr for kept_directory in (tmp_path / "out/run/failed").iterdir()
    )
    assert len(read_lines(tmp_path / "runs")) <= 6 * MAX_INITIAL_FAILURES
    (tmp_path / "fixed").touch()
    assert invoke_cli(*arguments, "--resume").exit_code == 0
    assert json.loads((tmp_path / "out/summary.json").read_text())["failed_queries"] == 0


@pytest.mark.parametrize("last_run", [9, 39])
def test_outage_mid_run_does_not_exhaust_the_budget(tmp_path, last_run):
    script = f"""
        echo >> "$1/runs"; [ -e "$1/fixed" ] || [ $(wc -l < "$1/runs") -le {last_run} ] || exit 1
        awk '{{ printf "%.17g\\n", $1 + 0.3 * sin(2 * $1) }}' x.txt > y.txt"""
    arguments = ("solve", write_job(tmp_path, make_shell_section(script)), "-o", tmp_path / "out")
    assert invoke_cli(*arguments).exit_code == 1
    (tmp_path / "fixed").touch()
    assert invoke_cli(*arguments, "--resume").exit_code == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["failed_queries"] < 3 * MIN_OUTAGE_FAILURES
    assert summary["chi2"] < 3


@pytest.fixture(scope="module")
def uninterrupted_result(tmp_path_factory):
    directory = resumption.write_job(tmp_path_factory.mktemp("uninterrupted") / "job", 4, 200)
    result = solve_job(directory / "job.yaml", "simulator.workers=1")
    assert result.failed_queries > 0
    assert result.queries == resumption.count_runs(directory) <= 200
    return result


def test_worker_count_does_not_change_the_result(tmp_path, uninterrupted_result):
    directory = resumption.write_job(tmp_path / "job", 4, 200)
    result = solve_job(directory / "job.yaml", "simulator.workers=16")
    assert resumption.have_equal_samples(result, uninterrupted_result)
    assert (result.queries, result.failed_queries) == (
        uninterrupted_result.queries,
        uninterrupted_result.failed_queries,
    )


def test_repeatedly_killed_run_resumes_to_the_same_samples(tmp_path, uninterrupted_result):
    directory = resumption.write_job(tmp_path / "job", 4, 200)
    signals_by_fraction = {0.1: signal.SIGKILL, 0.4: signal.SIGTERM, 0.7: signal.SIGKILL}
    statuses = [
        resumption.interrupt_job(directory, f * uninterrupted_result.queries, signal_number=signal_number)
        for f, signal_number in signals_by_fraction.items()
    ]
    assert statuses == [-signal.SIGKILL, 130, -signal.SIGKILL]
    assert resumption.have_equal_samples(resumption.solve_job(directory), uninterrupted_result)
    assert (
        resumption.count_runs(directory) - uninterrupted_result.queries
        <= len(signals_by_fraction) * (resumption.WORKERS + 1)  # those in flight, and a recheck
    )


@pytest.mark.parametrize("example", ["modflow", "bart"])
def test_working_directory_paths_are_not_resolved_as_user_files(example, monkeypatch):
    job = load_job(f"example:{example}")
    original_fingerprint = compute_fingerprint(job)
    monkeypatch.chdir(job.directory)
    assert compute_fingerprint(job) == original_fingerprint
    assert parse_job(job.to_resolved_dict(), job.directory).simulator == job.simulator
    assert invoke_cli("check", "job.yaml", "--no-run").exit_code == 0


def test_the_worker_example_is_fitted():
    assert solve_job("example:worker").chi2 < 2


@require_program("mf6")
def test_modflow_gives_the_dupuit_water_table(tmp_path):
    conductivity, recharge = 10.0, 3e-4
    np.savez(tmp_path / "x.npz", conductivity=np.full((32, 32), conductivity), recharge=recharge)
    assert not invoke_cli(
        "simulate", "example:modflow", "--input", tmp_path / "x.npz", "--output", tmp_path / "h.npy"
    ).exit_code
    wells = [
        line.split()
        for line in read_lines(get_example_directory("modflow") / "model/aquifer.obs")
        if "HEAD" in line
    ]
    from_divide = np.array([100 * (int(well[-1]) - 0.5) for well in wells])
    at_river = 40 + recharge * 3200 * 100 / 500
    expected = np.sqrt(at_river**2 + recharge / conductivity * (3150**2 - from_divide**2))
    heads = np.load(tmp_path / "h.npy")
    np.testing.assert_allclose(heads[0], expected, atol=0.4)  # The river falls 0.5 m each side of its mean.
    assert (heads[1:] < heads[0]).all()


@require_program("mf6")
def test_small_modflow_inversion_recovers_two_parameters(tmp_path):
    directory = shutil.copytree(get_example_directory("modflow"), tmp_path / "job")
    npf = directory / "model/aquifer.npf"
    npf.write_text(npf.read_text().replace("OPEN/CLOSE conductivity.txt", "CONSTANT {{conductivity}}"))
    job = yaml.safe_load((directory / "job.yaml").read_text())
    job["unknown"]["parts"]["conductivity"] = {
        "transform": "log",
        "prior": {"type": "normal", "mean": 2.3, "std": 0.5},
    }
    job["simulator"] |= {"inputs": {}, "render": ["aquifer.rcha", "aquifer.npf"]}
    job |= {"truth": None, "sampler": {"max_queries": 80}}
    (directory / "job.yaml").write_text(yaml.safe_dump(job))
    truth = {"conductivity": 7.0, "recharge": 3.8e-4}
    np.savez(tmp_path / "x.npz", **truth)
    files = ("--input", tmp_path / "x.npz", "--output", directory / "heads.csv")
    assert not invoke_cli("simulate", directory / "job.yaml", *files, "--noise", "--overwrite").exit_code
    result = solve_job(directory / "job.yaml")
    assert result.chi2 < 1.5
    for name, value in truth.items():
        np.testing.assert_allclose(result.parts[name].mean(), value, rtol=0.02)


@require_program("mf6")
def test_modflow_error_message_is_shown(tmp_path):
    directory = shutil.copytree(get_example_directory("modflow"), tmp_path / "job")
    (directory / "model/aquifer.ic").unlink()
    failed = invoke_cli(
        "solve", directory / "job.yaml", "-o", tmp_path / "out", "--set", "simulator.retries=0"
    )
    assert failed.exit_code == 1
    assert "aquifer.ic" in failed.stderr


@require_program("bart")
def test_a_small_bart_inversion_matches_the_gaussian_posterior(tmp_path):
    directory, rng = (
        shutil.copytree(get_example_directory("bart"), tmp_path / "job"),
        np.random.default_rng(0),
    )
    mask, truth = rng.random((6, 8)) < 0.4, rng.normal(size=(6, 8))
    images = np.fft.ifftshift(np.eye(48).reshape(48, 6, 8), axes=(1, 2))
    scanner = np.fft.fftshift(np.fft.fft2(images, norm="ortho"), axes=(1, 2)) * mask
    kspace = np.tensordot(truth.ravel(), scanner, 1)
    write_array(directory / "scanner/mask.cfl", mask)
    write_array(directory / "kspace.cfl", kspace)
    unknown, prior = "unknown={shape: [6, 8]}", "prior={type: normal, mean: 0, std: 1}"
    result = solve_job(
        directory / "job.yaml", unknown, prior, "truth=null", "sampler={max_queries: 200, samples: 400}"
    )
    a = scanner.reshape(48, -1)
    mean = np.linalg.solve((a.conj() @ a.T).real + 0.01**2 * np.eye(48), (a.conj() @ kspace.ravel()).real)
    np.testing.assert_allclose(result.parts["x"].mean(0).ravel(), mean, atol=0.2)
    assert result.chi2 < 1.5
