"""The search for a mode with complete Jacobians, under a prior with a density.

Its objective is the untempered posterior, so that distant starts can reach different modes. Broyden's update
lets one Jacobian serve several steps.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.finite_differences import count_queries
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.optimization.optimizer import (
    LevenbergMarquardtState,
    Mode,
    Optimizer,
    compute_cost_tolerance,
    evaluate_trials,
)
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.numerics.hmc import compute_value_and_grad
from zoapmc.numerics.least_squares import LevenbergMarquardt, Trial
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import QueryDesign

OPTIMIZER = LevenbergMarquardt((0.003, 0.03, 0.3, 1.0, 3.0, 30.0, 300.0), rejection_factor=1e3)
INITIAL_DAMPING = 3.0
MIN_DAMPING = 0.1
MAX_DAMPING = 1e4
MIN_STEP_COUNT = 2
"""The steps that a fresh Jacobian is given, however poorly it predicts them."""
MIN_GAIN_RATIO = 0.5
"""Further steps are taken while the actual reduction is this fraction of the predicted one."""
MAX_STEP_RMS = 1.5
"""In prior standard deviations."""


@dataclass(frozen=True)
class DenseSearch(Optimizer[LevenbergMarquardtState]):
    context: DesignContext
    properties: SimulatorProperties
    density: PriorDensity

    @property
    def iteration_query_count(self) -> int:
        jacobian_queries = count_queries(self.context, self.properties, self.context.problem.input_size)
        return jacobian_queries + MIN_STEP_COUNT * len(OPTIMIZER.damping_factors)

    def start(
        self, point: Tensor, output: Tensor, best: LevenbergMarquardtState | None
    ) -> QueryDesign[LevenbergMarquardtState]:
        """Try the Jacobian of `best` first, since its steps cost few queries."""
        estimator = JacobianEstimator(self.context)
        jacobian = best.jacobian if best else (yield from estimator.start(point, self.properties, output))
        jacobian = yield from estimator.complete(jacobian)
        return LevenbergMarquardtState(
            point, output, jacobian, INITIAL_DAMPING, is_probing=False, is_fresh=not best
        )

    def iterate(self, state: LevenbergMarquardtState) -> QueryDesign[LevenbergMarquardtState]:
        """Measure the Jacobian if it is due, and take steps for as long as it predicts them."""
        if state.is_probing:
            estimator, estimate = JacobianEstimator(self.context), state.jacobian
            if not torch.equal(estimate.point, state.point):
                estimate = yield from estimator.start(state.point, self.properties, state.output)
            state = replace(state, jacobian=(yield from estimator.complete(estimate)), is_fresh=True)
        initial, tolerance = self._build_trial(state), compute_cost_tolerance(len(state.point))
        current, jacobian = initial, state.jacobian.to_linearization().jacobian
        free_step_count = MIN_STEP_COUNT * state.is_fresh
        while self.context.budget.remaining:
            if (predicted := self._predict_reduction(current, jacobian)) < tolerance:
                break
            previous, dampings = current, OPTIMIZER.propose(current)
            points = self._solve(current, jacobian, dampings)[0]
            outputs = yield from evaluate_trials(self.context, points)
            trials = Trial(points, self.density.compute_cost(points, outputs), outputs, dampings)
            current, free_step_count = OPTIMIZER.select(current, trials)[0], free_step_count - 1
            if reduction := float(previous.cost - current.cost):
                step = current.x - previous.x
                error = current.output - previous.output - step @ jacobian
                jacobian = jacobian + step.T @ error / step.square().sum()
                current = current._replace(damping=current.damping.clamp(min=MIN_DAMPING))
            if 0 < reduction < tolerance or (free_step_count <= 0 and reduction < MIN_GAIN_RATIO * predicted):
                break
        is_stalled = float(initial.cost - current.cost) < tolerance
        return replace(
            state,
            point=current.x[0] if current.cost < initial.cost else state.point,
            output=current.output[0],
            damping=min(float(current.damping), MAX_DAMPING),
            is_probing=True,
            has_converged=is_stalled and state.is_fresh,
        )

    def summarize(self, state: LevenbergMarquardtState) -> Mode[LevenbergMarquardtState]:
        whitened = self._whiten(state.jacobian.to_linearization().jacobian, state.output)
        curvatures, axes = self._decompose(whitened)
        return Mode(state, float(self._build_trial(state).cost), state.point, axes * curvatures.rsqrt())

    def _build_trial(self, state: LevenbergMarquardtState) -> Trial:
        x, output = state.point[None], state.output[None]
        return Trial(x, self.density.compute_cost(x, output), output, x.new_tensor([state.damping]))

    def _predict_reduction(self, current: Trial, jacobian: Tensor) -> float:
        return float(self._solve(current, jacobian, 0 * current.damping)[1])

    def _whiten(self, jacobian: Tensor, output: Tensor) -> Tensor:
        whitener = self.context.problem.likelihood.compute_whitener(output)
        return jacobian * whitener if whitener.ndim == 1 else jacobian @ whitener.T

    def _decompose(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gauss-Newton curvatures, and their axes, each one prior standard deviation long."""
        rows = self.density.covariance_factor.T @ whitened
        values, axes = torch.linalg.eigh(rows @ rows.T)
        return values.clamp(min=0) + 1, self.density.covariance_factor @ axes

    def _solve(self, current: Trial, jacobian: Tensor, dampings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the damped steps' end points and predicted reductions. Elements at an active bound stay."""
        problem, point = self.context.problem, current.x[0]
        whitened = self._whiten(jacobian, current.output[0])
        descent = -compute_value_and_grad(self.density.compute_energy, current.x)[1][0]
        descent -= whitened @ problem.likelihood.compute_residual(current.output)[0]
        shifted_point = point + 2 * self.properties.step_size * descent.sign()
        is_active = problem.unknown.clip(shifted_point) != shifted_point
        curvatures, axes = self._decompose(
            torch.cat([whitened, (1e3 * is_active.double()).diag()[:, is_active]], 1)
        )
        gradients = descent @ axes
        steps = gradients / (curvatures + dampings[:, None])
        steps *= (MAX_STEP_RMS / steps.square().mean(1, keepdim=True).sqrt().clamp(min=1e-300)).clamp(max=1)
        reductions = steps @ gradients - steps.square() @ curvatures / 2
        return problem.unknown.clip(point + steps @ axes.T), reductions
