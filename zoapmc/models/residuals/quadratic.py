"""The minimum-norm second derivatives that explain the queries about one mode, by kernel regression."""

from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Residual
from zoapmc.models.training_data import RECENT_COUNT, TrainingData

MAX_POINT_COUNT = 600
NUGGETS = (1e-4, 1e-3, 1e-2, 0.1, 1.0)
"""The fractions of the variance that no quadratic explains. Leave-one-out error selects one."""


@stored
class QuadraticResidual(Residual):
    center: Tensor
    offsets: Tensor
    weights: Tensor

    @property
    def name(self) -> str:
        return "quadratic"

    @classmethod
    def fit(
        cls, data: TrainingData, chain_outputs: Tensor, previous: Self | None, rng: torch.Generator
    ) -> Self | None:
        if len(data.mode_linearizations) != 1 or len(data.inputs) < RECENT_COUNT:
            return None
        center = data.mode_linearizations[0].point
        offsets, residuals = (
            data.inputs[-MAX_POINT_COUNT:] - center,
            (data.targets - chain_outputs)[-MAX_POINT_COUNT:],
        )
        radii, residual_norms = offsets.norm(dim=1), data.residual_norms[-MAX_POINT_COUNT:]
        distances = torch.stack(
            [row / row[-RECENT_COUNT:].median().clamp(min=1e-12) for row in (radii, residual_norms)]
        )
        row_weights = distances.amax(0).clamp(min=1)[:, None] ** -3  # the Taylor remainder is cubic
        scaled_offsets = offsets / radii[-RECENT_COUNT:].median().clamp(min=1e-12) ** 2
        values, axes = torch.linalg.eigh((offsets @ scaled_offsets.T).square() * row_weights * row_weights.T)
        fits = []
        for nugget in NUGGETS:
            scaled_axes = axes / (values.clamp(min=0) + nugget)
            weights = scaled_axes @ (axes.T @ (residuals * row_weights))
            fits.append(
                (float((weights.norm(dim=1) / (scaled_axes * axes).sum(1)).mean()), weights * row_weights)
            )
        return cls(center, scaled_offsets, min(fits, key=lambda fit: fit[0])[1])

    def apply(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.center) @ self.offsets.T).square() @ self.weights
