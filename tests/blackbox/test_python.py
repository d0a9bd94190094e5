"""A Python function as the simulator, in this process and in child processes."""

import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import zoapmc
from tests.blackbox.programs import (
    build_simulator,
    evaluate_rows,
    list_running_pids,
    make_indexed_rows,
    read_lines,
    wait_until,
)
from tests.problems import make_job, make_linear_problem
from zoapmc.blackbox import in_process, journal
from zoapmc.blackbox.seeds import compute_query_seed

MATRIX, DATA, MEAN, _ = make_linear_problem()
MODEL = """
import ctypes, os, random, time
from pathlib import Path
import numpy as np

HERE, OFFSET = Path(__file__).parent, np.random.normal(size=2)

def noisy(x):
    return x + OFFSET + np.random.normal(0, 0.01, 2) + random.gauss(0, 0.01)

def crash_or_hang(x):
    if x[0] == 1:
        ctypes.string_at(0)
    if x[0] == 2:
        (HERE / "pids").write_text(f"{os.getpid()}\\n")
        time.sleep(600)
    return None if x[0] == 3 else x

def forward(x):
    with (HERE / "runs").open("a") as file:
        file.write("\\n")
    if (HERE / "runs").stat().st_size > 25:
        raise KeyboardInterrupt
    return 2 * x
"""


@pytest.fixture(autouse=True)
def write_model(tmp_path, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    (tmp_path / "model.py").write_text(MODEL)


def make_python_section(function, **keys):
    return {"type": "python", "function": function, **keys}


def add_simulator_keys(problem, **keys):
    return problem | {"simulator": problem["simulator"] | keys}


@pytest.mark.parametrize("failing_call", [1, 20])
@pytest.mark.parametrize("return_value", [None, DATA[:7], DATA + 1j, "diverged"], ids=range(4))
def test_malformed_return_value_is_a_failed_query_that_reports_its_input(return_value, failing_call):
    calls = []

    def solver(x):
        calls.append(x)
        return return_value if len(calls) == failing_call else MATRIX @ x

    result = zoapmc.run(make_job(solver, DATA, [40]))
    assert (result.failed_queries, result.queries) == (1, len(calls))
    assert f"to {calls[failing_call - 1].max():.4g}" in " ".join(result.warnings)
    np.testing.assert_allclose(result.mean, MEAN, atol=0.2)


def test_a_crash_and_a_hang_are_failed_queries_in_child_processes(tmp_path):
    with build_simulator(
        tmp_path, make_python_section("model.py:crash_or_hang", workers=2, timeout=3)
    ) as simulator:
        results = [
            evaluate_rows(simulator, make_indexed_rows(5)[[row, 4]], start_index=2 * row) for row in range(4)
        ]
    assert all(result.outputs[1].tolist() == [4, 4.5] for result in results)
    assert [bool(result.outputs[0].isnan().any()) for result in results] == [False, True, True, True]
    for result, cause in zip(results[1:], ["SIGSEGV", "time limit of 3 s", "not None"], strict=True):
        assert cause in result.failure_message and ".5]" in result.failure_message
    assert not list_running_pids(tmp_path / "pids")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_hanging_child_process_does_not_outlive_zoapmc(tmp_path, signal_number):
    section = make_python_section("model.py:crash_or_hang", workers=1)
    code = f"""if True:
        import pathlib, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        from tests.blackbox.programs import build_simulator, evaluate_rows, make_indexed_rows
        with build_simulator(pathlib.Path(sys.argv[1]), {section}) as simulator:
            evaluate_rows(simulator, make_indexed_rows(3)[2:])
    """
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: read_lines(tmp_path / "pids"))
        process.send_signal(signal_number)
    wait_until(lambda: not list_running_pids(tmp_path / "pids"))


