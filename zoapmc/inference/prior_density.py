"""The prior as Markov chains and optimisers use it: a density, a scale and draws. A `target`'s is flat."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.inference.annealing import draw_prior
from zoapmc.numerics.linalg import draw_normal
from zoapmc.problem.inverse_problem import InverseProblem

FLAT_PRIOR_STD = 2.0
"""The scale of the initial points of a `target`, along elements that lack a finite interval."""
DRAW_LEVEL_COUNT = 30
"""Draws only initialise chains and searches, so a coarse reverse diffusion suffices."""


@dataclass(frozen=True)
class PriorDensity:
    problem: InverseProblem

    @cached_property
    def mean(self) -> Tensor:
        if self.problem.optional_prior:
            return self.problem.prior.mean
        zeros = torch.zeros(self.problem.input_size, dtype=torch.float64, device=self.problem.device)
        lower, upper = self.problem.unknown.bounds or (zeros, zeros)
        return torch.where((upper - lower).isfinite(), (lower + upper) / 2, zeros.clamp(lower, upper))

    @cached_property
    def covariance_factor(self) -> Tensor:
        """L with orthogonal columns, where L·Lᵀ is the covariance."""
        if self.problem.optional_prior:
            return self.problem.prior.covariance_factor
        lower, upper = self.problem.unknown.bounds or (self.mean - math.inf, self.mean)
        return ((upper - lower) / 3).nan_to_num(posinf=FLAT_PRIOR_STD).diag()

    def compute_energy(self, x: Tensor) -> Tensor:
        """Return the negative log prior density of each row. Autograd can differentiate it."""
        return -self.problem.prior.compute_log_density(x) if self.problem.optional_prior else 0 * x[:, 0]

    def is_typical(self, x: Tensor) -> Tensor:
        """Return a mask of the rows that are no farther from the mean than draws of a Gaussian would be."""
        distances = torch.linalg.solve(self.covariance_factor, (x - self.mean).T).norm(dim=0)
        return distances < math.sqrt(x.shape[1]) + 2  # type: ignore[no-any-return]

    def compute_cost(self, x: Tensor, outputs: Tensor) -> Tensor:
        """Return the negative log posterior, given the true `outputs`. It is infinite for a failed query."""
        cost = self.problem.likelihood.compute_misfit(outputs) + self.compute_energy(x)
        return cost.nan_to_num(math.inf, math.inf)

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        """Return `count` approximate draws of the prior, reflected at the bounds."""
        if self.problem.optional_prior:
            x = draw_prior(self.problem.prior, count, rng, DRAW_LEVEL_COUNT)
        else:
            x = self.mean + draw_normal(self.mean.expand(count, -1), rng) @ self.covariance_factor.T
        return self.problem.unknown.reflect(x)
