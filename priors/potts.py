"""A Markov random field over categories, for facies and other maps of labels."""

import math

import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.prior.discrete import DiscretePrior, DiscretePriorSpec
from zoapmc.spec import Finite, Positive, Shape


class PottsPrior(DiscretePrior):
    def __init__(self, shape: Shape, couplings: list[float], log_weights: Tensor) -> None:
        self.shape, self.couplings, self.log_weights = shape, couplings, log_weights
        self.sites, self.categories = math.prod(shape), len(log_weights)

    def log_prob(self, codes: Tensor) -> Tensor:
        grid, total = codes.reshape(len(codes), *self.shape), self.log_weights[codes].sum(1)
        for axis, coupling in enumerate(self.couplings, 1):
            total += coupling * (grid.diff(dim=axis) == 0).flatten(1).sum(1).double()
        return total


class PottsPriorSpec(DiscretePriorSpec):
    coupling: Finite | list[Finite] = 0.8
    """The log-density added by each pair of equal neighbours: one value, or one for each axis."""
    weights: list[Positive] | None = None
    """The relative probability of each label at a site without neighbours."""

    def build_discrete(
        self,
        shape: Shape,
        categories: int | None,
        value_range: tuple[float, float] | None,
        device: torch.device,
    ) -> PottsPrior:
        if not categories:
            raise JobError("A potts prior needs unknown.categories")
        couplings = self.coupling if isinstance(self.coupling, list) else [self.coupling] * len(shape)
        if len(couplings) != len(shape):
            raise JobError(
                f"prior.coupling has {len(couplings)} values, but the unknown has {len(shape)} axes"
            )
        weights = torch.tensor(self.weights or [1.0] * categories, dtype=torch.float64, device=device)
        if len(weights) != categories:
            raise JobError(f"prior.weights has {len(weights)} values, but there are {categories} categories")
        return PottsPrior(shape, couplings, (weights / weights.sum()).log())
