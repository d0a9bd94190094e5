"""Jobs whose slices are independent problems: they are solved sequentially and merged into one result.

Only one slice's model and outputs are in memory at once. Each finished slice is saved in the output
directory, so an interruption loses at most one slice.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from zoapmc.errors import JobError, ZoapmcError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.jobs.job import Job
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.result import Check, Parts, Result
from zoapmc.runs.output_directory import Checkpoint, OutputDirectory
from zoapmc.runs.verdict import decide_verdict
from zoapmc.samplers.sampler import ProgressCallback, Status


def build_slice_jobs(job: Job) -> list[Job]:
    """Return a job per slice, each with its seed and fraction of `max_time`, or [] for a single problem."""
    if not (job.simulator and job.measurement) or job.unknown.parts:
        return []
    shape, seconds = job.unknown.shape, job.sampler.max_time
    sections = job.simulator.split_into_slices(job.measurement.file, shape)
    truth = job.truth.get(DEFAULT_PART_NAME) if isinstance(job.truth, dict) else job.truth
    truths = truth.read(shape) if sections and isinstance(truth, ArrayFile) else None
    if sections and job.truth and (truths is None or truths.ndim != 3 or len(truths) != len(sections)):
        raise JobError(
            f"truth should be a file of [{len(sections)} slices, rows, columns]. For one slice, give "
            "simulator.slice."
        )
    return [
        job.model_copy(
            update={
                "simulator": section,
                "unknown": job.unknown.model_copy(update={"shape": shape and shape[1:]}),
                "sampler": job.sampler.model_copy(update={"max_time": seconds and seconds / len(sections)}),
                "truth": None if truths is None else ArrayFile.model_validate(truths[index]),
                "seed": (job.seed + index) % (1 << 63),
            }
        )
        for index, section in enumerate(sections)
    ]


def run_slices(
    job: Job,
    jobs: list[Job],
    solve: Callable[..., Result],
    on_progress: ProgressCallback | None,
    directory: OutputDirectory | None,
    checkpoint: Checkpoint | None,
) -> Result:
    """Solve `jobs` with `solve`, which writes no file, and merge the results. `checkpoint` is set on
    resuming.
    """
    from zoapmc.formats.results import SUMMARY_FILE, read_result, write_result

    def solve_slice(index: int) -> Result:
        slice_directory: Path | None = directory.work_directory / "slices" / str(index) if directory else None
        if slice_directory and (slice_directory / SUMMARY_FILE).exists():
            return read_result(slice_directory)
        try:
            result = solve(
                jobs[index],
                on_progress=on_progress and _wrap_progress_callback(on_progress, index, len(jobs)),
            )
        except ZoapmcError as error:
            if directory and not index:
                directory.discard_run()
            raise type(error)(f"Slice {index}: {error}") from error
        result = replace(result, outputs=None, fit=result.fit if index == len(jobs) // 2 else None)
        if slice_directory:
            write_result(result, slice_directory)
        return result

    if directory and checkpoint and checkpoint.final_budget:
        directory.save_checkpoint(checkpoint := replace(checkpoint, final_budget=None))
    if directory and not checkpoint:
        shutil.rmtree(directory.work_directory / "slices", ignore_errors=True)
        checkpoint = directory.begin_run(job)
    results = []
    for index in range(len(jobs)):
        results.append(solve_slice(index))
        if directory and len(results) < len(jobs):
            directory.save_preview(_merge_results(job, results))
    result = _merge_results(job, results)
    if directory and checkpoint:
        directory.finish_run(job, checkpoint, result, None, None)
        # If a larger budget continues an unverified run, only its unverified slices are solved again.
        for index, slice_result in enumerate(results):
            if result.verdict == "verified" or slice_result.verdict != "verified":
                shutil.rmtree(directory.work_directory / "slices" / str(index), ignore_errors=True)
        with suppress(OSError):
            (directory.work_directory / "slices").rmdir()
    return result


def _wrap_progress_callback(on_progress: ProgressCallback, index: int, count: int) -> ProgressCallback:
    return lambda status, simulator: on_progress(
        Status(f"slice {index}", (index + status.fraction) / count, status.misfit), simulator
    )


def _merge_results(job: Job, results: list[Result]) -> Result:
    """Merge the slices' `results`. One query of the scan evaluates every slice, so `queries` is their
    maximum.
    """
    middle, count = (
        results[len(results) // 2],
        min(len(result.parts[DEFAULT_PART_NAME]) for result in results),
    )
    samples = np.stack([result.parts[DEFAULT_PART_NAME][:count] for result in results], 1)
    by_name: dict[str, list[Check]] = defaultdict(list)
    for check in (check for result in results for check in result.checks):
        by_name[check.name].append(check)
    checks = [max(same_name, key=_rank_severity) for same_name in by_name.values()]
    verdict, reason = decide_verdict(checks)
    if verdict != "verified":
        reason = _prefix_slice_indices(
            [i for i, result in enumerate(results) if result.verdict == verdict], reason
        )
    truth = _stack_parts([result.truth for result in results])
    metrics = {
        name: float(np.mean([result.metrics[name] for result in results if name in result.metrics]))
        for name in middle.metrics
    }
    if truth:
        from zoapmc.report.metrics import compute_metrics

        peak = job.unknown.range[1] - job.unknown.range[0] if job.unknown.range else None
        metrics |= compute_metrics({DEFAULT_PART_NAME: samples}, truth, {DEFAULT_PART_NAME: peak})
    chi2_values = [result.chi2 for result in results if result.chi2 is not None]
    queries = [result.queries for result in results]
    return replace(
        middle,
        parts={DEFAULT_PART_NAME: samples},
        job=job.to_resolved_dict(),
        seed=job.seed,
        queries=max(queries),
        failed_queries=max(result.failed_queries for result in results),
        prior_evaluations=sum(result.prior_evaluations for result in results),
        seconds=sum(result.seconds for result in results),
        chi2=float(np.mean(chi2_values)) if chi2_values else None,
        metrics=metrics,
        diagnostics=middle.diagnostics | {"slices": len(results), "slice_queries": sum(queries)},
        warnings=_merge_messages(result.warnings for result in results),
        conflicts=_merge_messages(result.conflicts for result in results),
        truth=truth,
        details=_stack_parts([result.details for result in results]),
        verdict=verdict,
        reason=reason,
        checks=checks,
    )


def _rank_severity(check: Check) -> tuple[bool, bool, float]:
    return check.is_fatal and check.value > check.threshold, not check.passed, check.value - check.threshold


def _stack_parts(arrays: list[Parts]) -> Parts:
    """Stack the arrays that every slice has."""
    shared = [name for name in arrays[0] if all(name in parts for parts in arrays)]
    return {name: np.stack([parts[name] for parts in arrays]) for name in shared}


def _prefix_slice_indices(slices: list[int], text: str) -> str:
    return f"Slice{'s' * (len(slices) > 1)} {', '.join(map(str, slices))}: {text}"


def _merge_messages(lines: Iterable[list[str]]) -> list[str]:
    indices: dict[str, list[int]] = defaultdict(list)
    for index, slice_lines in enumerate(lines):
        for line in slice_lines:
            indices[line].append(index)
    return [_prefix_slice_indices(slices, line) for line, slices in indices.items()]
