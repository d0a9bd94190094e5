"""Priors with independent elements: `normal` and `uniform`."""

import math
from typing import Any, ClassVar

import torch
from pydantic import model_validator
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.numerics.basis import IdentityBasis, Spectrum
from zoapmc.prior import GaussianPrior, Prior, PriorSpec
from zoapmc.spec import Shape

from .values import AffinePrior, Values, broadcast_sigma, resolve_mean_and_std, resolve_values


class Normal(AffinePrior, GaussianPrior):
    """Independent elements with a standard normal latent."""

    sigma_min = 1e-3
    sigma_max = 30.0

    def __init__(self, offset: Tensor, scale: Tensor) -> None:
        self.offset, self.scale = offset, scale
        self.shape = tuple(offset.shape)
        self.mean = offset.new_zeros(self.shape)

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        return x / (1 + broadcast_sigma(sigma, x) ** 2)

    def get_spectrum(self) -> Spectrum:
        return Spectrum(IdentityBasis(self.shape), torch.ones_like(self.mean).reshape(-1))

    def apply_covariance(self, x: Tensor) -> Tensor:
        return x.clone()

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        noise = torch.randn(count, *self.shape, generator=rng, dtype=torch.float64, device=rng.device)
        return noise.to(self.mean.device)


class Uniform(Normal):
    """Independent uniform elements: a standard normal latent, decoded by the normal CDF."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__(low, high - low)
        self.high = high

    def decode(self, latent: Tensor) -> Tensor:
        # Unlike low + fraction * width, lerp cannot round to a value beyond `high`.
        return torch.lerp(
            self.offset.to(latent.dtype), self.high.to(latent.dtype), torch.special.ndtr(latent)
        )

    def encode(self, value: Tensor) -> Tensor:
        fraction = super().encode(value.double()).clamp(0, 1)
        return torch.special.ndtri(fraction).to(value.dtype)  # type: ignore[no-any-return]


class NormalSpec(PriorSpec):
    mean: Values = 0.0
    std: Values = 1.0

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        return Normal(*resolve_mean_and_std(self.mean, self.std, shape, device))


class UniformSpec(PriorSpec):
    uses_unknown_bounds: ClassVar[bool] = True
    low: Values | None = None
    high: Values | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_min_and_max(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for alias, key in (("min", "low"), ("max", "high")):
            if alias in data:
                if key in data:
                    raise ValueError(f"give '{key}' or '{alias}', not both")
                data = {key if name == alias else name: value for name, value in data.items()}
        return data

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        limits = []
        for name, default in zip(("low", "high"), value_range or (math.inf, math.inf), strict=True):
            specified = getattr(self, name)
            if specified is None and not math.isfinite(default):
                raise JobError(f"A uniform prior needs '{name}', or finite bounds on the unknown")
            limits.append(resolve_values(default if specified is None else specified, name, shape, device))
        low, high = limits
        if (low >= high).any():
            raise JobError("A uniform prior's low must be below its high")
        return Uniform(low, high)
