"""Operators from which singular vectors are composed: index selection, a basis transform, and matrices."""

import math
from dataclasses import dataclass

from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.basis import Basis
from zoapmc.numerics.linalg import Matrix
from zoapmc.operators.gather import GatherOperator
from zoapmc.operators.linear_operator import LinearOperator


@stored
class SelectionOperator(GatherOperator):
    """Its `indices` are distinct, so the adjoint needs no sum."""

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(len(outputs), self.input_size).index_copy(1, self.indices, outputs)


@dataclass(frozen=True, eq=False)
class BasisTransform(LinearOperator):
    """Maps vectors to their coefficients in `basis`."""

    basis: Basis

    def apply(self, inputs: Tensor) -> Tensor:
        return self.basis.analyze(inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return self.basis.synthesize(outputs)

    def select(self, indices: Tensor) -> LinearOperator:
        """Return the operator that computes only the coefficients at `indices`."""
        return SelectionOperator(indices, self.basis.size) @ self


@dataclass(frozen=True, eq=False)
class RowProjection(LinearOperator):
    """Computes inner products with the rows of a dense or sparse `matrix` of (outputs, inputs)."""

    matrix: Matrix

    def apply(self, inputs: Tensor) -> Tensor:
        return self.matrix.multiply_transposed(inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return self.matrix.multiply(outputs)


@stored
class KroneckerOperator(LinearOperator):
    """The Kronecker product of `matrices`, each of (outputs, inputs)."""

    matrices: list[Tensor]

    @property
    def input_size(self) -> int:
        return math.prod(matrix.shape[1] for matrix in self.matrices)

    def apply(self, inputs: Tensor) -> Tensor:
        return _multiply_along_axes(inputs, self.matrices)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return _multiply_along_axes(outputs, [matrix.T for matrix in self.matrices])


def _multiply_along_axes(rows: Tensor, matrices: list[Tensor]) -> Tensor:
    rows = rows.reshape(len(rows), *(matrix.shape[1] for matrix in matrices))
    for matrix in matrices:
        rows = rows.movedim(1, -1) @ matrix.T.to(rows.dtype)
    return rows.flatten(1)
