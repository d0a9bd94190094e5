"""A convolution whose kernel the joint fit refines."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.stages.trainable import TrainableImageStage
from zoapmc.operators.convolution import AxisGeometry, ConvolutionOperator
from zoapmc.operators.convolution_plan import BOUNDARY_MODES
from zoapmc.operators.linear_operator import LinearOperator

INITIAL_RELATIVE_WIDTH = 0.2
"""The first kernel's standard deviation, over the radius of the whole chain's receptive field."""
FILL_CANDIDATE_COUNT = 5
RIDGE_WEIGHT = 1e-3


@stored
class ConvolutionStage(TrainableImageStage):
    operator: ConvolutionOperator
    fill_value: Tensor
    """The input beyond the image, where the boundary mode is "zero"."""

    name = "convolution"

    @classmethod
    def initialize(cls, grid: OutputGrid, inputs: Tensor, targets: Tensor) -> Self:
        """Return a narrow Gaussian blur."""
        offsets = torch.arange(-grid.radius, grid.radius + 1, device=inputs.device).double()
        taps = (-(offsets / (INITIAL_RELATIVE_WIDTH * grid.radius)).square() / 2).softmax(0)
        mode = "wrap" if grid.is_periodic else "reflect"
        axes = tuple(AxisGeometry(side, side, 1, -grid.radius, len(taps), mode) for side in grid.shape[1:])
        indices = torch.arange(inputs.shape[1], device=inputs.device)
        kernel = taps.outer(taps)[None, None]
        operator = ConvolutionOperator(kernel, axes, indices.view(grid.shape), indices, indices >= 0)
        return cls(operator, inputs.new_zeros(()))

    @classmethod
    def regress(cls, grid: OutputGrid, inputs: Tensor, targets: Tensor) -> Self:
        """Return the best linear predictor of `targets`, scaled to preserve the variance of `inputs`."""
        stage = cls.initialize(grid, inputs, targets)
        design = torch.cat(
            [stage.differentiate_parameters(row)[:-1, grid.flat_indices] for row in inputs.split(1)], 1
        )
        design = design - design.mean(1, keepdim=True)
        gram = design @ design.T
        gram.diagonal().mul_(1 + RIDGE_WEIGHT)
        kernel = torch.linalg.solve(gram, design @ targets.flatten())
        kernel = kernel * inputs.std() / (kernel @ design).std()
        return stage.replace_parameters((kernel.view_as(stage.operator.kernel), stage.fill_value))

    def apply(self, inputs: Tensor) -> Tensor:
        offset = (self.fill_value * self.operator.kernel.sum()).to(inputs.dtype)
        return self.operator.apply(inputs - self.fill_value.to(inputs.dtype)) + offset

    def linearize(self, inputs: Tensor) -> tuple[Tensor, LinearOperator]:
        return self.apply(inputs), self.operator

    def get_parameters(self) -> tuple[Tensor, ...]:
        return self.operator.kernel, self.fill_value

    def replace_parameters(self, parameters: tuple[Tensor, ...]) -> Self:
        kernel, fill_value = parameters
        return type(self)(replace(self.operator, kernel=kernel), fill_value)

    def differentiate_parameters(self, row: Tensor) -> Tensor:
        """Return the derivatives of the output at `row` with respect to the parameters.

        The derivative along a tap is a shifted copy of the padded image.
        """
        padded = self.operator.plan.pad((row - self.fill_value)[:, self.operator.input_indices])[0, 0]
        rows, columns = self.operator.input_indices.shape[1:]
        taps = padded.unfold(0, rows, 1).unfold(1, columns, 1).reshape(-1, rows * columns) + self.fill_value
        return torch.cat([taps, self.operator.kernel.sum() - self.operator.apply(torch.ones_like(row))])

    def list_variants(self, inputs: Tensor) -> list[Self]:
        """Return the stage with each boundary mode, and with fill values across the range of `inputs`."""
        fractions = torch.linspace(0, 1, FILL_CANDIDATE_COUNT, dtype=inputs.dtype, device=inputs.device)
        variants = [self]
        for mode in BOUNDARY_MODES:
            axes = tuple(replace(axis, boundary_mode=mode) for axis in self.operator.axes)
            fill_values = inputs.min().lerp(inputs.max(), fractions) if mode == "zero" else [self.fill_value]
            variants += [type(self)(replace(self.operator, axes=axes), value) for value in fill_values]
        return variants

    def increase_capacity(self, inputs: Tensor) -> Self:
        """Pad the kernel with a ring of zeros."""
        axes = tuple(
            replace(axis, start=axis.start - 1, tap_count=axis.tap_count + 2) for axis in self.operator.axes
        )
        return replace(self, operator=self.operator.resize_kernel(axes))
