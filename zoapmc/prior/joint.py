"""The priors of all the parts as one prior over the flat latent, with its evaluations counted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from zoapmc.numerics.basis import BlockBasis, Spectrum
from zoapmc.prior.interface import GaussianPrior, Prior


class JointPrior:
    """Rows are of (n, d). `apply_covariance` and `draw` need `is_gaussian`."""

    def __init__(self, priors: list[Prior]) -> None:
        self.priors = priors
        self.evaluations = 0
        self.mean = torch.cat([prior.mean.flatten() for prior in priors])
        self.is_gaussian = all(isinstance(prior, GaussianPrior) for prior in priors)
        networks = [prior for prior in priors if prior.is_network]
        self.is_network = bool(networks)
        self.sampling_settings = (networks or priors)[0].sampling_settings
        minima, maxima = zip(
            *((prior.sigma_min, prior.sigma_max) for prior in networks or priors), strict=True
        )
        self.sigma_min: float = max(minima) if networks else min(minima)
        self.sigma_max: float = min(maxima) if networks else max(maxima)

    @cached_property
    def is_learned(self) -> Tensor:
        """For each element, whether its prior is a network."""
        return torch.cat([torch.full_like(p.mean.flatten(), p.is_network).bool() for p in self.priors])

    @cached_property
    def spectrum(self) -> Spectrum:
        spectra = [prior.get_spectrum() for prior in self.priors]
        basis = spectra[0].basis if len(spectra) == 1 else BlockBasis([s.basis for s in spectra])
        return Spectrum(basis, torch.cat([s.variance.flatten().double() for s in spectra]))

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        self.evaluations += len(x)
        return self._apply_by_part(x, lambda prior, part: prior.denoise(part, sigma))

    def apply_covariance(self, x: Tensor) -> Tensor:
        return self._apply_by_part(x, lambda prior, part: prior.apply_covariance(part))

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        gaussians = [prior for prior in self.priors if isinstance(prior, GaussianPrior)]
        return torch.cat([prior.draw(count, rng).reshape(count, -1) for prior in gaussians], 1)

    @property
    def has_density(self) -> bool:
        return all(
            isinstance(p, GaussianPrior) or p.compute_log_density(p.mean[None]) is not None
            for p in self.priors
        )

    def compute_log_density(self, x: Tensor) -> Tensor:
        """Return the log density of each row of `x`, up to a constant.

        Requires `has_density`, and a covariance small enough to invert.
        """
        non_gaussian = (
            [(prior, part) for prior, part in self._split_parts(x) if not isinstance(prior, GaussianPrior)]
            if not self.is_gaussian
            else []
        )
        total = sum(prior.compute_log_density(part) for prior, part in non_gaussian)
        if len(non_gaussian) < len(self.priors):
            whitened = (
                x - self.mean
                if self._gaussian_whitener is None
                else (x - self.mean) @ self._gaussian_whitener
            )
            total = total - whitened.square().sum(1) / 2
        return total  # type: ignore[return-value]

    @cached_property
    def covariance_factor(self) -> Tensor:
        """R of (d, d), with orthogonal columns, such that R·Rᵀ is the covariance."""
        return torch.block_diag(*map(_compute_covariance_factor, self.priors))  # type: ignore[no-any-return]

    @cached_property
    def whitener(self) -> Tensor:
        """W such that (x − mean)·W has unit covariance for prior draws x."""
        return self.covariance_factor / self.covariance_factor.square().sum(0)

    @cached_property
    def _gaussian_whitener(self) -> Tensor | None:
        """The whitener of the Gaussian parts alone. None where it is the identity."""
        masks = [torch.full_like(p.mean.flatten(), isinstance(p, GaussianPrior)) for p in self.priors]
        whitener = self.whitener * torch.cat(masks)
        return None if torch.equal(whitener, torch.ones_like(self.mean).diag()) else whitener

    def _split_parts(self, x: Tensor) -> list[tuple[Any, Tensor]]:
        parts = x.split([prior.mean.numel() for prior in self.priors], 1)
        return [
            (prior, part.reshape(-1, *prior.shape)) for prior, part in zip(self.priors, parts, strict=True)
        ]

    def _apply_by_part(self, x: Tensor, apply: Callable[[Any, Tensor], Tensor]) -> Tensor:
        results = [apply(prior, part).reshape(len(x), -1) for prior, part in self._split_parts(x)]
        return results[0] if len(results) == 1 else torch.cat(results, 1)


def _compute_covariance_factor(prior: Prior) -> Tensor:
    spectrum = prior.get_spectrum()
    axes = spectrum.basis.synthesize(torch.ones_like(prior.mean.flatten()).diag())
    variances = spectrum.variance.flatten().double()
    if isinstance(prior, GaussianPrior):  # its spectrum's basis may only nearly decorrelate it
        covariance = prior.apply_covariance(axes.reshape(-1, *prior.shape)).reshape(axes.shape) @ axes.T
        if not torch.allclose(covariance, variances.diag(), atol=1e-11):
            variances, rotation = torch.linalg.eigh(covariance)
            axes = rotation.T @ axes
    return axes.T * variances.clamp(min=1e-12).sqrt()
