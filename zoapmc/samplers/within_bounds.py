"""Truncating a prior's draws to the unknown's bounds."""

import math

import torch
from torch import Tensor

from zoapmc.prior import GaussianPrior
from zoapmc.problem.unknown import Part, Unknown
from zoapmc.result import Check

MIN_INSIDE_FRACTION = 0.05
"""The fraction of draws that must lie inside the bounds for rejection sampling to be affordable."""
MIN_NETWORK_INSIDE_FRACTION = 0.5
"""The same for a network prior, whose draws are expensive."""


def reflect_into_bounds(unknown: Unknown, x: Tensor) -> Tensor:
    """Reflect `x` repeatedly until it is inside the bounds. Unlike clipping, that puts no mass on them."""
    if not unknown.bounds:
        return x
    lower, upper = (bound.to(x.dtype) for bound in unknown.bounds)
    nearest, width = x.clamp(lower, upper), upper - lower
    overshoot = (x - nearest).abs().fmod(2 * width)
    inward = torch.minimum(overshoot, 2 * width - overshoot)
    return (nearest + (nearest - x).sign() * inward).clamp(lower, upper)


def check_truncation(fraction: float) -> Check:
    """Return the `truncation` check.

    `fraction` of the samples were not drawn from the truncated prior.
    """
    reason = (
        "Too few draws of the prior lie within the bounds to truncate it exactly, so samples were reflected "
        "at them. Widen unknown.bounds, or use a transform instead."
    )
    return Check("truncation", fraction, 0, reason)


class Truncation:
    """Independent normal elements are truncated by their inverse CDF, and the others by rejection."""

    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown
        self.is_network = any(part.prior and part.prior.is_network for part in unknown.parts)
        mean, std = (
            torch.cat(column)
            for column in zip(*map(_extract_independent_moments, unknown.parts), strict=True)
        )
        bounds = unknown.bounds or (mean - math.inf, mean + math.inf)
        # Mirrored so that the interval lies in the lower tail, where probabilities keep their precision.
        std = std.where(~(bounds[0] + bounds[1] > 2 * mean), -std)
        lower_cdf, upper_cdf = _ndtr(torch.stack([(bound - mean) / std for bound in bounds])).sort(0).values
        is_bounded = bounds[0].isfinite() | bounds[1].isfinite()
        self.indices = (is_bounded & (upper_cdf > lower_cdf)).nonzero()[:, 0]
        self.mean, self.std, self.lower_cdf, self.mass = (
            values[self.indices] for values in (mean, std, lower_cdf, upper_cdf - lower_cdf)
        )
        self.uses_rejection = int(is_bounded.sum()) > len(self.indices)

    def to_truncated(self, x: Tensor) -> Tensor:
        """Map the independent elements from their prior to its truncation."""
        if not len(self.indices):
            return x
        quantile = self.lower_cdf + self.mass * _ndtr((x[:, self.indices] - self.mean) / self.std)
        return self._set_quantiles(x, quantile)

    def from_truncated(self, x: Tensor) -> Tensor:
        """Return `x` under the inverse of `to_truncated`."""
        if not len(self.indices):
            return x
        return self._set_quantiles(
            x, (_ndtr((x[:, self.indices] - self.mean) / self.std) - self.lower_cdf) / self.mass
        )

    def _set_quantiles(self, x: Tensor, quantile: Tensor) -> Tensor:
        values = self.mean + self.std * torch.special.ndtri(quantile.clamp(1e-300, 1 - 1e-16))
        return x.index_copy(1, self.indices, values.to(x.dtype))

    def is_inside(self, x: Tensor) -> Tensor:
        return (self.unknown.clip(x) == x).all(1)

    def choose_batch_size(self, missing_count: int, count: int) -> int:
        """Return the draws to make while `missing_count` of `count` are missing.

        Rejection sampling needs enough to estimate the fraction inside.
        """
        if not self.uses_rejection:
            return missing_count
        return count if self.is_network else max(count, min(512, (1 << 18) // self.unknown.size))

    def truncate_draws(self, draws: Tensor) -> tuple[Tensor, bool]:
        """Return the rows inside the bounds and True, or if too few are, all rows reflected and False."""
        x = self.to_truncated(draws)
        is_inside = self.is_inside(x)
        min_fraction = MIN_NETWORK_INSIDE_FRACTION if self.is_network else MIN_INSIDE_FRACTION
        if float(is_inside.double().mean()) >= min_fraction:
            return x[is_inside], True
        return reflect_into_bounds(self.unknown, x), False


def _extract_independent_moments(part: Part) -> tuple[Tensor, Tensor]:
    """Return each element's latent mean and std if they are bounded, normal and independent; else NaN."""
    prior, missing = part.prior, torch.full_like(part.lower, math.nan)
    if not (isinstance(prior, GaussianPrior) and bool((part.lower.isfinite() | part.upper.isfinite()).any())):
        return missing, missing
    varying = 2 + torch.arange(part.size, dtype=torch.float64, device=part.device).square().sin()
    probes = torch.stack([torch.ones_like(varying), varying])
    first, second = prior.apply_covariance(probes.reshape(2, *prior.shape)).reshape(2, -1) / probes
    is_diagonal = torch.allclose(first, second, rtol=1e-8, atol=0)
    return (prior.mean.flatten(), first.sqrt()) if is_diagonal else (missing, missing)


def _ndtr(z: Tensor) -> Tensor:
    return torch.erfc(-z / math.sqrt(2)) / 2
