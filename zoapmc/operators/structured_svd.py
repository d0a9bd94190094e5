"""Singular value decompositions that follow from an operator's structure, without forming its matrix."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from zoapmc.numerics.basis import Basis
from zoapmc.operators.elementary import BasisTransform, KroneckerOperator, SelectionOperator
from zoapmc.operators.linear_operator import LinearOperator, Svd
from zoapmc.operators.svd import MIN_SINGULAR_VALUE

DYNAMIC_RANGE = 1e-6
"""The smallest ratio of singular values that are computed from their squares."""


def compute_outer_product(vectors: list[Tensor]) -> Tensor:
    return reduce(lambda product, vector: product[..., None] * vector, vectors)


def factor_rank_one(array: Tensor) -> list[Tensor]:
    """Return a vector for each axis, whose outer product equals `array` if that has rank one."""
    peak = torch.unravel_index(array.abs().argmax(), array.shape)
    vectors = []
    for axis, length in enumerate(array.shape):
        rows = array.movedim(axis, 0).reshape(length, -1)
        vector = rows @ rows[peak[axis]]
        vectors.append(vector / vector.norm().clamp(min=1e-300))
    return [vectors[0] * (compute_outer_product(vectors) * array).sum(), *vectors[1:]]


def compute_kronecker_svd(
    matrices: list[Tensor], column_indices: Tensor, row_indices: Tensor, whitener: Tensor
) -> Svd | None:
    """Decompose a submatrix of a Kronecker product. Return None unless the row weights have rank one."""
    shape = [len(matrix) for matrix in matrices]
    weights = whitener.new_zeros(math.prod(shape)).index_copy(0, row_indices, whitener).view(shape)
    scales = factor_rank_one(weights)
    if float((compute_outer_product(scales) - weights).abs().max()) > 1e-9 * float(weights.max()):
        return None
    factors = [
        torch.linalg.svd(scale[:, None] * matrix, full_matrices=False)
        for scale, matrix in zip(scales, matrices, strict=True)
    ]
    values = compute_outer_product([factor.S for factor in factors]).flatten()
    kept = (values > max(MIN_SINGULAR_VALUE, 1e-12 * float(values.max()))).nonzero()[:, 0]

    def build_vectors(vectors: list[Tensor], indices: Tensor) -> LinearOperator:
        product = KroneckerOperator(vectors)
        scatter = SelectionOperator(indices, product.input_size).transpose()
        return SelectionOperator(kept, len(values)) @ product @ scatter

    left = build_vectors([factor.U.T for factor in factors], row_indices)
    return Svd(left, values[kept], build_vectors([factor.Vh for factor in factors], column_indices))


def compute_output_basis_svd(
    operator: LinearOperator, basis: Basis, output_indices: Tensor, whitener: Tensor
) -> Svd | None:
    """Decompose `operator` if two products show that `basis` holds its left singular vectors.

    `output_indices` gives each output's index in the grid of `basis`.
    """
    indices = torch.arange(basis.size, device=output_indices.device)
    transform = BasisTransform(basis) @ SelectionOperator(output_indices, basis.size).transpose()
    trials = torch.stack([torch.ones_like(whitener), indices.double().square().sin()]).double()
    back_projected = operator.apply_adjoint(transform.apply_adjoint(trials) * whitener)
    squares, second = transform.apply(operator.apply(back_projected) * whitener)
    if float((squares * trials[1] - second).abs().max()) > DYNAMIC_RANGE**2 * float(squares.max()):
        return None
    values = squares.clamp(min=0).sqrt()
    kept = (values > max(MIN_SINGULAR_VALUE, DYNAMIC_RANGE * float(values.max()))).nonzero()[:, 0]
    left = SelectionOperator(kept, basis.size) @ transform
    return Svd(left, values[kept], _RightVectors(operator, whitener, left, values[kept]))


@dataclass(frozen=True, eq=False)
class _RightVectors(LinearOperator):
    """V = diag(1/values)·U·whitener·A. The division by small values needs double precision."""

    operator: LinearOperator
    whitener: Tensor
    left: LinearOperator
    values: Tensor

    def apply(self, inputs: Tensor) -> Tensor:
        whitened = self.operator.apply(inputs.double()) * self.whitener
        return (self.left.apply(whitened) / self.values).to(inputs.dtype)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        weights = self.left.apply_adjoint(outputs.double() / self.values) * self.whitener
        return self.operator.apply_adjoint(weights).to(outputs.dtype)
