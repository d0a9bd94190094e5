"""The search for a mode under any prior, with a Jacobian of reduced rank or of known structure.

An iteration takes steps under one Jacobian, which is measured again once it is stale. A Jacobian of reduced
rank gains basis vectors when progress slows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.jacobian import INITIAL_RANK, RANK_GROWTH, JacobianEstimator
from zoapmc.designs.optimization.optimizer import LevenbergMarquardtState, Mode, Optimizer
from zoapmc.designs.optimization.tempered_steps import (
    MIN_EXPENSIVE_RANK,
    Progress,
    compute_initial_damping,
    get_initial_scale,
    take_tempered_steps,
)
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.posterior_mean import estimate_mode_cost
from zoapmc.numerics.linalg import draw_normal, normalize_peak
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import QueryDesign

MAX_ITERATION_COUNT = 200
MAX_STALENESS = 0.1
"""The relative error of a Jacobian of reduced rank at which it is measured again."""
MAX_UNPROBED_FRACTION = 0.1
"""The rank grows until the unprobed directions account for no more than this fraction of the misfit."""
DOMINANT_UNPROBED_FRACTION = 0.7
"""Above this fraction, the rank grows by `EARLY_RANK_GROWTH` without waiting for progress to slow."""
EARLY_RANK_GROWTH = 1.3
MIN_AFFORDABLE_JACOBIAN_COUNT = 6
"""With queries for fewer Jacobians than this, one of low rank serves for as long as it makes progress."""
SUFFICIENT_CHI2 = 0.5
"""With χ² and the unprobed error both below this, an approximate prior's samples would not change."""


