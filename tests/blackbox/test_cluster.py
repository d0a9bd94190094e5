"""Tests on a real Dask cluster of two processes, on the loopback interface."""

import os
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.blackbox.programs import (
    IDENTITY_SCRIPT,
    build_simulator,
    evaluate_once,
    evaluate_rows,
    list_running_pids,
    make_indexed_rows,
    make_shell_section,
    read_lines,
    wait_until,
)
from zoapmc.blackbox.cluster import map_on_cluster
from zoapmc.blackbox.python import PythonSpec
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError, RunError
from zoapmc.jobs.examples import get_example_directory

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
pytestmark = pytest.mark.xdist_group("cluster")
CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}


@pytest.fixture(scope="module")
def address():
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, memory_limit=0, **CLUSTER_OPTIONS
    ) as cluster:
        yield cluster.scheduler_address


def test_queries_are_distributed_to_workers_and_journaled_locally(tmp_path, address):
    script = f"""
        echo $PPID >> "$1/parents"; while [ $(sort -u "$1/parents" | wc -l) -lt 2 ]; do sleep 0.01; done
        [ "$(head -n 1 x.txt)" != 3.0 ] && {IDENTITY_SCRIPT}"""
    first_result, replayed_result = (
        evaluate_once(tmp_path, make_shell_section(script, scheduler=address, retries=1), 6) for _ in range(2)
    )
    expected = make_indexed_rows(6)
    expected[3] = np.nan
    np.testing.assert_array_equal(first_result.outputs, expected)
    np.testing.assert_array_equal(replayed_result.outputs, expected)
    assert len(read_lines(tmp_path / "parents")) == 7
    assert str(os.getpid()) not in read_lines(tmp_path / "parents")
    assert len(list((tmp_path / "work/failed").iterdir())) == 2


def test_invalid_command_on_a_worker_raises_job_error(tmp_path, address):
    with pytest.raises(JobError, match="not on PATH"):
        evaluate_once(tmp_path, make_shell_section("", scheduler=address, command=["no-such-program-here"]))


def test_python_function_runs_on_workers(tmp_path, address):
    (tmp_path / "model.py").write_text("import os\ndef forward(x): return [1 / int(x[0]), os.getpid()]")
    spec = PythonSpec(type="python", function=f"{tmp_path}/model.py:forward", scheduler=address)
    context = SimulatorContext({"x": (2,)}, torch.device("cpu"), tmp_path, output_shape=(2,))
    with closing(spec.build(context)) as simulator:
        batch_result = evaluate_rows(simulator, make_indexed_rows(3))
    np.testing.assert_array_equal(batch_result.outputs[:, 0], [np.nan, 1, 0.5])
    assert os.getpid() not in batch_result.outputs[:, 1]
    assert "ZeroDivisionError" in batch_result.failure_message


def test_pest_job_gives_the_same_output_on_a_cluster(tmp_path, address):
    section = {"type": "pest", "control": str(get_example_directory("pest") / "aquifer.pst")}
    outputs = []
    for scheduler in (None, address):
        with build_simulator(
            tmp_path, section | {"scheduler": scheduler}, {"x": (5,)}, has_work_directory=False
        ) as simulator:
            outputs.append(evaluate_rows(simulator, [[160, 45, 220, 90, 0.62]]).outputs)
    assert outputs[0].shape == (1, 12) and outputs[0].equal(outputs[1])


def test_map_on_cluster_returns_each_items_exception(address):
    results = dict(map_on_cluster(address, int, ["4", "four", "4"]))
    assert (results[0], type(results[1]), results[2]) == (4, ValueError, 4)


def test_map_on_cluster_divides_cores_among_jobs(address):
    def get_thread_count(item):
        import torch

        return torch.get_num_threads()

    cores = pytest.importorskip("dask.system").CPU_COUNT
    assert dict(map_on_cluster(address, get_thread_count, [0])) == {0: cores}
    assert set(dict(map_on_cluster(address, get_thread_count, range(3))).values()) == {max(1, cores // 2)}


def test_python_function_on_a_worker_is_stopped_at_the_timeout(tmp_path, address):
    (tmp_path / "model.py").write_text("import time\ndef forward(x): return time.sleep(600 * x[0]) or x")
    section = {"type": "python", "function": "model.py:forward", "scheduler": address, "timeout": 2}
    batch_result = evaluate_once(tmp_path, section, 2)
    assert batch_result.outputs[0].tolist() == [0, 0.5] and "time limit" in batch_result.failure_message


def test_jobs_are_interrupted_when_the_client_disconnects(tmp_path, address):
    def run_job(is_long, directory=tmp_path):
        try:
            (directory / f"started {is_long}").touch()
            while is_long or not (directory / "started True").exists():
                time.sleep(0.01)
        except KeyboardInterrupt:
            (directory / "interrupted").touch()
            raise

    with closing(map_on_cluster(address, run_job, [True, False])) as results:
        assert next(results) == (1, None)
    wait_until((tmp_path / "interrupted").exists)


@pytest.mark.parametrize("is_killed", [False, True])
def test_programs_are_stopped_when_the_client_disconnects(tmp_path, address, is_killed):
    def disconnect():
        wait_until(lambda: read_lines(tmp_path / "pids"))
        (simulator._runner._client if is_killed else simulator).close()

    section = make_shell_section('echo $$ > "$1/pids"; exec sleep 300', scheduler=address, retries=0)
    with build_simulator(tmp_path, section, has_work_directory=False) as simulator:
        thread = threading.Thread(target=disconnect)
        thread.start()
        with pytest.raises(RunError):
            evaluate_rows(simulator, make_indexed_rows(1))
        thread.join()
    wait_until(lambda: not list_running_pids(tmp_path / "pids"))


def test_a_worker_killed_mid_run_costs_one_counted_retry(tmp_path, address):
    def kill_worker():
        wait_until(lambda: read_lines(tmp_path / "worker_pid"))
        os.kill(int(read_lines(tmp_path / "worker_pid")[0]), signal.SIGKILL)

    script = f"""
        echo $$ >> "$1/pids"
        if [ "$(head -n 1 x.txt)" = 4.0 ] && mkdir "$1/once"; then
            echo $PPID > "$1/worker_pid"; exec sleep 300
        fi
        {IDENTITY_SCRIPT}"""
    threading.Thread(target=kill_worker).start()
    batch_result = evaluate_once(tmp_path, make_shell_section(script, scheduler=address, workers=1), 8)
    np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(8))
    assert (batch_result.retries, len(read_lines(tmp_path / "pids"))) == (1, 9)
    assert "died" in batch_result.failure_message
    wait_until(lambda: not list_running_pids(tmp_path / "pids"))


def test_losing_the_scheduler_raises_run_error(tmp_path):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        distributed.LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as cluster,
        build_simulator(
            tmp_path, make_shell_section(IDENTITY_SCRIPT, scheduler=cluster.scheduler_address)
        ) as simulator,
    ):
        threading.Thread(
            target=lambda: (wait_until(lambda: cluster.scheduler.tasks), cluster.close())
        ).start()
        with pytest.raises(RunError, match="Lost the Dask scheduler"):
            evaluate_rows(simulator, make_indexed_rows(1))
