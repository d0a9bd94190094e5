"""Separating the modes of a density, and estimating the evidence of each."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from zoapmc.numerics.hmc import Bounds, Energy, Hmc
from zoapmc.numerics.linalg import draw_uniform, resample
from zoapmc.numerics.smc import temper

MIN_CHAIN_COUNT = 4
MAX_CROSSING_FRACTION = 0.1
"""Two groups are separate if less than this fraction of the smaller one came near their boundary."""
MAX_SPLIT_DEPTH = 5


@dataclass(frozen=True)
class Region:
    """A group of chains, and the half-spaces x·normal < offset that contain them and no others."""

    x: Tensor
    half_spaces: tuple[tuple[Tensor, float], ...] = ()

    def confine_energy(self, energy: Energy) -> Energy:
        def compute_confined_energy(x: Tensor) -> Tensor:
            value = energy(x)
            for normal, offset in self.half_spaces:
                value = value + torch.where(x.detach() @ normal < offset, 0, math.inf)
            return value

        return compute_confined_energy


def separate_modes(before: Tensor, region: Region, covariance_factor: Tensor) -> list[Region]:
    """Split `region` into groups that did not mix since `before`, under the metric `covariance_factor`."""
    after = region.x
    if len(after) < 2 * MIN_CHAIN_COUNT or len(region.half_spaces) >= MAX_SPLIT_DEPTH:
        return [region]
    old, new = (torch.linalg.solve(covariance_factor, (x - after.mean(0)).T) for x in (before, after))
    slow_directions = torch.linalg.eigh(old @ new.T + new @ old.T)[1][:, -3:]
    normals = torch.linalg.solve(covariance_factor.T, slow_directions).T
    boundaries = [_find_boundary(before @ normal, after @ normal) for normal in normals]
    best = min(range(len(boundaries)), key=boundaries.__getitem__)
    (crossing_fraction, offset), normal = boundaries[best], normals[best]
    if crossing_fraction > MAX_CROSSING_FRACTION:
        return [region]
    sides = ((after @ normal < offset, (normal, offset)), (after @ normal >= offset, (-normal, -offset)))
    return [
        subregion
        for rows, half_space in sides
        for subregion in separate_modes(
            before[rows], Region(after[rows], (*region.half_spaces, half_space)), covariance_factor
        )
    ]


def _find_boundary(before: Tensor, after: Tensor) -> tuple[float, float]:
    """Return the smallest fraction of the projected chains that came near a point, and that point."""
    margin = (after - before).abs().median() / 2
    ordered = after.sort().values
    offsets = ((ordered[1:] + ordered[:-1]) / 2)[MIN_CHAIN_COUNT - 1 : len(after) - MIN_CHAIN_COUNT, None]
    near = ((before.minimum(after) - margin < offsets) & (offsets < before.maximum(after) + margin)).sum(1)
    below = (after < offsets).sum(1)
    fraction, best = ((near + 0.3) / below.minimum(len(after) - below)).min(0)
    return float(fraction), float(offsets[best])


def estimate_log_evidence(energy: Energy, chains: Tensor, kernel: Hmc, count: int) -> tuple[Tensor, float]:
    """Return samples of one mode and its log evidence, by SMC from a Gaussian that covers `chains`."""
    kernel, center = replace(kernel), chains.mean(0)
    factor = torch.linalg.qr(_widen_metric(kernel.covariance_factor, chains).T).R.T
    factor = factor * factor.diagonal().sign()
    x, log_inside = _draw_truncated_normal(center, factor, kernel.bounds, count, kernel.rng)
    whiten = torch.linalg.inv(factor).T

    def compute_gaussian_energy(x: Tensor) -> Tensor:
        return ((x - center) @ whiten).square().sum(1) / 2  # type: ignore[no-any-return]

    x, log_ratio = temper(
        x[resample(log_inside, kernel.rng)],
        compute_gaussian_energy,
        lambda x: energy(x) - compute_gaussian_energy(x),
        partial(kernel.move, move_count=2),
        kernel.rng,
    )
    return x, log_ratio + float(factor.diagonal().log().sum() + log_inside.logsumexp(0)) - math.log(count)


def _widen_metric(covariance_factor: Tensor, chains: Tensor) -> Tensor:
    """Widen the metric where the chains' variance exceeds the Marchenko-Pastur bound.

    A metric follows the curvature, so is far narrower than a curved mode, and tempering from it would miss
    mass.
    """
    count, size = chains.shape
    values, axes = torch.linalg.eigh(torch.atleast_2d(torch.linalg.solve(covariance_factor, chains.T).cov()))
    is_wide = values > (1 + math.sqrt(size / count)) ** 2
    return covariance_factor @ axes * values.where(is_wide, 1.0).sqrt()  # type: ignore[no-any-return]


def _draw_truncated_normal(
    center: Tensor, factor: Tensor, bounds: Bounds, count: int, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return draws inside `bounds` and their log weights, by the Geweke-Hajivassiliou-Keane method."""
    x, log_weights = center.repeat(count, 1), center.new_zeros(count)
    quantiles = draw_uniform(x, rng)
    if bounds is None:
        return x + torch.special.ndtri(quantiles.clamp(min=1e-300)) @ factor.T, log_weights
    for element, column in enumerate(factor.T):
        low, high = (
            torch.special.ndtr((bound[element] - x[:, element]) / column[element]) for bound in bounds
        )
        truncated_quantiles = torch.lerp(low, high, quantiles[:, element]).clamp(1e-300, 1 - 1e-16)
        x += torch.special.ndtri(truncated_quantiles).outer(column)
        log_weights += (high - low).log()
    return x.clamp(*bounds), log_weights
