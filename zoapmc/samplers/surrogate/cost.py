"""The cost of a run, from what the loop's designs have announced in a dry run."""

import math

from zoapmc.designs.context import DesignContext
from zoapmc.samplers.cost_estimate import BYTES_PER_VALUE, CostEstimate
from zoapmc.samplers.surrogate.round_size import plan_round
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

SAMPLING_OVERHEAD = 1.4
"""The time of a run's drafts and sampling, over that of the final samples' denoiser evaluations alone."""
REGRESSION_ROUND_COUNT = 4
REGRESSION_SECONDS_PER_QUERY = 0.03
"""The typical time of fitting and sampling."""
SEARCH_EVALUATION_COUNT = 2400
"""The typical denoiser evaluations of a search for a mode."""


def estimate_total_cost(
    context: DesignContext, state: SurrogateState, strategy: Strategy, announced_count: float
) -> CostEstimate:
    problem, budget, size = context.problem, context.budget, plan_round(context, state, strategy)
    is_search = not strategy.is_learned and state.is_nonlinear
    round_queries = size.validation_count * (REGRESSION_ROUND_COUNT if strategy.is_regression else 1)
    round_queries += is_search * size.sample_count * size.queries_per_sample // 3
    query_count = int(min(budget.total, budget.spent + announced_count + round_queries))
    is_uncertain = (is_search or strategy.is_regression) and budget.total < math.inf
    level_count = context.options.level_count or problem.sampling_settings.level_count
    evaluation_count = (
        SAMPLING_OVERHEAD * size.sample_count * level_count + is_search * SEARCH_EVALUATION_COUNT
    )
    dense_bytes = 4 * problem.output_size * min(announced_count, problem.input_size)
    sample_bytes = BYTES_PER_VALUE * size.sample_count * (problem.input_size + problem.output_size)
    return CostEstimate(
        query_count,
        int(evaluation_count) * problem.sampling_settings.is_expensive,
        int(min(6 * dense_bytes, 3 * problem.max_memory_bytes)) + sample_bytes,
        max_queries=int(budget.total) if is_uncertain else query_count,
        compute_seconds=strategy.is_regression * REGRESSION_SECONDS_PER_QUERY * query_count,
    )
