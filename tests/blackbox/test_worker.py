import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.blackbox.programs import (
    build_simulator,
    evaluate_once,
    evaluate_rows,
    list_running_pids,
    make_indexed_rows,
    read_lines,
)
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.errors import RunError
from zoapmc.jobs.examples import get_example_directory

SERVER = """
import os, struct, sys, time
def log(name, text):
    with open(os.path.join(sys.argv[1], name), "a") as file:
        print(text, file=file)
def send(data):
    replies.write(data)
    replies.flush()
log("pids", os.getpid())
print("a banner", flush=True)
requests, replies = open(os.environ["ZOAPMC_REQUESTS"], "rb"), open(os.environ["ZOAPMC_REPLIES"], "wb")
send(b"zoapmc1\\n")
while header := requests.read(8):
    rows, size = struct.unpack("<II", header)
    log("requests", rows)
    for _ in range(rows):
        x = requests.read(8 * size)
        row, reply = struct.unpack_from("<d", x)[0], struct.pack("<II", size, 0) + x
        log("rows", row)
        {fault}
        send(reply)
log("exits", "clean")
"""


def make_worker_section(fault="pass", **keys):
    command = [sys.executable, "-S", "-c", SERVER.replace("{fault}", fault), "{job_dir}"]
    return {"type": "worker", "command": command, "backoff": 0} | keys


def test_one_process_serves_batches_despite_writes_to_stdout(tmp_path):
    with build_simulator(
        tmp_path, make_worker_section("os.write(1, b'x' * 9000); os.write(2, b'\\xff')")
    ) as simulator:
        for _ in range(2):
            np.testing.assert_array_equal(
                evaluate_rows(simulator, make_indexed_rows(200)).outputs, make_indexed_rows(200)
            )
    assert len(read_lines(tmp_path / "pids")) == 1
    assert len(read_lines(tmp_path / "requests")) < 400
    assert read_lines(tmp_path / "exits") == ["clean"]


def test_requests_and_replies_may_exceed_the_pipe_buffer(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 200, 300))
    with build_simulator(tmp_path, make_worker_section(batch=4), {"x": (200, 300)}, (200, 300)) as simulator:
        np.testing.assert_array_equal(evaluate_rows(simulator, x).outputs, x)


def test_complex_replies_are_parsed(tmp_path):
    with build_simulator(
        tmp_path, make_worker_section("reply = struct.pack('<II', 1, 1) + x"), output_shape=(1,)
    ) as simulator:
        assert evaluate_rows(simulator, make_indexed_rows(2)).outputs.tolist() == [[0.5j], [1 + 1.5j]]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sys.exit('out of memory')", "out of memory"),
        ("(os.fork() or time.sleep(300), send(reply[:11]), os._exit(4))", "exited with status 4"),
        ("send(struct.pack('<II', 3, 0)); continue", "shape (3,), but the measurement has shape (2,)"),
        ("reply = b'not a reply'", "neither 0 nor 1"),
        ("reply = struct.pack('<II', 0, 0)", "replied that the query failed"),
    ],
)
def test_failing_row_does_not_affect_other_rows(tmp_path, fault, message, workers):
    batch_result = evaluate_once(
        tmp_path, make_worker_section(f"if row == 6: {fault}", workers=workers, retries=1), 12
    )
    expected = make_indexed_rows(12)
    expected[6] = np.nan
    np.testing.assert_array_equal(batch_result.outputs, expected)
    assert batch_result.retries == 1
    assert message in batch_result.failure_message
    assert not list_running_pids(tmp_path / "pids")
    if "exit" in fault:
        assert len(read_lines(tmp_path / "rows")) == 13


def test_batched_rows_fail_and_are_retried_together(tmp_path):
    batch_result = evaluate_once(
        tmp_path, make_worker_section("if row == 4 and rows > 1: sys.exit(1)", batch=4, workers=2), 10
    )
    np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(10))
    assert batch_result.retries == 4
    assert sorted(read_lines(tmp_path / "requests")) == list("1111244")


def test_a_hung_worker_is_replaced(tmp_path):
    batch_result = evaluate_once(
        tmp_path, make_worker_section("if row == 1: time.sleep(300)", timeout=1, retries=0), 3
    )
    assert batch_result.outputs[:, 0].isnan().tolist() == [False, True, False]
    assert "simulator.timeout" in batch_result.failure_message
    assert not list_running_pids(tmp_path / "pids")


def test_exit_before_the_handshake_is_reported(tmp_path):
    section = {"type": "worker", "command": ["sh", "-c", "echo usage | tr a-z A-Z"], "retries": 0}
    failure = evaluate_once(tmp_path, section).failure_message
    assert "before it sent the handshake" in failure
    assert "USAGE" in failure


def test_surplus_replies_raise_run_error(tmp_path):
    with pytest.raises(RunError, match="more replies"):
        evaluate_once(tmp_path, make_worker_section("reply *= 2"), 3)


@pytest.mark.parametrize("language", ["python", "c"])
def test_the_bundled_workers_give_the_anomaly_of_a_slab(tmp_path, language):
    directory = get_example_directory("worker")
    command = ["{python}", str(directory / "serve.py")]
    if language == "c":
        if not shutil.which("cc"):
            pytest.skip("there is no C compiler")
        command = [str(tmp_path / "serve")]
        subprocess.run(["cc", "-Wall", "-Werror", directory / "serve.c", "-o", *command, "-lm"], check=True)
    with build_simulator(
        tmp_path, {"type": "worker", "command": command}, {"x": (1000,)}, (501,)
    ) as simulator:
        anomaly = evaluate_rows(simulator, np.full((3, 1000), 1000.0)).outputs[:, 250]
    # The midpoint rule and the ends of the slab take 3% off the infinite one.
    np.testing.assert_allclose(anomaly, -2 * np.pi * 6.674e-11 * 400 * 1000 * 1e5, rtol=0.04)


def test_send_seed_appends_the_seed_to_each_row(tmp_path):
    with build_simulator(tmp_path, make_worker_section(send_seed=True), output_shape=(3,)) as simulator:
        outputs = evaluate_rows(simulator, make_indexed_rows(2), start_index=5).outputs
    assert outputs.tolist() == [[0, 0.5, compute_query_seed(0, 5)], [1, 1.5, compute_query_seed(0, 6)]]
