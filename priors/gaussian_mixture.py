"""A mixture of Gaussians, which samplers see only through its exact denoiser."""

import math

import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.numerics.basis import Spectrum
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.prior import Prior, PriorSpec
from zoapmc.spec import JobPath, Shape

from .values import AffinePrior, broadcast_sigma, compute_principal_components, to_real_tensor

COVARIANCE_TOLERANCE = 1e-5
"""The relative asymmetry and negative eigenvalue allowed in a covariance; covers float32 rounding."""


class GaussianMixture(AffinePrior):
    """A Gaussian mixture whose latent has zero mean and unit variance in every element.

    `weights` (K), `means` (K, d) and `covariances` (K, d, d) are in physical units and float64.
    """

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor, shape: Shape) -> None:
        weights = weights / weights.sum()
        center = weights @ means
        variance = weights @ ((means - center) ** 2 + covariances.diagonal(dim1=1, dim2=2))
        scale = torch.where(variance > 0, variance, 1).sqrt()
        means, covariances = (means - center) / scale, covariances / scale / scale[:, None]
        variances, self.eigenvectors = torch.linalg.eigh(covariances)
        tolerance = COVARIANCE_TOLERANCE * variances.abs().amax(1)
        is_invalid = (variances[:, 0] < -tolerance) | (
            (covariances - covariances.mT).amax((1, 2)) > tolerance
        )
        if is_invalid.any():
            raise JobError(
                f"The mixture's covariances[{int(is_invalid.nonzero()[0])}] "
                "is not symmetric positive semidefinite"
            )
        self.shape, self.offset, self.scale = shape, center.reshape(shape), scale.reshape(shape)
        self.mean = torch.zeros_like(self.offset)
        self.log_weights, self.means, self.variances = weights.log(), means, variances.clamp(min=0)

        total = torch.einsum("k,kij->ij", weights, covariances) + (weights * means.T) @ means
        self._spectrum = compute_principal_components(total)
        self.sigma_min = max(0.02 * math.sqrt(self.variances.min()), 1e-6)
        self.sigma_max = 20 * math.sqrt(max(float(self._spectrum.variance[0]), 1))

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        flat = x.reshape(len(x), self.means.shape[1])
        eigenvectors, means, variances = (
            t.to(x.dtype) for t in (self.eigenvectors, self.means[:, None], self.variances[:, None])
        )
        noise = broadcast_sigma(sigma, flat) ** 2
        is_scalar_sigma = not isinstance(sigma, Tensor) or sigma.numel() == 1
        rows = compute_chunk_rows(self.means.numel(), x.device)
        chunks = []
        for z, level in zip(flat.split(rows), noise.split(rows), strict=True):
            total = variances + (level[:1] if is_scalar_sigma else level)
            offsets = (z - means) @ eigenvectors
            scores = offsets / total
            energy = (offsets * scores).sum(2, dtype=torch.float64) + total.log().sum(2, dtype=torch.float64)
            responsibilities = (self.log_weights[:, None] - energy / 2).softmax(0).to(x.dtype)
            chunks.append(
                (responsibilities[..., None] * torch.baddbmm(means, scores * variances, eigenvectors.mT)).sum(
                    0
                )
            )
        return torch.cat(chunks).reshape(x.shape)

    def compute_log_density(self, x: Tensor) -> Tensor:
        variances = self.variances[:, None] + self.sigma_min**2
        offsets = (x.reshape(len(x), -1).double() - self.means[:, None]) @ self.eigenvectors
        energy: Tensor = (offsets.square() / variances + variances.log()).sum(2)
        return (self.log_weights[:, None] - energy / 2).logsumexp(0).to(x.dtype)

    def get_spectrum(self) -> Spectrum:
        return self._spectrum


class GaussianMixtureSpec(PriorSpec):
    file: JobPath

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        def read_key(key: str, expected: Shape | None = None) -> Tensor:
            try:
                array = ArrayFile(file=self.file, key=key).read(expected)
            except JobError as error:
                raise JobError(f"The mixture's {key}: {error}") from None
            return to_real_tensor(array, f"{self.file}: {key}", device)

        weights = read_key("weights").reshape(-1)
        if (weights < 0).any() or weights.sum() <= 0:
            raise JobError(f"{self.file}: weights must not be negative, nor all zero")
        count, size = len(weights), math.prod(shape)
        means, covariances = read_key("means", (count, size)), read_key("covariances", (count, size, size))
        return GaussianMixture(weights, means, covariances, shape)
