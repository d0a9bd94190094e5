"""Jacobians by automatic differentiation."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.errors import RunError
from zoapmc.operators.linear_operator import LinearOperator


class RowwiseJacobian(LinearOperator):
    """The Jacobian of `function` at each row of `points`. Products take one row for each point."""

    def __init__(self, function: Callable[[Tensor], Tensor], points: Tensor) -> None:
        with torch.enable_grad():
            self.input = points.detach().requires_grad_()
            self.output = function(self.input)
            self.cotangent = torch.zeros_like(self.output).requires_grad_()
            self.gradient = torch.autograd.grad(self.output, self.input, self.cotangent, create_graph=True)[0]

    def apply(self, inputs: Tensor) -> Tensor:
        """A forward product is the derivative of the backward pass."""
        (outputs,) = torch.autograd.grad(self.gradient, self.cotangent, inputs, retain_graph=True)
        return outputs.to(inputs.dtype)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        (inputs,) = torch.autograd.grad(
            self.output, self.input, outputs.to(self.output.dtype), retain_graph=True
        )
        return inputs.to(outputs.dtype)


class TracedJacobian(LinearOperator):
    """The Jacobian of a traced `output` of (1, m) with respect to its leaf tensor `input` of (1, d)."""

    def __init__(self, input: Tensor, output: Tensor) -> None:
        self.input, self.output = input, output

    @cached_property
    def _backward_pass(self) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            cotangent = torch.zeros_like(self.output).requires_grad_()
            return torch.autograd.grad(self.output, self.input, cotangent, create_graph=True)[0], cotangent

    def apply(self, inputs: Tensor) -> Tensor:
        """A forward product is the derivative of the backward pass."""
        return _compute_vjps(*self._backward_pass, inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return _compute_vjps(self.output, self.input, outputs)


def _compute_vjps(output: Tensor, leaf: Tensor, cotangents: Tensor) -> Tensor:
    """Return the vector-Jacobian product for each row of `cotangents`."""

    def compute_vjp(cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(output, leaf, cotangent[None], retain_graph=True)[0][0]

    try:
        with torch.enable_grad():
            return torch.vmap(compute_vjp, chunk_size=32)(cotangents.to(output.dtype)).to(cotangents.dtype)
    except RuntimeError as error:
        raise RunError(
            f"estimator: exact cannot differentiate this simulator twice, in batches: {error}"
        ) from error
