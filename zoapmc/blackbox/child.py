"""The code that runs in a process that serves a Python function: a child process or a Dask worker."""

import os
import signal
import sys
import threading
from contextlib import suppress

import numpy as np
import psutil
from loky import process_executor

from zoapmc.blackbox.function import UserFunction, to_numpy
from zoapmc.blackbox.precision import disable_tf32
from zoapmc.blackbox.runner import Failure, InputRows

_served_function: tuple[UserFunction, str | None]


def evaluate_row(
    function: UserFunction, device: str | None, rows: InputRows, query_index: int
) -> np.ndarray | Failure:
    """Return the output of `function` for the single row in `rows`, passed as a tensor if `device` is set."""
    inputs: dict[str, object] = dict(rows)
    if device:
        import torch

        inputs = {name: torch.tensor(part, device=device) for name, part in rows.items()}
    with disable_tf32():
        output = function.call(inputs, slice(0, 1), query_index)
    if isinstance(output, Failure):
        return output
    return to_numpy(output[0] if function.batched else output)


def initialize_process(function: UserFunction, device: str | None, parent_pid: int) -> None:
    global _served_function
    _served_function = function, device
    # loky would replace this process once it grew by 300 MB, and the new import would count against the
    # next query's timeout.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    # Ctrl-C is also delivered to this process, but the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def preload_function() -> None:
    """Import the function before the first query, so that the timeout does not include a slow import."""
    function, device = _served_function
    if device:
        import torch  # noqa: F401
    _ = function.function


def serve_query(rows: InputRows, query_index: int) -> np.ndarray | Failure:
    return evaluate_row(*_served_function, rows, query_index)


def _exit_with_parent(parent_pid: int) -> None:
    """Wait until the process `parent_pid` ends, then kill this process's descendants and exit.

    A parent that is killed cannot stop a call that hangs, nor the programs that the call started.
    """
    with suppress(psutil.Error):
        process = psutil.Process(parent_pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            threading.Event().wait(0.5)
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            descendant.kill()
    os._exit(1)
