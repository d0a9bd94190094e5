"""The interface of a prior over categories."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.numerics.autoregressive import Autoregressive
from zoapmc.prior.interface import Prior, PriorSpec
from zoapmc.spec import Shape


class DiscretePrior(ABC):
    """A distribution over int64 codes of (n, sites), each below `categories`."""

    sites: int
    categories: int
    network: Autoregressive | None = None
    """The network that defines the prior, if one does. A sampler starts as its copy."""

    @abstractmethod
    def log_prob(self, codes: Tensor) -> Tensor:
        """Return the log probabilities, of (n,), in float64. They need not be normalised."""

    def decode(self, codes: Tensor) -> Tensor:
        """Return the unknown's physical values, one flat row for each row of codes."""
        return codes


class DiscretePriorSpec(PriorSpec):
    @abstractmethod
    def build_discrete(
        self,
        shape: Shape,
        categories: int | None,
        value_range: tuple[float, float] | None,
        device: torch.device,
    ) -> DiscretePrior:
        """Build the prior from the keys of the job's `unknown`."""

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        raise JobError(f"A prior of type {self.type} cannot be the prior of one part of an unknown")
