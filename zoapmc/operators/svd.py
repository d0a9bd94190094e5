"""The singular value decomposition of a whitened matrix, where it is affordable.

A sparse matrix splits into connected components of basis vectors and outputs, and each is decomposed
separately. So a matrix that is diagonal in its basis costs almost nothing at any size.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from zoapmc.numerics.basis import Basis, IdentityBasis
from zoapmc.numerics.linalg import Matrix
from zoapmc.operators.elementary import BasisTransform, RowProjection
from zoapmc.operators.linear_operator import LinearOperator, Svd

MAX_SPARSE_DENSITY = 0.1
"""The fraction of non-zero entries below which a matrix is stored as sparse."""
MAX_RANK = 6000
MAX_ENTRY_COUNT = 1 << 27
SMALL_ENTRY_COUNT = 1 << 20
"""Between this and MAX_ENTRY_COUNT, `max_bytes` decides: an entry takes 24 bytes, up to twice that cap."""
MAX_DIRECT_RANK = 512
"""Up to this rank the SVD is direct. Above it, the Gram matrix is several times faster."""
MIN_SINGULAR_VALUE = 1e-4
"""A smaller one carries no information about a latent of order one."""

_Factors = tuple[Matrix, Tensor, Matrix]
"""The left singular vectors, the singular values and the right singular vectors."""


def compute_matrix_svd(
    basis: Basis,
    indices: Tensor,
    matrices: list[Matrix],
    whitener: Tensor,
    max_bytes: float = math.inf,
    max_rank: float = math.inf,
) -> Svd | None:
    """Decompose the whitened responses to the vectors of `basis` at `indices`, the rows of `matrices`.

    Dense matrices precede the one sparse matrix. Return None if `max_bytes` or `max_rank` would be exceeded.
    """
    first, max_entry_count = matrices[0].values, min(MAX_ENTRY_COUNT, max(max_bytes / 12, SMALL_ENTRY_COUNT))
    is_affordable = partial(_is_affordable, max_entry_count, min(max_rank, MAX_RANK))
    factors = None
    if first.is_sparse and whitener.ndim == 1:
        entries = first.values() * whitener[first.indices()[1]]
        factors = _decompose_sparse(first.indices(), entries, first.shape, is_affordable)
    elif is_affordable(1, len(indices), len(whitener)):
        factors = _decompose_dense(matrices, whitener)
    if factors is None:
        return None
    left, values, right = factors
    return Svd(RowProjection(left), values, RowProjection(right) @ BasisTransform(basis).select(indices))


def compute_explicit_svd(operator: LinearOperator, input_size: int, whitener: Tensor) -> Svd | None:
    """Form the matrix of `operator` and decompose it. Return None if it exceeds SMALL_ENTRY_COUNT."""
    if input_size * whitener.shape[-1] > SMALL_ENTRY_COUNT:
        return None
    basis, indices = IdentityBasis((input_size,)), torch.arange(input_size, device=whitener.device)
    rows = torch.cat([operator.apply(basis.get_vectors(chunk)) for chunk in indices.split(256)])
    return compute_matrix_svd(basis, indices, [Matrix(rows)], whitener)


def _is_affordable(
    max_entry_count: float, max_rank: float, batch_size: int, row_count: int, column_count: int
) -> bool:
    return (
        batch_size * min(row_count, column_count) ** 3 <= max_rank**3
        and batch_size * row_count * column_count <= max_entry_count
    )


def _to_compact_matrix(dense: Tensor) -> Matrix:
    return Matrix(dense.float() if dense.numel() > 1 << 22 else dense)


def _compute_batched_svd(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return (P, s, Q) with A = Pᵀ·diag(s)·Q. Singular values that are negligible or inaccurate are zero."""
    if matrices.shape[1] > matrices.shape[2]:
        return _compute_batched_svd(matrices.mT)[::-1]
    if matrices.shape[1] <= MAX_DIRECT_RANK:
        second, values, first = torch.linalg.svd(matrices.mT, full_matrices=False)
        return first, values * (values > (1e-12 * values[:, :1]).clamp(min=MIN_SINGULAR_VALUE)), second.mT
    squares, vectors = torch.linalg.eigh(matrices @ matrices.mT)
    values = squares.clamp(min=0).sqrt()
    values *= values > (3e-7 * values[:, -1:]).clamp(min=MIN_SINGULAR_VALUE)
    return vectors.mT, values, (vectors / values.clamp(min=MIN_SINGULAR_VALUE)[:, None]).mT @ matrices


