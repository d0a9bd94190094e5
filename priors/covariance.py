"""A Gaussian prior with the user's own covariance: `gaussian` from a matrix, `ensemble` from realisations."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Discriminator, Tag
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.numerics.basis import Basis, BlockBasis, IdentityBasis, MatrixBasis, Spectrum
from zoapmc.prior import Prior, PriorSpec
from zoapmc.spec import Shape, squeeze_shape

from .bases import CompletedBasis, PermutedBasis
from .gaussian_field import DenseField
from .values import MIN_VARIANCE, Values, read_rows, resolve_values, to_real_tensor

MAX_BLOCK_SIZE = 12_000
"""The maximum number of mutually correlated elements, which are eigendecomposed as one block."""
CORRELATION_TOLERANCE = 1e-4
"""The asymmetry and negative eigenvalue allowed in a correlation matrix saved with few digits."""
BOUND_TOLERANCE = 0.01
"""The bound violation, in standard deviations, allowed in a member saved with few digits."""
MAX_PARENT_STD = 4.0
MOMENT_MATCHING_ITERATIONS = 60

Matrix = Annotated[
    Annotated[list[Any], Tag("<list>")] | Annotated[ArrayFile, Tag("<file>")],
    Discriminator(lambda data: "<list>" if isinstance(data, list) else "<file>"),
]


class GaussianSpec(PriorSpec):
    mean: Values = 0.0
    covariance: Matrix

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        size, source = math.prod(shape), self.covariance
        mean = resolve_values(self.mean, "mean", shape, device)
        matrix = to_real_tensor(
            read_rows(source, (size, size)) if isinstance(source, ArrayFile) else source,
            "The prior's covariance",
            device,
        )
        if squeeze_shape(matrix.shape) not in (squeeze_shape((size, size)), squeeze_shape(shape + shape)):
            raise JobError(
                f"The prior's covariance has shape {list(matrix.shape)}, "
                f"but the unknown's {size:,} cells need {[size, size]}"
            )
        matrix = matrix.reshape(size, size)
        if matrix.diagonal().min() < 0:
            raise JobError(
                f"The prior's covariance gives cell {matrix.diagonal().argmin()} a negative variance"
            )
        scale = _compute_scale(matrix.diagonal().sqrt())
        return DenseField(
            mean, scale.reshape(shape), _compute_eigenbasis(matrix.div_(scale).div_(scale[:, None]))
        )


class EnsembleSpec(PriorSpec):
    file: ArrayFile

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        size, name = math.prod(shape), str(self.file.file)
        members = to_real_tensor(read_rows(self.file), name, device)
        if (
            squeeze_shape(members.shape[1:]) not in (squeeze_shape(shape), squeeze_shape((size,)))
            or members.numel() < 2 * size
        ):
            raise JobError(
                f"{name} has shape {list(members.shape)}, but an ensemble needs "
                f"{['count', *shape]}: two or more realisations along its first axis".replace(
                    "'count'", "count"
                )
            )
        # Subtracting the first member makes a constant element exactly zero.
        first = members.reshape(-1, size)[0]
        members = members.reshape(-1, size) - first
        mean, scale = members.mean(0), _compute_scale(members.std(0))
        members = (members - mean) / scale
        _, singular_values, rows = torch.linalg.svd(
            members / math.sqrt(len(members) - 1), full_matrices=False
        )
        variance = torch.cat([singular_values**2, singular_values.new_zeros(size - len(rows))])
        basis = MatrixBasis(rows) if len(rows) == size else CompletedBasis(rows)
        spectrum = Spectrum(basis, variance.clamp(min=MIN_VARIANCE))
        return EnsemblePrior((first + mean).reshape(shape), scale.reshape(shape), spectrum, members)


class EnsemblePrior(DenseField):
    """An ensemble prior. Bounds truncate each marginal, and a Gaussian copula keeps the members'
    correlations.

    Under joint truncation, a few hundred directions would have to satisfy the bounds of thousands of
    elements, which would remove most of their variance.
    """

    def __init__(self, offset: Tensor, scale: Tensor, spectrum: Spectrum, members: Tensor) -> None:
        super().__init__(offset, scale, spectrum)
        self.members: Tensor = members

    def get_untruncated_prior(self, lower: Tensor, upper: Tensor) -> "EnsemblePrior":
        """Return the prior to truncate to [`lower`, `upper`].

        Where all members satisfy an element's bounds they are already truncated, so the truncated result
        reproduces their mean and standard deviation.
        """
        minimum, maximum = self.members.aminmax(dim=0)
        is_within_bounds = (minimum > lower - BOUND_TOLERANCE) & (maximum < upper + BOUND_TOLERANCE)
        mean, std = _match_truncated_moments(
            lower.where(is_within_bounds, -math.inf), upper.where(is_within_bounds, math.inf)
        )
        is_constant = minimum == maximum
        mean, std = mean.masked_fill(is_constant, 0), std.masked_fill(is_constant, MIN_VARIANCE**0.5)
        offset, scale = self.decode(mean.reshape(self.shape)), self.scale * std.reshape(self.shape)
        return EnsemblePrior(offset, scale, self.get_spectrum(), self.members)


def _match_truncated_moments(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and std of normals that have mean 0 and std 1 after truncation to [`lower`, `upper`].

    Where none exists, return the closest with a std of at most `MAX_PARENT_STD`.
    """
    mean, std = torch.zeros_like(lower), torch.ones_like(lower)
    for _ in range(MOMENT_MATCHING_ITERATIONS):
        limits = ((torch.stack([lower, upper]) - mean) / std).clamp(-30, 30)
        mass = torch.special.ndtr(limits).diff(dim=0)[0]
        density = (-limits.square() / 2).exp() / (math.sqrt(2 * math.pi) * mass)
        first, second = density[0] - density[1], 1 - (limits * density).diff(dim=0)[0]
        mean, std = -std * first, (second - first.square()).rsqrt().clamp(max=MAX_PARENT_STD)
        mean = mean.clamp(lower - MAX_PARENT_STD * std, upper + MAX_PARENT_STD * std)
    return mean, std


