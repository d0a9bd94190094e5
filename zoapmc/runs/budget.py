"""`max_queries` and `max_time`. Both limit the total over all sessions of a run."""

import math
from contextlib import suppress
from typing import Any

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError, ZoapmcError
from zoapmc.jobs.job import Job
from zoapmc.samplers.sampler import Sampler

Budget = tuple[int | None, float | None]
"""`max_queries` and `max_time`."""
TIME_MARGIN = 0.05
"""The fraction of `max_time` reserved for the final draws. It also limits the initial timing of queries."""
MIN_PLANNED_QUERIES = 1000
"""Samplers reject a very small `max_queries`, but a very small `max_time` must still give samples."""


def get_budget(job: Job) -> Budget:
    return job.sampler.max_queries, job.sampler.max_time


def can_extend(old: Budget, new: Budget, spent: tuple[int, float], is_verified: bool) -> bool:
    """Return True if `new` continues a run that finished under `old` with `spent` queries and seconds.

    A limit must have been raised, and none exhausted. Setting a limit that was unset replaces the sampler's
    default budget, so it counts as raising it unless the run is verified.
    """
    max_queries, max_time = (limit or math.inf for limit in new)
    if spent[0] >= max_queries or spent[1] >= (1 - TIME_MARGIN) * max_time:
        return False
    return any(
        (new_limit or math.inf) > old_limit if old_limit else bool(new_limit) and not is_verified
        for old_limit, new_limit in zip(old, new, strict=True)
    )


def is_budget_error(error: ZoapmcError) -> bool:
    """Return True if `error` reports that `sampler.max_queries` or `sampler.max_time` is insufficient."""
    return str(error).startswith(("sampler.max_queries", "sampler.max_time"))


def build_sampler(
    job: Job, problem: Problem, rate: float | None = None, has_spent_queries: bool = False
) -> Sampler[Any]:
    """Build the job's sampler. Given `rate`, in queries per second, size it for the queries in `max_time`.

    A budget that is too small is a `JobError`, unless `has_spent_queries` is True.
    """
    spec = job.sampler
    if rate is not None and spec.max_time:
        planned_queries = min(max(MIN_PLANNED_QUERIES, rate * spec.max_time), spec.max_queries or math.inf)
        with suppress(JobError):
            return _build_for_budget(job, problem, int(planned_queries))
    try:
        reserve = problem.simulator.reserved_queries if problem.optional_simulator else 0
        if spec.verify and reserve >= (spec.max_queries or math.inf):
            raise JobError(f"sampler.verify of {reserve} would take all of sampler.max_queries")
        return spec.build(problem)
    except JobError:
        if not has_spent_queries:
            raise
    return _build_for_budget(job, problem, None)


def _build_for_budget(job: Job, problem: Problem, max_queries: int | None) -> Sampler[Any]:
    """Build the sampler as if its limit were `max_queries`. The simulator still enforces the job's limit."""
    problem.simulator.max_queries = max_queries
    try:
        return job.sampler.model_copy(update={"max_queries": max_queries}).build(problem)
    finally:
        problem.simulator.max_queries = job.sampler.max_queries
