"""A large nonlinear simulator without structure: one Jacobian of reduced rank at the best mode that a search
finds. True queries then correct each sample."""

import math
from dataclasses import replace

import torch

from zoapmc.designs.characterization import characterize_simulator
from zoapmc.designs.context import DesignContext
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.optimization.multi_start import MAX_UNSEEN_MODE_PROBABILITY, MultiStart, MultiStartState
from zoapmc.designs.optimization.optimizer import LevenbergMarquardtState
from zoapmc.designs.optimization.reduced_rank_search import ReducedRankSearch
from zoapmc.inference.checks import check_mirrored_mode, check_temperature, check_unseen_modes
from zoapmc.inference.corrections.iterative_smoother import MAX_SIMULATOR_NOISE
from zoapmc.inference.corrections.simulator_corrected_diffusion import DEFAULT_LEVEL_COUNT, count_levels
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import Probes, QueryDesign
from zoapmc.result import Check
from zoapmc.samplers.surrogate.allocation import (
    ERROR_DRAW_COUNT,
    TYPICAL_JACOBIAN_COUNT,
    allocate_corrections,
    compute_jacobian_budget,
    count_reserved_queries,
    has_few_data,
)
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

SEARCH_FRACTION = 0.35
"""The fraction of the budget up to which starts are made to confirm the mode."""
MAX_FITTED_CHI2 = 1.5
"""Relative to the expected χ². Above it, the misfit counts as noise, and samples count as unfitted."""
POOR_CHI2 = 3.0
"""Above it, the search leaves the queries of a simulator-corrected diffusion."""
TYPICAL_RANK_FRACTION = 0.08


