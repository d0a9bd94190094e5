"""`type: worker`: persistent processes that communicate over two named pipes. See docs/worker-protocol.md."""

import os
import select
import shlex
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from math import ceil, inf, prod

import numpy as np
from pydantic import PositiveInt

from zoapmc.blackbox.launcher import Launcher, Workspace
from zoapmc.blackbox.program import (
    Arguments,
    ProgramSpec,
    expand_placeholders,
    get_job_placeholders,
    resolve_program,
)
from zoapmc.blackbox.runner import (
    Failure,
    InputRows,
    Outcome,
    OutputRequirements,
    Runner,
    flatten_rows,
    make_timeout_failure,
)
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import RunError

HANDSHAKE = b"zoapmc1\n"
HEADER = struct.Struct("<II")
"""In a request: the row count and values per row. In a reply: the value count and a complex flag."""
VALUE_TYPES = (np.dtype("<f8"), np.dtype("<c16"))
STARTUP_TIMEOUT_FACTOR = 10
"""A worker may take this many times `timeout` to start."""
TARGET_REQUEST_SECONDS = 0.1
MAX_REQUEST_VALUES = 1 << 21
MAX_LOG_BYTES = 1 << 20


class WorkerSpec(ProgramSpec):
    command: Arguments
    batch: PositiveInt | None = None
    """Rows per request, for a worker that computes them together. The default depends on its speed."""
    send_seed: bool = False
    """Whether each row ends with the query's seed."""

    def create_runner(self, context: SimulatorContext) -> Runner:
        return WorkerRunner(self, context)

    def describe_execution(self) -> list[str]:
        return [shlex.join(self.command), *super().describe_execution()]


class _WorkerError(Exception):
    """The process died, timed out or violated the protocol. The argument is the `Failure`."""


class _Connection:
    """One worker process and its pipes."""

    def __init__(self, launcher: Launcher, spec: WorkerSpec) -> None:
        self.workspace = Workspace(launcher)
        self._spec = spec
        self._paths = {
            name: self.workspace.directory / name.lower() for name in ("ZOAPMC_REQUESTS", "ZOAPMC_REPLIES")
        }
        for path in self._paths.values():
            os.mkfifo(path, 0o600)
        # With both ends open here, the worker can open its ends in any order without blocking.
        self._requests, self._replies = (os.open(p, os.O_RDWR | os.O_NONBLOCK) for p in self._paths.values())
        self._unsent = memoryview(b"")
        self._received = bytearray()

    def start(self, arguments: list[str]) -> None:
        if failure := self.workspace.start(
            arguments, {name: str(path) for name, path in self._paths.items()}
        ):
            raise _WorkerError(failure)
        deadline = self._compute_deadline(STARTUP_TIMEOUT_FACTOR)
        while len(self._received) < len(HANDSHAKE):
            self._transfer_data(deadline, is_ready=False)
        if self._received != HANDSHAKE:
            raise _WorkerError(
                Failure(f"The worker began with {bytes(self._received[:16])!r}, not {HANDSHAKE!r}.")
            )
        self._received.clear()

    def evaluate_rows(self, inputs: np.ndarray, expected: OutputRequirements) -> Iterator[list[Outcome]]:
        for stream in self.workspace.streams:
            if os.fstat(stream).st_size > MAX_LOG_BYTES:
                os.ftruncate(stream, 0)
        self._unsent = memoryview(HEADER.pack(*inputs.shape) + inputs.astype("<f8", copy=False).tobytes())
        remaining_count, deadline = len(inputs), self._compute_deadline()
        while remaining_count:
            outcomes: list[Outcome] = []
            while (
                len(outcomes) < remaining_count
                and (outcome := self._parse_reply(expected, bool(outcomes))) is not None
            ):
                if isinstance(outcome, Failure):
                    outcome = self.workspace.add_diagnostics(outcome, keep_directory=False)
                outcomes.append(outcome)
            remaining_count -= len(outcomes)
            if not remaining_count and (self._received or self._unsent):
                raise RunError("The worker sent more replies than it was asked for. Send one for each row.")
            if outcomes:
                yield outcomes
                deadline = self._compute_deadline()
            else:
                self._transfer_data(deadline, is_ready=True)

    def is_alive(self) -> bool:
        return self.workspace.process is not None and self.workspace.process.poll() is None

    def close_pipes(self) -> None:
        """Close the pipes, so that the worker reads end-of-file and can exit normally."""
        while self._paths:
            self._paths.popitem()[1].unlink(missing_ok=True)
            os.close(self._replies if self._paths else self._requests)

    def _compute_deadline(self, timeout_factor: int = 1) -> float:
        return time.monotonic() + timeout_factor * (self._spec.timeout or inf)

    def _parse_reply(self, expected: OutputRequirements, has_undelivered_replies: bool) -> Outcome:
        """Return the next reply, or None if it is incomplete.

        With `has_undelivered_replies`, a protocol error also returns None, and is raised after their
        delivery.
        """
        if len(self._received) < HEADER.size:
            return None
        count, is_complex = HEADER.unpack_from(self._received)
        if is_complex > 1:
            protocol_failure: Failure | None = Failure(
                "The worker sent a reply whose second number is neither 0 nor 1."
            )
        else:
            protocol_failure = expected.check_shape((count,)) if count else None
        if protocol_failure and not has_undelivered_replies:
            raise _WorkerError(protocol_failure)
        if protocol_failure or len(self._received) < (
            end := HEADER.size + count * VALUE_TYPES[is_complex].itemsize
        ):
            return None
        values = np.frombuffer(self._received[HEADER.size : end], VALUE_TYPES[is_complex])
        del self._received[:end]
        return (
            expected.validate_output(values)
            if count
            else Failure("The worker replied that the query failed.")
        )

    def _transfer_data(self, deadline: float, is_ready: bool) -> None:
        """Write and read as much as the pipes allow, so that a worker can reply before reading all rows."""
        was_alive, poll = self.is_alive(), select.poll()
        poll.register(self._replies, select.POLLIN)
        if self._unsent:
            poll.register(self._requests, select.POLLOUT)
        ready = dict(poll.poll(20 if was_alive else 0))
        if self._requests in ready:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._requests, self._unsent) :]
        if self._replies in ready:
            self._received += os.read(self._replies, 1 << 16)
        elif not was_alive:
            phase = "during a query" if is_ready else "before it sent the handshake"
            raise _WorkerError(Failure(f"The worker {self.workspace.describe_exit()} {phase}."))
        elif time.monotonic() > deadline:
            startup_failure = Failure(
                f"The worker was not ready within {STARTUP_TIMEOUT_FACTOR} times simulator.timeout."
            )
            raise _WorkerError(make_timeout_failure(self._spec.timeout) if is_ready else startup_failure)


