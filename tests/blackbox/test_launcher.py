"""No process outlives its run."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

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

PROCESS_TREE_SCRIPT = f"""
    trap '' TERM; echo $$ >> "$1/pids"
    sleep 300 & echo $! >> "$1/pids"
    env -i sleep 300 & echo $! >> "$1/pids"
    ("{sys.executable}" -S -c 'import os; os.setsid(); print(os.getpid(), flush=True); os.execvp("sleep", ["sleep", "300"])' >> "$1/pids" &)
    while [ $(wc -l < "$1/pids") -lt 4 ]; do sleep 0.01; done
"""  # noqa: E501
"""Four processes that ignore SIGTERM: a parent, a child, one with no environment, and a daemon."""


def test_timeout_stops_the_process_tree_and_is_reported(tmp_path):
    with build_simulator(
        tmp_path, make_shell_section(f"{PROCESS_TREE_SCRIPT} wait", timeout=2, retries=0)
    ) as simulator:
        failure = evaluate_rows(simulator, make_indexed_rows(1)).failure_message
        assert read_lines(tmp_path / "pids")
        assert not list_running_pids(tmp_path / "pids")
    (kept_directory,) = (tmp_path / "work/failed").iterdir()
    assert all(text in failure for text in ["time limit of 2 s", "simulator.timeout", str(kept_directory)])


def test_sigterm_is_sent_before_sigkill(tmp_path):
    evaluate_once(
        tmp_path,
        make_shell_section(
            """trap 'touch "$1/released"; exit' TERM; sleep 300 & wait""", timeout=1, retries=0
        ),
    )
    assert (tmp_path / "released").exists()


def test_processes_left_by_a_successful_run_are_stopped(tmp_path):
    with build_simulator(tmp_path, make_shell_section(PROCESS_TREE_SCRIPT + IDENTITY_SCRIPT)) as simulator:
        assert evaluate_rows(simulator, make_indexed_rows(1)).outputs.tolist() == [[0, 0.5]]
        wait_until(lambda: not list_running_pids(tmp_path / "pids"))


def test_interrupt_leaves_no_child_process_or_directory(tmp_path):
    def interrupt():
        wait_until(lambda: len(read_lines(tmp_path / "pids")) == 4)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = set(psutil.Process().children())
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        evaluate_once(tmp_path, make_shell_section(f'pwd > "$1/directory"; {PROCESS_TREE_SCRIPT} wait'))
    signal.signal(signal.SIGUSR1, previous)
    assert not list_running_pids(tmp_path / "pids")
    assert not Path(read_lines(tmp_path / "directory")[0]).parent.exists()
    wait_until(lambda: set(psutil.Process().children()) <= before)
    assert not (tmp_path / "work/failed").exists()


def test_watchdog_cleans_up_after_sigkill(tmp_path):
    parent_code = (
        "import sys; from zoapmc.blackbox.launcher import Launcher, Workspace;"
        "workspace = Workspace(Launcher(None, None)); workspace.start(sys.argv[1:]); workspace.wait(None)"
    )
    script = f'pwd > "$1/directory"; {PROCESS_TREE_SCRIPT} wait'
    with subprocess.Popen([sys.executable, "-c", parent_code, "sh", "-c", script, "sh", tmp_path]) as process:
        wait_until(lambda: len(read_lines(tmp_path / "pids")) == 4)
        process.kill()
    wait_until(lambda: not Path(read_lines(tmp_path / "directory")[0]).parent.exists())
    assert not list_running_pids(tmp_path / "pids")
