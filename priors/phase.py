"""A prior of complex images from a prior of their magnitudes.

The image is u·(m + i·q). The magnitude m has the given prior, u is a smooth field of unit phasors, and the
quadrature q is Gaussian with standard deviation `PHASE_NOISE_STD`·m. Given u, the denoiser follows exactly
from that of the magnitude. The average over u is replaced by a point estimate, which is precise because the
blur averages many pixels.

The latent is the real and the imaginary part, so a linear simulator stays linear.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoapmc.numerics.basis import Spectrum

from .values import AffinePrior, broadcast_sigma

RELATIVE_BLUR_STD = 1 / 16
"""The standard deviation of the blur that estimates the phase, as a fraction of the image's side."""
BLUR_PASS_COUNT = 3
"""Blurring biases the phase towards the bright side of an edge. Each further pass blurs the residual."""
PHASE_NOISE_STD = 0.05
"""The standard deviation of a pixel's phase about the smooth phase, in radians."""


class SmoothPhasePrior(AffinePrior):
    """A prior of shape (2, *shape). The phase is smooth along `axes` and independent along the others."""

    def __init__(self, magnitude: AffinePrior, axes: Sequence[int]) -> None:
        self.magnitude, self.shape = magnitude, (2, *magnitude.shape)
        self.sigma_min, self.sigma_max = magnitude.sigma_min, magnitude.sigma_max
        self.is_network = magnitude.is_network
        if magnitude.value_range:
            self.value_range = -magnitude.value_range[1], magnitude.value_range[1]
        self.scale, self.offset = magnitude.scale, torch.zeros_like(magnitude.offset)
        self._zero_latent = -magnitude.offset / magnitude.scale
        """The latent value of zero magnitude."""
        self.mean = torch.stack([magnitude.mean - self._zero_latent, torch.zeros_like(magnitude.mean)])
        self._blur_matrices = {
            1 + axis: _build_blur_matrix(magnitude.shape[axis], self.mean) for axis in axes
        }

    def get_warnings(self) -> list[str]:
        return self.magnitude.get_warnings()

    def _estimate_phase(self, images: Tensor) -> Tensor:
        phase = torch.ones_like(images)
        for _ in range(BLUR_PASS_COUNT):
            residual = images * phase.conj()
            for axis, blur in self._blur_matrices.items():
                residual = (residual.movedim(axis, -1) @ blur.to(residual.dtype)).movedim(-1, axis)
            phase = phase * residual.where(residual != 0, 1).sgn()
        return phase

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        images, zero = torch.complex(x[:, 0], x[:, 1]), self._zero_latent.to(x.dtype)
        phase = self._estimate_phase(images)
        demodulated = images * phase.conj()
        amplitude = self.magnitude.denoise(demodulated.real + zero, sigma) - zero
        variance = (PHASE_NOISE_STD * amplitude).square()
        quadrature = demodulated.imag * variance / (variance + broadcast_sigma(sigma, amplitude).square())
        return torch.view_as_real(phase * torch.complex(amplitude, quadrature)).movedim(-1, 1)

    def get_spectrum(self) -> Spectrum:
        """Return the magnitude's spectrum, scaled so that each part has half of its power, the mean's
        included.
        """
        spectrum = self.magnitude.get_spectrum()
        variance_ratio = (1 + self.mean[0].square().mean() / spectrum.variance.mean()) / 2
        return Spectrum(spectrum.basis, variance_ratio * spectrum.variance).repeat(2)


def _build_blur_matrix(side: int, like: Tensor) -> Tensor:
    indices = torch.arange(side, dtype=like.dtype, device=like.device)
    weights = (-0.5 * ((indices[:, None] - indices) / (RELATIVE_BLUR_STD * side)).square()).exp()
    return weights.where(weights > 1e-12, 0)  # subnormal numbers are slow
