"""The budget of a strategy's designs, and the numbers of samples and queries in a round."""

from dataclasses import replace
from typing import NamedTuple

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.inference.corrections.rejection import PROPOSALS_PER_SAMPLE
from zoapmc.samplers.surrogate.allocation import (
    VALIDATION_COUNT,
    allocate_corrections,
    count_rejection_queries,
    count_samples,
    get_min_batch_size,
)
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

MAX_LEARNING_QUERY_COUNT = 50_000
"""No learned model gains from more queries."""
BATCH_GROWTH = 1 / 6
"""A round of regression adds about this fraction to the dataset."""


class RoundSize(NamedTuple):
    sample_count: int
    validation_count: int
    queries_per_sample: int = 0
    """For a correction."""


def limit_budget(context: DesignContext, state: SurrogateState, strategy: Strategy) -> DesignContext:
    """Return the context of the designs and rounds of `strategy`."""
    is_explicit = context.options.has_explicit_budget
    total = context.budget.total if is_explicit else strategy.get_default_budget(context.problem)
    total = min(total, MAX_LEARNING_QUERY_COUNT) if strategy.is_learned else total
    context = replace(context, budget=replace(context.budget, total=total))
    return context if state.has_discontinuities else context.reserve(count_rejection_queries(context))


def plan_round(context: DesignContext, state: SurrogateState, strategy: Strategy) -> RoundSize:
    is_expensive = context.problem.sampling_settings.is_expensive
    if not strategy.is_learned:
        count, queries_per_sample = allocate_corrections(
            context, not state.is_nonlinear, context.budget.remaining
        )
        if state.has_poor_fit:
            count = context.options.sample_count or context.options.default_sample_count
        return RoundSize(count, 4 if is_expensive else 6, queries_per_sample)
    sample_count = count_samples(context, is_linear=False)
    if state.has_discontinuities:
        return RoundSize(PROPOSALS_PER_SAMPLE * sample_count, 0)
    if strategy.is_regression and not is_expensive:
        count = _count_regression_queries(context, state)
        is_draft = state.is_draft and count < context.budget.remaining
        return RoundSize(max(count, 1 if is_draft else sample_count), count)
    count = VALIDATION_COUNT // (1 + (is_expensive and state.is_draft and not strategy.is_regression))
    return RoundSize(count if state.is_draft else sample_count, count)


def _count_regression_queries(context: DesignContext, state: SurrogateState) -> int:
    """Return a batch that grows with the dataset. The last of a budget only validates, so it is small."""
    remaining, minimum = int(context.budget.remaining), get_min_batch_size(context)
    growth = int(BATCH_GROWTH * len(state.dataset.points))
    count = max(minimum, growth, context.problem.input_size * bool(state.search))
    count -= count % BATCH_SIZE * (count > BATCH_SIZE)
    last_count = max(minimum, int(context.budget.total / 100))
    if remaining < 1.5 * last_count:
        return remaining
    return remaining - last_count if remaining - last_count <= 1.5 * count else count