def _decompose_dense(matrices: list[Matrix], whitener: Tensor) -> _Factors:
    blocks = (matrix.values.to_dense().double() for matrix in matrices)
    right, values, left = _compute_batched_svd(
        torch.cat([block * whitener if whitener.ndim == 1 else block @ whitener.T for block in blocks])[None]
    )
    is_kept = values[0] > 0
    return _to_compact_matrix(left[0, is_kept]), values[0, is_kept], _to_compact_matrix(right[0, is_kept])


def _decompose_sparse(
    index: Tensor, entries: Tensor, shape: torch.Size, is_affordable: Callable[[int, int, int], bool]
) -> _Factors | None:
    lefts, singular_values, rights = [], [], []
    for rows, columns, block_index, entry_indices in _group_components(index, shape[0], shape[1]):
        if not is_affordable(len(rows), rows.shape[1], columns.shape[1]):
            return None
        blocks = entries.new_zeros(*rows.shape, columns.shape[1], dtype=torch.float64)
        blocks[tuple(block_index)] = entries[entry_indices].double()
        right, values, left = _compute_batched_svd(blocks)
        component, order = (values > 0).nonzero().T
        lefts.append((left[component, order], columns[component]))
        singular_values.append(values[component, order])
        rights.append((right[component, order], rows[component]))
    if not singular_values:
        return None
    return _stack_rows(lefts, shape[1]), torch.cat(singular_values), _stack_rows(rights, shape[0])


def _group_components(entry_index: Tensor, row_count: int, column_count: int) -> Iterator[list[Tensor]]:
    """For each shape of connected component, yield the components' rows and columns, the index of each of
    their entries in a batch of blocks, and those entries' indices in `entry_index`."""
    index = entry_index.cpu().numpy()
    nodes = np.stack([index[0], index[1] + row_count])
    graph = coo_array((np.ones(index.shape[1], bool), tuple(nodes)), shape=(row_count + column_count,) * 2)
    component_count, labels = connected_components(graph, directed=False)
    axis_labels = (labels[:row_count], labels[row_count:])
    shapes = np.stack([np.bincount(axis, minlength=component_count) for axis in axis_labels], 1)
    starts = shapes.cumsum(0) - shapes
    orders = [axis.argsort(kind="stable") for axis in axis_labels]
    offsets = [(orders[i].argsort() - starts[axis_labels[i], i])[index[i]] for i in (0, 1)]
    entry_labels = labels[index[0]]
    for shape in np.unique(shapes[shapes.all(1)], axis=0):
        is_member = (shapes == shape).all(1)
        members = [orders[i][starts[is_member, i, None] + np.arange(shape[i])] for i in (0, 1)]
        selected = np.flatnonzero(is_member[entry_labels])
        batch_index = is_member.cumsum()[entry_labels[selected]] - 1
        block_index = np.stack([batch_index, offsets[0][selected], offsets[1][selected]])
        yield [torch.as_tensor(a, device=entry_index.device) for a in (*members, block_index, selected)]


def _stack_rows(batches: list[tuple[Tensor, Tensor]], column_count: int) -> Matrix:
    """Return one matrix from batches of rows, each given as its values and their column indices."""
    row_count = sum(len(columns) for _, columns in batches)
    if sum(columns.numel() for _, columns in batches) >= MAX_SPARSE_DENSITY * row_count * column_count:
        return _to_compact_matrix(
            torch.cat([v.new_zeros(len(v), column_count).scatter_(1, columns, v) for v, columns in batches])
        )
    lengths = torch.cat([columns.new_full((len(columns),), columns.shape[1]) for _, columns in batches])
    values, columns = (torch.cat([batch[i].flatten() for batch in batches]) for i in (0, 1))
    index = torch.stack([torch.repeat_interleave(lengths), columns])
    return Matrix.from_sparse(index, values, (row_count, column_count))
