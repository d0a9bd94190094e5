"""The interface of a prior."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from zoapmc.numerics.basis import Spectrum
from zoapmc.prior.settings import ANALYTIC_SETTINGS, NETWORK_SETTINGS, SamplingSettings
from zoapmc.spec import Plugin, Shape


class Prior(ABC):
    """A distribution over arrays of `shape`, known through its denoiser.

    A prior works in its own *latent* units, in which values are of order one. `decode` maps them,
    elementwise and monotonically, to the user's units. Batches have a leading axis. Every method accepts
    float32 and float64 on the prior's device, and returns the dtype that it was given.
    """

    shape: Shape
    mean: Tensor
    """The approximate latent mean, of `shape`, in float64."""
    sigma_min: float
    sigma_max: float
    """The noise levels over which `denoise` is valid. At `sigma_max`, the signal is negligible."""
    is_network: bool = False
    """Whether `denoise` is learned, and so slow and approximate."""
    value_range: tuple[float, float] | None = None
    """The values, in the user's units, that a network's own range maps onto."""

    @property
    def sampling_settings(self) -> SamplingSettings:
        return NETWORK_SETTINGS if self.is_network else ANALYTIC_SETTINGS

    def get_warnings(self) -> list[str]:
        """Return warnings about why this prior may not suit its unknown."""
        return []

    @abstractmethod
    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        """Return E[x₀

        x₀ + sigma·noise = x] for `x` of (n, *shape). `sigma` is a scalar or one per row.
        """

    @abstractmethod
    def get_spectrum(self) -> Spectrum:
        """Return a basis and the variance along each of its vectors. Probes go in order of that variance."""

    @abstractmethod
    def decode(self, latent: Tensor) -> Tensor:
        """Return latent values of (n, *shape) in the user's units. Differentiable."""

    @abstractmethod
    def encode(self, value: Tensor) -> Tensor:
        """Invert `decode`. Values outside its range, including infinite ones, map to ±inf."""

    def compute_log_density(self, x: Tensor) -> Tensor | None:
        """Return the log density of each latent row up to a constant, or None if it is unknown."""
        return None


class GaussianPrior(Prior):
    """A prior whose latent is exactly Gaussian about `mean`, so that it is conditioned in closed form."""

    members: Tensor | None = None
    """The realisations that its covariance was estimated from, if any, as flat latents."""

    @abstractmethod
    def apply_covariance(self, x: Tensor) -> Tensor:
        """Multiply the latent covariance by each row of `x`, of (n, *shape)."""

    @abstractmethod
    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        """Return exact latent draws, of (count, *shape), in float64."""

    def get_untruncated_prior(self, lower: Tensor, upper: Tensor) -> "GaussianPrior | None":
        """Return the prior whose elements are truncated separately at the flat latent `lower` and `upper`.

        It has the same latent. None if the bounds truncate all elements jointly.
        """
        return None


class PriorSpec(Plugin):
    """The `prior` section of a job."""

    group: ClassVar[str] = "zoapmc.priors"
    uses_unknown_bounds: ClassVar[bool] = False
    """Whether finite `bounds` substitute for a missing `range`."""
    is_network: ClassVar[bool] = False
    bytes_per_element: ClassVar[int] = 100
    """The working memory of one evaluation."""

    @abstractmethod
    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        """Return the prior over `shape`, which is () for a scalar. `value_range` is `unknown.range`."""

    def build_complex(
        self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device
    ) -> Prior | None:
        """Return a prior of (2, *shape) over real and imaginary parts. If None, each has that of `build`."""
        return None
