"""Runs one batch: concurrency, retries within the budget, and the journal."""

import heapq
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Thread

import numpy as np

from zoapmc.blackbox.backoff import Backoff
from zoapmc.blackbox.evaluation_log import EvaluationLog
from zoapmc.blackbox.journal import RunResult
from zoapmc.blackbox.runner import Failure, InputRows, Outcome, OutputRequirements, Runner, count_rows


@dataclass(frozen=True)
class _WorkerMessage:
    """A message from a thread that is running rows."""

    outcomes: list[tuple[int, Outcome]]
    is_last: bool = False
    error: BaseException | None = None


class RetryBudget:
    """Allocates `max_total_retries` retries as a single worker would: earlier rows have priority.

    A retry is granted or refused as soon as the earlier rows can no longer change the decision. So the order
    in which runs finish has no effect on the outputs.
    """

    def __init__(self, row_count: int, retries: int, max_total_retries: int | None) -> None:
        self.used_retries = np.zeros(row_count, dtype=int)
        self._max_retries = np.full(row_count, retries)
        self._total_retries = row_count * retries if max_total_retries is None else max_total_retries

    def request_retry(self, row: int) -> bool | None:
        """Return whether `row` is granted a retry, or None if that still depends on earlier rows."""
        if self.used_retries[: row + 1].sum() >= self._total_retries:
            return False
        if self._max_retries[:row].sum() + self.used_retries[row] >= self._total_retries:
            return None
        self.used_retries[row] += 1
        return True

    def finalize_row(self, row: int) -> None:
        """Record that `row` will request no more retries."""
        self._max_retries[row] = self.used_retries[row]


