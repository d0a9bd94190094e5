"""Continuous densities on a grid of 256 bins an axis, each bin written as 8 Gray-coded bits."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from zoapmc.blackbox.simulator import SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME

from .target import Target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from zoapmc.result import Result

BITS_PER_AXIS = 8
BIN_COUNT = 256


class GrayCoded(Target):
    """Axes span ±`half_width`. log R is the density at the bin's centre times the bin's volume."""

    bits_per_number = BITS_PER_AXIS

    def __init__(self, context: SimulatorContext, axes: int, half_width: float) -> None:
        shape = context.shapes.get(DEFAULT_PART_NAME, (BITS_PER_AXIS * axes,))
        super().__init__(context, shape, 2)
        self.axes, remainder = divmod(math.prod(shape), BITS_PER_AXIS)
        if remainder:
            raise JobError(
                f"This target has {BITS_PER_AXIS} bits for each axis, "
                f"so {math.prod(shape)} bits do not fit it"
            )
        self.half_width, self.bin_width = half_width, 2 * half_width / BIN_COUNT
        self.bit_values = 2 ** torch.arange(BITS_PER_AXIS - 1, -1, -1, device=self.device)
        bins = torch.arange(BIN_COUNT, device=self.device)
        self.codes = bins ^ (bins >> 1)
        self.centers = (self.codes.argsort().double() + 0.5) * self.bin_width - half_width

    @abstractmethod
    def compute_continuous_log_density(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def draw_points(self, count: int, rng: torch.Generator) -> Tensor: ...

    def decode(self, x: Tensor) -> Tensor:
        """Return the bin centres of the states `x`, as (n, axes) in float64."""
        return self.centers[
            (x.reshape(-1, self.axes, BITS_PER_AXIS).float() @ self.bit_values.float()).long()
        ]

    def encode(self, points: Tensor) -> Tensor:
        bins = ((points + self.half_width) / self.bin_width).floor().long().clamp(0, BIN_COUNT - 1)
        return (self.codes[bins][..., None] // self.bit_values % 2).flatten(1).byte()

    def to_points(self, x: Tensor) -> Tensor:
        return self.decode(x).float()

    def compute_log_density(self, x: Tensor) -> Tensor:
        return self.compute_continuous_log_density(self.decode(x)) + self.axes * math.log(self.bin_width)

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        """Bin samples of the density, then remove the binning error by Metropolis steps between bins."""
        x = self.encode(self.draw_points(count, rng))
        for _ in range(30):
            steps = torch.randint(-1, 2, (count, self.axes), generator=rng, device=self.device)
            points = self.decode(x) + self.bin_width * steps
            log_uniform = torch.rand(count, generator=rng, device=self.device).log()
            is_accepted = (
                self.compute_continuous_log_density(points)
                - self.compute_continuous_log_density(self.decode(x))
                > log_uniform
            ) & (points.abs().amax(1) < self.half_width)
            x = self.encode(points).where(is_accepted[:, None], x)
        return x

    def compute_details(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        x = torch.from_numpy(samples[:4096]).to(self.device)
        pair = {"points": x, "reference_points": self.get_reference_samples(len(x))}
        return {name: self.to_points(states).cpu().numpy() for name, states in pair.items()}


class Mixture(GrayCoded):
    """Unit Gaussians of equal weight, with centres uniform on [−47, 47] in each axis."""

    def __init__(self, context: SimulatorContext, modes: int, seed: int) -> None:
        super().__init__(context, 4, 50.0)
        self.means = torch.from_numpy(np.random.default_rng(seed).uniform(-47, 47, (modes, self.axes)))
        self.means = self.means.to(self.device)

    def _compute_half_squared_distances(self, points: Tensor) -> Tensor:
        """Return ½|point − centre|², as (modes, n)."""
        squared_norms = self.means.square().sum(1, keepdim=True) + points.square().sum(1)
        return torch.addmm(squared_norms, self.means, points.T, beta=0.5, alpha=-1)

    def compute_continuous_log_density(self, points: Tensor) -> Tensor:
        half_distances = self._compute_half_squared_distances(points)
        minimum = half_distances.amin(0)
        total = (minimum - half_distances).clamp_min_(-40).exp_().sum(0)
        return total.log() - minimum - math.log(len(self.means)) - self.axes / 2 * math.log(2 * math.pi)

    def draw_points(self, count: int, rng: torch.Generator) -> Tensor:
        modes = torch.randint(len(self.means), (count,), generator=rng, device=self.device)
        return self.means[modes] + torch.randn(count, self.axes, generator=rng, device=self.device)

    def compute_specific_scores(self, x: Tensor, reference: Tensor) -> dict[str, float]:
        """Score mode coverage. A sample counts for its nearest mode unless it is far in the tail."""
        half_distances, nearest = self._compute_half_squared_distances(self.decode(x)).min(0)
        is_inside = 2 * half_distances < (self.axes**0.5 + 3) ** 2
        fractions = nearest[is_inside].bincount(minlength=len(self.means)) / len(x)
        return {
            "modes_found": float((fractions >= 0.1 / len(fractions)).sum()),
            "least_mode_share": float(fractions.min()),
            "stray_share": float((~is_inside).double().mean()),
        }


class ManyWell(GrayCoded):
    """Each pair of axes, rotated by 45°, is the product of a double well and a unit Gaussian."""

    def __init__(self, context: SimulatorContext) -> None:
        super().__init__(context, 10, 4.0)
        if self.axes % 2:
            raise JobError(
                f"manywell has {2 * BITS_PER_AXIS} bits for each well, "
                f"so {BITS_PER_AXIS * self.axes} do not fit it"
            )
        self.grid = torch.cartesian_prod(*[self.centers.sort().values] * 2)

    def compute_continuous_log_density(self, points: Tensor) -> Tensor:
        p, r = (points[:, 1::2] + points[:, ::2]) / 2**0.5, (points[:, 1::2] - points[:, ::2]) / 2**0.5
        return (p.square() * (6 - p.square()) + p / 2 - r.square() / 2).sum(1)

    def draw_points(self, count: int, rng: torch.Generator) -> Tensor:
        indices = torch.multinomial(
            self.compute_continuous_log_density(self.grid).softmax(0),
            count * self.axes // 2,
            True,
            generator=rng,
        )
        return self.grid[indices].view(count, -1)

    def compute_specific_scores(self, x: Tensor, reference: Tensor) -> dict[str, float]:
        log_z_per_well = float(self.compute_continuous_log_density(self.grid).logsumexp(0)) + 2 * math.log(
            self.bin_width
        )
        return {"exact_log_z": self.axes // 2 * log_z_per_well}


class GrayCodedSpec(SimulatorSpec):
    @classmethod
    def build_figures(cls, result: "Result") -> "dict[str, Figure]":
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), layout="constrained")
        panels = {"Samples": "points", "Reference": "reference_points"}
        for axes, (title, name) in zip(
            figure.subplots(1, 2, sharex=True, sharey=True), panels.items(), strict=True
        ):
            points = result.details[name]
            axes.scatter(points[:, 0], points[:, min(1, points.shape[1] - 1)], s=2, alpha=0.4, linewidths=0)
            axes.set(title=title, aspect="equal")
        return {"The first two decoded axes": figure}


class MixtureSpec(GrayCodedSpec):
    modes: Annotated[int, Field(ge=1, le=1000)] = 40
    seed: NonNegativeInt = 0
    """The seed of the mixture's centres."""

    def build(self, context: SimulatorContext) -> Mixture:
        return Mixture(context, self.modes, self.seed)


class ManyWellSpec(GrayCodedSpec):
    def build(self, context: SimulatorContext) -> ManyWell:
        return ManyWell(context)
