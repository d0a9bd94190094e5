"""The first queries of a simulator that returns a vector."""

from dataclasses import replace

from zoapmc.designs.characterization import characterize_simulator
from zoapmc.designs.context import DesignContext
from zoapmc.designs.failures import confirm_failures, find_feasible_point
from zoapmc.designs.finite_differences import SimulatorFailure
from zoapmc.designs.prior_draws import draw_tail_points
from zoapmc.queries import QueryDesign
from zoapmc.samplers.surrogate.allocation import MAX_SMALL_INPUT_SIZE, has_few_data
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

MIN_QUERY_COUNT = 12
TAIL_POINT_COUNT = 12
MAX_TAIL_FRACTION = 0.1
"""Of the budget."""


class CharacterizationStrategy(Strategy):
    name = "characterizing"

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        is_affordable = context.budget.remaining >= MIN_QUERY_COUNT * (1 + bool(state.posterior))
        return context.problem.has_residuals and not state.properties and is_affordable

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        problem, point, few_data = context.problem, state.nonlinear_point, has_few_data(context)
        is_small = problem.input_size <= MAX_SMALL_INPUT_SIZE
        if is_small and problem.has_prior_density and point is None:
            state = replace(state, has_failing_region=(yield from _explore_tails(context)))
        # A linear model would not know that integers are rounded, or where the simulator fails.
        is_rounded = is_small and problem.unknown.has_integers
        may_be_linear = point is None and not (is_rounded or state.has_failing_region)
        try:
            center = problem.unknown.clip(problem.prior.mean) if point is None else point
            properties = yield from characterize_simulator(context, center, may_be_linear, few_data)
        except SimulatorFailure:
            point = yield from find_feasible_point(context)
            state = replace(state, nonlinear_point=point, has_failing_region=True)
            properties = yield from characterize_simulator(context, point, False, few_data)
        return replace(state, phase="rejected", properties=properties)


def _explore_tails(context: DesignContext) -> QueryDesign[bool]:
    """Query across the prior, where later models are tested. Return True if a region fails."""
    count = int(min(TAIL_POINT_COUNT, MAX_TAIL_FRACTION * context.budget.remaining))
    points = draw_tail_points(context.problem, count, context.rng)
    return (yield from confirm_failures(context, points, (yield points)[:, 0].isnan()))
