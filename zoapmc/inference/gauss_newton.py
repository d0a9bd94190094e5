"""Gauss-Newton steps towards the mode of a Gaussian times a surrogate likelihood, for each row separately."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.inference.conditioning import GaussianConditioning
from zoapmc.inference.likelihood import LinearizedResidual, SurrogateLikelihood
from zoapmc.numerics.least_squares import LevenbergMarquardt, Trial

STEP_TOLERANCE = 0.003
"""Conjugate gradients stop when an element moves by this fraction of the Gaussian's standard deviation."""
OPTIMIZER = LevenbergMarquardt(rejection_factor=2.5)
"""Its damping multiplies the whole Gauss-Newton matrix, so one solve serves every trial."""


class Iterate(NamedTuple):
    x: Tensor
    dual: Tensor
    """C⁻¹(x − center), for the Gaussian's covariance C."""


@dataclass(frozen=True)
class GaussNewton:
    """Minimises the energy ½(x − center)ᵀC⁻¹(x − center) + misfit(x)."""

    surrogate: SurrogateLikelihood
    center: Tensor
    noise: Tensor | None = None
    """Added to the whitened residual, so that each row fits its own perturbed data."""

    def initialize_iterate(self) -> Iterate:
        return Iterate(self.center, torch.zeros_like(self.center))

    def compute_step(
        self,
        iterate: Iterate,
        linearized: LinearizedResidual,
        gaussian: GaussianConditioning,
        max_iterations: int,
    ) -> Iterate:
        """Return the increment of `iterate` that minimises the energy under `linearized`."""
        gradient = iterate.dual + linearized.apply_adjoint(self._perturb_residual(linearized))
        return Iterate(*gaussian.solve_step(linearized, -gradient, STEP_TOLERANCE, max_iterations))

    def predict_misfit_change(self, linearized: LinearizedResidual, step: Iterate) -> Tensor:
        change = linearized.apply(step.x)
        return (change * (self._perturb_residual(linearized) + change / 2)).sum(1)

    def compute_misfit(self, x: Tensor, linearized: LinearizedResidual) -> Tensor:
        return self.surrogate.compute_damped_misfit(x, linearized.damping, self.noise)

    def compute_prior_energy(self, iterate: Iterate) -> Tensor:
        return ((iterate.x - self.center) * iterate.dual).sum(1) / 2

    def search_line(
        self, iterate: Iterate, misfit: Tensor, step: Iterate, linearized: LinearizedResidual, max_trials: int
    ) -> tuple[Iterate, Tensor]:
        """Shorten each row's `step` until it lowers that row's energy. Return the iterate and its misfit."""

        def advance(fraction: Tensor) -> Iterate:
            return Iterate(iterate.x + fraction * step.x, iterate.dual + fraction * step.dual)

        def evaluate(damping: Tensor) -> Trial:
            trial = advance(fraction := 1 / damping[:, None])
            new_misfit = self.compute_misfit(trial.x, linearized)
            return Trial(fraction, new_misfit + self.compute_prior_energy(trial), new_misfit, damping)

        zeros = torch.zeros_like(iterate.x[:, :1])
        start = Trial(zeros, misfit + self.compute_prior_energy(iterate), misfit, zeros[:, 0] + 1)
        best = OPTIMIZER.take_step(start, evaluate, max_trials)
        return advance(best.x), best.output

    def _perturb_residual(self, linearized: LinearizedResidual) -> Tensor:
        return linearized.residual if self.noise is None else linearized.residual + self.noise
