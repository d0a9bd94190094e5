"""The likelihood of a chain with steps, tabulated for each orthonormal coordinate of the latent.

A step has no useful derivative, so sampling methods use this table in place of the chain's Jacobian.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from zoapmc.models.stage import Stage
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.problem.inverse_problem import InverseProblem


@dataclass(frozen=True)
class LikelihoodTable:
    coordinates: LinearOperator
    """An orthonormal map from the latent."""
    lower: Tensor
    upper: Tensor
    misfits: Tensor
    """Of shape (d, bins), at the centers of equal bins from `lower` to `upper`. End bins extend beyond."""
    period: int
    """A stationary prior gives coordinates that are this far apart the same distribution."""
    valid_range: tuple[Tensor, Tensor] | None = None
    """The coordinates' range in the prior's training data."""

    @property
    def coordinate_count(self) -> int:
        return len(self.misfits)

    def pool_variance(self, values: Tensor) -> Tensor:
        """Average `values` of shape (n, d) over the rows and over equally distributed coordinates."""
        return values.reshape(-1, self.period).mean(0).repeat(self.coordinate_count // self.period)

    def compute_means(self, edges: Tensor) -> Tensor:
        """Return the mean likelihood between neighbouring `edges`, which have the shape (d, n, edges)."""
        bin_count = self.misfits.shape[1]
        positions = (edges.flatten(1) - self.lower[:, None]) * (bin_count / (self.upper - self.lower))[
            :, None
        ]
        bins = positions.long().clamp(0, bin_count - 1)
        integrals = self._integrals.gather(1, bins).lerp(
            self._integrals.gather(1, bins + 1), positions - bins
        )
        return integrals.view_as(edges).diff() / positions.view_as(edges).diff()

    @cached_property
    def _integrals(self) -> Tensor:
        likelihoods = (self.misfits.amin(1, keepdim=True) - self.misfits).double().exp()
        return torch.nn.functional.pad(likelihoods.cumsum(1), (1, 0))


class SteppedStage(Stage):
    """A stage that may be discontinuous."""

    @abstractmethod
    def tabulate_likelihood(
        self, before: tuple[Stage, ...], after: tuple[Stage, ...], problem: InverseProblem
    ) -> LikelihoodTable | None:
        """Return the table of the chain (*before, self, *after). None unless its likelihood factorises."""


class Chain(Protocol):
    @property
    def stages(self) -> tuple[Stage, ...]: ...


def tabulate_likelihood(model: Chain, problem: InverseProblem) -> LikelihoodTable | None:
    """Return the table of the model's first stepped stage. None if the model has no steps."""
    for index, stage in enumerate(model.stages):
        if isinstance(stage, SteppedStage):
            return stage.tabulate_likelihood(model.stages[:index], model.stages[index + 1 :], problem)
    return None
