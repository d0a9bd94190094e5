"""Matrix-free stationary kernels on a grid: products, samples and a cosine spectrum."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from zoapmc.numerics.basis import CosineBasis, Spectrum
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.spec import Shape

from .values import MIN_VARIANCE, compute_principal_components

Kernel = Literal["matern", "exponential", "gaussian"]

WHITE_NOISE_LENGTH = 0.15
"""A squared exponential with a shorter length, in grid steps, equals white noise to 1e-9."""


def evaluate_kernel(kernel: Kernel, distance: Tensor) -> Tensor:
    """Return the correlation at `distance`, which is in correlation lengths."""
    if kernel == "matern":
        return (1 + math.sqrt(3) * distance) * torch.exp(-math.sqrt(3) * distance)
    return torch.exp(-distance if kernel == "exponential" else -(distance**2) / 2)


def compute_correlation_matrix(kernel: Kernel, points: Tensor) -> Tensor:
    """Return the correlations between `points` (..., count, axes), given in correlation lengths."""
    return evaluate_kernel(kernel, torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist"))


class GridKernel:
    """The correlation matrix of a grid. Batches are (n, *shape), in float64."""

    def __init__(self, kernel: Kernel, shape: Shape, lengths: Sequence[float], device: torch.device) -> None:
        self.kernel, self.shape, self.lengths, self.device = kernel, shape, lengths, device
        self.steps = [torch.arange(n, dtype=torch.float64, device=device) for n in shape]
        self.periods = [next_fast_len(2 * n - 1, real=True) for n in shape]

    def _evaluate_at_lags(self, lags: Sequence[Tensor]) -> Tensor:
        squares = [(lag / length) ** 2 for lag, length in zip(lags, self.lengths, strict=True)]
        return evaluate_kernel(self.kernel, torch.stack(torch.meshgrid(squares, indexing="ij")).sum(0).sqrt())

    def to_dense(self) -> Tensor:
        coordinates = torch.stack(torch.meshgrid(self.steps, indexing="ij"), -1).reshape(-1, len(self.shape))
        return compute_correlation_matrix(self.kernel, coordinates / coordinates.new_tensor(self.lengths))

    @cached_property
    def _transfer_function(self) -> Tensor:
        lags = [_compute_circular_lags(period, self.device) for period in self.periods]
        return torch.fft.rfftn(self._evaluate_at_lags(lags)).real.contiguous()  # type: ignore[no-any-return]

    def multiply(self, x: Tensor) -> Tensor:
        """Return C·x by circulant embedding, which is exact even if it is not positive definite."""
        result = torch.empty_like(x)
        rows = compute_chunk_rows(math.prod(self.periods), self.device)
        inner = range(1, len(self.shape))
        for start in range(0, len(x), rows):
            # One axis at a time, so that lines which are only padding are never transformed.
            z = torch.fft.rfft(x[start : start + rows], n=self.periods[-1])
            for axis in inner:
                z = torch.fft.fft(z, n=self.periods[axis - 1], dim=axis)
            z = z * self._transfer_function
            for axis in inner:
                z = torch.fft.ifft(z, dim=axis).narrow(axis, 0, self.shape[axis - 1])
            result[start : start + rows] = torch.fft.irfft(z, n=self.periods[-1])[..., : self.shape[-1]]
        return result

    @cached_property
    def eigenbasis(self) -> Spectrum:
        return compute_principal_components(self.to_dense())

    @cached_property
    def spectrum(self) -> Spectrum:
        """The diagonal of C in `CosineBasis`: the kernel summed against each cosine's autocorrelation."""
        table = self._evaluate_at_lags(self.steps)
        for n, lag in zip(self.shape, self.steps, strict=True):
            table = table.movedim(0, -1) * (1 + lag.sign())
            cosines = torch.fft.rfft(table * (n - lag), n=2 * n)[..., :n].real
            sines = torch.fft.rfft(table, n=2 * n)[..., :n].imag
            table = (cosines + torch.where(lag > 0, sines / torch.sin(math.pi * lag / n), 0)) / n
        return Spectrum(CosineBasis(self.shape), table.reshape(-1).clamp(min=MIN_VARIANCE))

    def precondition(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return an approximation of (C + σ²)⁻¹x."""
        basis, variance = self.spectrum.basis, self.spectrum.variance
        return basis.synthesize(basis.analyze(x.flatten(1)) / (variance + sigma.reshape(-1, 1) ** 2)).reshape(
            x.shape
        )

    @cached_property
    def _terms(self) -> list[tuple[float, list["_AxisFactor"]]]:
        """The kernel as a weighted sum of squared exponentials, each of which is a product over the axes.

        A Matérn kernel of order ν is the mean of exp(-ν r² / 2g) over g ~ Gamma(ν). The trapezoid rule in
        log g gives that to 1e-7. Unlike a circulant embedding, the sum needs no padding for long lengths.
        """
        terms = {1.0: 1.0}
        if self.kernel != "gaussian":
            order = 1.5 if self.kernel == "matern" else 0.5
            g = torch.arange(3.5, -40, -0.5, dtype=torch.float64, device=self.device).exp()
            widths = (g / order).sqrt().clamp(min=WHITE_NOISE_LENGTH / max(self.lengths))
            terms = {}
            for width, weight in zip(widths.tolist(), (order * g.log() - g).softmax(0).tolist(), strict=True):
                terms[width] = terms.get(width, 0) + weight
        axes = list(zip(self.steps, self.lengths, strict=True))
        return [
            (weight, [_AxisFactor(steps, width * length) for steps, length in axes])
            for width, weight in terms.items()
        ]

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        fields = torch.zeros(count, *self.shape, dtype=torch.float64, device=self.device)
        for chunk in fields.split(compute_chunk_rows(math.prod(self.shape), self.device)) if count else ():
            for weight, factors in self._terms:
                size = (len(chunk), *(factor.noise_size for factor in factors))
                # Normal sampling is five times faster in float32.
                z = torch.randn(size, generator=rng, dtype=torch.float32, device=rng.device).to(chunk)
                for factor in factors:
                    z = factor(z.movedim(1, -1))
                chunk.add_(z, alpha=math.sqrt(weight))
        return fields


def _compute_circular_lags(period: int, device: torch.device) -> Tensor:
    steps = torch.arange(period, dtype=torch.float64, device=device)
    return torch.minimum(steps, period - steps)


class _AxisFactor:
    """A covariance factor for one axis.

    It maps `noise_size` white noise values on the last axis to values with correlation exp(-lag² / 2
    length²).
    """

    def __init__(self, steps: Tensor, length: float) -> None:
        self.size = len(steps)
        self.is_white = length <= 1.001 * WHITE_NOISE_LENGTH
        self.is_circulant = self.size > 128 * length and self.size > 128
        if self.is_white:
            self.noise_size = self.size
        elif self.is_circulant:
            self.noise_size = next_fast_len(self.size + math.ceil(8 * length), real=True)
            kernel = evaluate_kernel(
                "gaussian", _compute_circular_lags(self.noise_size, steps.device) / length
            )
            self.factor = torch.fft.rfft(kernel).real.clamp(min=0).sqrt()
        else:
            # The kernel is a narrower Gaussian convolved with itself, which knots half a length apart
            # resolve.
            knots = torch.arange(-4, self.size / length + 4, 0.5, dtype=steps.dtype, device=steps.device)
            basis_functions = (2 * math.pi) ** -0.25 * torch.exp(-((steps / length - knots[:, None]) ** 2))
            _, values, vectors = torch.linalg.svd(basis_functions, full_matrices=False)
            self.factor = (values[:, None] * vectors)[values > 1e-7 * values[0]]
            self.noise_size = len(self.factor)

    def __call__(self, noise: Tensor) -> Tensor:
        if self.is_white:
            return noise
        if self.is_circulant:
            filtered: Tensor = torch.fft.irfft(torch.fft.rfft(noise) * self.factor, n=self.noise_size)
            return filtered[..., : self.size]
        return noise @ self.factor  # type: ignore[no-any-return]
