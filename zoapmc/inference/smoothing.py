"""Smooth approximations of a likelihood at one noise level, for models with uninformative Jacobians."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoapmc.inference.likelihood import LinearizedResidual, SurrogateLikelihood
from zoapmc.models.likelihood_table import LikelihoodTable

TEST_CHAIN_COUNT = 2
"""The chains at which the error of a linearisation is measured."""
PERTURBATION_SCALE = 0.5
"""The size of the steps that measure it, relative to the chains' uncertainty before the data."""
QUADRATURE_HALF_WIDTH = 6.0
"""In standard deviations."""
QUADRATURE_BIN_COUNT = 32
MIN_SITE_PRECISION = 0.02
"""Relative to the precision of the site's coordinate."""
MIN_LIKELIHOOD = 1e-13
MIN_RELATIVE_LIKELIHOOD = 0.25
"""The likelihood next to a sample, relative to the local mean, below which the sample has crossed a step."""


def smooth_likelihood(
    surrogate: SurrogateLikelihood, center: Tensor, draw_offsets: Callable[[], Tensor]
) -> SurrogateLikelihood:
    """Return the likelihood for chains that lie about `center`, at offsets like `draw_offsets()`."""
    if table := surrogate.likelihood_table:
        return _fit_sites(surrogate, table, center, draw_offsets())
    residual = surrogate.model.residual
    if residual and (output_scale := residual.get_roughness_scale()) is not None:
        return _add_linearization_error(surrogate, output_scale, center, draw_offsets())
    return surrogate


def _add_linearization_error(
    surrogate: SurrogateLikelihood, output_scale: Tensor, center: Tensor, offsets: Tensor
) -> SurrogateLikelihood:
    """Count the Jacobian's error across `offsets` as noise, so that one Gauss-Newton step finds each mode."""
    model, points = surrogate.model, center[:TEST_CHAIN_COUNT]
    steps = PERTURBATION_SCALE * offsets[:TEST_CHAIN_COUNT]
    outputs, jacobian = model.linearize(points)
    errors = model.predict(points + steps) - outputs - jacobian.apply(steps)
    variance = errors.square().sum(1).mean() / output_scale.square().sum() * output_scale.square()
    if model.error_variance is not None:
        variance = model.error_variance + variance
    return replace(surrogate, model=replace(model, error_variance=variance))


@dataclass(frozen=True, kw_only=True)
class _SiteLikelihood(SurrogateLikelihood):
    """Gaussian sites, one for each chain and coordinate."""

    sites: LinearizedResidual
    misfit_offset: Tensor
    """Gives each chain's sites the mass of its true likelihood."""
    table: LikelihoodTable
    std: Tensor
    """The uncertainty of each coordinate at this noise level."""

    @property
    def is_quadratic(self) -> bool:
        return True

    def linearize(self, points: Tensor) -> LinearizedResidual:
        return replace(self.sites, point=points, residual=self.sites.evaluate(points))

    def compute_damped_misfit(self, x: Tensor, damping: Tensor, noise: Tensor | None = None) -> Tensor:
        residual = self.sites.evaluate(x) if noise is None else self.sites.evaluate(x) + noise
        return residual.square().sum(1) / 2 + self.misfit_offset.to(x.dtype)

    def finalize_samples(self, x: Tensor) -> Tensor:
        """Move each coordinate that its site has left on the wrong side of a step to its tilted mean."""
        centers = self.table.coordinates.apply(x)
        mass, mean, _ = _compute_tilted_moments(self.table, centers, self.std)
        edges = centers.T[..., None] + self.std[:, None, None] * x.new_tensor([-0.5, 0, 0.5])
        has_crossed = MIN_RELATIVE_LIKELIHOOD * mass > self.table.compute_means(edges).amin(2).T
        return x + self.table.coordinates.apply_adjoint(mean * self.std * has_crossed).to(x.dtype)


def _fit_sites(
    surrogate: SurrogateLikelihood, table: LikelihoodTable, center: Tensor, offsets: Tensor
) -> _SiteLikelihood:
    """Give each coordinate the Gaussian site that reproduces the mean and variance of its tilted
    distribution, as in expectation propagation (Minka 2001)."""
    pooled_variance = table.pool_variance(table.coordinates.apply(offsets).square())
    std = pooled_variance.sqrt().double().expand(table.coordinate_count)
    centers = table.coordinates.apply(center)
    mass, mean, variance = _compute_tilted_moments(table, centers, std)
    if table.valid_range:
        mean = mean.clamp(*((limit - centers) / std for limit in table.valid_range))
    precision = (1 / variance - 1).clamp(min=MIN_SITE_PRECISION)
    whitener, residual = precision.sqrt() / std, -mean * (1 + precision) * precision.rsqrt()
    misfit_offset = -(mass.log() + residual.square() / (1 + precision) / 2).sum(1)
    whitener, residual = whitener.to(center.dtype), residual.to(center.dtype)
    sites = LinearizedResidual(table.coordinates, whitener, center, residual, torch.ones_like(residual))
    return _SiteLikelihood(
        surrogate.problem, surrogate.model, sites=sites, misfit_offset=misfit_offset, table=table, std=std
    )


def _compute_tilted_moments(
    table: LikelihoodTable, centers: Tensor, std: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mass of N(centers, std²) times the likelihood, and its mean and variance in `std` units."""
    edges = torch.linspace(
        -QUADRATURE_HALF_WIDTH,
        QUADRATURE_HALF_WIDTH,
        QUADRATURE_BIN_COUNT + 1,
        dtype=std.dtype,
        device=std.device,
    )
    midpoints, bin_width = (edges[1:] + edges[:-1]) / 2, 2 * QUADRATURE_HALF_WIDTH / QUADRATURE_BIN_COUNT
    likelihoods = table.compute_means(centers.T[..., None] + std[:, None, None] * edges)
    powers = torch.stack([midpoints**power for power in range(3)], 1)
    weights = powers * (-midpoints.square() / 2).softmax(0)[:, None]
    mass, first_moment, second_moment = (likelihoods.clamp(min=MIN_LIKELIHOOD) @ weights).permute(2, 1, 0)
    mean = first_moment / mass
    return mass, mean, (second_moment / mass - mean.square()).clamp(min=bin_width**2 / 12)
