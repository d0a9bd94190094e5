"""Runners that call a Python function outside the sampler's process: in child processes or on a Dask worker.

Each call gets one row, even with `batched`, so that neither a failure nor a seed depends on `workers`.
"""

import multiprocessing
import os
import pickle
import re
import time
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from threading import Lock
from typing import Any

import numpy as np
from loky import ProcessPoolExecutor

from zoapmc.blackbox import child
from zoapmc.blackbox.function import UserFunction
from zoapmc.blackbox.output_validation import append_input_summary, check_finite_output, check_output_layout
from zoapmc.blackbox.runner import (
    SHUTDOWN_DELAY_SECONDS,
    Failure,
    InputRows,
    Outcome,
    OutputRequirements,
    Runner,
    make_timeout_failure,
)
from zoapmc.errors import JobError, RunError


class _FunctionRunner(Runner):
    def __init__(self, function: UserFunction, device: str | None) -> None:
        self._function, self._device = function, device

    @abstractmethod
    def _evaluate_row(self, rows: InputRows, query_index: int) -> np.ndarray | Failure: ...

    def run(
        self, rows: InputRows, query_indices: list[int], expected: OutputRequirements
    ) -> Iterator[list[Outcome]]:
        output = self._evaluate_row(rows, query_indices[0])
        if not isinstance(output, Failure):
            output = check_output_layout(output, False, expected.layout)
        if not isinstance(output, Failure):
            output = check_finite_output(output, expected.observed)
        yield [append_input_summary(output, rows, slice(0, 1)) if isinstance(output, Failure) else output]


class LocalRunner(_FunctionRunner):
    """Calls the function in the threads of the process that created the runner."""

    def _evaluate_row(self, rows: InputRows, query_index: int) -> np.ndarray | Failure:
        return child.evaluate_row(self._function, self._device, rows, query_index)

    def close(self) -> None:
        pass


class ChildRunner(_FunctionRunner):
    """Calls the function in child processes.

    Each child has a separate executor, so that killing one does not fail the queries of the others.
    """

    def __init__(self, function: UserFunction, device: str | None, timeout: float | None) -> None:
        super().__init__(function, device)
        self._timeout = timeout
        # A daemon process, such as a Dask worker, may not have children, since they could be orphaned. These
        # children exit with their parent.
        multiprocessing.current_process().daemon = False
        self._lock, self._is_closed = Lock(), False
        self._children: set[Any] = set()
        self._idle_children = [self._start_child()]

    def _evaluate_row(self, rows: InputRows, query_index: int) -> np.ndarray | Failure:
        with self._lock:
            executor = self._idle_children.pop() if self._idle_children else None
        executor = executor or self._start_child()
        try:
            output: np.ndarray | Failure = executor.submit(child.serve_query, rows, query_index).result(
                self._timeout
            )
        except TimeoutError:
            output = make_timeout_failure(self._timeout)
        except BrokenExecutor as error:
            time.sleep(SHUTDOWN_DELAY_SECONDS)
            output = Failure(f"The function's process died{_describe_exit_codes(error)}.")
        else:
            self._idle_children.append(executor)
            return output
        self._stop_child(executor)
        return output

    def _start_child(self) -> Any:
        with self._lock:
            if self._is_closed:
                raise RunError("The simulator has been closed.")
            arguments = (self._function, self._device, os.getpid())
            executor = ProcessPoolExecutor(1, initializer=child.initialize_process, initargs=arguments)
            self._children.add(executor)
        try:
            executor.submit(child.preload_function).result()
        except BaseException as error:
            self._stop_child(executor)
            if isinstance(error, BrokenExecutor):
                raise RunError(
                    f"The function's process died while loading it{_describe_exit_codes(error)}."
                ) from None
            if isinstance(error, TypeError | pickle.PicklingError):
                raise JobError(
                    f"With workers or timeout, the function is sent to other processes, but {error}. "
                    "Name it as file.py:name instead."
                ) from None
            raise
        return executor

    def _stop_child(self, executor: Any) -> None:
        with self._lock:
            is_registered = executor in self._children
            self._children.discard(executor)
        if is_registered:
            executor.shutdown(kill_workers=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        # Idle children exit normally, and so flush the files that the function left open.
        while self._idle_children:
            self._children.discard(executor := self._idle_children.pop())
            executor.shutdown(wait=False)
        for executor in list(self._children):
            self._stop_child(executor)


def _describe_exit_codes(error: BaseException) -> str:
    """Return the signal or exit status as a phrase, parsed from `error`: loky has it only in the message."""
    codes = re.search(r"exit codes of the workers are \{(.*?)\}", str(error))
    return f" with {codes[1]}" if codes else ""
