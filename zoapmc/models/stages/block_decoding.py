"""Estimates a block codec's quantised coefficients from pixels that are noisy, clipped or unobserved.

Unobserved and clipped pixels couple a block's coefficients. Expectation propagation (Minka 2001) marginalises
the others out of each one's likelihood, under a heavy-tailed distribution with the prior's variances.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.models.stage import Stage
from zoapmc.models.stages.pointwise import ClipStage
from zoapmc.operators.block_dct import BlockDctOperator
from zoapmc.problem.inverse_problem import InverseProblem

ITERATION_COUNT = 24
DAMPING = 0.5
SEARCH_STEP_COUNT = 8
MIN_SEARCH_GAIN = 9.0
"""The decrease of χ² for which the search moves a coefficient by one step."""
LEVEL_HALF_COUNT = 16
"""The quantisation levels on each side of a coefficient's estimate that its moments include."""
MIN_VARIANCE_RATIO = 1e-8
MAX_COEFFICIENT_VARIANCE_RATIO = 0.9
MAX_PIXEL_VARIANCE_RATIO = 0.999
"""Limits on a tilted variance over its cavity's, which keep the variances of the sites positive."""
CENSORING_MARGIN = 3.0
"""In standard deviations of the noise: a measurement this close to a limit may have been clipped."""
UNOBSERVED_RELATIVE_STD = 1e3
"""The noise of an unobserved pixel, over the range of the pixels."""


def quantize(values: Tensor, steps: Tensor, offsets: Tensor) -> Tensor:
    return offsets + steps * ((values - offsets) / steps).round()


class _Gaussians(NamedTuple):
    mean: Tensor
    variance: Tensor

    def divide(self, cavity: "_Gaussians", max_ratio: float) -> "_Gaussians":
        """Return the site whose product with `cavity` has these moments."""
        ratio = (self.variance / cavity.variance).clamp(MIN_VARIANCE_RATIO, max_ratio)
        return _Gaussians(
            (self.mean - ratio * cavity.mean) / (1 - ratio), cavity.variance * ratio / (1 - ratio)
        )

    def move_toward(self, target: "_Gaussians") -> "_Gaussians":
        return _Gaussians(self.mean.lerp(target.mean, DAMPING), self.variance.lerp(target.variance, DAMPING))