def _compute_scale(std: Tensor) -> Tensor:
    """Return `std` with zeros replaced by its smallest positive value; a constant element's scale is
    arbitrary.
    """
    if not std.any():
        raise JobError("The prior has no variance in any cell")
    return torch.where(std > 0, std, std[std > 0].min())


def _compute_eigenbasis(correlation: Tensor) -> Spectrum:
    """Eigendecompose `correlation`, one independent block (such as a layer) at a time."""
    asymmetry = (correlation - correlation.T).abs_()
    if asymmetry.max() > CORRELATION_TOLERANCE:
        row, column = divmod(int(asymmetry.argmax()), len(asymmetry))
        raise JobError(
            f"The prior's covariance is not symmetric: see row {row}, column {column}, counted from 0"
        )
    del asymmetry
    groups = _find_connected_components((correlation != 0).cpu().numpy())
    if (largest_size := max(map(len, groups))) > MAX_BLOCK_SIZE:
        raise JobError(
            f"The prior's covariance links {largest_size:,} cells, and the limit is {MAX_BLOCK_SIZE:,}. "
            "Use a gaussian-field with 'coordinates', or an ensemble"
        )
    singletons = correlation.new_tensor([group[0] for group in groups if len(group) == 1], dtype=torch.long)
    order, variances = [singletons], [correlation.diagonal()[singletons]]
    bases: list[Basis] = [IdentityBasis((len(singletons),))]
    for group in (torch.from_numpy(group).to(singletons) for group in groups if len(group) > 1):
        variance, vectors = torch.linalg.eigh(correlation[group[:, None], group])
        if variance[0] < -CORRELATION_TOLERANCE * variance[-1]:
            raise JobError(
                "The prior's covariance is not positive semidefinite: "
                f"its correlations have an eigenvalue of {variance[0]:.3g}"
            )
        order.append(group)
        variances.append(variance.flip(0))
        bases.append(MatrixBasis(vectors.T.flip(0)))
    basis = (
        bases[1]
        if largest_size == len(correlation) > 1
        else PermutedBasis(BlockBasis(bases), torch.cat(order))
    )
    return Spectrum(basis, torch.cat(variances).clamp(min=MIN_VARIANCE))


def _find_connected_components(adjacency: np.ndarray) -> list[np.ndarray]:
    """Return each connected component's indices. SciPy would first copy `adjacency` to sparse form."""
    groups, is_unvisited = [], np.ones(len(adjacency), bool)
    while is_unvisited.any():
        was_unvisited, frontier = is_unvisited.copy(), np.flatnonzero(is_unvisited)[:1]
        while len(frontier):
            is_unvisited[frontier] = False
            frontier = np.flatnonzero(adjacency[frontier].any(0) & is_unvisited)
        groups.append(np.flatnonzero(was_unvisited & ~is_unvisited))
    return groups
