"""The interface of a linear operator, its composition, and its singular value decomposition."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoapmc.formats.state import stored


class LinearOperator(ABC):
    """A linear map from rows of (n, d) to rows of (n, m). Products keep the dtype of their argument."""

    name: str = "linear"
    """The operator's family, for the name of a chain."""
    structure: str = "none"
    """The value of the result key `diagnostics.sparse_in`."""

    @abstractmethod
    def apply(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_adjoint(self, outputs: Tensor) -> Tensor: ...

    def __call__(self, inputs: Tensor) -> Tensor:
        """Call `apply` under autograd. It saves no tensor, and is differentiated by `apply_adjoint`."""
        return _Product.apply(inputs, self.apply, self.apply_adjoint)  # type: ignore[no-any-return,no-untyped-call]

    def __matmul__(self, inner: "LinearOperator") -> "LinearOperator":
        return ComposedOperator(self, inner)

    def transpose(self) -> "LinearOperator":
        return TransposedOperator(self)

    def project_to_known_subspace(self, inputs: Tensor) -> Tensor:
        """Return the component of each row along which the operator has been measured."""
        return inputs

    def compute_svd(self, whitener: Tensor, max_bytes: float = math.inf) -> "Svd | None":
        """Decompose whitener·A, for a diagonal (m,) or full (m′, m) whitener. None if it is too expensive."""
        return None


@stored
class ComposedOperator(LinearOperator):
    outer: LinearOperator
    inner: LinearOperator

    def apply(self, inputs: Tensor) -> Tensor:
        return self.outer.apply(self.inner.apply(inputs))

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return self.inner.apply_adjoint(self.outer.apply_adjoint(outputs))


@stored
class TransposedOperator(LinearOperator):
    operator: LinearOperator

    def apply(self, inputs: Tensor) -> Tensor:
        return self.operator.apply_adjoint(inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return self.operator.apply(outputs)


@dataclass(frozen=True)
class Svd:
    """A = Uᵀ·diag(values)·V, where `left` is U and `right` is V. Both have orthonormal rows."""

    left: LinearOperator
    values: Tensor
    right: LinearOperator

    def to_coordinates(self, x: Tensor) -> Tensor:
        return self.right.apply(x)

    def from_coordinates(self, coordinates: Tensor) -> Tensor:
        return self.right.apply_adjoint(coordinates)

    def solve_coordinates(self, residual: Tensor) -> Tensor:
        """Return the change of coordinates that explains a whitened residual."""
        return self.left.apply(residual) / self.values.to(residual.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, product: Any, adjoint: Any) -> Any:
        context.swapped = adjoint, product
        return product(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(gradient, *context.swapped), None, None  # type: ignore[no-untyped-call]
