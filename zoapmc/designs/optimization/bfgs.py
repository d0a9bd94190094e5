"""The optimiser for a simulator that returns one number: BFGS with the scaling of Oren and Luenberger."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.optimization.optimizer import Mode, Optimizer
from zoapmc.formats.state import stored
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.queries import Probes, QueryDesign

STEP_FRACTIONS = ((0.7, 2.0), (0.2, 0.03, 0.003))
"""The multiples of the quasi-Newton step that are tried first, and those tried if they fail."""
DIFFERENCE_STEP = 0.01
"""In standard deviations of the current Gaussian approximation."""


@stored
class BfgsState:
    point: Tensor
    output: Tensor
    covariance_factor: Tensor
    """A factor of the inverse Hessian."""
    trust_radius: float = 1.0
    previous: tuple[Tensor, Tensor] | None = None
    """The previous point and the gradient there."""
    has_converged: bool = False


@dataclass(frozen=True)
class Bfgs(Optimizer[BfgsState]):
    context: DesignContext
    density: PriorDensity

    @property
    def iteration_query_count(self) -> int:
        return self.context.problem.input_size + sum(map(len, STEP_FRACTIONS))

    def start(self, point: Tensor, output: Tensor, best: BfgsState | None) -> QueryDesign[BfgsState]:
        yield from ()
        return BfgsState(point, output, 0.01 * self.density.covariance_factor)

    def summarize(self, state: BfgsState) -> Mode[BfgsState]:
        cost = float(self.density.compute_cost(state.point[None], state.output[None]))
        return Mode(state, cost, state.point, state.covariance_factor)

    def iterate(self, state: BfgsState) -> QueryDesign[BfgsState]:
        point, cost, prior_factor = state.point, self.summarize(state).cost, self.density.covariance_factor
        gradient = yield from self._estimate_gradient(state, cost)
        if not bool(gradient.any()):
            return replace(state, covariance_factor=prior_factor, has_converged=True)
        if state.previous:
            factor = _update_factor(
                state.covariance_factor, point - state.previous[0], gradient - state.previous[1]
            )
        else:
            factor = prior_factor * (0.5 / (gradient @ prior_factor).norm()).sqrt()

        step, radius = -gradient @ factor @ factor.T, state.trust_radius
        length = float(torch.linalg.solve(prior_factor, step).norm())
        for fractions in STEP_FRACTIONS:
            offsets = point.new_tensor(fractions).outer(step) * min(1, radius / length)
            points = self.context.problem.unknown.reflect(point + offsets)
            outputs = yield points
            new_cost, index = self.density.compute_cost(points, outputs).min(0)
            if new_cost < cost:
                # A flat prior gives no scale, so its trust region grows while the longest step is the best.
                grows = length > radius and fractions[index] > 1 and not self.context.problem.optional_prior
                has_converged = state.previous is not None and cost - new_cost < 0.3 and -gradient @ step < 1
                radius *= 4 if grows else 1
                return BfgsState(
                    points[index], outputs[index], factor, radius, (point, gradient), bool(has_converged)
                )
        return replace(state, covariance_factor=factor, has_converged=True)

    def _estimate_gradient(self, state: BfgsState, cost: float) -> QueryDesign[Tensor]:
        steps = DIFFERENCE_STEP * torch.linalg.inv(state.covariance_factor).square().sum(0).rsqrt()
        steps = steps.where(
            self.context.problem.unknown.clip(state.point + steps) == state.point + steps, -steps
        )
        points = state.point + steps.diag()
        costs = self.density.compute_cost(points, (yield Probes(points)))
        gradient: Tensor = ((costs - cost) / steps).nan_to_num(0, 0, 0)
        return gradient


def _update_factor(factor: Tensor, step: Tensor, gradient_change: Tensor) -> Tensor:
    """Return a factor of the inverse Hessian that maps `gradient_change` to `step`."""
    s, y = torch.linalg.solve(factor, step), gradient_change @ factor
    if s @ y <= 1e-3 * s.norm() * y.norm():
        return factor * 1.5
    scale = (s @ y / (y @ y)).clamp(min=1)
    projection = torch.ones_like(s).diag() - s.outer(y) / (s @ y)
    columns = torch.cat([scale.sqrt() * projection, s[:, None] / (s @ y).sqrt()], 1)
    return factor @ torch.linalg.qr(columns.T).R.T  # type: ignore[no-any-return]
