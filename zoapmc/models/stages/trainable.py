"""The bases of stages whose parameters the joint fit refines."""

from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.stage import Stage


class TrainableStage(Stage):
    """A stage that overrides `get_parameters` and `replace_parameters`."""

    def add_step(self, step: Tensor) -> Self:
        """Return the stage with the flat `step` added to its parameters."""
        parameters = self.get_parameters()
        pairs = zip(parameters, step.split([parameter.numel() for parameter in parameters]), strict=True)
        return self.replace_parameters(tuple(old + piece.view_as(old) for old, piece in pairs))

    def differentiate_parameters(self, row: Tensor) -> Tensor:
        """Return the derivatives of the outputs for `row`, of shape (parameters, outputs)."""
        step = row.new_zeros(sum(parameter.numel() for parameter in self.get_parameters()))
        jacobian: Tensor = torch.func.jacfwd(lambda step: self.add_step(step).apply(row)[0])(step)
        return jacobian.T


class TrainableImageStage(TrainableStage):
    """Maps flat single-channel images to images of the same shape, and is learned from near the identity."""

    @classmethod
    @abstractmethod
    def initialize(cls, grid: OutputGrid, inputs: Tensor, targets: Tensor) -> Self:
        """Return a first estimate from this stage's `inputs` and the whole chain's `targets`."""

    def list_variants(self, inputs: Tensor) -> list[Self]:
        """Return the discrete alternatives to this stage, itself first. The fit keeps the best."""
        return [self]

    def increase_capacity(self, inputs: Tensor) -> Self:
        """Return a stage with more parameters that computes nearly the same outputs for `inputs`."""
        return self
