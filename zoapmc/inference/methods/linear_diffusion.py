"""Annealed Langevin in the singular basis of an affine model, after SNIPS (Kawar et al. 2021).

In that basis the data equal x + τ·noise, so a datum is the diffusion's own state at the level σ = τ. A
coordinate is conditioned on its datum while σ ≥ τ, and diffuses from it afterwards. With many chains,
importance weights correct for the conditioning, and separate modes get their true weights.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.likelihood import LinearizedResidual
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.mode_weights import MAX_WEIGHTED_SIZE, find_unweighted_modes_reason
from zoapmc.numerics.linalg import compute_relative_ess, resample
from zoapmc.operators.linear_operator import Svd

MIN_WEIGHTED_CHAIN_COUNT = 4000
MIN_RELATIVE_ESS = 0.5
DIFFERENCE_STEP = 0.01
"""Of the denoiser's finite difference, relative to the noise level."""


class _State(NamedTuple):
    z: Tensor
    momentum: Tensor
    """Both treat every direction as unobserved."""
    observed: Tensor
    """The singular coordinates, which replace those of `z`."""
    observed_momentum: Tensor


@dataclass(frozen=True)
class _SvdDiffusion:
    anneal: AnnealingSchedule
    svd: Svd
    data: Tensor
    tau: Tensor
    """The noise standard deviation of each of the `data`."""

    def draw_observed_noise(self) -> Tensor:
        return self.anneal.draw_noise(len(self.tau))

    def initialize_state(self, sigma: float) -> _State:
        anneal, data_weight = self.anneal, (sigma / self.tau).square().clamp(max=1)
        observed = torch.lerp(self.svd.to_coordinates(anneal.origin), self.data, data_weight)
        observed = observed + sigma * (1 - data_weight).sqrt() * self.draw_observed_noise()
        z = anneal.origin + sigma * anneal.draw_noise(len(anneal.prior.mean))
        return _State(z, anneal.draw_noise(z.shape[1]), observed, self.draw_observed_noise())

    def merge_observed(self, state: _State) -> Tensor:
        return state.z + self.svd.from_coordinates(state.observed - self.svd.to_coordinates(state.z))

    def denoise(self, z: Tensor, sigma: float) -> Tensor:
        if self.anneal.settings.adds_noise_to_observed_coordinates:
            missing_std = (sigma**2 - self.tau**2).clamp(min=0).sqrt()
            z = z + self.svd.from_coordinates(missing_std * self.draw_observed_noise())
        return self.anneal.denoise(z, sigma)

    def compute_log_weight_change(self, z: Tensor, denoised: Tensor, sigma: float, spans: Tensor) -> Tensor:
        """Return the Feynman-Kac log weight of fixing each coordinate over its span of log σ.

        Its term Σ spanᵢ·∂Dᵢ/∂zᵢ is estimated by one random difference (Hutchinson 1989).
        """
        probe, step = (
            self.draw_observed_noise().sign() * (spans / spans.max()).sqrt(),
            DIFFERENCE_STEP * sigma,
        )
        change = self.anneal.denoise(z + step * self.svd.from_coordinates(probe), sigma) - denoised
        divergence = (self.svd.to_coordinates(change) * probe).sum(1) * spans.max() / step
        return -(spans * self.svd.to_coordinates(denoised - z).square()).sum(1) / sigma**2 - divergence

    def advance_level(self, state: _State, denoised: Tensor, sigma: float, next_sigma: float) -> _State:
        drift = self.svd.to_coordinates(denoised - state.z)
        data_weight = (sigma / self.tau).square().clamp(max=1)
        std = sigma * (1 - data_weight).sqrt()
        force = (
            (drift + data_weight * (self.data - state.observed - drift)) / std.clamp(min=1e-30) * (std > 0)
        )
        observed, observed_momentum = self.anneal.take_langevin_step(
            state.observed, state.observed_momentum, force, std, next_sigma / sigma
        )
        z, momentum = self.anneal.advance_level(state.z, state.momentum, denoised, sigma, next_sigma)
        return _State(z, momentum, self._flow_observed(observed, drift, sigma, next_sigma), observed_momentum)

    def _flow_observed(self, observed: Tensor, drift: Tensor, sigma: float, next_sigma: float) -> Tensor:
        """Follow the flow away from the data. A coordinate whose τ this level passes starts from noise."""
        variance, next_variance = ((self.tau.square() - s**2).clamp(min=0) for s in (sigma, next_sigma))
        growth = (next_variance / variance.clamp(min=1e-30)).sqrt()
        flow_fraction = self.anneal.compute_flow_fraction(next_sigma / sigma)
        continued = growth * (observed - self.data) + 2 * flow_fraction * growth / (1 + growth) * drift
        started = next_variance / sigma**2 * drift + next_variance.sqrt() * self.draw_observed_noise()
        return self.data + torch.where(variance > 0, continued, started)


