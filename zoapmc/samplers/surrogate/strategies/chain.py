"""A nonlinear simulator with structure: try the detectors in turn, and refine the chain that one finds."""

from dataclasses import replace

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.designs.optimization.multi_start import compute_poor_chi2
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.identification.context import DetectionContext
from zoapmc.identification.detectors import DETECTORS
from zoapmc.identification.linear.detection import MIN_INPUT_SIZE
from zoapmc.models.selection import compute_errors
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import BudgetExhausted, QueryDesign
from zoapmc.samplers.surrogate.allocation import (
    MAX_SMALL_INPUT_SIZE,
    VALIDATION_COUNT,
    compute_regression_budget,
)
from zoapmc.samplers.surrogate.convergence import DRAFT_MARGIN
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

INITIAL_DRAW_COUNT = 4
MIN_CODEC_ROUNDING = 0.1
"""The rounding, in noise units, from which a simulator that appears linear may be a quantiser."""
MIN_STEP_FUNCTION_ERROR = 0.5
"""The relative error of finite differences from which a simulator has no usable derivative."""


class ChainStrategy(Strategy):
    name = "identifying"
    is_learned = True

    def get_default_budget(self, problem: InverseProblem) -> float:
        return compute_regression_budget(problem)

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        if not (properties := state.properties) or context.options.uses_autograd:
            return False
        is_rounded = properties.is_deterministic and properties.relative_noise_std > MIN_CODEC_ROUNDING
        is_rough = not properties.is_linear and properties.difference_error > MIN_STEP_FUNCTION_ERROR
        # Noise and the rounding of integer unknowns also make differences rough, and regression models both.
        has_steps = is_rough and properties.is_deterministic and not context.problem.unknown.has_integers
        is_large = context.problem.input_size >= MIN_INPUT_SIZE and (is_rounded or not properties.is_linear)
        return (is_large or has_steps) and context.budget.remaining > 2 * BATCH_SIZE

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Run the next detector."""
        if not state.detector_index:
            yield draw_prior_points(context.problem, INITIAL_DRAW_COUNT, context.rng)
            state = state.mark_validation_rows(context.get_dataset(), INITIAL_DRAW_COUNT, holds_out_all=True)
        if state.detector_index >= len(DETECTORS) or len(state.validation_rows) < 2:
            return replace(state, phase="rejected")
        detector, model = DETECTORS[state.detector_index], None
        if detector.may_appear_linear or state.is_nonlinear:
            try:
                model = yield from detector.detect(_build_detection_context(context, state))
            except BudgetExhausted:
                model = None
        state = replace(
            state, detector_index=state.detector_index + 1, model=model, history=(), is_last_round=False
        )
        if not model:
            return state
        queries = context.get_dataset().select_rows(list(state.validation_rows))
        error = float(
            compute_errors(model, queries, state.get_properties().inverse_noise_std).square().mean()
        )
        noise_variance = state.get_properties().relative_noise_std ** 2
        is_accurate = DRAFT_MARGIN * (error - noise_variance) < context.problem.max_model_error
        return replace(state, phase="sampling", is_draft=detector.needs_draft_validation or not is_accurate)

    def refine(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        refine = DETECTORS[state.detector_index - 1].refine
        if not (refine or (state.model and state.model.is_trainable)):
            return replace(state, is_last_round=True)
        if not (refine and state.model and state.history and state.is_draft):
            return state
        try:
            return replace(
                state, model=(yield from refine(_build_detection_context(context, state), state.model))
            )
        except BudgetExhausted:
            return state

    def escalate(self, context: DesignContext, state: SurrogateState) -> SurrogateState | None:
        """Try the next detector if a failed chain is wrong at the data, or cheap to replace."""
        problem, budget = context.problem, context.budget
        if state.is_draft or state.checks[0].passed or budget.remaining <= budget.spent:
            return None
        is_wrong = (state.chi2 or 0) > 2 * compute_poor_chi2(problem) * (1 + state.history[0].error)
        is_small = problem.input_size <= MAX_SMALL_INPUT_SIZE
        return replace(state, phase="proposing") if is_wrong or is_small else None


def _build_detection_context(context: DesignContext, state: SurrogateState) -> DetectionContext:
    problem, queries = context.problem, context.get_dataset().select_rows(list(state.validation_rows))
    return DetectionContext(
        problem,
        state.get_properties(),
        queries.points,
        queries.outputs,
        lambda count: draw_prior_points(problem, count, context.rng),
        context.budget.reserve(2 * VALIDATION_COUNT),
        context.rng,
    )
