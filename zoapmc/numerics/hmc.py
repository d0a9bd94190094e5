"""Hamiltonian Monte Carlo for a population of chains that share one metric, within box bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.numerics.linalg import draw_normal, draw_uniform

Energy = Callable[[Tensor], Tensor]
"""A negative log-density of rows, up to a constant, that autograd can differentiate."""
Bounds = tuple[Tensor, Tensor] | None

TARGET_ACCEPTANCE = 0.75
MAX_LEAPFROG_STEPS = 24
TRAJECTORY_DURATION = 2.0
"""The integration time of a trajectory, in standard deviations of the metric."""


def compute_value_and_grad(energy: Energy, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the energy of each row of `x`, and its gradient."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = energy(x)
        return value.detach().nan_to_num(math.inf, math.inf), torch.autograd.grad(value.sum(), x)[0]


@dataclass
class Hmc:
    """The metric's covariance is R·Rᵀ for R = `covariance_factor`. R and `step_size` adapt in `move`."""

    covariance_factor: Tensor
    bounds: Bounds
    rng: torch.Generator
    step_size: float = 0.4

    def move(
        self, energy: Energy, x: Tensor, move_count: int, duration: float = TRAJECTORY_DURATION
    ) -> Tensor:
        value, gradient = compute_value_and_grad(energy, x)
        steps, changes = [], []
        for _ in range(move_count):
            proposal, new_value, new_gradient, kinetic_drop = self._integrate(energy, x, gradient, duration)
            acceptance = (value - new_value + kinetic_drop).nan_to_num(-math.inf).clamp(max=0).exp()
            is_accepted = draw_uniform(acceptance, self.rng) < acceptance
            steps.append((proposal - x)[is_accepted])
            changes.append((new_gradient - gradient)[is_accepted])
            x = proposal.where(is_accepted[:, None], x)
            gradient = new_gradient.where(is_accepted[:, None], gradient)
            value = new_value.where(is_accepted, value)
            self.step_size = min(
                1.0, self.step_size * math.exp(1.5 * (float(acceptance.mean()) - TARGET_ACCEPTANCE))
            )
        self._adapt_metric(x, torch.cat(steps), torch.cat(changes))
        return x

    def _integrate(self, energy: Energy, x: Tensor, gradient: Tensor, duration: float) -> tuple[Tensor, ...]:
        """Return the leapfrog endpoint, its energy and gradient, and the decrease in kinetic energy."""
        momentum = initial_momentum = draw_normal(x, self.rng)
        step_size = self.step_size * (0.25 + draw_uniform(x[:, :1], self.rng))
        for index in range(min(MAX_LEAPFROG_STEPS, math.ceil(duration / self.step_size))):
            momentum = momentum - (step_size if index else step_size / 2) * (
                gradient @ self.covariance_factor
            )
            x, momentum = self._update_position(x, momentum.nan_to_num(0, 0, 0), step_size)
            value, gradient = compute_value_and_grad(energy, x)
        momentum = momentum - step_size / 2 * (gradient @ self.covariance_factor)
        return x, value, gradient, (initial_momentum.square() - momentum.square()).sum(1) / 2

    def _update_position(self, x: Tensor, momentum: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Update the position, reflecting at the bounds (Neal 2011, section 5.1).

        A row that exceeds the limit on reflections is NaN, and so is rejected.
        """
        velocity = momentum @ self.covariance_factor.T
        end = torch.addcmul(x, time, velocity)
        if self.bounds is None:
            return end, momentum
        lower, upper = self.bounds
        rows, covariance = (
            torch.arange(len(x), device=x.device),
            self.covariance_factor @ self.covariance_factor.T,
        )
        for _ in range(20 + x.shape[1]):
            position = end[rows]
            is_outside = ((position < lower) | (position > upper)).any(1)
            rows, position, velocity = rows[is_outside], position[is_outside], velocity[is_outside]
            if not len(rows):
                return end, momentum
            # The bound that was crossed first is the one that has been exceeded for longest.
            overshoot, element = ((position - position.clamp(lower, upper)) / velocity).nan_to_num(0).max(1)
            impulse = 2 * velocity.gather(1, element[:, None]) / covariance.diagonal()[element, None]
            velocity_change = impulse * covariance[element]
            momentum[rows] -= impulse * self.covariance_factor[element]
            end[rows], velocity = position - overshoot[:, None] * velocity_change, velocity - velocity_change
        end[rows] = math.nan
        return end, momentum

    def _adapt_metric(self, x: Tensor, steps: Tensor, changes: Tensor) -> None:
        """Set the covariance S to the one that best maps gradient changes to steps: S·B·S = A.

        A and B are the second moments of `steps` and `changes`. That is exact for a Gaussian, wherever the
        chains are and however many modes they lie in. A bound counts as the curvature that would give the
        chains' mean distance from it.
        """
        if len(steps) < 8:
            return
        if self.bounds:
            distance = torch.minimum(x - self.bounds[0], self.bounds[1] - x).mean(0)
            changes = changes + steps / distance.clamp(min=1e-12).square()
        steps, changes = (
            torch.linalg.solve(self.covariance_factor, steps.T).T,
            changes @ self.covariance_factor,
        )
        sizes = steps.norm(dim=1, keepdim=True) * changes.norm(dim=1, keepdim=True) / x.shape[1]
        weights = (sizes + sizes.median() + 1e-300).rsqrt()
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        a, b = ((rows * weights).T @ (rows * weights) + 3 * identity for rows in (steps, changes))
        factor, failure = torch.linalg.cholesky_ex(b)
        if not failure:
            values, axes = torch.linalg.eigh(factor.T @ a @ factor)
            axes = axes * values.clamp(min=1e-12) ** 0.25
            self.covariance_factor = self.covariance_factor @ torch.linalg.solve_triangular(
                factor.T, axes, upper=True
            )