@dataclass(frozen=True)
class ReducedRankSearch(Optimizer[LevenbergMarquardtState]):
    context: DesignContext
    properties: SimulatorProperties
    density = None

    @cached_property
    def estimator(self) -> JacobianEstimator:
        return JacobianEstimator(self.context)

    @property
    def iteration_query_count(self) -> int:
        return 1

    def start(
        self, point: Tensor, output: Tensor, best: LevenbergMarquardtState | None
    ) -> QueryDesign[LevenbergMarquardtState]:
        jacobian = yield from self.estimator.start(point, self.properties, output)
        jacobian = yield from self.estimator.identify(jacobian, self.context.budget.remaining / 4)
        max_rank = max(self.context.budget.remaining / 4, 1)
        damping = compute_initial_damping(self.context.problem)
        return LevenbergMarquardtState(
            point, output, jacobian, damping, int(min(INITIAL_RANK, max_rank)), max_rank
        )

    def iterate(self, state: LevenbergMarquardtState) -> QueryDesign[LevenbergMarquardtState]:
        state = replace(state, jacobian=(yield from self.estimator.restore(state.jacobian)))
        if state.is_probing and (state := (yield from self._probe(state))).is_probing:
            return state
        state, progress = yield from take_tempered_steps(self.context, state)
        state = replace(state, iteration_count=state.iteration_count + 1)
        is_exhausted = state.iteration_count >= MAX_ITERATION_COUNT or not self.context.budget.remaining
        if is_exhausted or self._is_sufficient(state):
            return replace(state, has_converged=True)
        renewed = yield from self._renew_jacobian(state, progress)
        return renewed or replace(state, is_fresh=False, has_converged=progress.is_stalled)

    def summarize(self, state: LevenbergMarquardtState) -> Mode[LevenbergMarquardtState]:
        problem = self.context.problem
        if problem.has_prior_density:
            return Mode(state, float(problem.likelihood.compute_misfit(state.output[None])), state.point)
        surrogate = SurrogateLikelihood(problem, state.jacobian.build_model(state.point, state.output))
        common_rng = torch.Generator(problem.device).manual_seed(0)  # so that differences of cost are precise
        cost, mean, variance = estimate_mode_cost(surrogate, common_rng, get_initial_scale(problem))
        excess_misfit = max(0.0, problem.compute_chi2(state.output) - 1) * problem.output_size / 2
        return Mode(state, cost + excess_misfit, mean, mean.new_tensor(variance).sqrt())

    def _probe(self, state: LevenbergMarquardtState) -> QueryDesign[LevenbergMarquardtState]:
        """Probe one block. Once `target_rank` is reached, raise it if the other directions matter."""
        jacobian = state.jacobian
        if jacobian.probed_count < state.target_rank and self.estimator.can_extend(jacobian):
            jacobian = yield from self.estimator.extend(jacobian, state.target_rank - jacobian.probed_count)
            return replace(state, jacobian=jacobian)
        if jacobian.error_variance is None:
            state = replace(state, jacobian=(yield from self.estimator.measure_error(jacobian, 2)))
        if self._needs_higher_rank(state) and jacobian.probed_count < state.max_rank:
            return replace(
                state, target_rank=int(min(RANK_GROWTH * jacobian.probed_count, state.max_rank)) + 1
            )
        return replace(state, is_probing=False)

    def _compute_unprobed_error(self, state: LevenbergMarquardtState) -> float:
        return state.jacobian.compute_relative_error(self.context.problem.likelihood, state.output)

    def _needs_higher_rank(self, state: LevenbergMarquardtState) -> bool:
        problem = self.context.problem
        # A Gaussian prior's samples are corrected to a χ² of about 1, however well their mean fits.
        chi2 = max(problem.compute_chi2(state.output), problem.prior.is_gaussian)
        tolerance = MAX_UNPROBED_FRACTION * chi2
        if problem.sampling_settings.max_model_error and chi2 > SUFFICIENT_CHI2:
            tolerance = max(tolerance - MAX_UNPROBED_FRACTION, problem.negligible_model_error)
        return self.estimator.can_extend(state.jacobian) and self._compute_unprobed_error(state) > tolerance

    def _is_sufficient(self, state: LevenbergMarquardtState) -> bool:
        problem, jacobian = self.context.problem, state.jacobian
        is_expensive = jacobian.is_in_prior_basis and jacobian.rank >= MIN_EXPENSIVE_RANK
        error = max(problem.compute_chi2(state.output), self._compute_unprobed_error(state))
        return bool(problem.sampling_settings.max_model_error) and is_expensive and error < SUFFICIENT_CHI2

    def _plan_rank(self, state: LevenbergMarquardtState, progress: Progress) -> tuple[float, bool] | None:
        """Return the next Jacobian's rank and whether that is an increase, or None if it is too costly."""
        available = self.estimator.count_affordable_probes(state.jacobian)
        rank = state.jacobian.rank * state.jacobian.is_in_prior_basis
        is_budget_limited = available < MIN_AFFORDABLE_JACOBIAN_COUNT * rank and rank < MIN_EXPENSIVE_RANK
        if available < max(0.7 * rank, INITIAL_RANK / 2) or (is_budget_limited and not progress.is_slow):
            return None
        needs_more = self._needs_higher_rank(state)
        chi2 = self.context.problem.compute_chi2(state.output)
        grows = needs_more and (
            progress.is_slow or self._compute_unprobed_error(state) > DOMINANT_UNPROBED_FRACTION * chi2
        )
        rank = (
            int((RANK_GROWTH if progress.is_slow else EARLY_RANK_GROWTH) * rank) + 1
            if grows
            else max(rank, 1)
        )
        if (
            needs_more and available < 2.2 * rank
        ):  # the last affordable Jacobian gets all but its steps' queries
            rank = int(available - min(available / 10, 16))
        return rank, grows

    def _renew_jacobian(
        self, state: LevenbergMarquardtState, progress: Progress
    ) -> QueryDesign[LevenbergMarquardtState | None]:
        """Return the state that measures the Jacobian again or extends it, if either is worthwhile."""
        old, is_exhausted = state.jacobian, progress.is_stalled and state.is_fresh
        if not (plan := self._plan_rank(state, progress)) or (is_exhausted and not plan[1]):
            return None
        probing = replace(state, is_probing=True, target_rank=plan[0], max_rank=0)
        point, output = state.point, state.output
        if torch.equal(point, old.point):  # if the output there was a glitch, every difference is wrong
            offset = 0.01 * old.properties.step_size * normalize_peak(draw_normal(point, self.context.rng))
            moved = yield from self.estimator.start(point + offset, old.properties)
        else:
            moved = yield from self.estimator.start(point, old.properties, output)
        if not is_exhausted and (
            self.context.options.uses_autograd
            or (yield from self.estimator.measure_staleness(old, moved)) > MAX_STALENESS
        ):
            jacobian = yield from self.estimator.identify(
                moved, self.estimator.count_affordable_probes(old), old
            )
            if jacobian.probed_count or old.is_in_prior_basis:
                return replace(probing, jacobian=jacobian, is_fresh=True)
        return (
            replace(probing, jacobian=replace(old, point=moved.point, output=moved.output))
            if plan[1]
            else None
        )
