"""A run's output directory: its lock, checkpoint, preview and result."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import field, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from zoapmc.blackbox.counted_simulator import CountedSimulator, QueryCounters
from zoapmc.blackbox.evaluation_log import JOURNAL_FILE, QUERY_SECONDS_FILE, RUN_COUNT_FILE
from zoapmc.blackbox.external import list_failed_run_directories
from zoapmc.blackbox.problem import list_changed_keys
from zoapmc.blackbox.reference_evaluations import REFERENCE_EVALUATIONS_FILE, ReferenceEvaluationStore
from zoapmc.blackbox.reproducibility import SimulatorChangedError
from zoapmc.errors import JobError
from zoapmc.formats.exports import list_summary_names, write_summaries
from zoapmc.formats.state import load_state, renamed_from, save_state, stored
from zoapmc.jobs.fingerprint import FUNCTION_FILE_KEYS, REFERENCED_FILE_MARKER, compute_fingerprint
from zoapmc.jobs.job import Job
from zoapmc.result import Result
from zoapmc.runs.budget import get_budget
from zoapmc.runs.layout import (
    CHECKPOINT_FILE,
    MARKER_FILE,
    MODEL_FILE,
    OUTPUT_FILES,
    RESULT_FILES,
    STAGING_DIRECTORY,
    WORK_DIRECTORY,
)
from zoapmc.runs.manifest import Manifest
from zoapmc.runs.preview import remove_preview, write_preview


@renamed_from("Checkpoint", tally="counters", finished_within="final_budget", rate="queries_per_second")
@stored
class Checkpoint:
    """The state of a run between two steps."""

    job: dict[str, str] = field(default_factory=dict)
    state: object | None = None
    steps: int = 0
    counters: QueryCounters = field(default_factory=QueryCounters)
    prior_evaluations: int = 0
    seconds: float = 0.0
    history: tuple[tuple[int, float], ...] = ()
    final_budget: tuple[int | None, float | None] | None = None
    """The run's `max_queries` and `max_time`, set when its result is written."""
    queries_per_second: float | None = None
    """Queries per second of `max_time`, if the sampler was rebuilt after measuring it."""


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work_directory = path / WORK_DIRECTORY
        self.checkpoint_file = path / CHECKPOINT_FILE
        self.reference_evaluations_file = self.work_directory / REFERENCE_EVALUATIONS_FILE
        self.has_result = any((path / name).exists() for name in RESULT_FILES)

    @contextmanager
    def lock(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise JobError(f"{self.path} is not a directory") from None
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise JobError(f"Another run is using {self.path}") from None
        with lock:
            yield

    def load_checkpoint(
        self, job: Job, device: torch.device, resume: bool, overwrite: bool
    ) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None for a new run. Modifies no file.

        The checkpoint must also pass `check_simulator`.
        """
        has_checkpoint = self.checkpoint_file.exists()
        if resume and has_checkpoint:
            checkpoint: Checkpoint = load_state(self.checkpoint_file, device)
            fingerprint = compute_fingerprint(job)
            # An earlier release may have listed fewer of the files that the simulator's own files name.
            referenced = {key: value for key, value in fingerprint.items() if REFERENCED_FILE_MARKER in key}
            checkpoint = replace(checkpoint, job=referenced | checkpoint.job)
            changed = list_changed_keys(checkpoint.job, fingerprint)
            is_edited = bool(changed) and FUNCTION_FILE_KEYS.issuperset(changed)
            if is_edited and not self.reference_evaluations_file.exists() and not checkpoint.steps:
                return None
            if changed and not (is_edited and self.reference_evaluations_file.exists()):
                raise JobError(
                    f"The checkpoint in {self.path} is of a different job: {', '.join(changed[:5])} changed. "
                    "Use another directory, or --overwrite to start again."
                )
            return checkpoint
        Manifest(self.path).check_replaceable(
            [*OUTPUT_FILES, *list_summary_names(job.to_resolved_dict(), job.parts)]
        )
        self.check_work_directory()
        if self.has_result and not overwrite:
            raise JobError(f"{self.path} already holds a result. Use another directory, or --overwrite.")
        if has_checkpoint and not overwrite:
            raise JobError(
                f"{self.path} holds an unfinished run. Use --resume, or --overwrite to start again."
            )
        return None

    def check_simulator(
        self, job: Job, checkpoint: Checkpoint, simulator: CountedSimulator, device: torch.device
    ) -> Checkpoint:
        """Return `checkpoint` with the fingerprint of `job`, if `simulator` reproduces a reference output.

        If the function's file is known to have been edited, it must reproduce all of them. An unfinished
        run with no budget left needs no simulator, since it ends unverified.
        """
        fingerprint = compute_fingerprint(job)
        is_edited = fingerprint != checkpoint.job
        is_spent = checkpoint.counters.queries >= (job.sampler.max_queries or math.inf)
        if is_spent and not (is_edited or checkpoint.final_budget):
            return checkpoint
        references = ReferenceEvaluationStore(self.reference_evaluations_file, device).evaluations
        for reference in references if is_edited else references[:1]:
            if not simulator.reproduces_output(reference, with_forecasts=bool(checkpoint.final_budget)):
                raise SimulatorChangedError(
                    f"The simulator changed since the run in {self.path}: a repeated query gave another "
                    "output. Undo the change, or start again with another directory or --overwrite."
                )
        if is_edited:
            self.save_checkpoint(checkpoint := replace(checkpoint, job=fingerprint))
        return checkpoint

    def check_work_directory(self) -> None:
        if self.work_directory.exists() and not (self.path / MARKER_FILE).exists():
            raise JobError(
                f"{self.work_directory} exists and was not created by zoapmc. Use another directory."
            )

    def create_work_directory(self) -> None:
        self.work_directory.mkdir(exist_ok=True)
        (self.path / MARKER_FILE).touch()

    def begin_run(self, job: Job) -> Checkpoint:
        """Delete an earlier run's work files and return a new checkpoint. Its result stays until replaced."""
        self.create_work_directory()
        remove_preview(self.path)
        for name in (
            self.checkpoint_file.name,
            JOURNAL_FILE,
            RUN_COUNT_FILE,
            QUERY_SECONDS_FILE,
            REFERENCE_EVALUATIONS_FILE,
        ):
            (self.work_directory / name).unlink(missing_ok=True)
        for directory in list_failed_run_directories(self.work_directory):
            shutil.rmtree(directory, ignore_errors=True)
        checkpoint = Checkpoint(compute_fingerprint(job))
        self.save_checkpoint(checkpoint)
        return checkpoint

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        save_state(checkpoint, self.checkpoint_file)

    def save_preview(self, result: Result) -> None:
        Manifest(self.path).reserve_report_files()
        write_preview(result, self.path)

    def discard_run(self) -> None:
        """Delete the checkpoint of a run with no successful query, so that the corrected job starts anew."""
        self.checkpoint_file.unlink(missing_ok=True)

    def finish_run(
        self, job: Job, checkpoint: Checkpoint, result: Result, model: object | None, source: Path | None
    ) -> None:
        """Write the result. A `model` reused unchanged from the output directory `source` is hard-linked."""
        from zoapmc.formats.results import SUMMARY_FILE, write_result
        from zoapmc.report.page import write_report

        staging = self.path / STAGING_DIRECTORY
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            if model is not None:
                _save_model(model, source, staging / MODEL_FILE)
            write_result(result, staging)
            write_summaries(result, staging)
            write_report(result, staging)
            remove_preview(self.path)  # first, so that a concurrent `zoapmc report` notices the final result
            Manifest(self.path).replace_files(staging, last=SUMMARY_FILE)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        budget = get_budget(job)
        is_extensible = any(budget) or result.verdict != "verified"
        state = checkpoint.state if is_extensible else None
        self.save_checkpoint(replace(checkpoint, state=state, final_budget=budget))
        (self.work_directory / JOURNAL_FILE).unlink(missing_ok=True)


def _save_model(model: object, source: Path | None, target: Path) -> None:
    if source:
        with suppress(OSError):  # not every file system supports hard links
            target.hardlink_to(source / MODEL_FILE)
            return
    save_state(model, target)
