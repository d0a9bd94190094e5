"""The base of stages that transform each entry by itself, and the simplest such stages."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Stage
from zoapmc.operators.linear_operator import LinearOperator

FUNCTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda t: t,
    torch.exp,
    lambda t: (2 * t).exp(),
    torch.cos,
    torch.sin,
)
"""Checkpoints store indices into this table, so append to it only."""


@dataclass(frozen=True)
class DiagonalJacobian(LinearOperator):
    derivatives: Tensor

    def apply(self, inputs: Tensor) -> Tensor:
        return inputs * self.derivatives.to(inputs.dtype)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return self.apply(outputs)


class PointwiseStage(Stage):
    def linearize(self, inputs: Tensor) -> tuple[Tensor, DiagonalJacobian]:
        with torch.enable_grad():
            inputs = inputs.detach().requires_grad_()
            outputs = self.apply(inputs)
            return outputs.detach(), DiagonalJacobian(torch.autograd.grad(outputs.sum(), inputs)[0])


class InvertibleStage(PointwiseStage):
    @abstractmethod
    def invert(self, outputs: Tensor) -> Tensor: ...


@stored
class ClipStage(PointwiseStage):
    lower: float
    upper: float

    name = "clip"

    def apply(self, inputs: Tensor) -> Tensor:
        return inputs.clamp(self.lower, self.upper)


@stored
class ScaleStage(PointwiseStage):
    """x ↦ offset + gain·x. Both are scalars, or have one entry for each output."""

    gain: Tensor
    offset: Tensor

    name = "scale"

    def apply(self, inputs: Tensor) -> Tensor:
        return self.offset.to(inputs.dtype) + self.gain.to(inputs.dtype) * inputs


@stored
class ElementaryFunctionStage(PointwiseStage):
    """Applies `FUNCTIONS[function_indices[i]]` to entry i."""

    function_indices: Tensor

    name = "elementary function"

    def apply(self, inputs: Tensor) -> Tensor:
        outputs = torch.zeros_like(inputs)
        for index, function in enumerate(FUNCTIONS):
            is_selected = self.function_indices == index
            # The inner selection keeps an overflow in another entry out of the gradient.
            outputs = function(inputs.where(is_selected, 0)).where(is_selected, outputs)
        return outputs
