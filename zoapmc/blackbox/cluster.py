"""Dask distributed as the executor of queries and of entire jobs."""

import asyncio
import ctypes
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

from zoapmc.blackbox.runner import Failure, InputRows, Outcome, OutputRequirements, Runner
from zoapmc.errors import RunError, import_extra

T = TypeVar("T")
R = TypeVar("R")

POLL_SECONDS = 2.0


def _import_distributed() -> Any:
    return import_extra("distributed", "cluster")


def connect_to_scheduler(address: str) -> Any:
    """Return a client of the scheduler at `address`, such as `tcp://node:8786`."""
    try:
        client = _import_distributed().Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot reach the Dask scheduler at {address}: {error}") from None
    if not client.nthreads():
        logging.getLogger(__name__).warning("Waiting for a worker to join the Dask scheduler at %s.", address)
    return client


def _make_connection_error(address: str) -> RunError:
    return RunError(f"Lost the Dask scheduler at {address}. Start it again, and resume the run.")


def map_on_cluster(
    address: str, function: Callable[[T], R], items: Sequence[T]
) -> Iterator[tuple[int, R | Exception]]:
    """Call `function` on each of `items`, and yield (index, result or exception) in order of completion.

    An item whose worker dies is run again elsewhere, so `function` should be resumable. Calls that are still
    running when the caller disconnects receive a KeyboardInterrupt.
    """
    with connect_to_scheduler(address) as client:
        indices = {
            client.submit(partial(_run_job, client.id, len(items), function, item), pure=False): index
            for index, item in enumerate(items)
        }
        for future in _import_distributed().as_completed(indices, loop=client.loop):
            try:
                result = future.result()
            except CancelledError:
                raise _make_connection_error(address) from None
            except Exception as error:
                result = error
            yield indices.pop(future), result


class ClusterRunner(Runner):
    """Sends one query at a time to Dask workers, each of which keeps a runner from `make_runner`."""

    def __init__(self, address: str, make_runner: Callable[[], Runner]) -> None:
        self._address, self._make_runner = address, make_runner
        self._client = connect_to_scheduler(address)

    def get_max_concurrency(self) -> int:
        try:
            return max(1, sum(self._client.nthreads().values()))
        except (OSError, AttributeError):  # A client that has stopped reconnecting has no scheduler.
            raise _make_connection_error(self._address) from None

    def run(
        self, rows: InputRows, query_indices: list[int], expected: OutputRequirements
    ) -> Iterator[list[Outcome]]:
        dask, client, key = _import_distributed(), self._client, f"zoapmc-{secrets.token_hex(16)}"
        try:
            task = partial(_run_query, client.id, key, self._make_runner, rows, query_indices, expected)
            outcomes = client.submit(task, key=key, pure=False).result()
            dask.Event(key, client).clear()
        except dask.KilledWorker:
            outcomes = None
        except BaseException:
            if client.status != "running":
                raise _make_connection_error(self._address) from None
            raise
        yield outcomes or [Failure("The Dask worker that was running the query died.")]

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError, TimeoutError):
                self._client.sync(self._release_runner, callback_timeout=20)
        with suppress(OSError, TimeoutError):
            self._client.close(timeout=5)

    async def _release_runner(self) -> None:
        await self._client.run(_release_runner, self._client.id, on_error="ignore", asynchronous=True)


# The rest runs on the Dask workers.

_runners: dict[str, Runner] = {}
_released_client_ids: set[str] = set()
_lock = threading.Lock()


def _run_query(
    client_id: str,
    key: str,
    make_runner: Callable[[], Runner],
    rows: InputRows,
    query_indices: list[int],
    expected: OutputRequirements,
) -> list[Outcome] | None:
    """Run a query on this worker and return its outcomes, or None if the task `key` was started before.

    Dask reruns a dead worker's tasks, and such a rerun would not be counted as a query.
    """
    client = _import_distributed().get_client()
    started = _import_distributed().Event(key, client)
    with _lock:
        if client_id in _released_client_ids or started.is_set():
            return None
        if client_id not in _runners:
            _runners[client_id] = make_runner()
            _call_on_disconnect(
                client, client_id, lambda: client_id in _runners, partial(_close_runner, client_id)
            )
        runner = _runners[client_id]
    started.set()
    return [outcome for outcomes in runner.run(rows, query_indices, expected) for outcome in outcomes]


def _run_job(client_id: str, job_count: int, function: Callable[[T], R], item: T) -> R | None:
    """Return `function(item)`, or None if it was interrupted because the client `client_id` disconnected.

    Dask cannot cancel a task that has started, so KeyboardInterrupt is raised in the task's thread.
    """
    thread, is_running = ctypes.c_ulong(threading.get_ident()), True

    def interrupt() -> None:
        if is_running:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))

    _call_on_disconnect(_import_distributed().get_client(), client_id, lambda: is_running, interrupt)
    with suppress(KeyboardInterrupt):
        try:
            torch.set_num_threads(_compute_thread_count(job_count))
            return function(item)
        finally:
            is_running = False
    return None


def _compute_thread_count(job_count: int) -> int:
    """Return the threads for each job: this host's cores divided among its concurrent jobs.

    Dask starts its workers with one thread for numerical libraries, even if that leaves cores idle.
    """
    from dask.system import CPU_COUNT
    from distributed.comm.addressing import get_address_host

    host = get_address_host(_import_distributed().get_worker().address)
    threads = _import_distributed().get_client().nthreads()
    slot_count = sum(count for address, count in threads.items() if get_address_host(address) == host)
    return max(1, int(CPU_COUNT) // max(1, min(job_count, slot_count)))


def _call_on_disconnect(
    client: Any, client_id: str, is_needed: Callable[[], bool], action: Callable[[], None]
) -> None:
    """Call `action` once the client `client_id` has disconnected, or `is_needed` returns False.

    A client also disconnects when its process is killed.
    """

    def poll_scheduler() -> None:
        # If the scheduler is unreachable, the client counts as disconnected.
        with suppress(Exception):
            while is_needed() and client.run_on_scheduler(
                lambda dask_scheduler: client_id in dask_scheduler.clients
            ):
                time.sleep(POLL_SECONDS)
        action()

    threading.Thread(target=poll_scheduler, daemon=True).start()


def _close_runner(client_id: str) -> None:
    with _lock:
        _released_client_ids.add(client_id)
        runner = _runners.pop(client_id, None)
    if runner:
        runner.close()


async def _release_runner(client_id: str) -> None:
    await asyncio.to_thread(_close_runner, client_id)
