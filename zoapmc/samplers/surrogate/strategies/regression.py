"""What the strategies that learn a small simulator by regression have in common."""

from dataclasses import replace

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.designs.finite_differences import count_queries
from zoapmc.designs.jacobian import INITIAL_RANK
from zoapmc.designs.single_index import measure_missing_projections
from zoapmc.inference.methods.monte_carlo import MAX_DENSE_WORK
from zoapmc.models.normalization import MAX_COMPRESSED_ROW_COUNT, MAX_TARGET_SIZE
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryDesign
from zoapmc.samplers.cost_estimate import BYTES_PER_VALUE
from zoapmc.samplers.surrogate.allocation import (
    MAX_SMALL_INPUT_SIZE,
    compute_regression_budget,
    get_min_batch_size,
)
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

MAX_OUTPUT_SIZE = 2048
"""For a model with parameters of its own for each output."""
MIN_LEADING_VARIANCE = 0.8
"""The fraction of the prior's variance in a third of its basis from which a reduced Jacobian is preferred."""


class RegressionStrategy(Strategy):
    is_learned = is_regression = True

    def get_default_budget(self, problem: InverseProblem) -> float:
        return compute_regression_budget(problem)

    def refine(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        if not (state.properties and state.validation_rows):
            return state
        outputs = state.dataset.outputs[list(state.validation_rows[:BATCH_SIZE])]
        linearizations = yield from measure_missing_projections(
            reserve_rounds(context), state.properties, outputs
        )
        return replace(state, dataset=replace(state.dataset, linearizations=linearizations))


def is_learnable(problem: InverseProblem) -> bool:
    """Return True if Markov chains can sample under a dense model of the simulator."""
    size, output_size = problem.input_size, problem.output_size
    dataset_bytes = BYTES_PER_VALUE * output_size * MAX_COMPRESSED_ROW_COUNT
    if size <= MAX_SMALL_INPUT_SIZE and dataset_bytes <= problem.max_memory_bytes:
        output_size = min(output_size, MAX_TARGET_SIZE)
    is_small = size * (size + output_size) <= MAX_DENSE_WORK and output_size <= MAX_OUTPUT_SIZE
    return is_small and problem.has_prior_density


def prefers_complete_jacobians(context: DesignContext, state: SurrogateState) -> bool:
    """Return True if the budget allows four complete Jacobians, and a reduced one would not cost far less."""
    problem = context.problem
    if problem.input_size > MAX_SMALL_INPUT_SIZE or not is_learnable(problem):
        return False
    variances = problem.prior.spectrum.variance.sort(descending=True).values
    is_low_rank = float(variances[: len(variances) // 3].sum()) > MIN_LEADING_VARIANCE * float(
        variances.sum()
    )
    is_reducible = problem.prior.is_gaussian and len(variances) > 1.5 * INITIAL_RANK and is_low_rank
    return count_affordable_jacobians(context, state) >= 4 and not is_reducible


def count_affordable_jacobians(context: DesignContext, state: SurrogateState) -> float:
    query_count = count_queries(context, state.get_properties(), context.problem.input_size)
    return reserve_rounds(context).budget.remaining / query_count


def reserve_rounds(context: DesignContext) -> DesignContext:
    """Return the context of a design that must leave the queries of two rounds."""
    return context.reserve(2 * get_min_batch_size(context))
