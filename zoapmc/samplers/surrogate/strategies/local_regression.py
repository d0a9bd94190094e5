"""A model about the modes that a multi-start search finds. Its trust region grows outwards from them."""

import math
from dataclasses import replace
from typing import Any

import torch

from zoapmc.designs.context import BATCH_SIZE, DesignContext
from zoapmc.designs.optimization.bfgs import Bfgs
from zoapmc.designs.optimization.dense_search import DenseSearch
from zoapmc.designs.optimization.multi_start import (
    MAX_UNSEEN_MODE_PROBABILITY,
    MultiStart,
    MultiStartState,
    estimate_unseen_mode_probability,
    needs_more_starts,
)
from zoapmc.designs.optimization.optimizer import Optimizer
from zoapmc.designs.prior_draws import draw_prior_points, draw_rescaled_points
from zoapmc.inference.checks import check_unseen_modes
from zoapmc.inference.methods.monte_carlo import draw_laplace_populations
from zoapmc.inference.populations import draw_from_populations
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.models.dataset import Linearization
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import QueryDesign
from zoapmc.samplers.surrogate.allocation import MAX_SMALL_INPUT_SIZE, TYPICAL_JACOBIAN_COUNT
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.regression import (
    RegressionStrategy,
    is_learnable,
    prefers_complete_jacobians,
    reserve_rounds,
)

SEARCH_FRACTION = 0.45
"""The fraction of the budget that starts may take before the first round, unless the fit is poor."""
MIN_FINITE_COUNT = 4
"""The queries of finite misfit that a search needs, if the simulator returns nothing else."""
MIN_ITERATION_COUNT = 6
MIN_NEW_MODE_GAIN = 10
MISFIT_GRADIENT_COUNT = 50
"""The typical gradients of all starts on a bare misfit, for `zoapmc check`."""


class LocalRegressionStrategy(RegressionStrategy):
    name = "searching"

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        problem = context.problem
        if not problem.has_residuals:
            return True
        if not state.is_nonlinear:
            return False
        is_worthwhile = context.options.has_explicit_budget or problem.input_size <= MAX_SMALL_INPUT_SIZE
        is_fallback = state.posterior is not None and (is_worthwhile or bool(state.dataset.linearizations))
        return prefers_complete_jacobians(context, state) or (
            is_fallback and can_afford_search(context, state)
        )

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Run one step of the search. Once rounds have been made, it may take the rest of the budget."""
        problem, dataset = context.problem, context.get_dataset()
        context.budget.announce(_estimate_queries(problem.input_size, state.properties))
        if state.jacobian:  # the first start is where an earlier design has stopped
            dataset = dataset.append(state.jacobian.point[None], state.jacobian.output[None])
        finite_count = int(problem.likelihood.compute_misfit(dataset.outputs).isfinite().sum())
        if not state.search and finite_count < (1 if problem.has_residuals else MIN_FINITE_COUNT):
            if not context.budget.remaining:
                return replace(state, phase="rejected")
            count = int(min(max(BATCH_SIZE, 4 * problem.input_size), math.ceil(context.budget.remaining / 3)))
            yield (draw_rescaled_points if len(dataset.points) else draw_prior_points)(
                problem, count, context.rng
            )
            return state
        max_queries = SEARCH_FRACTION * context.budget.total if dataset.modes is None else math.inf
        multi_start = MultiStart(_build_optimizer(reserve_rounds(context), state), max_queries)
        search = yield from multi_start.step(state.search or multi_start.initialize(dataset))
        state = replace(state, search=search, jacobian=None)
        return (yield from _adopt_modes(context, state, search)) if search.is_finished else state

    def escalate(self, context: DesignContext, state: SurrogateState) -> SurrogateState | None:
        """Make more starts while the modes are unconfirmed."""
        search = state.search
        if not (search and search.modes and needs_more_starts(context.problem, search)):
            return None
        reopened = replace(state, phase="proposing", search=replace(search, is_finished=False))
        return reopened if can_afford_search(context, state) else None


def _estimate_queries(size: int, properties: SimulatorProperties | None) -> float:
    """Return the typical queries of the search, and of the second derivatives that the model needs."""
    if not properties:
        return size * (MISFIT_GRADIENT_COUNT + size / 2)
    return size * (TYPICAL_JACOBIAN_COUNT + 2 * size * properties.nonlinearity)


def can_afford_search(context: DesignContext, state: SurrogateState) -> bool:
    iteration_query_count = _build_optimizer(context, state).iteration_query_count
    is_affordable = reserve_rounds(context).budget.remaining > MIN_ITERATION_COUNT * iteration_query_count
    return is_affordable and is_learnable(context.problem)


def _build_optimizer(context: DesignContext, state: SurrogateState) -> Optimizer[Any]:
    density = PriorDensity(context.problem)
    return DenseSearch(context, state.properties, density) if state.properties else Bfgs(context, density)


def _adopt_modes(
    context: DesignContext, state: SurrogateState, search: MultiStartState
) -> QueryDesign[SurrogateState]:
    """Begin the rounds about the search's modes, unless it has only confirmed those of the earlier rounds."""
    problem, known, modes = context.problem, state.dataset.modes, search.modes
    probability = estimate_unseen_mode_probability(problem, search) if modes else math.nan
    checks = (check_unseen_modes(probability, MAX_UNSEEN_MODE_PROBABILITY),)
    state = replace(state, design_checks=checks)
    if not modes:
        state = state.mark_validation_rows(context.get_dataset(), len(context.get_dataset().points))
        return replace(state, phase="sampling", is_draft=True)
    if (
        state.posterior
        and known is not None
        and len(known) == len(modes)
        and modes[0].cost > state.best_cost - MIN_NEW_MODE_GAIN
    ):
        return replace(state, phase="sampling")
    linearizations = tuple(
        Linearization(mode.state.point, mode.state.output, mode.state.jacobian.to_linearization().jacobian)
        for mode in modes
        if problem.has_residuals
    )
    dataset = replace(
        state.dataset, modes=torch.stack([mode.mean for mode in modes]), mode_linearizations=linearizations
    )
    state = replace(
        state.discard_model(), dataset=dataset, search=search, design_checks=checks, best_cost=modes[0].cost
    )
    state = replace(state, phase="sampling", is_draft=True)
    count = int(
        min(
            max(BATCH_SIZE, problem.input_size * (problem.input_size + 3)) * len(modes),
            context.budget.remaining / 3,
        )
    )
    if problem.has_residuals or not count:
        return state
    populations = draw_laplace_populations(
        state.get_laplace_approximations(), PriorDensity(problem), context.rng
    )
    yield draw_from_populations(populations, count, context.rng)
    return state.mark_validation_rows(context.get_dataset(), count)