@dataclass(frozen=True)
class BlockDecoder:
    """Its tensors have the shape (blocks, frequencies) or (blocks, pixels), in the latent's units."""

    transform: BlockDctOperator
    steps: Tensor
    offsets: Tensor
    clip: ClipStage
    readout: tuple[Stage, ...]
    """The stages that scale and select the clipped pixels."""
    problem: InverseProblem

    def estimate_coefficients(self) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of each quantised coefficient's marginal likelihood."""
        # Restoring what the current estimate clips gives the least overshoot, but can miss the right levels.
        restored, restored_cost = self._propagate(lambda modes, _: self._restore_clipped(modes))
        censored, censored_cost = self._propagate(lambda _, cavities: self._censor_clipped(cavities))
        is_better = (censored_cost < restored_cost - MIN_SEARCH_GAIN)[:, None]
        return censored.mean.where(is_better, restored.mean), censored.variance.where(
            is_better, restored.variance
        ).sqrt()

    def _propagate(
        self, compute_pixel_sites: Callable[[Tensor, _Gaussians], _Gaussians]
    ) -> tuple[_Gaussians, Tensor]:
        """Return the coefficients' marginal likelihoods, and the χ² of each block's most probable levels."""
        pixel_sites = self._observations
        sites = _Gaussians(self._prior.mean, self._prior.variance.expand_as(pixel_sites.mean))
        for _ in range(ITERATION_COUNT):
            cavities, pixel_cavities = self._compute_cavities(sites, pixel_sites)
            modes, tilted = self._tilt_by_levels(cavities)
            sites = sites.move_toward(tilted.divide(cavities, MAX_COEFFICIENT_VARIANCE_RATIO))
            pixel_sites = pixel_sites.move_toward(compute_pixel_sites(modes, pixel_cavities))
        modes, costs = self._search(modes)
        return self._compute_cavities(sites, self._restore_clipped(modes))[0], costs

    @property
    def _unobserved_variance(self) -> float:
        return (UNOBSERVED_RELATIVE_STD * (self.clip.upper - self.clip.lower)) ** 2

    @cached_property
    def _observations(self) -> _Gaussians:
        """Each pixel's measured value and the variance of its noise."""
        data, ones = self.problem.data, self.problem.data.new_ones(1, self.problem.input_size)
        offsets, operator = self.readout[0].linearize(0 * ones)
        for stage in self.readout[1:]:
            offsets, outer = stage.linearize(offsets)
            operator = outer @ operator
        weights = self.problem.compute_inverse_noise_std(data).square()
        variances = (1 / operator.apply_adjoint(weights * operator.apply(ones))).clamp(
            max=self._unobserved_variance
        )
        pixels = operator.apply_adjoint(weights * (data - offsets)) * variances
        return _Gaussians(*self.transform.split_blocks(torch.cat([pixels, variances])))

    @cached_property
    def _prior(self) -> _Gaussians:
        """The coefficients' means, and their variances in the central block."""
        prior, transform = self.problem.prior, self.transform
        means = transform.apply(prior.mean[None]).view(-1, len(self.steps))
        central_block = (len(means) + transform.column_count // transform.block_side - 1) // 2
        impulses = means.new_zeros(len(self.steps), *means.shape)
        impulses[:, central_block].fill_diagonal_(1)
        vectors = transform.apply_adjoint(impulses.flatten(1))
        return _Gaussians(means, prior.spectrum.basis.analyze(vectors).square() @ prior.spectrum.variance)

    def _compute_cavities(self, sites: _Gaussians, pixel_sites: _Gaussians) -> tuple[_Gaussians, _Gaussians]:
        """Return the distribution of each coefficient, and of each pixel, under all sites but its own."""
        basis, min_variance = self.transform.basis, self._observations.variance.min()
        covariances = (basis.T * sites.variance[:, None]) @ basis + pixel_sites.variance.diag_embed()
        precisions = torch.linalg.inv(covariances)
        scores = (precisions @ (pixel_sites.mean - sites.mean @ basis)[..., None])[..., 0]
        diagonal, pixel_diagonal = ((basis @ precisions) * basis).sum(2), precisions.diagonal(dim1=1, dim2=2)
        variances = (1 / diagonal - sites.variance).clamp(min=min_variance)
        pixel_variances = (1 / pixel_diagonal - pixel_sites.variance).clamp(
            min=MIN_VARIANCE_RATIO * min_variance
        )
        return (
            _Gaussians(sites.mean + scores @ basis.T / diagonal, variances),
            _Gaussians(pixel_sites.mean - scores / pixel_diagonal, pixel_variances),
        )

    def _tilt_by_levels(self, cavities: _Gaussians) -> tuple[Tensor, _Gaussians]:
        """Return the mode and the moments of each cavity times the distribution of the levels."""
        prior, (means, variances) = self._prior, cavities
        gains = prior.variance / (prior.variance + variances)
        centers = prior.mean.lerp(means, gains.where(variances > self.steps.square(), 1))
        strides = ((gains * variances).sqrt() * 4 / LEVEL_HALF_COUNT / self.steps).ceil() * self.steps
        counts = torch.arange(-LEVEL_HALF_COUNT, LEVEL_HALF_COUNT + 1, device=means.device)[:, None, None]
        levels = quantize(centers, self.steps, self.offsets) + counts * strides
        # Student's t with 2 degrees of freedom has a distribution function in closed form.
        lower, upper = (
            (levels + sign * strides / 2 - prior.mean) / prior.variance.sqrt() for sign in (-1, 1)
        )
        masses = upper / (upper.square() + 1).sqrt() - lower / (lower.square() + 1).sqrt()
        weights = (masses.clamp(min=1e-300).log() - (levels - means).square() / (2 * variances)).softmax(0)
        mean = (weights * levels).sum(0)
        modes = levels.gather(0, weights.argmax(0, keepdim=True))[0]
        return modes, _Gaussians(mean, (weights * (levels - mean).square()).sum(0))

    def _restore_clipped(self, coefficients: Tensor) -> _Gaussians:
        """Return the measured pixels plus what clipping removes from the image of `coefficients`."""
        decoded, half_range = coefficients @ self.transform.basis, (self.clip.upper - self.clip.lower) / 2
        overshoot = (decoded - self.clip.apply(decoded)).clamp(-half_range, half_range)
        return _Gaussians(self._observations.mean + overshoot, self._observations.variance)

    def _censor_clipped(self, cavities: _Gaussians) -> _Gaussians:
        """Return the measurements' Gaussian sites, given `cavities`, with clipped pixels censored.

        A measurement near a clipping limit only bounds its pixel, so it has a probit likelihood.
        """
        measured, margins = self._observations, CENSORING_MARGIN * self._observations.variance.sqrt()
        bounds = measured.mean.clamp(self.clip.lower + margins, self.clip.upper - margins)
        signs = (bounds - measured.mean).sign() * (2 * margins < self.clip.upper - self.clip.lower)
        std = (cavities.variance + measured.variance).sqrt()
        z = signs * (bounds - cavities.mean) / std
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-z / math.sqrt(2))
        shift = cavities.variance / std
        tilted = _Gaussians(
            cavities.mean - signs * shift * hazard, cavities.variance - shift.square() * hazard * (z + hazard)
        )
        pairs = zip(tilted.divide(cavities, MAX_PIXEL_VARIANCE_RATIO), measured, strict=True)
        return _Gaussians(*(site.where(signs != 0, value) for site, value in pairs))

    def _search(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Move one coefficient of each block at a time by one step, while that lowers χ². Return χ² too."""
        pixels, variances = self._observations
        moves = torch.cat([0 * self.steps[None], self.steps.diag(), -self.steps.diag()])
        for _ in range(SEARCH_STEP_COUNT):
            decoded = self.clip.apply((coefficients[:, None] + moves) @ self.transform.basis)
            costs = ((decoded - pixels[:, None]).square() / variances[:, None]).sum(2)
            best = (costs + MIN_SEARCH_GAIN * moves.any(1)).argmin(1)
            coefficients = coefficients + moves[best]
        return coefficients, costs.gather(1, best[:, None])[:, 0]
