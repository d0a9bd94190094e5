"""Regions in which the simulator fails: how they are told from random failures, and avoided."""

from torch import Tensor

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.designs.finite_differences import SimulatorFailure
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.numerics.linalg import draw_normal
from zoapmc.queries import Probes, QueryDesign

REPEAT_COUNT = 3
"""A simulator that fails at random, one time in five, fails this many repeats one time in 125."""
RELATIVE_JITTER = 1e-3
"""A repeat is moved by this fraction of the points' spread, since a solver may fail at isolated inputs."""


def confirm_failures(context: DesignContext, points: Tensor, has_failed: Tensor) -> QueryDesign[bool]:
    """Return True if some of `points` have failed, and no affordable query beside them succeeds."""
    failed_points, jitter = points[has_failed], RELATIVE_JITTER * points.std(0, correction=0)
    for index in range(int(min(REPEAT_COUNT * bool(len(failed_points)), context.budget.counter.available))):
        point = failed_points[index % len(failed_points)] + jitter * draw_normal(jitter, context.rng)
        if not bool((yield Probes(context.problem.unknown.clip(point)[None])).isnan().any()):
            return False
    return bool(len(failed_points))


def find_feasible_point(context: DesignContext) -> QueryDesign[Tensor]:
    """Return the successful query nearest to the prior's mean, after a batch of draws of the prior."""
    problem, count = context.problem, int(min(BATCH_SIZE, context.budget.remaining / 4))
    if count:
        yield draw_prior_points(problem, count, context.rng)
    if not len(points := context.get_dataset().drop_failures().points):
        raise SimulatorFailure
    return points[(points - problem.prior.mean).square().sum(1).argmin()]
