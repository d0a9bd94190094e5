"""A model across the whole prior, which tempering can sample: for a single-index or tiny simulator."""

from dataclasses import replace

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.optimization.multi_start import compute_poor_chi2
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.designs.single_index import detect_single_index
from zoapmc.models.normalization import MAX_TARGET_SIZE
from zoapmc.queries import QueryDesign
from zoapmc.samplers.surrogate.allocation import MAX_SMALL_INPUT_SIZE
from zoapmc.samplers.surrogate.convergence import is_not_improving
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.local_regression import can_afford_search
from zoapmc.samplers.surrogate.strategies.regression import (
    MAX_OUTPUT_SIZE,
    RegressionStrategy,
    count_affordable_jacobians,
    is_learnable,
    prefers_complete_jacobians,
)

MAX_QUADRATIC_QUERY_COUNT = 800
"""Without structure, a model spans the prior only if 3·d² queries are within this and the budget."""


class GlobalRegressionStrategy(RegressionStrategy):
    name = "exploring the prior"

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        problem = context.problem
        needs_denoiser = not problem.has_prior_density and problem.output_size <= MAX_OUTPUT_SIZE
        is_supported = state.is_nonlinear and (is_learnable(problem) or needs_denoiser)
        return is_supported and count_affordable_jacobians(context, state) >= 1

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Test for a single-index model, and evaluate draws of the prior."""
        problem, size = context.problem, context.problem.input_size
        is_tiny = prefers_complete_jacobians(context, state) and 3 * size**2 <= min(
            context.budget.total, MAX_QUADRATIC_QUERY_COUNT
        )
        is_global = is_tiny or (not problem.has_prior_density and size <= MAX_SMALL_INPUT_SIZE)
        is_single_index, jacobian = yield from detect_single_index(context, state.get_properties())
        is_single_index = is_single_index and problem.output_size <= (
            MAX_TARGET_SIZE if is_tiny else MAX_OUTPUT_SIZE
        )
        if not (is_single_index or is_global):
            return replace(state, phase="rejected", jacobian=jacobian)
        count = int(max(1, min(BATCH_SIZE, context.budget.remaining / 3)))
        finding = "each output looks like a curve of one weighted sum" * is_single_index
        context.budget.announce(count + size * (1 if is_single_index else size), finding)
        if is_single_index and jacobian:
            linearization = (yield from JacobianEstimator(context).complete(jacobian)).to_linearization()
            state = replace(state, dataset=replace(state.dataset, linearizations=(linearization,)))
        yield draw_prior_points(problem, count, context.rng)
        state = state.mark_validation_rows(context.get_dataset(), count)
        return replace(state, phase="sampling", is_draft=True)

    def escalate(self, context: DesignContext, state: SurrogateState) -> SurrogateState | None:
        """Give way to a search if the model does not improve, or if the samples lie in a poor mode."""
        is_poor = state.checks[0].passed and (state.chi2 or 0) > compute_poor_chi2(context.problem)
        needs_search = (is_poor or is_not_improving(state.history)) and can_afford_search(context, state)
        return replace(state, phase="rejected") if needs_search else None