class LinearizationStrategy(Strategy):
    name = "optimizing"

    def get_default_budget(self, problem: InverseProblem) -> float:
        return compute_jacobian_budget(problem)

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        return state.is_nonlinear and context.budget.remaining > (
            context.budget.spent / 2 if state.posterior else 1
        )

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Run one step of the search. The state holds the affine model of the best point so far."""
        problem = context.problem
        rank = min(problem.input_size, max(128, TYPICAL_RANK_FRACTION * problem.input_size))
        context.budget.announce(TYPICAL_JACOBIAN_COUNT * rank * (1 + 4 * state.get_properties().nonlinearity))
        if state.search and state.search.is_finished:  # the run has been given a larger budget
            state = replace(state, search=_reopen_search(state.search))
        if not state.search:
            return (yield from _start_search(context, state))
        search = yield from _build_multi_start(context, state).step(state.search)
        best: LevenbergMarquardtState | None = search.modes[0].state if search.modes else search.current
        if not best:
            return replace(state, search=search, phase="rejected" if search.is_finished else "proposing")
        return replace(
            state,
            phase="sampling" if search.is_finished else "proposing",
            search=search,
            jacobian=best.jacobian,
            anchor=(best.point, best.output),
            chi2=problem.compute_chi2((search.current or best).output),
            diagnostics=state.diagnostics | {"search_rounds": best.iteration_count},
        )

    def refine(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Measure the error of the unprobed directions, unless each sample's own queries will show it."""
        problem, jacobian, search = context.problem, state.jacobian, state.search
        assert jacobian and search
        if state.has_poor_fit:  # what the diffusion's levels will not need goes to a higher rank
            estimator = JacobianEstimator(
                context.reserve(_count_diffusion_queries(context) + ERROR_DRAW_COUNT)
            )
            jacobian = yield from estimator.complete(jacobian)
            if jacobian.error_variance is None:
                jacobian = yield from estimator.measure_error(jacobian, ERROR_DRAW_COUNT // 2)
            return replace(state, jacobian=jacobian, temperature=1.0)
        is_precise = jacobian.properties.relative_noise_std <= MAX_SIMULATOR_NOISE
        if problem.prior.is_gaussian and is_precise and allocate_corrections(context, is_linear=False)[1]:
            state = replace(state, jacobian=replace(jacobian, error_variance=None))
        else:
            draw_count = min(ERROR_DRAW_COUNT, context.budget.counter.available / 2)
            state = replace(
                state, jacobian=(yield from JacobianEstimator(context).measure_error(jacobian, draw_count))
            )
        model = state.get_model()
        assert model
        temperature = max(
            1.0,
            float(SurrogateLikelihood(problem, model).shared_residual.residual.square().mean())
            / MAX_FITTED_CHI2,
        )
        mode_check = (
            (yield from _check_mirrored_mode(context, state))
            if problem.has_prior_density
            else _check_best_mode(search)
        )
        expected_chi2 = jacobian.properties.compute_expected_chi2(problem.likelihood)
        return replace(
            state,
            temperature=temperature,
            design_checks=(mode_check, check_temperature(temperature / expected_chi2)),
        )

    def escalate(self, context: DesignContext, state: SurrogateState) -> SurrogateState | None:
        """Samples that do not fit get a second round, in which true queries steer the diffusion."""
        options, checks = context.options, (*state.checks, *state.design_checks)
        expected_chi2 = state.get_properties().compute_expected_chi2(context.problem.likelihood)
        is_unfitted = not state.has_poor_fit and (state.chi2 or 0) > MAX_FITTED_CHI2 * expected_chi2
        sample_count = options.sample_count or options.default_sample_count
        level_count = count_levels(context.budget.remaining, sample_count)
        if is_unfitted and _count_diffusion_queries(context) and level_count:
            return replace(
                state, phase="sampling", has_poor_fit=True, is_draft=True, checks=checks, design_checks=()
            )
        return None if all(check.passed for check in checks) else replace(state, phase="rejected")


def _reopen_search(search: MultiStartState) -> MultiStartState | None:
    """Return the search that continues from the best mode of a finished one, if it has a mode."""
    if not search.modes:
        return None
    best, *others = search.modes
    current = replace(best.state, has_converged=False, is_fresh=False, iteration_count=0)
    return replace(search, current=current, modes=tuple(others), is_finished=False)


def _count_diffusion_queries(context: DesignContext) -> int:
    sample_count = context.options.sample_count or context.options.default_sample_count
    is_diffusion = context.problem.sampling_settings.is_expensive
    return int(min(DEFAULT_LEVEL_COUNT * sample_count, context.budget.total / 4)) if is_diffusion else 0


def _build_multi_start(context: DesignContext, state: SurrogateState) -> MultiStart:
    """Return the multi-start search.

    A prior with a density is taken to add no mode, so only a poor fit needs a second start under it.
    """
    problem, properties = context.problem, state.get_properties()
    expected_chi2 = properties.compute_expected_chi2(problem.likelihood)
    is_poor = state.anchor is None or problem.compute_chi2(state.anchor[1]) > POOR_CHI2 * expected_chi2
    reserved = count_reserved_queries(context, is_linear=False) + is_poor * _count_diffusion_queries(context)
    max_queries = 0 if problem.has_prior_density else SEARCH_FRACTION * context.budget.total
    return MultiStart(ReducedRankSearch(context.reserve(reserved), properties), max_queries, expected_chi2)


def _start_search(context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
    """Begin at the prior's mean, or at a draw that fits better: a symmetric simulator is flat at the mean."""
    problem, multi_start = context.problem, _build_multi_start(context, state)
    origin = (
        problem.unknown.clip(problem.prior.mean) if state.nonlinear_point is None else state.nonlinear_point
    )
    yield origin[None]
    if multi_start.optimizer.context.budget.remaining >= 20:
        yield from multi_start.draw_candidates()
    search = multi_start.initialize(context.get_dataset())
    if (
        len(search.queue.points)
        and not torch.equal(search.queue.points[0], origin)
        and context.budget.remaining > 40
    ):
        properties = yield from characterize_simulator(
            context, search.queue.points[0], False, has_few_data(context), prefetches=False
        )
        state = replace(state, properties=properties)
    if not len(search.queue.points):
        return replace(state, search=search)
    optimizer = _build_multi_start(context, state).optimizer
    current = yield from optimizer.start(search.queue.points[0], search.queue.outputs[0], None)
    return replace(
        state, search=replace(search, current=current, queue=search.queue.select_rows(slice(1, None)))
    )


def _check_best_mode(search: MultiStartState) -> Check:
    """Check the fraction of the starts in `search` that missed the best mode.

    Only the best mode is sampled, so every start that ended elsewhere counts against it.
    """
    best_count, *other_counts = [mode.visit_count for mode in search.modes] or [1]
    fraction = sum(other_counts) / (best_count + sum(other_counts)) if best_count > 1 else 1.0
    return check_unseen_modes(fraction, MAX_UNSEEN_MODE_PROBABILITY)


def _check_mirrored_mode(context: DesignContext, state: SurrogateState) -> QueryDesign[Check]:
    """Check whether the reflection of the mode about the prior's mean also fits the data.

    One start finds one mode, and that reflection is the most common second mode.
    """
    problem = context.problem
    assert state.anchor
    if context.budget.counter.available < 2:
        return check_mirrored_mode(math.nan)
    points = problem.unknown.clip(torch.stack([problem.prior.mean, 2 * problem.prior.mean - state.anchor[0]]))
    misfits = problem.likelihood.compute_misfit((yield Probes(points))).nan_to_num(math.inf, math.inf)
    at_mean, at_image = (misfits - problem.likelihood.compute_misfit(state.anchor[1][None])).tolist()
    return check_mirrored_mode(0.0 if at_mean == math.inf else max(at_mean, 0) / (10 + max(at_image, 0)))
