"""One step of the loop: propose queries → refit and select → sample → validate → stop, or repeat."""

from dataclasses import replace

from zoapmc.designs.context import DesignContext
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.prior_draws import draw_rescaled_points
from zoapmc.inference.table import sample_posterior
from zoapmc.queries import BudgetExhausted, QueryDesign
from zoapmc.samplers.surrogate.fitting import build_request, refit_and_select
from zoapmc.samplers.surrogate.plan import STRATEGIES, select_strategy
from zoapmc.samplers.surrogate.round_size import limit_budget, plan_round
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.stopping import review_round
from zoapmc.samplers.surrogate.strategies.strategy import Strategy
from zoapmc.samplers.surrogate.validation import validate_samples


def advance_state(context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
    """Run the state's phase, and return the state of the next one."""
    if state.strategy is None:
        return _switch_strategy(context, state)
    strategy = STRATEGIES[state.strategy]
    limited = limit_budget(context, state, strategy)
    if state.jacobian:
        state = replace(state, jacobian=(yield from JacobianEstimator(limited).restore(state.jacobian)))
    match state.phase:
        case "resuming":
            advanced = _resume(state, strategy)
        case "proposing":
            advanced = yield from _propose(limited, state, strategy)
        case "sampling":
            advanced = yield from _sample(limited, state, strategy)
        case _:
            state = yield from validate_samples(limited, state, plan_round(limited, state, strategy))
            advanced = state if state.proposal else review_round(limited, state, strategy)
    if advanced.phase != "rejected":
        return advanced
    successor = replace(advanced, exhausted_strategies=(*advanced.exhausted_strategies, strategy.name))
    if state.phase == "proposing":
        return _switch_strategy(context, successor)
    successor = _switch_strategy(context, successor.discard_model())
    return successor if successor.strategy else replace(state, phase="done", checks=advanced.checks)


def _switch_strategy(context: DesignContext, state: SurrogateState) -> SurrogateState:
    name = select_strategy(context, state)
    return replace(state, strategy=name, phase="proposing" if name else "done")


def _resume(state: SurrogateState, strategy: Strategy) -> SurrogateState:
    """Return the state from which a finished run continues under a larger budget."""
    is_learned = strategy.is_learned and state.model is not None
    return replace(
        state,
        phase="sampling" if is_learned else "proposing",
        is_draft=is_learned and not all(check.passed for check in state.checks),
        is_last_round=False,
        has_poor_fit=False,
        has_discontinuities=False,
        history=state.history[-1:],
    )


def _propose(
    context: DesignContext, state: SurrogateState, strategy: Strategy
) -> QueryDesign[SurrogateState]:
    try:
        return (yield from strategy.propose(context, state))
    except BudgetExhausted:
        return replace(state, phase="sampling" if state.get_model() else "done")


def _sample(context: DesignContext, state: SurrogateState, strategy: Strategy) -> QueryDesign[SurrogateState]:
    state = yield from strategy.refine(context, state)
    state = refit_and_select(context, state, strategy.is_regression)
    size = plan_round(context, state, strategy)
    if not state.get_model():  # too few queries have succeeded
        if not size.validation_count:
            return replace(state, phase="done")
        yield draw_rescaled_points(context.problem, size.validation_count, context.rng)
        return state.mark_validation_rows(context.get_dataset(), size.validation_count)
    state = replace(state, is_draft=state.is_draft and size.validation_count < context.budget.remaining)
    request = build_request(context, state, size.sample_count)
    return replace(state, phase="validating", proposal=sample_posterior(request), surrogate=request.surrogate)
