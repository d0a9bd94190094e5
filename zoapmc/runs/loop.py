"""The run loop, for every sampler: budget, progress, checkpoints and interruption."""

import math
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from zoapmc.blackbox.counted_simulator import (
    MIN_QUERY_COUNT,
    CountedSimulator,
    QueryCounters,
    TimeLimitExceeded,
)
from zoapmc.blackbox.problem import Problem
from zoapmc.blackbox.reference_evaluations import ReferenceEvaluationStore
from zoapmc.errors import JobError, RunError, ZoapmcError
from zoapmc.jobs.job import Job
from zoapmc.numerics.devices import choose_device
from zoapmc.result import Result
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.assessment import assess_draws, summarize_draws
from zoapmc.runs.budget import TIME_MARGIN, build_sampler, can_extend, get_budget, is_budget_error
from zoapmc.runs.output_directory import Checkpoint, OutputDirectory
from zoapmc.runs.slices import build_slice_jobs, run_slices
from zoapmc.runs.time_limit import limit_prior_time
from zoapmc.runs.truth import read_truth
from zoapmc.samplers.prior import PriorSampler
from zoapmc.samplers.sampler import Draws, ProgressCallback, Status
from zoapmc.samplers.zo_apmc import ZoApmcSpec

FINAL_STAGE = "final draws"
"""The stage after the sampler's last step: drawing the samples, verifying them and writing the report."""
CHECKPOINT_SECONDS = 15.0
FIRST_CHECKPOINT_SECONDS = 5.0
"""Gives `zoapmc report` samples early. Not for a network prior, whose preview would slow a short run."""
MAX_SAVING_FRACTION = 0.05
"""The maximum fraction of a run's time that is spent on checkpoints and previews."""
MIN_PREVIEW_TIMEOUT_SECONDS = 30.0
"""A preview is abandoned if it takes longer than both this and `MAX_SAVING_FRACTION` of the run so far."""


def create_generator(seed: int, step: int, device: torch.device) -> torch.Generator:
    """Return the random generator of the step numbered `step`."""
    return torch.Generator(device).manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))


