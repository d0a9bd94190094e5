"""A stationary, non-periodic Gaussian random field on a grid of any rank, or at any points."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.numerics.basis import Spectrum
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.prior import GaussianPrior, Prior, PriorSpec
from zoapmc.spec import Positive, Shape, squeeze_shape

from .kernels import GridKernel, Kernel, compute_correlation_matrix
from .scattered import ScatteredKernel
from .values import (
    AffinePrior,
    Values,
    broadcast_sigma,
    compute_principal_components,
    read_rows,
    resolve_mean_and_std,
    to_real_tensor,
)

MAX_DENSE_GRID_SIZE = 2048
"""Grids up to this size are eigendecomposed."""
MAX_DENSE_POINTS = 4096
"""Sets of up to this many scattered points are eigendecomposed; larger sets are approximated."""
MAX_AXES = 4

_get_cached_kernel = lru_cache(maxsize=4)(GridKernel)
"""Cached, so that the jobs of a batch decompose their kernel once."""


class GaussianField(AffinePrior, GaussianPrior):
    """A Gaussian prior whose latent has zero mean and unit variance in every element."""

    sigma_min = 1e-3

    def __init__(self, offset: Tensor, scale: Tensor, spectrum: Spectrum) -> None:
        self.offset, self.scale, self._spectrum = offset, scale, spectrum
        self.shape = tuple(offset.shape)
        self.mean = offset.new_zeros(self.shape)
        self.sigma_max = 20 * math.sqrt(spectrum.variance.max())

    def get_spectrum(self) -> Spectrum:
        return self._spectrum


class DenseField(GaussianField):
    """A Gaussian field whose spectrum's basis holds the eigenvectors of the covariance."""

    def _apply_gain(self, x: Tensor, gain: Tensor) -> Tensor:
        """Multiply each coefficient of `x` in the spectrum's basis by its `gain`."""
        basis = self._spectrum.basis
        return basis.synthesize(basis.analyze(x.reshape(-1, basis.size)) * gain.to(x.dtype)).reshape(x.shape)

    def apply_covariance(self, x: Tensor) -> Tensor:
        return self._apply_gain(x, self._spectrum.variance)

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        variance = self._spectrum.variance
        return self._apply_gain(x, variance / (variance + broadcast_sigma(sigma, x).reshape(-1, 1) ** 2))

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        basis, variance = self._spectrum.basis, self._spectrum.variance
        noise = torch.randn(count, basis.size, generator=rng, dtype=torch.float64, device=rng.device)
        return basis.synthesize(noise.to(variance) * variance.sqrt()).reshape(count, *self.shape)


class MatrixFreeField(GaussianField):
    """A Gaussian field whose memory is linear in the number of elements, for any correlation length."""

    def __init__(self, offset: Tensor, scale: Tensor, kernel: GridKernel | ScatteredKernel) -> None:
        super().__init__(offset, scale, kernel.spectrum)
        self.kernel = kernel

    def apply_covariance(self, x: Tensor) -> Tensor:
        return self.kernel.multiply(x.double()).to(x.dtype)

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return self.kernel.draw(count, rng).reshape(count, *self.shape)

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        rows = compute_chunk_rows(self.mean.numel(), x.device)
        chunks = zip(x.split(rows), broadcast_sigma(sigma, x).split(rows), strict=True)
        return torch.cat([self._denoise_by_cg(z.double(), level.double()).to(x.dtype) for z, level in chunks])

    def _denoise_by_cg(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return x - σ²(C + σ²)⁻¹x, by preconditioned conjugate gradients.

        No eigenvalue of σ²(C + σ²)⁻¹ exceeds one, so the residual bounds the error of the result.
        """

        def dot(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).flatten(1).sum(1).reshape(sigma.shape)

        tolerance = self.mean.numel() * (1e-4 * sigma.clamp(1e-4, 1)) ** 2
        denoised, residual, direction, previous_product = x, x, torch.zeros_like(x), torch.ones_like(sigma)
        for _ in range(self.mean.numel()):
            active = dot(residual, residual) > tolerance
            if not active.any():
                break
            preconditioned = self.kernel.precondition(residual, sigma)
            residual_product = dot(residual, preconditioned)
            direction = (
                preconditioned + torch.where(active, residual_product / previous_product, 0) * direction
            )
            product = self.kernel.multiply(direction) + sigma**2 * direction
            step = torch.where(active, residual_product / dot(direction, product), 0)
            denoised, residual, previous_product = (
                denoised - sigma**2 * step * direction,
                residual - step * product,
                residual_product,
            )
        return denoised


class GaussianFieldSpec(PriorSpec):
    mean: Values = 0.0
    std: Values = 1.0
    correlation_length: Positive | list[Positive]
    kernel: Kernel = "matern"
    coordinates: ArrayFile | None = None

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        if not shape:
            raise JobError("A gaussian-field prior needs an unknown with a shape; for a scalar, use 'normal'")
        mean_and_std = resolve_mean_and_std(self.mean, self.std, shape, device)
        if self.coordinates is None:
            grid = _get_cached_kernel(self.kernel, shape, self._get_correlation_lengths(len(shape)), device)
            is_small = math.prod(shape) <= MAX_DENSE_GRID_SIZE
            return (
                DenseField(*mean_and_std, grid.eigenbasis)
                if is_small
                else MatrixFreeField(*mean_and_std, grid)
            )
        points = _read_coordinates(self.coordinates, shape, device)
        points = (points - points.mean(0)) / points.new_tensor(self._get_correlation_lengths(points.shape[1]))
        if len(points) <= MAX_DENSE_POINTS:
            return DenseField(
                *mean_and_std, compute_principal_components(compute_correlation_matrix(self.kernel, points))
            )
        return MatrixFreeField(*mean_and_std, ScatteredKernel(self.kernel, points.cpu().numpy(), device))

    def _get_correlation_lengths(self, axis_count: int) -> tuple[float, ...]:
        specified = self.correlation_length
        lengths = specified if isinstance(specified, list) else [specified] * axis_count
        if len(lengths) != axis_count:
            raise JobError(
                f"correlation_length should be one number, or one for each of the {axis_count} axes "
                f"(got {len(lengths)})"
            )
        return tuple(lengths)


def _read_coordinates(source: ArrayFile, shape: Shape, device: torch.device) -> Tensor:
    """Read the coordinates in `source`, as (element count, axis count)."""
    points, element_count = to_real_tensor(read_rows(source), str(source.file), device), math.prod(shape)
    rows = (squeeze_shape(shape), squeeze_shape((element_count,)))
    if (
        not (squeeze_shape(points.shape) in rows or squeeze_shape(points.shape[:-1]) in rows)
        or points.numel() > MAX_AXES * element_count
    ):
        raise JobError(
            f"{source.file} has shape {list(points.shape)}, but coordinates need a row for each of "
            f"the {element_count:,} cells, and at most {MAX_AXES} columns; choose them with 'columns'"
        )
    return points.reshape(element_count, -1)
