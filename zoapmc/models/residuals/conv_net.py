"""A convolutional network as the residual of a simulator that is local and translation invariant."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.residuals.conv_net_layers import ConvNet
from zoapmc.models.stage import Residual
from zoapmc.models.training_data import TrainingData
from zoapmc.operators.linear_operator import LinearOperator

REFIT_STEP_COUNT = 3000


@stored
class ConvNetResidual(Residual):
    grid: OutputGrid
    output_offset: Tensor
    output_scale: Tensor
    """An output is output_offset + output_scale·network. A constant output has a scale of 0."""
    network: ConvNet

    name = "local network"

    def get_roughness_scale(self) -> Tensor:
        return self.output_scale

    @classmethod
    def initialize(cls, grid: OutputGrid, targets: Tensor, rng: torch.Generator) -> Self:
        """Return an untrained network, with the mean and standard deviation of each channel of `targets`."""
        offset, scale = targets[0].clone(), torch.zeros_like(targets[0])
        is_variable, channels = (targets != offset).any(0), grid.positions[2]
        for channel in channels[is_variable].unique():
            is_member = is_variable & (channels == channel)
            offset[is_member], scale[is_member] = targets[:, is_member].mean(), targets[:, is_member].std()
        network = ConvNet.initialize_layers(
            grid.shape[0] + 1, grid.channel_count, grid.radius, scale.float(), rng
        )
        return cls(grid, offset, scale, network)

    @classmethod
    def fit(
        cls, data: TrainingData, chain_outputs: Tensor, previous: Self | None, rng: torch.Generator
    ) -> Self | None:
        """Return `previous` retrained on the residual of `chain_outputs`, or None without `previous`.

        Only a detector can find the output grid, so there is no fit without `previous`.
        """
        data = replace(data, targets=data.targets - chain_outputs)
        return previous.train(data, REFIT_STEP_COUNT, rng) if previous else None

    def train(self, data: TrainingData, step_count: int, rng: torch.Generator) -> Self:
        targets = ((data.targets - self.output_offset) / self.output_scale).nan_to_num(0, 0, 0)
        network = self.network.train_layers(
            self.grid.pad_inputs(data.inputs, self.network.margin),
            self.grid.scatter_to_images(targets),
            self.grid.scatter_to_images((self.output_scale * data.weights)[None]),
            step_count,
            rng,
        )
        return replace(self, network=network)

    def apply(self, inputs: Tensor) -> Tensor:
        images = self.network(self.grid.pad_inputs(inputs, self.network.margin))
        return self._gather_outputs(images, inputs.dtype) + self.output_offset.to(inputs.dtype)

    def linearize(self, inputs: Tensor) -> tuple[Tensor, LinearOperator]:
        """Autograd's second pass through a convolution costs several times the network's own product."""
        margin = self.network.margin
        images, apply_jacobian = self.network.linearize(self.grid.pad_inputs(inputs, margin))

        def multiply(steps: Tensor) -> Tensor:
            return self._gather_outputs(apply_jacobian(self.grid.pad_inputs(steps, margin, 0.0)), steps.dtype)

        outputs = self._gather_outputs(images, inputs.dtype) + self.output_offset.to(inputs.dtype)
        return outputs, _FunctionOperator(multiply, inputs)

    def _gather_outputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return self.output_scale.to(dtype) * images.flatten(1).index_select(1, self.grid.flat_indices)


class _FunctionOperator(LinearOperator):
    """A linear `function` of rows shaped as `like`, with its adjoint from autograd."""

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor) -> None:
        with torch.enable_grad():
            self.function, self.input = function, torch.zeros_like(like).requires_grad_()
            self.output = function(self.input)

    def apply(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return torch.autograd.grad(self.output, self.input, outputs, retain_graph=True)[0].to(outputs.dtype)
