"""Small external simulators, and helpers that build and query them."""

import time
from contextlib import closing, suppress

import numpy as np
import psutil
import torch

from zoapmc.blackbox.simulator import Batch, SimulatorContext, SimulatorSpec
from zoapmc.spec import validate_spec

IDENTITY_SCRIPT = "cp x.txt y.txt"


def make_shell_section(script, **keys):
    """Return a `command` section that runs `script` in sh, with the job's directory as $1."""
    command = ["sh", "-c", script, "sh", "{job_dir}"]
    return {"type": "command", "command": command, "input": "x.txt", "output": "y.txt", "backoff": 0} | keys


def build_simulator(directory, section, shapes=None, output_shape=(2,), has_work_directory=True):
    spec = validate_spec(SimulatorSpec.lookup(section["type"]), section, directory, "job")
    work_directory = directory / "work" if has_work_directory else None
    context = SimulatorContext(
        shapes or {"x": (2,)}, torch.device("cpu"), directory, work_directory, output_shape=output_shape
    )
    return closing(spec.build(context))


def make_indexed_rows(count):
    """Return `count` rows of two values, of which the first is the row's index."""
    return np.arange(count)[:, None] + np.array([0.0, 0.5])


def evaluate_rows(simulator, inputs, **keys):
    parts = inputs if isinstance(inputs, dict) else {"x": inputs}
    return simulator.evaluate(Batch({name: torch.tensor(np.array(x)) for name, x in parts.items()}, **keys))


def evaluate_once(directory, section, count=1, **keys):
    with build_simulator(directory, section) as simulator:
        return evaluate_rows(simulator, make_indexed_rows(count), **keys)


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


def list_running_pids(pid_file):
    """Return the process IDs listed in `pid_file` that are still alive."""
    alive = []
    for pid in map(int, read_lines(pid_file)):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
    return alive


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.01)