class WorkerRunner(Runner):
    def __init__(self, spec: WorkerSpec, context: SimulatorContext) -> None:
        self._spec, self._seed = spec, context.seed
        self._arguments = resolve_program(
            expand_placeholders(spec.command, get_job_placeholders(context.job_directory)),
            context.job_directory,
        )
        self._launcher = spec.create_launcher(context)
        self._idle_connections: list[_Connection] = []
        self._max_rows = MAX_REQUEST_VALUES / sum(map(prod, context.shapes.values()))
        self._seconds_per_row = TARGET_REQUEST_SECONDS

    def get_chunk_size(self, pending_count: int, workers: int) -> int:
        target_row_count = min(TARGET_REQUEST_SECONDS / self._seconds_per_row, self._max_rows)
        return self._spec.batch or ceil(min(target_row_count, pending_count / workers))

    def run(
        self, rows: InputRows, query_indices: list[int], expected: OutputRequirements
    ) -> Iterator[list[Outcome]]:
        inputs, completed_count = flatten_rows(rows), 0
        if self._spec.send_seed:
            inputs = np.column_stack(
                [inputs, [compute_query_seed(self._seed, query_index) for query_index in query_indices]]
            )
        connection = self._pop_idle_connection() or _Connection(self._launcher, self._spec)
        try:
            if not connection.workspace.process:
                connection.start(self._arguments)
            start = time.monotonic()
            for outcomes in connection.evaluate_rows(inputs, expected):
                completed_count += len(outcomes)
                yield outcomes
        except _WorkerError as error:
            connection.workspace.stop()
            connection.close_pipes()
            connection.workspace.stop_and_close()
            failure = connection.workspace.add_diagnostics(error.args[0])
            self._discard(connection)
            # Rows that are computed together fail together. Otherwise the later rows were not started.
            later_outcome = Failure(failure.message) if self._spec.batch else None
            yield [failure, *[later_outcome] * (len(inputs) - completed_count - 1)]
        except BaseException:
            self._discard(connection)
            raise
        else:
            self._seconds_per_row = max((time.monotonic() - start) / len(inputs), 1e-9)
            self._idle_connections.append(connection)

    def close(self) -> None:
        idle, self._idle_connections = self._idle_connections, []
        for connection in idle:
            connection.close_pipes()
        deadline = time.monotonic() + 1.0
        while any(connection.is_alive() for connection in idle) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._launcher.close()
        for connection in idle:
            self._discard(connection)

    def _pop_idle_connection(self) -> _Connection | None:
        with suppress(IndexError):
            while not (connection := self._idle_connections.pop()).is_alive():
                self._discard(connection)
            return connection
        return None

    def _discard(self, connection: _Connection) -> None:
        connection.close_pipes()
        connection.workspace.remove()
        self._launcher.remove_pending_directories()
