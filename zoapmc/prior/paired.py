"""Two independent copies of a prior: the real and the imaginary part of a complex unknown."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoapmc.numerics.basis import Spectrum
from zoapmc.prior.interface import GaussianPrior, Prior


class PairedPrior(Prior):
    def __init__(self, component: Prior) -> None:
        self.component, self.shape = component, (2, *component.shape)
        self.mean = torch.stack([component.mean, component.mean])
        self.sigma_min, self.sigma_max = component.sigma_min, component.sigma_max
        self.is_network, self.value_range = component.is_network, component.value_range

    def get_warnings(self) -> list[str]:
        return self.component.get_warnings()

    def _apply_to_components(self, apply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return apply(x.reshape(-1, *self.component.shape)).reshape(x.shape)

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        sigmas = sigma.reshape(-1).expand(len(x)).repeat_interleave(2) if isinstance(sigma, Tensor) else sigma
        return self._apply_to_components(lambda rows: self.component.denoise(rows, sigmas), x)

    def get_spectrum(self) -> Spectrum:
        return self.component.get_spectrum().repeat(2)

    def decode(self, latent: Tensor) -> Tensor:
        return self._apply_to_components(self.component.decode, latent)

    def encode(self, value: Tensor) -> Tensor:
        return self._apply_to_components(self.component.encode, value)

    def compute_log_density(self, x: Tensor) -> Tensor | None:
        log_densities = self.component.compute_log_density(x.reshape(-1, *self.component.shape))
        return None if log_densities is None else log_densities.reshape(-1, 2).sum(1)


class PairedGaussianPrior(PairedPrior, GaussianPrior):
    component: GaussianPrior

    def apply_covariance(self, x: Tensor) -> Tensor:
        return self._apply_to_components(self.component.apply_covariance, x)

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return self.component.draw(2 * count, rng).reshape(count, *self.shape)


def build_paired_prior(component: Prior) -> Prior:
    return PairedGaussianPrior(component) if isinstance(component, GaussianPrior) else PairedPrior(component)
