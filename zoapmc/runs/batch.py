"""Running a batch, sequentially or on a cluster, with model reuse between jobs and a summary table."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from zoapmc.blackbox.cluster import map_on_cluster
from zoapmc.errors import JobError, ZoapmcError
from zoapmc.formats.spreadsheet import write_csv
from zoapmc.jobs.batch_file import SUMMARY, Batch, Entry
from zoapmc.numerics.devices import choose_device
from zoapmc.result import NO_VERDICT_REASON
from zoapmc.runs.batch_job import Task
from zoapmc.runs.output_directory import OutputDirectory
from zoapmc.samplers.sampler import ProgressCallback

Row = dict[str, Any]
Display = Callable[[str], AbstractContextManager[ProgressCallback | None]]
DONE, SKIPPED, FAILED, INVALID, NOT_RUN = "done", "skipped", "failed", "invalid", "not run"
_SUMMARY_INTERVAL_SECONDS = 5.0


class BatchRun:
    """`rows` maps each job's name to its current row of the summary, in the batch's order."""

    def __init__(self, batch: Batch, output: Path, device: str | None = None) -> None:
        self.batch, self.output, self.device = batch, output.absolute(), device
        self.rows: dict[str, Row] = {entry.name: _build_row(entry, NOT_RUN) for entry in batch.entries}
        self._source_jobs: dict[str | None, str] = {}
        """For each model cache key, the first finished job that saved a model."""

    def run(self, display: Display | None = None) -> Generator[Row, None, None]:
        """Yield each job's row when it ends. `display` is entered with the name of each job that runs
        locally.
        """
        if not self.batch.scheduler:
            choose_device(self.device)
        with OutputDirectory(self.output).lock():
            next_write = 0.0
            try:
                for row in self._run_jobs(display or (lambda name: nullcontext())):
                    self.rows[row["job"]] = row
                    if time.monotonic() > next_write:
                        self._write_summary()
                        next_write = time.monotonic() + _SUMMARY_INTERVAL_SECONDS
                    yield row
            finally:
                self._write_summary()

    def _run_jobs(self, display: Display) -> Iterator[Row]:
        pending, finished = list[Task](), list[Task]()
        for entry in self.batch.entries:
            try:
                task = Task.from_entry(entry, self.output, self.batch.reuse)
                (finished if task.is_done() else pending).append(task)
            except Exception as error:
                yield _build_failure_row(entry, error)
        outcomes = self._recheck_results(finished)
        for task in finished:
            outcome = outcomes.get(task.entry.name, True)
            if outcome is False:
                pending.append(task)
                continue
            row = self._record_result(task, SKIPPED)
            if isinstance(outcome, Exception):
                row["message"] = f"Its simulator could not be rechecked: {outcome} {row['message']}".strip()
            yield row
        positions = {name: index for index, name in enumerate(self.rows)}
        pending.sort(key=lambda task: positions[task.entry.name])
        # Jobs with the same prior run consecutively, so that it is loaded once.
        priors: dict[str, int] = {}
        pending.sort(key=lambda task: priors.setdefault(task.prior, len(priors)))
        if self.batch.scheduler:
            yield from self._run_on_cluster(self.batch.scheduler, pending)
            return
        for task in pending:
            try:
                with display(task.entry.name) as on_progress:
                    task.run(self._source_jobs.get(task.model_cache_key), self.device, on_progress)
                yield self._record_result(task, DONE)
            except Exception as error:
                yield _build_failure_row(task.entry, error)

    def _recheck_results(self, tasks: list[Task]) -> dict[str, bool | Exception]:
        """Return by job name whether the simulator reproduced a result of `tasks`, or the error in trying.

        Each simulator's results are tried from the oldest, until one shows that it has not changed since.
        """
        files = [(OutputDirectory(task.directory).reference_evaluations_file, task) for task in tasks]
        files = sorted((pair for pair in files if pair[0].exists()), key=lambda pair: pair[0].stat().st_mtime)
        outcomes: dict[str, bool | Exception] = {}
        settled_keys, recheck = set(), partial(_recheck_task, self.device)
        for _, task in files:
            if (key := task.simulator_key) in settled_keys:
                continue
            if self.batch.scheduler:
                ((_, outcome),) = map_on_cluster(self.batch.scheduler, recheck, [task])
            else:
                outcome = recheck(task)
            outcomes[task.entry.name] = outcome
            if outcome is not False:
                settled_keys.add(key)
        return outcomes

    def _run_on_cluster(self, address: str, pending: list[Task]) -> Iterator[Row]:
        """Run one job per new model cache key first, so that the other jobs can reuse its model."""
        first_tasks: dict[str | None, Task] = {}
        for task in pending:
            if task.model_cache_key and task.model_cache_key not in self._source_jobs:
                first_tasks.setdefault(task.model_cache_key, task)
        is_waiting = [first_tasks.get(task.model_cache_key, task) is not task for task in pending]
        for is_second_pass in (False, True):
            tasks = [task for task, waits in zip(pending, is_waiting, strict=True) if waits == is_second_pass]
            items = [(task, self._source_jobs.get(task.model_cache_key)) for task in tasks]
            for index, error in (
                map_on_cluster(address, partial(_run_task, self.device), items) if items else ()
            ):
                yield (
                    _build_failure_row(tasks[index].entry, error)
                    if error
                    else self._record_result(tasks[index], DONE)
                )

    def _record_result(self, task: Task, status: str) -> Row:
        summary = task.read_summary()
        if task.model_cache_key and task.has_model:
            self._source_jobs.setdefault(task.model_cache_key, task.entry.name)
        columns = {key: summary[key] for key in ("queries", "failed_queries", "seconds", "chi2")}
        columns |= summary["metrics"] | {"model_from": summary["model_from"]}
        columns |= {"verdict": summary.get("verdict"), "reason": summary.get("reason", NO_VERDICT_REASON)}
        return _build_row(task.entry, status, " ".join(summary["warnings"])) | columns

    def _write_summary(self) -> None:
        swept = (key for entry in self.batch.entries for key in entry.swept)
        metric_keys = (key for row in self.rows.values() for key in row if key not in ("reason", "message"))
        empty_row = dict.fromkeys(["job", "status", "verdict", *swept, *metric_keys, "reason", "message"])
        write_csv(self.output / SUMMARY, [empty_row | row for row in self.rows.values()])


def _run_task(device: str | None, item: tuple[Task, str | None]) -> None:
    task, source_job = item
    task.run(source_job, device)


def _recheck_task(device: str | None, task: Task) -> bool | Exception:
    try:
        return task.recheck_result(device)
    except (ZoapmcError, OSError) as error:
        return error


def _build_row(entry: Entry, status: str, message: str = "") -> Row:
    swept = {
        key: str(value) if isinstance(value, dict | list) else value for key, value in entry.swept.items()
    }
    return {"job": entry.name, "status": status, **swept, "message": message}


def _build_failure_row(entry: Entry, error: Exception) -> Row:
    message = str(error) if isinstance(error, ZoapmcError | OSError) else f"{type(error).__name__}: {error}"
    return _build_row(
        entry, INVALID if isinstance(error, JobError) else FAILED, message.removeprefix(f"{entry.name}: ")
    )