def run_job(
    job: Job,
    output: Path | None = None,
    *,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Result:
    """Run `job` to completion. If `output` is given, write checkpoints and the result to that directory."""
    start_time = time.monotonic()
    run_device = choose_device(device)
    directory = OutputDirectory(output.absolute()) if output else None
    with directory.lock() if directory else nullcontext(), torch.no_grad():
        checkpoint = directory.load_checkpoint(job, run_device, resume, overwrite) if directory else None
        has_references = directory and directory.reference_evaluations_file.exists()
        if not has_references and (result := _load_final_result(job, directory, checkpoint)):
            return result
        if slices := build_slice_jobs(job):
            return run_slices(
                job, slices, partial(run_job, device=device), on_progress, directory, checkpoint
            )
        with open_problem(job, run_device, directory.work_directory if directory else None) as problem:
            if directory and checkpoint and has_references:
                checkpoint = directory.check_simulator(job, checkpoint, problem.simulator, run_device)
                if result := _load_final_result(job, directory, checkpoint):
                    return result
            loop = _RunLoop(job, problem, directory, checkpoint, start_time)
            try:
                loop.run_steps(on_progress)
                return loop.finish_run()
            except BaseException as error:
                loop.save_checkpoint_on_error(error)
                if isinstance(error, MemoryError | torch.OutOfMemoryError):
                    raise RunError("Out of memory. Lower sampler.samples or sampler.max_memory_gb.") from None
                raise


def _load_final_result(
    job: Job, directory: OutputDirectory | None, checkpoint: Checkpoint | None
) -> Result | None:
    """Return the stored result if the run has finished and the budget of `job` does not extend it."""
    if not (directory and checkpoint and checkpoint.final_budget):
        return None
    from zoapmc.formats.results import read_result

    result = read_result(directory.path)
    spent, is_verified = (result.queries, result.seconds), result.verdict == "verified"
    return None if can_extend(checkpoint.final_budget, get_budget(job), spent, is_verified) else result


class _RunLoop:
    """One session of a run. `checkpoint` is None for a new run."""

    def __init__(
        self,
        job: Job,
        problem: Problem,
        directory: OutputDirectory | None,
        checkpoint: Checkpoint | None,
        start_time: float,
    ) -> None:
        self.job, self.problem, self.directory = job, problem, directory
        self.simulator = problem.optional_simulator
        self.evaluation_log = self.simulator.backend.evaluation_log if self.simulator else None
        self.truth = read_truth(job, problem)
        self.has_spent_queries = bool(
            checkpoint
            and (
                checkpoint.counters.queries or (self.evaluation_log and self.evaluation_log.started_run_count)
            )
        )
        """Whether an earlier session made queries."""
        self.sampler = build_sampler(
            job, problem, checkpoint.queries_per_second if checkpoint else None, self.has_spent_queries
        )
        checkpoint = checkpoint or (directory.begin_run(job) if directory else Checkpoint())
        self.time_origin = start_time - checkpoint.seconds
        self.time_margin = TIME_MARGIN * (job.sampler.max_time or 0)
        self.deadline = self.time_origin + (job.sampler.max_time or math.inf) - self.time_margin
        counters = checkpoint.counters
        self.lost_queries = (
            self.evaluation_log.count_lost_runs(counters.queries, counters.requested_row_count)
            if self.evaluation_log
            else 0
        )
        """Queries in flight at an interruption. They are hidden from the sampler, for reproducibility."""
        self.warnings: list[str] = []
        self.exhausted_key: str | None = None
        if problem.prior:
            problem.prior.evaluations = checkpoint.prior_evaluations
        if self.simulator:
            self.simulator.restore(counters)
            self.simulator.deadline = self.deadline
            if directory and self.evaluation_log:
                self.simulator.reference_store = ReferenceEvaluationStore(
                    directory.reference_evaluations_file, problem.device
                )
        if checkpoint.final_budget:
            # Format 1 discarded the state of a default-budget run, so the next step is then a new `init`.
            # The final draws used the generator of the current step.
            state = None if checkpoint.state is None else self.sampler.extend(checkpoint.state)
            checkpoint = replace(checkpoint, state=state, steps=checkpoint.steps + 1, final_budget=None)
        self.checkpoint = self.safe_checkpoint = checkpoint
        """The one that is saved. It omits steps made while the simulator was down, so they cost no budget."""

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.time_origin

    def run_steps(self, on_progress: ProgressCallback | None) -> None:
        """Step until the sampler finishes or the budget is exhausted, saving checkpoints periodically."""
        is_network = self.problem.prior and self.problem.prior.is_network
        first_delay = CHECKPOINT_SECONDS if is_network else min(FIRST_CHECKPOINT_SECONDS, CHECKPOINT_SECONDS)
        next_save_time = time.monotonic() + first_delay
        state = self.checkpoint.state
        status = Status("starting", 0) if state is None else self.sampler.get_status(state)
        while True:
            if on_progress:
                on_progress(
                    status if status.fraction < 1 else replace(status, stage=FINAL_STAGE), self.simulator
                )
            if status.fraction >= 1:
                return
            try:
                status = self._run_step()
            except TimeLimitExceeded:
                if self.checkpoint.state is not None:
                    self._stop_early("max_time", status)
                    return
                self._rebuild_sampler()
            except ZoapmcError as error:
                if not (is_budget_error(error) and self._can_stop_early()):
                    raise
                self._stop_early("max_time" if "max_time" in str(error) else "max_queries", status)
                return
            if self.directory and (now := time.monotonic()) > next_save_time:
                self.directory.save_checkpoint(self.safe_checkpoint)
                if self.evaluation_log:
                    self.evaluation_log.journal.truncate_if_checkpointed(
                        self.safe_checkpoint.counters.requested_row_count
                    )
                if time.monotonic() < self.deadline:
                    self._save_preview(self.directory)
                next_save_time = now + max(CHECKPOINT_SECONDS, (time.monotonic() - now) / MAX_SAVING_FRACTION)

    def _can_stop_early(self) -> bool:
        """Return True if there is a state to draw from, or else queries were paid and there is a prior."""
        has_spent_queries = self.has_spent_queries or bool(self.simulator and self.simulator.queries)
        return self.checkpoint.state is not None or (has_spent_queries and self.problem.prior is not None)

    def _stop_early(self, key: str, status: Status) -> None:
        self.exhausted_key = key
        self.warnings.append(f"sampler.{key} stopped the run early, at the stage '{status.stage}'.")

    def _rebuild_sampler(self) -> None:
        """Size the sampler for the measured time per query, after its first step timed out."""
        simulator = self.problem.simulator
        counters = simulator.counters
        rate = (simulator.remaining_queries + simulator.reserved_queries) / (self.job.sampler.max_time or 1)
        simulator.restore(
            QueryCounters()
        )  # a resumed run builds the same sampler before restoring its counters
        self.sampler = build_sampler(self.job, self.problem, rate, has_spent_queries=True)
        simulator.restore(counters)
        self.checkpoint = replace(
            self.checkpoint, counters=counters, seconds=self.elapsed_seconds, queries_per_second=rate
        )
        self.safe_checkpoint = self.checkpoint

    def _set_query_cutoff(self, simulator: CountedSimulator) -> None:
        """Set the time after which a query of `simulator` raises `TimeLimitExceeded`.

        The first step may time out only once, since there are no samples without it.
        """
        simulator.cutoff_time, simulator.min_queries_before_cutoff = self.deadline, 0
        if self.checkpoint.state is None and self.time_margin:
            is_timed = self.checkpoint.queries_per_second is not None
            simulator.cutoff_time = math.inf if is_timed else time.monotonic() + self.time_margin
            simulator.min_queries_before_cutoff = MIN_QUERY_COUNT

    def _run_step(self) -> Status:
        previous = self.checkpoint
        if time.monotonic() > self.deadline and previous.state is not None:
            raise TimeLimitExceeded
        if self.simulator:
            self._set_query_cutoff(self.simulator)
        rng = create_generator(self.job.seed, previous.steps, self.problem.device)
        if previous.state is None:
            state = self.sampler.init(rng)
        else:
            # For the prior alone, the step is the final draw itself, so interrupting it saves no time.
            with limit_prior_time(self.problem.prior, self.deadline if self.simulator else math.inf):
                state = self.sampler.step(previous.state, rng)
        status = self.sampler.get_status(state)
        counters = self.simulator.counters if self.simulator else QueryCounters()
        history = previous.history
        if status.misfit is not None and (not history or history[-1][1] != status.misfit):
            history = (*history, (counters.queries, status.misfit))
        self.checkpoint = replace(
            previous,
            state=state,
            steps=previous.steps + 1,
            counters=counters,
            prior_evaluations=self.problem.prior.evaluations if self.problem.prior else 0,
            seconds=self.elapsed_seconds,
            history=history,
        )
        if not (self.simulator and self.simulator.is_in_outage):
            self.safe_checkpoint = self.checkpoint
        return status

    def finish_run(self) -> Result:
        """Draw and assess the final samples, and write the result."""
        job, problem, checkpoint = self.job, self.problem, self.checkpoint
        rng = create_generator(job.seed, checkpoint.steps, problem.device)
        was_in_outage = self.simulator and self.simulator.is_in_outage
        draws = self._get_final_draws(rng)
        if self.simulator:
            self._limit_verification(self.simulator)
        result = assess_draws(job, problem, draws, self.truth, rng, self.exhausted_key)
        if was_in_outage and problem.simulator.is_in_outage:
            raise problem.simulator.build_failure_error()
        result = replace(self._add_progress(result), warnings=result.warnings + self.warnings)
        if self.evaluation_log:
            self.evaluation_log.close()  # Windows cannot delete an open file.
        if self.directory:
            model_source = job.sampler.reuse if draws.reusable_model is problem.reused_model else None
            checkpoint = replace(
                checkpoint, counters=self.simulator.counters if self.simulator else QueryCounters()
            )
            self.directory.finish_run(job, checkpoint, result, draws.reusable_model, model_source)
        return result

    def _get_final_draws(self, rng: torch.Generator) -> Draws:
        """Return the sampler's draws, or prior draws if the budget did not allow its first step."""
        if self.checkpoint.state is not None:
            return self.sampler.get_draws(self.checkpoint.state, rng)
        sampler = PriorSampler(self.problem, ZoApmcSpec(type="zo-apmc", samples=self.job.sampler.samples))
        warning = "The budget did not allow the sampler's first step, so these are draws of the prior."
        return Draws(sampler.get_draws(sampler.init(rng), rng).samples, warnings=[warning])

    def _add_progress(self, result: Result) -> Result:
        """Return `result` with the time, query count and misfit history of all sessions."""
        return replace(
            result,
            seconds=self.elapsed_seconds,
            queries=self.evaluation_log.started_run_count if self.evaluation_log else result.queries,
            history=np.array(self.checkpoint.history, float).reshape(-1, 2),
        )

    def _limit_verification(self, simulator: CountedSimulator) -> None:
        """Deduct lost queries and excess time from the verification queries, leaving at least one."""
        simulator.cutoff_time = math.inf
        simulator.queries += min(self.lost_queries, max(simulator.reserved_queries - 1, 0))
        if self.time_margin and simulator.seconds_per_query:
            remaining_seconds = self.deadline + 2 * self.time_margin - time.monotonic()
            affordable_count = int(remaining_seconds / simulator.seconds_per_query)
            simulator.reserved_queries = min(simulator.reserved_queries, max(1, affordable_count))

    def _save_preview(self, directory: OutputDirectory) -> None:
        """Write the latest samples for `zoapmc report`. A failure keeps the previous preview."""
        checkpoint, prior = self.safe_checkpoint, self.problem.prior
        if checkpoint.state is None:
            return
        evaluation_count = prior.evaluations if prior else 0
        timeout = max(MIN_PREVIEW_TIMEOUT_SECONDS, MAX_SAVING_FRACTION * self.elapsed_seconds)
        rng = create_generator(self.job.seed, checkpoint.steps, self.problem.device)
        # No error in an optional output may stop a run whose queries are expensive.
        with suppress(Exception), limit_prior_time(prior, time.monotonic() + timeout):
            draws = self.sampler.get_draws(checkpoint.state, rng)
            result = summarize_draws(self.job, self.problem, draws, self.truth)
            directory.save_preview(self._add_progress(result))
        if prior:
            prior.evaluations = evaluation_count

    def save_checkpoint_on_error(self, error: BaseException) -> None:
        """Save the last complete step. If that fails, as on a full disk, the previous checkpoint remains."""
        if not self.directory:
            return
        with suppress(OSError, ZoapmcError):
            has_progress = self.checkpoint.steps or (
                self.simulator and self.simulator.has_succeeded and not isinstance(error, JobError)
            )
            if isinstance(error, Exception) and not (has_progress or self.has_spent_queries):
                self.directory.discard_run()
            else:
                self.directory.save_checkpoint(self.safe_checkpoint)
                self._save_preview(self.directory)
