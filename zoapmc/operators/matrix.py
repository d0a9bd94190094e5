"""Operators that store their matrix, dense or sparse."""

import math
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.formats.state import stored, transient_field
from zoapmc.numerics.basis import Basis, BlockBasis, HartleyBasis, IdentityBasis
from zoapmc.numerics.linalg import Matrix
from zoapmc.operators.elementary import SelectionOperator
from zoapmc.operators.linear_operator import LinearOperator, Svd
from zoapmc.operators.svd import (
    MAX_SPARSE_DENSITY,
    MIN_SINGULAR_VALUE,
    compute_explicit_svd,
    compute_matrix_svd,
)
from zoapmc.spec import Shape

MAX_DETECTED_SVD_RANK = 3000
"""Above this, products with a detected sparse matrix cost less than its decomposition."""


def build_bases(shapes: tuple[Shape, ...]) -> dict[str, Basis]:
    """Return the standard basis ("cells") and the Hartley basis ("waves") for parts of these `shapes`."""
    hartley_bases = [HartleyBasis(shape) for shape in shapes]
    return {
        "cells": IdentityBasis((sum(map(math.prod, shapes)),)),
        "waves": BlockBasis(hartley_bases) if shapes[1:] else hartley_bases[0],
    }


@stored
class MatrixBlock:
    """The outputs' responses to the basis vectors at `indices`."""

    indices: Tensor
    values: Tensor
    """Of (len(indices), m), or the non-zero entries alone."""
    index: Tensor | None = None
    """The row and the column of each non-zero entry, of (2, entries). None for a dense block."""

    @classmethod
    def from_responses(
        cls, indices: Tensor, responses: Tensor, inverse_noise_std: Tensor, dtype: torch.dtype
    ) -> "MatrixBlock":
        """Return a sparse block if few whitened `responses` exceed rounding error, and else a dense one."""
        magnitude = (responses * inverse_noise_std).abs()
        is_kept = magnitude > 1e-6 * magnitude.amax(1, keepdim=True)
        if int(is_kept.sum()) > MAX_SPARSE_DENSITY * is_kept.numel():
            return cls(indices, responses.to(dtype))
        return cls(indices, responses[is_kept], is_kept.nonzero().T)

    @property
    def byte_count(self) -> int:
        return self.values.nbytes + (0 if self.index is None else self.index.nbytes)

    def to_matrix(self, output_size: int) -> Matrix:
        if self.index is None:
            return Matrix(self.values)
        return Matrix.from_sparse(self.index, self.values, (len(self.indices), output_size))


@stored
class ProbedOperator(LinearOperator):
    """Known along some vectors of a basis, and zero along the others."""

    blocks: tuple[MatrixBlock, ...]
    output_size: int
    basis_name: str
    """One of "prior", "cells" and "waves"."""
    shapes: tuple[Shape, ...]
    """The shapes of the input's parts."""
    prior_basis: Basis | None = transient_field()
    nonzeros_per_output: float | None = None
    """Set by a detector: the approximate number of basis vectors on which an output depends."""

    @property
    def name(self) -> str:  # type: ignore[override]
        if self.basis_name == "prior" or not self.is_sparse:
            return "linear"
        return "fourier" if self.basis_name == "waves" else "sparse"

    @property
    def structure(self) -> str:  # type: ignore[override]
        return "none" if self.name == "linear" and self.nonzeros_per_output is None else self.basis_name

    @property
    def is_sparse(self) -> bool:
        return any(block.index is not None for block in self.blocks)

    @property
    def rank(self) -> int:
        """The number of basis vectors along which the operator is known."""
        return sum(len(block.indices) for block in self.blocks)

    @cached_property
    def basis(self) -> Basis:
        if self.basis_name != "prior":
            return build_bases(self.shapes)[self.basis_name]
        assert self.prior_basis, "prior_basis is unset: call restore_transients after load_state"
        return self.prior_basis

    @cached_property
    def _matrices(self) -> list[tuple[Tensor, Matrix]]:
        """The basis indices and matrix of each dense block, then of all sparse blocks together."""
        blocks = [block for block in self.blocks if block.index is None]
        if self.is_sparse:
            blocks.append(_merge_sparse_blocks(self.blocks))
        return [(block.indices, block.to_matrix(self.output_size)) for block in blocks]

    def apply(self, inputs: Tensor) -> Tensor:
        coefficients = self.basis.analyze(inputs)
        outputs = inputs.new_zeros(len(inputs), self.output_size)
        for indices, matrix in self._matrices:
            outputs += matrix.multiply(coefficients[:, indices])
        return outputs

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        coefficients = outputs.new_zeros(len(outputs), self.basis.size)
        for indices, matrix in self._matrices:
            coefficients[:, indices] = matrix.multiply_transposed(outputs)
        return self.basis.synthesize(coefficients)

    def project_to_known_subspace(self, inputs: Tensor) -> Tensor:
        mask = torch.zeros_like(inputs)
        for block in self.blocks:
            mask[:, block.indices] = 1
        return self.basis.synthesize(mask * self.basis.analyze(inputs))

    def compute_svd(self, whitener: Tensor, max_bytes: float = math.inf) -> Svd | None:
        if not self.blocks:
            return None
        indices, matrices = zip(*self._matrices, strict=True)
        max_rank = math.inf if self.nonzeros_per_output is None else MAX_DETECTED_SVD_RANK
        return compute_matrix_svd(self.basis, torch.cat(indices), [*matrices], whitener, max_bytes, max_rank)


def _merge_sparse_blocks(blocks: tuple[MatrixBlock, ...]) -> MatrixBlock:
    pieces, first_row = [], 0
    for block in blocks:
        if block.index is not None:
            pieces.append(
                (block.indices, block.values, block.index + block.index.new_tensor([[first_row], [0]]))
            )
            first_row += len(block.indices)
    indices, values, index = zip(*pieces, strict=True)
    return MatrixBlock(torch.cat(indices), torch.cat(values), torch.cat(index, 1))


@stored
class DenseOperator(LinearOperator):
    matrix: Tensor
    """Of (d, m)."""

    def apply(self, inputs: Tensor) -> Tensor:
        return Matrix(self.matrix).multiply(inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return Matrix(self.matrix).multiply_transposed(outputs)

    def compute_svd(self, whitener: Tensor, max_bytes: float = math.inf) -> Svd | None:
        basis = IdentityBasis((len(self.matrix),))
        indices = torch.arange(basis.size, device=self.matrix.device)
        return compute_matrix_svd(basis, indices, [Matrix(self.matrix)], whitener, max_bytes)


@stored
class IdentityOperator(LinearOperator):
    def apply(self, inputs: Tensor) -> Tensor:
        return inputs

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return outputs

    def compute_svd(self, whitener: Tensor, max_bytes: float = math.inf) -> Svd | None:
        if whitener.ndim > 1:
            return compute_explicit_svd(self, whitener.shape[1], whitener)
        vectors = SelectionOperator((whitener > MIN_SINGULAR_VALUE).nonzero()[:, 0], len(whitener))
        return Svd(vectors, whitener[vectors.indices], vectors)