def test_closure_runs_in_child_processes_and_load_errors_are_reported(tmp_path):
    lock, scale = threading.Lock(), 3
    with build_simulator(
        tmp_path, make_python_section(lambda x: [scale * x[0], os.getpid()], workers=1)
    ) as simulator:
        value, pid = evaluate_rows(simulator, make_indexed_rows(2)).outputs[1].tolist()
    assert value == 3 and pid != os.getpid()
    with pytest.raises(zoapmc.JobError, match=r"file\.py:name"):
        build_simulator(tmp_path, make_python_section(lambda x: lock and x, workers=1))
    with pytest.raises(zoapmc.JobError, match="did you mean 'noisy'"):
        build_simulator(tmp_path, make_python_section("model.py:nosy", workers=1))


def test_stochastic_function_gives_the_same_samples_for_any_worker_count(tmp_path):
    problem = make_job(f"{tmp_path}/model.py:noisy", [1.0, 2.0], [2], max_queries=60)
    np.random.seed(5)
    random.seed(5)
    first, second, parallel = (zoapmc.run(add_simulator_keys(problem, workers=n)) for n in (None, None, 3))
    np.testing.assert_array_equal(first.samples, second.samples)
    np.testing.assert_array_equal(first.samples, parallel.samples)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(5).rand(), random.Random(5).random())


@pytest.mark.parametrize("batched", [False, True])
def test_each_query_has_a_distinct_seed(tmp_path, batched):
    def return_seed(x, seed):
        return np.stack([seed, seed], -1)

    with build_simulator(tmp_path, make_python_section(return_seed, batched=batched)) as simulator:
        seeds = evaluate_rows(simulator, make_indexed_rows(3), start_index=7).outputs[:, 0].tolist()
    assert seeds == [compute_query_seed(0, query_index) for query_index in (7, 8, 9)]
    assert len({*seeds, compute_query_seed(1, 7)}) == 4
    with build_simulator(
        tmp_path, make_python_section(lambda x, seed=4: x * seed), has_work_directory=False
    ) as simulator:
        assert evaluate_rows(simulator, make_indexed_rows(2)).outputs[1, 0] == 4
    with build_simulator(
        tmp_path, make_python_section(lambda x: torch.randn(2)), has_work_directory=False
    ) as simulator:
        first, second = (evaluate_rows(simulator, make_indexed_rows(2)).outputs for _ in range(2))
    assert first.equal(second) and not first[0].equal(first[1])


def run_until_interrupted(directory):
    problem = make_job(f"{directory}/model.py:forward", np.ones(40), [40], samples=8)
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(problem, directory / "out")
    return problem, MODEL.replace("> 25", "> 1e9")


def test_edited_function_resumes_if_it_reproduces_its_outputs(tmp_path):
    problem, fixed_source = run_until_interrupted(tmp_path)
    (tmp_path / "model.py").write_text(fixed_source)
    resumed = zoapmc.run(problem, tmp_path / "out", resume=True)
    assert resumed.queries == len(read_lines(tmp_path / "runs"))
    uninterrupted = zoapmc.run(problem)
    np.testing.assert_array_equal(resumed.samples, uninterrupted.samples)
    assert resumed.queries - uninterrupted.queries == 3  # the interrupted query and two reference evaluations
    (tmp_path / "model.py").write_text(f"{fixed_source}# a comment\n")
    assert zoapmc.run(problem, tmp_path / "out", resume=True).queries == resumed.queries


def test_edited_function_with_different_outputs_is_rejected_and_progress_is_kept(tmp_path):
    problem, fixed_source = run_until_interrupted(tmp_path)
    (tmp_path / "model.py").write_text(fixed_source.replace("2 * x", "2.001 * x"))
    with pytest.raises(zoapmc.JobError, match="another output"):
        zoapmc.run(problem, tmp_path / "out", resume=True)
    (tmp_path / "model.py").write_text(fixed_source)
    # The interrupted query, two that found the edit, and a recheck of each of the two references.
    assert zoapmc.run(problem, tmp_path / "out", resume=True).queries == zoapmc.run(problem).queries + 5


