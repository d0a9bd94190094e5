"""Preflight for `zoapmc check`: the code that a job would run, its simulator's properties, and its cost."""

import math
import time
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.jobs.fingerprint import list_named_paths
from zoapmc.jobs.job import Job
from zoapmc.numerics.devices import choose_device, get_total_memory
from zoapmc.numerics.linalg import draw_normal
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.budget import build_sampler
from zoapmc.runs.loop import create_generator
from zoapmc.runs.scale_warnings import describe_scale_mismatch, iter_prior_suitability_warnings
from zoapmc.runs.slices import build_slice_jobs
from zoapmc.runs.truth import read_truth
from zoapmc.samplers.clock import measure_seconds

Line = tuple[str, str]
REPORT_TIME_RATIO = 1.0
"""The time to assess the samples and write the report, relative to the import time on the same machine."""
FAST_QUERY_SECONDS = 0.1
TIMING_QUERY_COUNT = 24
"""The total number of queries on which a simulator faster than `FAST_QUERY_SECONDS` is timed."""


def list_job_resources(job: Job) -> list[Line]:
    """List what `job` would read, run and load, without importing, running or contacting anything."""
    lines = []
    for key, path in list_named_paths(job):
        if not path.exists() and not path.with_suffix(".cfl").exists():
            raise JobError(f"{key}: {path} does not exist")
        lines.append(("would read", str(path)))
    spec = job.simulator or job.target
    lines += [("would run", text) for text in (spec.describe_execution() if spec else [])]
    models = {getattr(part.prior, "model", None) for part in job.parts.values()}
    return lines + [("would load", f"the prior {model}") for model in sorted(filter(None, models))]


def run_preflight(job: Job, device_name: str | None, import_seconds: float = 0.0) -> Iterator[Line]:
    """Yield the findings of a few queries, and the cost. `import_seconds` is what importing zoapmc took."""
    start_time = time.monotonic()
    device = choose_device(device_name)
    if slices := build_slice_jobs(job):
        yield "slices", f"{len(slices)}, solved one at a time. What follows is for one of them"
        job = slices[len(slices) // 2]
    with open_problem(job, device) as problem, torch.no_grad():
        read_truth(job, problem)
        sampler, rng = build_sampler(job, problem), create_generator(job.seed, 0, device)
        fixed_seconds = time.monotonic() - start_time + (1 + REPORT_TIME_RATIO) * import_seconds
        yield "unknowns", f"{problem.unknown.size:,}, on {device}"
        yield from (("warning", text) for text in iter_prior_suitability_warnings(problem.unknown))
        if not (simulator := problem.optional_simulator):
            return
        yield from (("simulator", note) for note in simulator.backend.notes)
        yield "observations", f"{len(simulator.measurement.fitted.data):,}"
        estimate = sampler.estimate_cost(rng)
        outputs, query_seconds = _time_simulator(problem, rng)
        if not simulator.has_succeeded:
            raise simulator.build_failure_error()
        failures = (
            f", of which {simulator.counters.failed_count} failed: {simulator.failure_message}"
            if simulator.counters.failed_count
            else ""
        )
        yield "queries made", f"{simulator.queries}{failures}"
        if len(outputs) and (advice := describe_scale_mismatch(simulator.measurement.fitted.data, outputs)):
            yield "warning", advice
        if not estimate:
            return
        yield from estimate.findings.items()
        prior_seconds = estimate.prior_evaluations * _time_prior(problem, rng)
        overhead_seconds = fixed_seconds + prior_seconds
        step_seconds = query_seconds + estimate.compute_seconds / max(estimate.queries, 1)
        counts = [estimate.queries, *[estimate.max_queries] * (estimate.max_queries > 2 * estimate.queries)]
        times = [timedelta(seconds=math.ceil(count * step_seconds + overhead_seconds)) for count in counts]
        memory, total_memory = estimate.memory + psutil.Process().memory_info().rss, get_total_memory(device)
        memory_warning = f", more than the {total_memory / 1e9:.0f} GB here" * (memory > total_memory)
        yield "time per query", f"{query_seconds:.2g} s, with {simulator.backend.workers} at once"
        yield "forecast queries", _format_estimates([f"{count:,}" for count in counts])
        yield "forecast time", _format_estimates(list(map(str, times)))
        yield "forecast memory", f"about {memory / 1e9:.1f} GB{memory_warning}"


def _format_estimates(estimates: list[str]) -> str:
    return "about " + ", or for a hard problem up to ".join(estimates)


def _time_simulator(problem: Problem, rng: torch.Generator) -> tuple[Tensor, float]:
    """Return outputs at typical points of the prior, and the expected seconds per query of a run.

    The first queries include imports and start-up, so they are not timed if the budget allows.
    """
    simulator = problem.simulator
    if not simulator.queries:
        simulator(_draw_typical_points(problem, 2, rng))
    is_fast = simulator.seconds_per_query < FAST_QUERY_SECONDS
    count = int(min(simulator.remaining_queries, max(2, (TIMING_QUERY_COUNT - simulator.queries) * is_fast)))
    if count:
        simulator.reset_timing()
    outputs = simulator(_draw_typical_points(problem, count, rng))
    # Unlike those of a run, these batches are too small to saturate many workers.
    return outputs, simulator.seconds_per_query * min(
        1, simulator.mean_batch_size / simulator.backend.workers
    )


def _draw_typical_points(problem: Problem, count: int, rng: torch.Generator) -> Tensor:
    if problem.prior and not problem.unknown.categories:
        spectrum = problem.prior.spectrum
        steps = draw_normal(spectrum.variance.expand(max(count, 1), -1), rng) * spectrum.variance.sqrt()
        return problem.unknown.clip(problem.prior.mean + spectrum.basis.synthesize(steps))[:count]
    dtype = torch.int64 if problem.unknown.latent_category_count else torch.float64
    return torch.zeros(count, problem.unknown.size, dtype=dtype, device=problem.device)


def _time_prior(problem: Problem, rng: torch.Generator) -> float:
    if not (prior := problem.prior) or prior.is_gaussian:
        return 0.0
    x = _draw_typical_points(problem, 4 if prior.is_network else 256, rng)
    return measure_seconds(lambda: prior.denoise(x, 1.0), problem.device) / len(x)
