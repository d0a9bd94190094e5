"""One uniform cubic B-spline for all entries, whose coefficients the joint fit refines."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.stages.pointwise import PointwiseStage
from zoapmc.models.stages.trainable import TrainableImageStage

INITIAL_INTERVAL_COUNT = 12
MAX_REGRESSION_POINTS = 4096
SMOOTHING_WEIGHT = 1e-3
"""Of the coefficients' second differences in a regression. It determines intervals that have no data."""
_POWER_BASIS = ((1, 4, 1, 0), (-3, 0, 3, 0), (3, -6, 3, 0), (-1, 3, -3, 1))
"""Six times the map from an interval's four coefficients to its polynomial's, constant term first."""


@stored
class BSplineStage(PointwiseStage, TrainableImageStage):
    """Extrapolates linearly below `lower` and above `upper`."""

    lower: float
    upper: float
    coefficients: Tensor

    name = "spline"

    @classmethod
    def initialize(cls, grid: OutputGrid, inputs: Tensor, targets: Tensor) -> Self:
        """Regress each target on the input at its pixel."""
        inputs, targets = inputs[:, grid.flat_indices].flatten(), targets.flatten()
        kept = slice(None, None, len(inputs) // MAX_REGRESSION_POINTS + 1)
        return cls._regress(inputs[kept], targets[kept], INITIAL_INTERVAL_COUNT, len(inputs[kept]) ** 0.5)

    @classmethod
    def _regress(cls, inputs: Tensor, targets: Tensor, interval_count: int, smoothing: float = 0.0) -> Self:
        identity = torch.eye(interval_count + 3, dtype=inputs.dtype, device=inputs.device)
        lower, upper = float(inputs.min()), float(inputs.max())
        design = cls(lower, upper, identity[0]).differentiate_parameters(inputs[None]).T
        penalty = SMOOTHING_WEIGHT * smoothing * identity.diff(2, dim=0)
        return cls(
            lower, upper, torch.linalg.solve(design.T @ design + penalty.T @ penalty, design.T @ targets)
        )

    @property
    def interval_count(self) -> int:
        return len(self.coefficients) - 3

    def apply(self, inputs: Tensor) -> Tensor:
        intervals, monomials = self._locate(inputs)
        polynomials = self.coefficients.new_tensor(_POWER_BASIS) @ self.coefficients.unfold(0, 4, 1).T / 6
        outputs = torch.zeros_like(inputs)
        for monomial, factors in zip(monomials, polynomials.to(inputs.dtype), strict=True):
            outputs = outputs + monomial * factors.index_select(0, intervals.flatten()).view_as(inputs)
        return outputs

    def differentiate_parameters(self, row: Tensor) -> Tensor:
        intervals, monomials = self._locate(row)
        weights = row.new_tensor(_POWER_BASIS).T @ torch.cat(monomials) / 6
        indices = intervals + torch.arange(4, device=row.device)[:, None]
        return row.new_zeros(len(self.coefficients), row.shape[1]).scatter_(0, indices, weights)

    def _locate(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return each input's interval, and 1, t, t² and t³ there, continued linearly beyond the ends."""
        positions = (inputs - self.lower) * (self.interval_count / (self.upper - self.lower))
        inside = positions.clamp(0, self.interval_count)
        intervals = inside.detach().nan_to_num().long().clamp(max=self.interval_count - 1)
        t, excess = inside - intervals, positions - inside
        return intervals, [torch.ones_like(t), t + excess, t * (t + 2 * excess), t * t * (t + 3 * excess)]

    def get_parameters(self) -> tuple[Tensor, ...]:
        return (self.coefficients,)

    def replace_parameters(self, parameters: tuple[Tensor, ...]) -> Self:
        return replace(self, coefficients=parameters[0])

    def increase_capacity(self, inputs: Tensor) -> Self:
        """Return the nearest spline with twice the intervals, over the range of `inputs`."""
        fractions = torch.linspace(0, 1, 8 * self.interval_count, dtype=inputs.dtype, device=inputs.device)
        points = inputs.min().lerp(inputs.max(), fractions)
        return self._regress(points, self.apply(points), 2 * self.interval_count)
