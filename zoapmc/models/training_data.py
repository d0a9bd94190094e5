"""A dataset in the coordinates in which a model is fitted."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from zoapmc.models.dataset import Linearization

RECENT_COUNT = 16
"""The number of newest queries that indicate where the posterior lies."""


@dataclass(frozen=True)
class TrainingData:
    """Successful queries, oldest first."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor
    """Of shape (m,). An error in a target, times its weight, is in noise units."""
    linearizations: tuple[Linearization, ...] = ()
    mode_linearizations: tuple[Linearization, ...] = ()
    is_misfit: bool = False
    """Whether the only target is a compressed misfit."""

    @cached_property
    def residual_norms(self) -> Tensor:
        """For normalised targets, the RMS distance of each query from the data, in noise units."""
        return self.targets.square().mean(1).sqrt()
