"""The code shared by all simulators that run outside this process."""

import re
import secrets
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt

from zoapmc.blackbox.backoff import Backoff
from zoapmc.blackbox.cluster import ClusterRunner
from zoapmc.blackbox.counted_simulator import MAX_CONSECUTIVE_FAILURES
from zoapmc.blackbox.dispatch import BatchDispatcher
from zoapmc.blackbox.evaluation_log import EvaluationLog
from zoapmc.blackbox.runner import Failure, OutputRequirements, Runner
from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator, SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError, RunError
from zoapmc.spec import Finite, Positive, Spec

Workers = Annotated[int, Field(ge=1, le=4096)]
Timeout = Annotated[Positive, Field(le=1e8)]
FAILED_DIRECTORY = "failed"


class ExecutionPolicy(Spec):
    """The job keys that control the concurrency, timeout and retries of queries."""

    workers: Workers | None = None
    """The number of concurrent runs. The default is 1, or the cluster's thread count."""
    timeout: Timeout | None = None
    retries: Annotated[int, Field(ge=0, le=100)] = 2
    backoff: Annotated[Finite, Field(ge=0, le=1e6)] = 1.0
    """Seconds before a query's first retry."""
    invalid: tuple[Finite, ...] | None = None
    """Output values that mean failure, in addition to magnitudes of 1e30 or more, which `[]` allows."""
    keep_failed: NonNegativeInt = 10
    scheduler: str | None = None


class ExternalSpec(ExecutionPolicy, SimulatorSpec):
    resumable_keys: ClassVar[frozenset[str]] = frozenset(
        {"workers", "timeout", "retries", "backoff", "keep_failed", "scheduler"}
    )

    @abstractmethod
    def create_runner(self, context: SimulatorContext) -> Runner:
        """Create the runner, on the machine that runs the queries. `setting.work_directory` is always set."""

    def build(self, context: SimulatorContext) -> Simulator:
        if not context.shapes:
            raise JobError(f"A {self.type} simulator needs the job's 'unknown' section.")
        return ExternalSimulator(self, context, self.create_runner)

    def describe_execution(self) -> list[str]:
        return [f"the Dask scheduler at {self.scheduler}"] if self.scheduler else []


def list_failed_run_directories(work_directory: Path) -> list[Path]:
    """Return the directories of failed runs under `work_directory`, excluding any that the user created."""
    return [
        path
        for path in (work_directory / FAILED_DIRECTORY).glob("*")
        if re.fullmatch(r"[0-9a-f]{8}-\d+", path.name)
    ]


class FailedRuns:
    """Selects the failure to report for a batch, and keeps the latest `max_count` run directories."""

    def __init__(self, work_directory: Path, max_count: int) -> None:
        self._kept_directories = sorted(
            list_failed_run_directories(work_directory), key=lambda path: path.stat().st_mtime
        )
        self._max_count = max_count
        self.start_batch()

    def start_batch(self) -> None:
        self._reported_row = -1
        self.reported_failure = Failure("")

    def add(self, row: int, failure: Failure) -> None:
        if row >= self._reported_row:
            self._reported_row, self.reported_failure = row, failure
        if failure.directory:
            self._kept_directories.append(failure.directory)
            self._kept_directories.sort(key=lambda directory: directory == self.reported_failure.directory)
            while len(self._kept_directories) > self._max_count:
                shutil.rmtree(self._kept_directories.pop(0), ignore_errors=True)


class ExternalSimulator(Simulator):
    """Evaluates batches with the runner from `make_runner`, locally or on the cluster that `policy` names."""

    def __init__(
        self,
        policy: ExecutionPolicy,
        context: SimulatorContext,
        make_runner: Callable[[SimulatorContext], Runner],
    ) -> None:
        self._policy, self._setting = policy, context
        work_directory = (
            context.work_directory or Path(tempfile.gettempdir()) / f"zoapmc-{secrets.token_hex(8)}"
        )
        runner_factory = partial(make_runner, replace(context, work_directory=work_directory.absolute()))
        self._failed_runs = FailedRuns(work_directory, policy.keep_failed)
        self._backoff = Backoff(policy.backoff, policy.retries)
        self.evaluation_log = EvaluationLog(context.work_directory) if context.work_directory else None
        self._runner = (
            ClusterRunner(policy.scheduler, runner_factory) if policy.scheduler else runner_factory()
        )
        self.workers = policy.workers or self._runner.get_max_concurrency()

    def evaluate(self, batch: Batch) -> BatchResult:
        self._failed_runs.start_batch()
        self.workers = (
            self._policy.workers or self._runner.get_max_concurrency()
        )  # A cluster grows and shrinks.
        dispatcher = BatchDispatcher(
            self._runner,
            self.evaluation_log,
            batch.is_journaled,
            self._backoff,
            workers=self.workers,
            retries=self._policy.retries,
            rows=batch.arrays,
            start_index=batch.start_index,
            max_total_retries=batch.max_total_retries,
            expected=OutputRequirements(
                self._setting.output_shape, batch.observed, self._policy.invalid, batch.layout
            ),
            on_failure=self._record_failure,
        )
        dispatcher.run()
        outputs = self._stack_outputs(dispatcher.outputs)
        retries, failure = int(dispatcher.budget.used_retries.sum()), self._failed_runs.reported_failure
        return BatchResult(outputs, retries, failure.message, failure.is_malformed, dispatcher.replayed_count)

    def close(self) -> None:
        self._runner.close()
        if self.evaluation_log:
            self.evaluation_log.close()

    def _record_failure(self, row: int, failure: Failure) -> None:
        self._failed_runs.add(row, failure)
        # CountedSimulator would detect this only after the entire batch.
        if self._backoff.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
            message = self._failed_runs.reported_failure.message
            raise RunError(f"The last {MAX_CONSECUTIVE_FAILURES} queries failed. {message}")

    def _stack_outputs(self, outputs: list[np.ndarray | None]) -> torch.Tensor | None:
        valid_outputs = [output for output in outputs if output is not None]
        if not valid_outputs:
            return None
        dtype = np.result_type(np.float32, *{output.dtype for output in valid_outputs})
        stacked = np.full((len(outputs), *valid_outputs[0].shape), np.nan, dtype)
        for row, output in enumerate(outputs):
            if output is not None and output.shape == valid_outputs[0].shape:
                stacked[row] = output
            elif output is not None:
                message = f"One output has shape {valid_outputs[0].shape}, and another {output.shape}."
                self._failed_runs.add(row, Failure(message))
        return torch.from_numpy(stacked).to(self._setting.device)
