"""Runs that are killed, and resumed in a new process."""

import os
import signal
import time

import numpy as np
import pytest
import yaml

import zoapmc
from tests.blackbox.programs import make_shell_section, wait_until
from tests.runs.processes import count_calls, run_to_completion, start_process
from zoapmc.jobs.job import load_job
from zoapmc.runs.output_directory import OutputDirectory

KILL_COUNT = 10
MODEL = """
import time
from pathlib import Path

def record_call():
    with Path(__file__).with_name("runs").open("a") as file:
        file.write("\\n")
    time.sleep(0.001)

def forward(x):
    record_call()
    return x

def slow(x):
    record_call()
    while Path(__file__).with_name("runs").stat().st_size == 20:
        time.sleep(0.01)
    return x

def log_density(x):
    record_call()
    return -(x * x).sum() / 2
"""
PYTHON = {"type": "python", "function": "model.py:forward"}
SIMULATORS = {"python": PYTHON, "command": make_shell_section('echo >> "$1/runs"; cp x.txt y.txt', workers=2)}
TRAINING_KEYS = {"updates": 24, "batch": 8, "chains": 8, "width": 16, "samples": 50, "max_queries": 700}
SAMPLERS = {
    "secant": {"samples": 20},
    "page": {"estimator": "page", "samples": 4, "max_queries": 500},
    "fors": {"type": "fors", "samples": 16, "max_queries": 400},
    "discrete-diffusion": {"surrogate": False, **TRAINING_KEYS},
    "discrete-bridge": {
        "type": "discrete-bridge",
        "source": "source.npy",
        "rounds": 2,
        "steps": 4,
        **TRAINING_KEYS,
    },
}


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])


def write_job(directory, simulator, sampler, **sections):
    size = 40 if sampler == "secant" else 10 if "discrete" in sampler else 2
    (directory / "model.py").write_text(MODEL)
    np.save(directory / "y.npy", np.arange(size) % 2)
    np.save(directory / "source.npy", np.random.default_rng(0).integers(2, size=(50, size)))
    job = {
        "unknown": {"shape": [size], "categories": 2 if "discrete" in sampler else None},
        "simulator": simulator,
        "measurement": {"file": "y.npy", "noise_std": 0.7},
        "prior": None if "discrete" in sampler else {"type": "normal"},
        "sampler": SAMPLERS[sampler],
    }
    (directory / "job.yaml").write_text(yaml.safe_dump({k: v for k, v in (job | sections).items() if v}))
    return directory / "job.yaml"


def run_with_repeated_kills(job):
    """Return the result of an uninterrupted run of `job`, and that of a run killed `KILL_COUNT` times."""
    directory, rng = job.parent, np.random.default_rng(0)
    uninterrupted = zoapmc.run(job, device="cpu")
    assert count_calls(directory) == uninterrupted.queries
    (directory / "runs").unlink()
    exit_codes = []
    for kill_at in np.sort(rng.integers(1, uninterrupted.queries, KILL_COUNT)):
        kill_at = max(kill_at, count_calls(directory) + 1)
        process = start_process(job, directory / "out", checkpoint_seconds=rng.choice([0, 15]))
        while count_calls(directory) < kill_at and process.is_alive():
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, 0.002))
        process.kill()
        process.join()
        exit_codes.append(process.exitcode)
    assert -signal.SIGKILL in exit_codes and set(exit_codes) <= {0, -signal.SIGKILL}
    run_to_completion(job, directory / "out")
    return uninterrupted, zoapmc.read_result(directory / "out")


@pytest.mark.parametrize("simulator", SIMULATORS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_run_killed_at_random_times_repeats_only_queries_in_flight(tmp_path, sampler, simulator):
    uninterrupted, resumed = run_with_repeated_kills(write_job(tmp_path, SIMULATORS[simulator], sampler))
    np.testing.assert_array_equal(resumed.samples, uninterrupted.samples)
    in_flight = KILL_COUNT * (SIMULATORS[simulator].get("workers", 1) + 1)  # with a recheck per session
    # A run is counted just before it starts, so a kill may fall between the two.
    assert count_calls(tmp_path) <= resumed.queries <= uninterrupted.queries + in_flight


def test_a_traced_function_repeats_its_step_and_is_counted(tmp_path):
    target = {"type": "python", "function": "model.py:log_density"}
    sections = {"target": target, "measurement": None, "prior": None}
    job = write_job(tmp_path, None, "fors", **sections)
    job.write_text(job.read_text().replace("max_queries: 400", "max_queries: 5000"))
    (tmp_path / "model.py").write_text(MODEL.replace("0.001", "0"))
    uninterrupted, resumed = run_with_repeated_kills(job)
    np.testing.assert_array_equal(resumed.samples, uninterrupted.samples)
    assert count_calls(tmp_path) <= resumed.queries <= count_calls(tmp_path) + KILL_COUNT


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGHUP])
def test_max_queries_and_the_query_count_hold_after_a_kill(tmp_path, stop_signal):
    job = write_job(tmp_path, PYTHON | {"function": "model.py:slow"}, "secant")
    # The query in flight and the recheck each displace one of the three verification queries.
    job.write_text(job.read_text().replace("samples: 20", "samples: 20\n  max_queries: 50\n  verify: 3"))
    process = start_process(job, tmp_path / "out")
    wait_until(lambda: count_calls(tmp_path) == 20)
    os.kill(process.pid, stop_signal)
    process.join()
    checkpoint = OutputDirectory(tmp_path / "out").load_checkpoint(load_job(job), "cpu", True, False)
    assert (process.exitcode, checkpoint.steps > 0) == (
        (130, True) if stop_signal == signal.SIGHUP else (-stop_signal, False)
    )
    run_to_completion(job, tmp_path / "out")
    assert zoapmc.read_result(tmp_path / "out").queries == count_calls(tmp_path) <= 50