@dataclass
class BatchDispatcher:
    """The state of one batch. Threads only call the runner; all decisions are made in `run`'s thread."""

    runner: Runner
    evaluation_log: EvaluationLog | None
    is_journaled: bool
    backoff: Backoff
    workers: int
    retries: int
    rows: InputRows
    start_index: int
    max_total_retries: int | None
    expected: OutputRequirements
    on_failure: Callable[[int, Failure], None]

    def __post_init__(self) -> None:
        count = count_rows(self.rows)
        self.outputs: list[np.ndarray | None] = [None] * count
        self.budget = RetryBudget(count, self.retries, self.max_total_retries)
        self._unfinished_count = count
        self.replayed_count = 0
        self._journal = self.evaluation_log.journal if self.evaluation_log and self.is_journaled else None
        self._claims = self._journal.claim(self.start_index, self.rows) if self._journal else []
        self._failures: dict[int, Failure] = {}
        self._unstarted_rows: deque[int] = deque()
        self._requeued_rows: deque[int] = deque()
        """Rows that had not started when their process died. They are resubmitted one at a time."""
        self._retry_requests: list[int] = []
        self._scheduled_retries: list[tuple[float, int]] = []
        self._chunks: SimpleQueue[list[int]] = SimpleQueue()
        self._messages: SimpleQueue[_WorkerMessage] = SimpleQueue()
        self._running_count = 0

    def run(self) -> None:
        """Fill `outputs`, leaving None for each row whose last attempt failed."""
        self._unstarted_rows.extend(row for row in range(len(self.outputs)) if not self._replay_row(row))
        self._decide_retries()
        thread_count = 0
        try:
            while self._unfinished_count or self._running_count:
                while self._running_count < self.workers and (chunk := self._pop_next_chunk()):
                    self._running_count += 1
                    self._count_runs(len(chunk))
                    self._chunks.put(chunk)
                    if thread_count < self._running_count:
                        thread_count += 1
                        Thread(target=self._serve_chunks, daemon=True).start()
                self._process_next_message()
                self._decide_retries()
        except KeyboardInterrupt:
            while not self._messages.empty():
                self._write_to_journal(self._messages.get())
            raise
        finally:
            for _ in range(thread_count):
                self._chunks.put([])

    def _pop_next_chunk(self) -> list[int]:
        if self._scheduled_retries and self._scheduled_retries[0][0] <= time.monotonic():
            return [heapq.heappop(self._scheduled_retries)[1]]
        # In an outage, new rows would only use up the budget.
        if not (self._scheduled_retries and self.backoff.is_outage):
            if self._requeued_rows:
                return [self._requeued_rows.popleft()]
            if self._unstarted_rows:
                size = min(
                    len(self._unstarted_rows),
                    self.runner.get_chunk_size(len(self._unstarted_rows), self.workers),
                )
                return [self._unstarted_rows.popleft() for _ in range(size)]
        return (
            [heapq.heappop(self._scheduled_retries)[1]]
            if self._scheduled_retries and not self.backoff.delay_budget_seconds
            else []
        )

    def _serve_chunks(self) -> None:
        while chunk := self._chunks.get():
            self._run_chunk(chunk)

    def _run_chunk(self, chunk: list[int]) -> None:
        try:
            completed_count, rows = 0, {name: part[chunk] for name, part in self.rows.items()}
            for outcomes in self.runner.run(rows, [self.start_index + row for row in chunk], self.expected):
                self._messages.put(_WorkerMessage(list(zip(chunk[completed_count:], outcomes, strict=False))))
                completed_count += len(outcomes)
            self._messages.put(_WorkerMessage([], is_last=True))
        except BaseException as error:
            self._messages.put(_WorkerMessage([], is_last=True, error=error))

    def _process_next_message(self) -> None:
        """Process the next message from a thread, or wait until a retry is due."""
        start = time.monotonic()
        is_idle = bool(self._scheduled_retries) and self._running_count < self.workers
        timeout = (
            max(0.0, min(self._scheduled_retries[0][0] - start, self.backoff.delay_budget_seconds))
            if is_idle
            else 1.0
        )
        message = _WorkerMessage([])
        with suppress(Empty):
            message = self._messages.get(timeout=timeout)
        self._write_to_journal(message)
        self.backoff.record_elapsed_time(time.monotonic() - start, is_idle)
        if message.error:
            raise message.error
        self._running_count -= message.is_last
        for row, outcome in message.outcomes:
            if outcome is None:
                self._count_runs(-1)
                self._requeued_rows.append(row)
                continue
            if not isinstance(outcome, Failure):
                self.backoff.record_success()
            elif row not in self._failures:
                self.backoff.record_failed_query()
            self._handle_result(row, outcome)

    def _count_runs(self, run_count: int) -> None:
        if self.evaluation_log:
            self.evaluation_log.add_runs(run_count)

    def _write_to_journal(self, message: _WorkerMessage) -> None:
        if self._journal and message.outcomes:
            self._journal.append(
                [(self._claims[r][0], run) for r, run in message.outcomes if run is not None]
            )

    def _replay_row(self, row: int) -> bool:
        """Use the next result of `row` from the journal and return True, or return False if it has none."""
        if not (self._claims and self._claims[row][1]):
            return False
        self.replayed_count += not self.budget.used_retries[row]
        self._handle_result(row, self._claims[row][1].pop(0))
        return True

    def _handle_result(self, row: int, run: RunResult) -> None:
        if not isinstance(run, Failure):
            self.outputs[row] = run
            self._finalize_row(row)
            return
        self.on_failure(row, run)
        # Two consecutive completed runs with invalid values are attributed to the input: no more retries.
        is_deterministic_failure = (
            run.has_invalid_values and row in self._failures and self._failures[row].has_invalid_values
        )
        self._failures[row] = run
        if is_deterministic_failure or self.budget.used_retries[row] >= self.retries:
            self._finalize_row(row)
        else:
            heapq.heappush(self._retry_requests, row)

    def _decide_retries(self) -> None:
        while (
            self._retry_requests
            and (is_granted := self.budget.request_retry(self._retry_requests[0])) is not None
        ):
            row = heapq.heappop(self._retry_requests)
            if not is_granted:
                self._finalize_row(row)
            elif not self._replay_row(row):
                retry_time = time.monotonic() + self.backoff.compute_delay(self.budget.used_retries[row])
                heapq.heappush(self._scheduled_retries, (retry_time, row))

    def _finalize_row(self, row: int) -> None:
        self.budget.finalize_row(row)
        self._unfinished_count -= 1
