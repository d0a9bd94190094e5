"""The Ising and Potts models on a periodic 2-D lattice, with each edge counted once and no field."""

import math
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.special import logsumexp
from torch import Tensor

from zoapmc.blackbox.simulator import SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.numerics.categorical import encode_one_hot
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.samplers.discrete.mcmc import sweep_swendsen_wang

from .target import Target

MAX_CHAINS = 512
BURN_IN_SWEEPS = 150
THINNING_INTERVAL = 4
Beta = Annotated[float, Field(ge=0, le=100)]


class Potts(Target):
    """log R = beta × the number of edges between equal labels."""

    coupling: float
    offset = 0.0

    def __init__(self, context: SimulatorContext, categories: int, coupling: float) -> None:
        shape = context.shapes.get(DEFAULT_PART_NAME, (16, 16))
        if len(shape) != 2 or min(shape) < 2:
            raise JobError(f"A lattice needs an unknown.shape of two sides of 2 or more, not {list(shape)}")
        super().__init__(context, shape, categories)
        self.coupling = coupling

    def compute_log_density(self, x: Tensor) -> Tensor:
        grid = x.view(-1, *self.shape)
        equal = (grid == grid.roll(1, 1)).sum((1, 2)) + (grid == grid.roll(1, 2)).sum((1, 2))
        return self.coupling * equal.double() + self.offset

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        x = torch.zeros(min(count, MAX_CHAINS), math.prod(self.shape), dtype=torch.uint8, device=self.device)
        sweeps = BURN_IN_SWEEPS + THINNING_INTERVAL * math.ceil(count / len(x))
        samples = []
        for sweep in range(sweeps):
            x = sweep_swendsen_wang(x, self.shape, self.categories, self.coupling, rng)
            if sweep >= BURN_IN_SWEEPS and sweep % THINNING_INTERVAL == 0:
                samples.append(x)
        return torch.cat(samples)[:count]

    def to_points(self, x: Tensor) -> Tensor:
        return x.float() if self.categories == 2 else encode_one_hot(x, self.categories).flatten(1) * 0.5**0.5

    def _to_one_hot(self, x: Tensor) -> Tensor:
        return encode_one_hot(x.view(-1, *self.shape), self.categories)

    def compute_magnetization(self, x: Tensor) -> Tensor:
        """Return the magnetisation of the samples `x` at each site."""
        return (self.categories * self._to_one_hot(x).mean(0).amax(0) - 1) / (self.categories - 1)

    def compute_magnetization_error(self, x: Tensor, reference: Tensor) -> Tensor:
        return self.compute_magnetization(x) - self.compute_magnetization(reference)

    def compute_correlation(self, x: Tensor) -> Tensor:
        """Return the correlation of the samples `x` at each lag along the rows, then along the columns."""
        return _compute_lagged_products(self._to_one_hot(x)) - 1 / self.categories

    def compute_specific_scores(self, x: Tensor, reference: Tensor) -> dict[str, float]:
        error = self.compute_magnetization_error(x, reference)
        phase_fractions = x.long().mode(1).values.bincount(minlength=self.categories) / len(x)
        return {
            "magnetisation_error": float(torch.cat([error.mean(0), error.mean(1)]).abs().mean()),
            "correlation_error": float(
                (self.compute_correlation(x) - self.compute_correlation(reference)).abs().mean() / 2
            ),
            "least_mode_share": float(phase_fractions.min()),
        }


def _compute_lagged_products(fields: Tensor) -> Tensor:
    """Return the lagged products of `fields` (n, channels, rows, columns).

    They are summed over channels, and averaged over samples and sites.
    """
    products = []
    for axis in (2, 3):
        power = torch.fft.rfft(fields.movedim(axis, 3)).abs().square().mean((0, 2)).sum(0)
        products.append(torch.fft.irfft(power, fields.shape[axis]) / fields.shape[axis])
    return torch.cat(products)


class Ising(Potts):
    """log R = beta × the sum over edges of the product of the spins 2x − 1."""

    def __init__(self, context: SimulatorContext, beta: float) -> None:
        super().__init__(context, 2, 2 * beta)
        self.offset = -2 * beta * math.prod(self.shape)

    def _to_spins(self, x: Tensor) -> Tensor:
        return 2 * x.view(-1, 1, *self.shape).float() - 1

    def compute_magnetization_error(self, x: Tensor, reference: Tensor) -> Tensor:
        return self._to_spins(x).mean((0, 1))

    def compute_correlation(self, x: Tensor) -> Tensor:
        spins = self._to_spins(x)
        return _compute_lagged_products(spins - spins.mean(0))

    def compute_specific_scores(self, x: Tensor, reference: Tensor) -> dict[str, float]:
        log_z = compute_ising_log_z(self.shape[0], self.shape[1], self.coupling / 2)
        return super().compute_specific_scores(x, reference) | {"exact_log_z": log_z}


def compute_ising_log_z(rows: int, columns: int, beta: float) -> float:
    """Return log Z of the Ising model on a torus, by Kaufman's formula (1949)."""
    if beta == 0:
        return rows * columns * math.log(2)
    gammas = np.arccosh(
        np.maximum(
            1, math.cosh(2 * beta) / math.tanh(2 * beta) - np.cos(np.pi * np.arange(2 * columns) / columns)
        )
    )
    gammas[0] = 2 * beta + math.log(math.tanh(beta))
    halves = rows * gammas.reshape(columns, 2) / 2
    log_cosh = np.logaddexp(halves, -halves).sum(0)
    total = logsumexp(log_cosh, b=1 + np.tanh(halves).prod(0))
    return float(total - math.log(2) + rows * columns / 2 * math.log(2 * math.sinh(2 * beta)))


class IsingSpec(SimulatorSpec):
    beta: Beta

    def build(self, context: SimulatorContext) -> Ising:
        return Ising(context, self.beta)


class PottsSpec(SimulatorSpec):
    beta: Beta

    def build(self, context: SimulatorContext) -> Potts:
        return Potts(context, context.categories or 3, self.beta)