@pytest.mark.parametrize("interrupt_after", [3, 30, 60])
def test_a_batched_function_with_failures_resumes_to_the_same_run(tmp_path, interrupt_after):
    seen, is_recheck_pending = [], []

    def fail_on_large_inputs(x):
        if len(seen) >= interrupt_after and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            raise KeyboardInterrupt
        if is_recheck_pending and is_recheck_pending.pop():
            return x @ MATRIX.T[:3]
        seen.extend(x)
        if len(seen) > 10 and (x[:, 0] > 0.9).any():
            raise ValueError("too large")
        return np.where(x[:, 1:2] > 0.9, np.nan, x @ MATRIX.T[:3])

    problem = add_simulator_keys(
        make_job(fail_on_large_inputs, MATRIX[:, :3].sum(1) / 4, [3], samples=32), batched=True
    )
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(problem, tmp_path / "out")
    is_recheck_pending.append(True)
    resumed, count = zoapmc.run(problem, tmp_path / "out", resume=True), len(seen)
    seen.clear()
    uninterrupted = zoapmc.run(problem)
    np.testing.assert_array_equal(resumed.samples, uninterrupted.samples)
    assert (count, resumed.failed_queries) == (
        uninterrupted.queries,
        uninterrupted.failed_queries,
    ) and uninterrupted.failed_queries


def test_write_budget_admits_all_expensive_outputs_and_limits_cheap_ones():
    write_budget = in_process.JournalWriteBudget()
    journaled_count = sum(write_budget.try_acquire(1, 32_000, 1e-5) for _ in range(100_000))
    assert 0 < journaled_count * 32_000 <= in_process.MAX_BUDGET_BYTES + in_process.REFILL_BYTES_PER_SECOND
    assert write_budget.try_acquire(1, 10**9, 0.1)


def test_checkpoints_empty_a_large_journal(tmp_path, monkeypatch):
    def forward(x):
        sizes.append((tmp_path / "run/journal").stat().st_size)
        return x

    sizes = []
    monkeypatch.setattr("zoapmc.runs.loop.CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr("zoapmc.runs.loop.MAX_SAVING_FRACTION", np.inf)
    monkeypatch.setattr(journal, "TRUNCATION_THRESHOLD_BYTES", 10_000)
    result = zoapmc.run(
        make_job(forward, [1.0, 2], [2], estimator="page", samples=4, max_queries=5000), tmp_path
    )
    assert max(sizes) < result.queries * 60 / 4
    assert not (tmp_path / "run/journal").exists()


def test_a_batch_that_does_not_fit_the_gpu_is_halved(tmp_path):
    def fail_on_large_batches(x):
        if len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x @ torch.as_tensor(MATRIX.T, device=x.device)

    result = zoapmc.run(
        add_simulator_keys(make_job(fail_on_large_batches, DATA, [40]), batched=True, tensors=True),
        tmp_path / "out",
    )
    assert (result.failed_queries, result.queries) == (
        0,
        zoapmc.run(make_job(MATRIX.dot, DATA, [40])).queries,
    )


def test_tf32_is_off_while_the_simulator_runs():
    flags = set()
    zoapmc.run(
        make_job(lambda x: flags.add(torch.backends.cudnn.allow_tf32) or x, [1.0], [1], max_queries=30)
    )
    assert flags == {False} and torch.backends.cudnn.allow_tf32


def test_function_needs_no_posix_api_and_worker_reports_that_it_does(tmp_path):
    code = """if True:
        import os, select, signal, sys, types
        import numpy as np, torch, zoapmc, zoapmc.report.page
        zoapmc.report.page.write_report = lambda result, directory: []
        del os.pread, os.killpg, os.getsid, os.mkfifo, os.environb, select.poll, signal.SIGKILL, signal.SIGHUP
        import zoapmc.commands, zoapmc.blackbox.program as program
        from tests.problems import make_job
        problem = make_job(np.negative, np.ones(3), [3])
        print(zoapmc.run(problem, sys.argv[1]).queries)
        program.os = types.SimpleNamespace(name="nt")
        zoapmc.run(problem | {"simulator": {"type": "worker", "command": ["model"]}})
    """
    run = subprocess.run([sys.executable, "-c", code, tmp_path / "out"], capture_output=True, text=True)
    assert int(run.stdout) > 0 and "needs Linux or another POSIX system" in run.stderr
