"""The default budgets, and the division of a budget between the model and the samples."""

import math

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.problem.inverse_problem import InverseProblem

MAX_SMALL_INPUT_SIZE = 128
"""Up to this many unknowns, probing them all costs little more than finding out which of them matter."""
VALIDATION_COUNT = 8
"""The samples that validate a model whose error is alike across the posterior."""
ERROR_DRAW_COUNT = 16
"""The queries that measure the error of the unprobed directions before sampling."""
MIN_SAMPLE_COUNT = 48
"""With fewer samples, a 90% interval from their quantiles covers much less than that."""
TYPICAL_JACOBIAN_COUNT = 4
"""Of a search, for `zoapmc check`."""
MAX_DATA_PER_UNKNOWN = 0.25
MIN_NONLINEAR_SAMPLE_COUNT = 16
MAX_SMALL_FIELD_SIZE = 4096
"""Up to this many elements, those samples of a network take little time beside a nonlinear model's fit."""


def compute_regression_budget(problem: InverseProblem) -> float:
    return min(max(250 * problem.input_size, 8000), 16_000)


def compute_jacobian_budget(problem: InverseProblem) -> float:
    return max(2900, min(2.4 * problem.input_size, 15_900))


def has_few_data(context: DesignContext) -> bool:
    """Return True for Gaussian noise on few outputs, beside the many unknowns of a Gaussian prior."""
    problem = context.problem
    max_output_size = min(context.budget.total, MAX_DATA_PER_UNKNOWN * problem.input_size)
    is_gaussian = problem.prior.is_gaussian and problem.likelihood.is_least_squares
    return (
        is_gaussian and problem.input_size > MAX_SMALL_INPUT_SIZE and problem.output_size <= max_output_size
    )


def count_samples(context: DesignContext, is_linear: bool) -> int:
    """Return the number of samples, where each costs no query."""
    problem, options = context.problem, context.options
    is_small = max(part.size for part in problem.unknown.parts) <= MAX_SMALL_FIELD_SIZE
    minimum = MIN_NONLINEAR_SAMPLE_COUNT * (is_small and problem.likelihood.is_quadratic and not is_linear)
    return options.sample_count or max(options.default_sample_count, minimum)


def allocate_corrections(context: DesignContext, is_linear: bool, spare_count: float = 0) -> tuple[int, int]:
    """Return the number of samples under an inexact affine model, and the queries to correct each.

    They get a fraction of the budget, or the `spare_count` queries that the model has left if that is more.
    """
    problem, total, count = context.problem, context.budget.total, count_samples(context, is_linear)
    is_gaussian = problem.prior.is_gaussian
    available = min(total, 1e12) / (3 if is_gaussian else 12)
    per_sample = 1 if is_linear else 12 if is_gaussian or problem.sampling_settings.is_expensive else 30
    if not context.options.sample_count:
        reduced_count = 0.4 * count if 4 * 0.4 * count <= available else 0
        count = int(min(count, max(MIN_SAMPLE_COUNT, reduced_count, total / 3 / per_sample)))
    return count, int(min(per_sample, max(available, spare_count) / count))


def count_reserved_queries(context: DesignContext, is_linear: bool) -> int:
    """Return the queries that probing must leave. A linear model that can be completed needs few."""
    total = context.budget.total
    if is_linear and context.problem.input_size + 40 < total:
        return 2
    return 4 + int(min(ERROR_DRAW_COUNT, total / 8)) + math.prod(allocate_corrections(context, is_linear))


def count_rejection_queries(context: DesignContext) -> int:
    """Return the queries that are reserved to test a bare misfit's samples, if they are a small fraction."""
    count = 2 * count_samples(context, is_linear=False)
    return count if not context.problem.has_residuals and count <= context.budget.total / 6 else 0


def get_min_batch_size(context: DesignContext) -> int:
    return int(min(BATCH_SIZE, max(8, context.budget.total / 10)))
