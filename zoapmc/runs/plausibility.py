"""Checks that samples are plausible under the prior.

An analytic prior's thresholds are wide. Data can shift a correct posterior by two or three prior standard
deviations in every direction, whereas a diverged sampler ends tens of standard deviations away.

A network has no density, so its denoising error on each sample is tested instead. On draws of the prior, the
denoiser's error is at most that of the Wiener filter for the prior's spectrum, and about half of it for a
trained network. Out-of-distribution features are removed as noise, which increases the error.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.prior import GaussianPrior, Prior
from zoapmc.problem.unknown import Part, Unknown
from zoapmc.result import Check

MAX_RMS_Z_SCORE = 4.0
"""Of a sample, in prior standard deviations, over all directions."""
MAX_Z_SCORE = 20.0
"""Of a sample, in any one direction."""
MIN_PRIOR_STD = 0.05
"""In latent units. It regularizes directions of nearly zero prior variance."""
SPECTRUM_DRAW_COUNT = 8
NOISE_LEVELS = (0.2, 0.8)
"""The added noise, in latent units. The first tests fine detail, and the second coarse structure."""
MAX_DENOISING_ERROR_RATIO = 1.5
"""Relative to the Wiener filter's error. Twice this value is fatal."""

Whitener = Callable[[Tensor], Tensor]


def check_analytic_prior(unknown: Unknown, latent: Tensor, rng: torch.Generator) -> list[Check]:
    """Return the check with the largest value/threshold ratio over the parts with an analytic prior."""
    checks = [
        check for part, part_latent in unknown.split(latent) for check in _check_part(part, part_latent, rng)
    ]
    return _select_worst_check(checks)


def check_network_prior(unknown: Unknown, latent: Tensor, rng: torch.Generator) -> list[Check]:
    """Return the check with the largest value/threshold ratio over the parts with a network prior."""
    checks = [
        check
        for part, part_latent in unknown.split(latent)
        if part.prior and part.prior.is_network
        for check in _check_denoising_error(part.name, part.prior, part_latent, rng)
    ]
    return _select_worst_check(checks)


def _select_worst_check(checks: list[Check]) -> list[Check]:
    return [max(checks, key=lambda check: check.value / check.threshold)] if checks else []


def _check_denoising_error(name: str, prior: Prior, latent: Tensor, rng: torch.Generator) -> Iterator[Check]:
    variance = prior.get_spectrum().variance.flatten().double() + MIN_PRIOR_STD**2
    for sigma in np.clip(NOISE_LEVELS, prior.sigma_min, prior.sigma_max).tolist():
        wiener_variance, max_error = variance * sigma**2 / (variance + sigma**2), 0.0
        for rows in latent.split(compute_chunk_rows(len(variance), latent.device)):
            x = rows.float().reshape(-1, *prior.shape)
            error = prior.denoise(x + torch.empty_like(x).normal_(0, sigma, generator=rng), sigma) - x
            max_error = max(max_error, float(error.flatten(1).norm(dim=1).max()))
        value = max_error / math.sqrt(wiener_variance.sum())
        threshold = MAX_DENOISING_ERROR_RATIO * (
            1 + 3 * float(wiener_variance.norm() / wiener_variance.sum())
        )  # the sampling error grows as the effective dimension falls
        reason = (
            f"Some samples of '{name}' are unlike what the prior produces: its network recovers them from "
            f"noise with an error of {value:.3g}, where its own draws give under 1. The budget may be too "
            "small, the noise understated, or the prior or unknown.range wrong for these data."
        )
        yield Check("network_prior", value, threshold, reason, is_fatal=value > 2 * threshold)


def _check_part(part: Part, latent: Tensor, rng: torch.Generator) -> Iterator[Check]:
    prior = part.prior
    if not prior or prior.is_network:
        return
    mean = prior.mean.flatten()
    # Bounds that exclude the mean move the prior's mass to the nearest of them.
    shift = mean.clamp(part.lower, part.upper) - mean
    whiten, effective_dimension = (
        _build_gaussian_whitener(prior, rng)
        if isinstance(prior, GaussianPrior)
        else _build_denoiser_whitener(prior)
    )
    rms_z_score = max_z_score = 0.0
    for rows in latent.split(compute_chunk_rows(part.size, latent.device)):
        z_scores = whiten(rows - shift)
        rms_z_score = max(rms_z_score, float(z_scores.norm(dim=1).max()) / math.sqrt(effective_dimension))
        max_z_score = max(max_z_score, float(z_scores.abs().max()))
    for value, threshold in (
        (rms_z_score, MAX_RMS_Z_SCORE * (1 + effective_dimension**-0.5)),
        (max_z_score, MAX_Z_SCORE),
    ):
        reason = (
            f"The samples do not fit the prior: some lie {value:.3g} prior deviations out in '{part.name}'. "
            "The budget may be too small, or the prior too narrow or in other units than the data."
        )
        yield Check("prior", value, threshold, reason, is_fatal=True)


def _build_gaussian_whitener(prior: GaussianPrior, rng: torch.Generator) -> tuple[Whitener, float]:
    """Return a whitener in the spectrum's basis, and the effective dimension. Prior draws correct variances
    that an approximate spectrum underestimates.
    """
    spectrum, mean = prior.get_spectrum(), prior.mean.flatten()
    empirical_variance = (
        spectrum.basis.analyze(prior.draw(SPECTRUM_DRAW_COUNT, rng).reshape(SPECTRUM_DRAW_COUNT, -1) - mean)
        .square()
        .mean(0)
    )
    nominal_variance = spectrum.variance.flatten().double()
    variance = torch.where(empirical_variance > 4 * nominal_variance, empirical_variance, nominal_variance)
    stds = (variance + MIN_PRIOR_STD**2).sqrt()
    return lambda x: spectrum.basis.analyze(x - mean) / stds, max(1, float((variance / stds**2).sum()))


def _build_denoiser_whitener(prior: Prior) -> tuple[Whitener, float]:
    """Return a whitener and the dimension. At the noise level equal to the nearest mode's std, the denoiser
    moves a point halfway to that mode.
    """
    levels = np.geomspace(MIN_PRIOR_STD, max(prior.sigma_max / 10, 1), 8).tolist()

    def whiten(x: Tensor) -> Tensor:
        shaped = x.reshape(len(x), *prior.shape)
        z_scores = torch.stack([2 * (x - prior.denoise(shaped, s).reshape(x.shape)) / s for s in levels])
        return z_scores[z_scores.norm(dim=2).argmax(0), torch.arange(len(x), device=x.device)]

    return whiten, prior.mean.numel()
