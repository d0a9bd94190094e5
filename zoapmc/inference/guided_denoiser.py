"""The posterior's denoiser, E[x | z, data], from the prior's denoiser and a differentiable surrogate.

Given a chain's state z at the level σ, x is taken as Gaussian about the prior's estimate D(z), with the
covariance C that the prior's spectrum would leave (Song et al. 2023; Boys et al. 2024). Gauss-Newton steps
with the chain's own Jacobian find the mode of that Gaussian times the likelihood. This is exact for a
Gaussian prior under a quadratic misfit, and for any other as σ falls.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.conditioning import GaussianConditioning
from zoapmc.inference.gauss_newton import GaussNewton, Iterate
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.smoothing import smooth_likelihood

MAX_CG_ITERATIONS = 20
"""For each Gauss-Newton step."""
MAX_INFORMING_ITERATIONS = 10
"""For the move of the denoiser's input, which need not be exact."""
MAX_STEP_COUNT = 4
MAX_LINE_SEARCH_STEPS = 4
MAX_PREDICTION_ERROR = 0.1
"""Steps stop once the linearisation predicts the new misfit to this fraction of the chain's energy."""


@dataclass(frozen=True)
class DenoisedState:
    prior: Tensor
    """E[x | z]."""
    posterior: Tensor
    """E[x | z, data]."""


@dataclass(frozen=True)
class GuidedDenoiser:
    """At the noise level `sigma`. An affine model's point and output may have one row for each chain."""

    anneal: AnnealingSchedule
    surrogate: SurrogateLikelihood
    bounds: tuple[Tensor, Tensor] | None
    sigma: float

    def denoise(self, z: Tensor, is_informed: bool = False) -> DenoisedState:
        center = self._denoise_informed(z) if is_informed else self._denoise_prior(z)
        mode = self._find_mode(GaussNewton(self._smooth_likelihood(center), center))
        return DenoisedState(center, self.anneal.clip(mode))

    def draw_samples(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sample given each row of `z`, as the mode for perturbed data, and its misfit."""
        is_exact = self.anneal.settings.has_exact_terminal_step
        center = self._denoise_prior(z) if is_exact else self.anneal.take_terminal_step(z, self.sigma)
        surrogate = self._smooth_likelihood(center)
        if is_exact:
            center = center + self._draw_offsets()
        linearized = surrogate.linearize(center)
        noise = self.anneal.draw_noise(linearized.residual.shape[1])
        x = surrogate.finalize_samples(self._find_mode(GaussNewton(surrogate, center, noise)))
        return x, surrogate.compute_damped_misfit(x, linearized.damping)

    @cached_property
    def _variance(self) -> Tensor:
        """C's diagonal in the basis of the prior's spectrum."""
        variance = self.anneal.prior.spectrum.variance
        return (variance / (1 + variance / self.sigma**2)).to(self.anneal.dtype)

    def _apply_covariance(self, rows: Tensor) -> Tensor:
        basis = self.anneal.prior.spectrum.basis
        return basis.synthesize(basis.analyze(rows) * self._variance)

    def _draw_offsets(self) -> Tensor:
        coefficients = self.anneal.draw_noise(len(self._variance)) * self._variance.sqrt()
        return self.anneal.prior.spectrum.basis.synthesize(coefficients)

    def _smooth_likelihood(self, center: Tensor) -> SurrogateLikelihood:
        return smooth_likelihood(self.surrogate, center, self._draw_offsets)

    def _denoise_prior(self, z: Tensor) -> Tensor:
        if self.anneal.settings.clips_at_bounds or not self.bounds:
            return self.anneal.denoise(z, self.sigma)
        std = float(self._variance.mean().sqrt())
        return compute_truncated_mean(self.anneal.prior.denoise(z, self.sigma), std, *self.bounds)

    def _denoise_informed(self, z: Tensor) -> Tensor:
        """Denoise `z` after a move towards the data, and subtract the part of that move that C predicts.

        Unlike C, a network responds to edges and backgrounds. Under a Gaussian prior nothing changes.
        """
        optimizer, gaussian = GaussNewton(self.surrogate, z), GaussianConditioning(self._apply_covariance)
        linearized = self.surrogate.linearize(z)
        step = optimizer.compute_step(
            optimizer.initialize_iterate(), linearized, gaussian, MAX_INFORMING_ITERATIONS
        )
        return self._denoise_prior(z + step.x) - self._apply_covariance(step.x) / self.sigma**2

    def _find_mode(self, optimizer: GaussNewton) -> Tensor:
        """Return the minimizer of the objective of `optimizer`.

        Parameters beside a learned prior move in the first step only. Later steps would take them to the
        joint mode, which for a blind blur is no blur at all.
        """
        surrogate, iterate = optimizer.surrogate, optimizer.initialize_iterate()
        if surrogate.is_quadratic:
            gaussian, linearized = (
                GaussianConditioning(self._apply_covariance),
                surrogate.linearize(iterate.x),
            )
            max_iterations = MAX_STEP_COUNT * MAX_CG_ITERATIONS
            return iterate.x + optimizer.compute_step(iterate, linearized, gaussian, max_iterations).x
        is_learned = self.anneal.prior.is_learned
        for index in range(MAX_STEP_COUNT):
            is_free = is_learned | ~is_learned.any() if index else torch.ones_like(is_learned)
            iterate, prediction_errors = self._take_step(optimizer, iterate, is_free)
            if float(prediction_errors.quantile(0.75, interpolation="lower")) < MAX_PREDICTION_ERROR:
                break
        return iterate.x

    def _take_step(self, optimizer: GaussNewton, iterate: Iterate, is_free: Tensor) -> tuple[Iterate, Tensor]:
        """Move the elements in `is_free`. Also return the relative errors of the predicted misfits."""
        linearized = optimizer.surrogate.linearize(iterate.x)
        gaussian = GaussianConditioning(lambda rows: is_free * self._apply_covariance(rows))
        step = optimizer.compute_step(iterate, linearized, gaussian, MAX_CG_ITERATIONS)
        step, misfit = Iterate(step.x, is_free * step.dual), optimizer.compute_misfit(iterate.x, linearized)
        predicted_misfit = misfit + optimizer.predict_misfit_change(linearized, step)
        iterate, misfit = optimizer.search_line(iterate, misfit, step, linearized, MAX_LINE_SEARCH_STEPS)
        energy_scale = optimizer.compute_prior_energy(iterate) + linearized.residual.shape[1] / 2
        return iterate, (misfit - predicted_misfit).abs() / energy_scale


def compute_truncated_mean(mean: Tensor, std: float, lower: Tensor, upper: Tensor) -> Tensor:
    """Return the mean of N(mean, std²) truncated to [lower, upper], computed in the more accurate tail."""
    low, high = (((limit - mean) / std).clamp(-1e4, 1e4) for limit in (lower, upper))
    sign = torch.where(low + high > 0, -1.0, 1.0)
    low, high = (sign * low).minimum(sign * high), (sign * low).maximum(sign * high)
    log_cdf_low, log_cdf_high = torch.special.log_ndtr(low), torch.special.log_ndtr(high)
    log_mass = log_cdf_high + (-(log_cdf_low - log_cdf_high).expm1()).log() + math.log(2 * math.pi) / 2
    shift = (-low.square() / 2 - log_mass).exp() - (-high.square() / 2 - log_mass).exp()
    return (mean + std * sign * shift).clamp(lower, upper).to(mean.dtype)  # type: ignore[no-any-return]