def run_svd_diffusion(
    anneal: AnnealingSchedule, svd: Svd, residual: LinearizedResidual, is_weighted: bool = False
) -> Tensor:
    """Return samples of shape (count, d). `is_weighted` needs thousands of chains."""
    sigmas, data, tau = anneal.compute_sigmas(), residual.project_data(svd), (1 / svd.values).to(anneal.dtype)
    diffusion = _SvdDiffusion(anneal, svd, data.to(anneal.dtype), tau)
    state, log_weights = diffusion.initialize_state(sigmas[0]), anneal.prior.mean.new_zeros(anneal.count)
    for sigma, next_sigma in pairwise(sigmas):
        z = diffusion.merge_observed(state)
        denoised, span = diffusion.denoise(z, sigma), math.log(sigma / next_sigma)
        fixed_spans = ((sigma / tau).log() + span / 2).clamp(0, span)
        if updates_weights := is_weighted and bool(fixed_spans.any()):
            log_weights += diffusion.compute_log_weight_change(z, denoised, sigma, fixed_spans)
        state = diffusion.advance_level(state._replace(z=z), denoised, sigma, next_sigma)
        if updates_weights:
            is_last = next_sigma == sigmas[-1] or next_sigma * math.exp(span / 2) <= float(tau.min())
            if is_last or compute_relative_ess(log_weights) < MIN_RELATIVE_ESS:
                index = resample(log_weights, anneal.rng)
                state, log_weights = _State(*(rows[index] for rows in state)), torch.zeros_like(log_weights)
    x = anneal.take_terminal_step(diffusion.merge_observed(state), sigmas[-1]).double()
    # Data that are more precise than the last level determine their coordinates alone.
    perturbed_data = data + tau * diffusion.draw_observed_noise()
    return x + svd.from_coordinates((tau <= sigmas[-1]) * (perturbed_data - svd.to_coordinates(x)))


def _supports(request: SamplingRequest) -> bool:
    problem, surrogate = request.problem, request.surrogate
    is_truncated = problem.unknown.bounds and not problem.sampling_settings.clips_at_bounds
    return bool(problem.optional_prior and surrogate.is_quadratic and not is_truncated and surrogate.svd)


def _sample(request: SamplingRequest) -> Posterior:
    problem, surrogate, anneal = request.problem, request.surrogate, AnnealingSchedule.from_request(request)
    assert surrogate.svd
    is_weighted = (
        anneal.settings.weights_modes and problem.input_size <= MAX_WEIGHTED_SIZE and not request.is_draft
    )
    if is_weighted:
        anneal = replace(anneal, count=max(request.count, MIN_WEIGHTED_CHAIN_COUNT))
    x = run_svd_diffusion(anneal, surrogate.svd, surrogate.shared_residual, is_weighted)
    return Posterior(problem.project_to_bounds(x[: request.count]))


LINEAR_DIFFUSION = SamplingMethod("linear diffusion", _supports, _sample, find_unweighted_modes_reason)
