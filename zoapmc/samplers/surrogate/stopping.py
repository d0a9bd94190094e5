"""The stopping rule, which follows every validated round of every strategy."""

import math
from dataclasses import replace

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.inference.checks import check_drift
from zoapmc.inference.methods.monte_carlo import INITIAL_TRUST_RADIUS
from zoapmc.inference.populations import check_mode_weights, select_significant
from zoapmc.samplers.surrogate.allocation import count_rejection_queries
from zoapmc.samplers.surrogate.convergence import (
    DRAFT_MARGIN,
    compute_drift,
    has_converged,
    has_stagnated,
    has_stalled,
    is_not_improving,
)
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

MAX_MULTIMODAL_DISPERSION = 0.2
"""Below this dispersion, the model's error hardly changes the weights of separate modes."""
MAX_TRUST_RADIUS = 4.0
"""In prior standard deviations. A larger trust region is dropped."""


def review_round(context: DesignContext, state: SurrogateState, strategy: Strategy) -> SurrogateState:
    """Repeat drafts while they improve the model, let `strategy` escalate, and end at full quality."""
    if not strategy.is_learned:
        return strategy.escalate(context, state) or replace(state, phase="done")
    if not state.history or state.has_discontinuities:
        return replace(state, phase="done")
    if state.is_draft and context.budget.remaining and (resized := _resize_trust_region(state)):
        return resized
    check, history = state.checks[0], state.history
    if tracks_drift := strategy.is_regression and not context.problem.sampling_settings.max_model_error:
        state = replace(state, checks=(*state.checks, check_drift(compute_drift(history))))
        is_accurate, is_converged = check.passed, _have_chains_converged(context, state)
        is_stagnant = has_stagnated(history) and not context.options.has_explicit_budget
    else:
        is_accurate = state.is_draft and check.value < check.threshold / DRAFT_MARGIN
        is_converged = check.passed and not state.is_draft
        is_stagnant = has_stalled(history) or context.budget.remaining < BATCH_SIZE
    is_over = is_converged or is_stagnant or state.is_last_round or not context.budget.remaining
    if (is_over or is_not_improving(history)) and (escalated := strategy.escalate(context, state)):
        return escalated
    if not is_over:
        return replace(state, phase="sampling", is_draft=not is_accurate)
    if tracks_drift and _needs_rejection(context, state):
        return replace(state, phase="sampling", is_draft=False, has_discontinuities=True)
    if state.is_draft or (tracks_drift and not (check.passed or state.is_last_round)):
        return replace(state, phase="sampling", is_draft=False, is_last_round=True)
    return replace(state, phase="done")


def _resize_trust_region(state: SurrogateState) -> SurrogateState | None:
    """Confine the chains if the Jacobians at the modes fail validation, and widen that region each round.

    Those rounds only train the model, so they leave no summary.
    """
    error, radius = state.history[-1].error, state.trust_radius
    if radius < math.inf:  # the squared error grows as the fourth power of the radius
        radius *= min(4.0, max(1.1, max(error, 1e-9) ** -0.25))
        radius = radius if radius < MAX_TRUST_RADIUS else math.inf
        return replace(state, phase="sampling", history=(), trust_radius=radius)
    if state.candidates.keys() == {"local linear"} and len(state.history) == 1 and error > 1:
        state = state.discard_chains()
        return replace(state, phase="sampling", trust_radius=INITIAL_TRUST_RADIUS, held_out_count=0)
    return None


def _have_chains_converged(context: DesignContext, state: SurrogateState) -> bool:
    assert state.posterior
    last, populations = state.history[-1], state.posterior.populations
    has_modes = len(select_significant(populations)) > 1 and not count_rejection_queries(context)
    has_wrong_weights = (has_modes and last.dispersion > MAX_MULTIMODAL_DISPERSION) or (
        bool(populations) and not check_mode_weights(populations).passed
    )
    has_spurious_mode = last.has_weight_outliers and not _has_persistent_outliers(context, state)
    return has_converged(state.history) and not (has_wrong_weights or has_spurious_mode)


def _has_persistent_outliers(context: DesignContext, state: SurrogateState) -> bool:
    """Return True if over 2 of the last 4 rounds had weight outliers, and rejection is affordable.

    One more round removes a spurious mode. Outliers that keep coming indicate a discontinuity.
    """
    outlier_round_count = sum(each.has_weight_outliers for each in state.history[-4:])
    return outlier_round_count > 2 and count_rejection_queries(context) > 0


def _needs_rejection(context: DesignContext, state: SurrogateState) -> bool:
    misfits = context.problem.likelihood.compute_misfit(context.get_dataset().outputs)
    has_outliers = state.history[-1].has_weight_outliers and count_rejection_queries(context) > 0
    has_failures = any(each.has_failures for each in state.history[-3:])
    has_zero_density = has_failures or bool((misfits == math.inf).any())
    return has_zero_density or has_outliers or _has_persistent_outliers(context, state)
