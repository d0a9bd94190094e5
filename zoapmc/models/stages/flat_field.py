"""A gain and an offset that vary smoothly over the image, such as vignetting or a coil's sensitivity."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.stages.pointwise import PointwiseStage
from zoapmc.models.stages.trainable import TrainableImageStage

MAX_DEGREE = 4
"""Along each axis."""


@stored
class FlatFieldStage(PointwiseStage, TrainableImageStage):
    """x ↦ (1 + gain)·x + offset, where both are Chebyshev series in the row and the column."""

    shape: tuple[int, ...]
    coefficients: Tensor
    """Of the gain and the offset, of shape (2, degrees, degrees)."""

    name = "flat field"

    @classmethod
    def initialize(cls, grid: OutputGrid, inputs: Tensor, targets: Tensor) -> Self:
        return cls(grid.shape[1:], inputs.new_zeros(2, MAX_DEGREE + 1, MAX_DEGREE + 1))

    def apply(self, inputs: Tensor) -> Tensor:
        degrees = torch.arange(self.coefficients.shape[1], device=inputs.device)
        angles = (torch.linspace(-1, 1, side, device=inputs.device).double().acos() for side in self.shape)
        rows, columns = (angle.outer(degrees).cos() for angle in angles)
        gain, offset = (rows @ self.coefficients @ columns.T).flatten(1).to(inputs.dtype).unbind()
        return (inputs + offset).addcmul(gain, inputs)

    def get_parameters(self) -> tuple[Tensor, ...]:
        return (self.coefficients,)

    def replace_parameters(self, parameters: tuple[Tensor, ...]) -> Self:
        return replace(self, coefficients=parameters[0])
