"""A stationary kernel at many scattered points, as a sparse factor of its inverse (Vecchia, 1988).

The points are ordered from coarse to fine, and each is conditioned on its nearest predecessors. The
approximation is itself a Gaussian distribution, so products and samples are exactly consistent.
"""

from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree
from torch import Tensor

from zoapmc.numerics.basis import BlockBasis, IdentityBasis, Spectrum
from zoapmc.numerics.devices import compute_chunk_rows

from .bases import ComposedBasis, HaarBasis, PermutedBasis
from .kernels import Kernel, compute_correlation_matrix
from .values import MIN_VARIANCE, compute_principal_components

NEIGHBOR_COUNT = 60
PRECONDITIONER_NEIGHBOR_COUNT = 20
"""Fewer neighbours suffice for the preconditioner."""
NUGGET = 1e-8
"""The white noise variance that keeps the matrix nonsingular when points nearly coincide."""
MAX_CLUSTERS = 1024
VARIANCE_SAMPLE_COUNT = 64
"""The number of samples that estimate the variances of the finer wavelets."""


class ScatteredKernel:
    """The correlation matrix of `points`, which are in correlation lengths. Batches are float64."""

    def __init__(self, kernel: Kernel, points: np.ndarray, device: torch.device) -> None:
        self.kernel, self.points, self.device = kernel, points, device
        self.order = _order_coarse_to_fine(points)
        conditioning_sets = _find_conditioning_sets(points[self.order])
        whitening = _build_whitening_matrix(kernel, points[self.order], conditioning_sets, NUGGET)
        self._preconditioner_sets = conditioning_sets[:, [*range(PRECONDITIONER_NEIGHBOR_COUNT), -1]]
        self._preconditioners: dict[float, sparse.csc_array] = {}
        # The matrix is already triangular: splu only prepares it for solving.
        self.triangular_solver = splu(whitening, "NATURAL", diag_pivot_thresh=0, options={"Equil": False})

    def _correlate_noise(self, white: np.ndarray) -> Tensor:
        """Transform the noise columns `white` to correlated rows, in the original order of the points."""
        rows = np.empty(white.shape[::-1])
        rows[:, self.order] = self.triangular_solver.solve(white).T
        return torch.from_numpy(rows).to(self.device)

    def multiply(self, x: Tensor) -> Tensor:
        columns = x.detach().flatten(1).cpu().numpy()[:, self.order].T
        return self._correlate_noise(self.triangular_solver.solve(columns, "T")).reshape(x.shape)

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        noise = torch.randn(count, len(self.points), generator=rng, dtype=torch.float64, device=rng.device)
        return self._correlate_noise(noise.cpu().numpy().T)

    def precondition(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Approximate (C + σ²)⁻¹x by the same factorisation with noise, cached for each power of 4."""
        rows = x.detach().flatten(1).cpu().numpy()[:, self.order]
        levels = 4.0 ** np.log2(sigma.flatten().cpu().numpy().clip(1e-4, 1e4) ** 0.5).round()
        result = np.empty_like(rows)
        for level in np.unique(levels):
            if level not in self._preconditioners:
                self._preconditioners[level] = _build_whitening_matrix(
                    self.kernel, self.points[self.order], self._preconditioner_sets, level**2
                )
            whitening, selected = self._preconditioners[level], levels == level
            result[np.ix_(selected, self.order)] = (whitening.T @ (whitening @ rows[selected].T)).T
        return torch.from_numpy(result).to(x).reshape(x.shape)

    @cached_property
    def spectrum(self) -> Spectrum:
        """The principal components of compact clusters of points, then wavelets inside the clusters."""
        size = len(self.points)
        haar = HaarBasis(size, MAX_CLUSTERS, self.device)
        wavelets = PermutedBasis(
            haar, torch.from_numpy(_order_by_bisection(self.points, np.arange(size))).to(self.device)
        )
        clusters = torch.arange(haar.coarse_count, device=self.device).split(
            compute_chunk_rows(size, self.device)
        )
        matrix = torch.empty(haar.coarse_count, haar.coarse_count, dtype=torch.float64, device=self.device)
        for chunk in clusters:
            matrix[chunk] = wavelets.analyze(self.multiply(wavelets.get_vectors(chunk)))[
                :, : haar.coarse_count
            ]
        coarse = compute_principal_components(matrix)
        draws = wavelets.analyze(self.draw(VARIANCE_SAMPLE_COUNT, torch.Generator("cpu").manual_seed(0)))
        fine = draws[:, haar.coarse_count :].square().mean(0).clamp(min=MIN_VARIANCE)
        basis = ComposedBasis(wavelets, BlockBasis([coarse.basis, IdentityBasis((len(fine),))]))
        return Spectrum(basis, torch.cat([coarse.variance, fine]))


def _order_coarse_to_fine(points: np.ndarray) -> np.ndarray:
    """Return an order whose every prefix is evenly spread: one point per box of successively finer grids."""
    shuffled = np.random.default_rng(0).permutation(len(points))
    normalized = (points[shuffled] - points.min(0)) / (np.ptp(points, axis=0).max() or 1)
    level = np.full(len(points), np.inf)
    for depth in range(30):
        _, first = np.unique(np.floor(normalized * 2**depth), return_index=True, axis=0)
        level[first] = np.minimum(level[first], depth)
        if len(first) == len(points):
            break
    return shuffled[np.argsort(level, kind="stable")]


def _find_conditioning_sets(points: np.ndarray) -> np.ndarray:
    """Return the indices of each point's nearest predecessors, padded with -1, and last its own index."""
    conditioning_sets, start = np.empty((len(points), NEIGHBOR_COUNT + 1), np.int32), 0
    while start < len(points):
        end = min(len(points), start + min(start // 4 + 1, 1 << 14))
        indices = np.arange(start, end)[:, None]
        _, neighbors = KDTree(points[:end]).query(points[start:end], 2 * NEIGHBOR_COUNT)
        selected = np.argsort(neighbors >= indices, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
        conditioning_sets[start:end] = np.hstack(
            [np.take_along_axis(np.where(neighbors < indices, neighbors, -1), selected, 1), indices]
        )
        start = end
    return conditioning_sets


def _build_whitening_matrix(
    kernel: Kernel, points: np.ndarray, conditioning_sets: np.ndarray, nugget: float
) -> sparse.csc_array:
    """Return the matrix that standardises each point by its conditional mean and standard deviation."""
    identity = torch.eye(conditioning_sets.shape[1], dtype=torch.float64, device="cpu")
    weights, rows = np.empty(conditioning_sets.shape), compute_chunk_rows(identity.numel(), identity.device)
    for start in range(0, len(conditioning_sets), rows):
        group = conditioning_sets[start : start + rows]
        is_present = torch.from_numpy(group >= 0)
        matrices = compute_correlation_matrix(kernel, torch.from_numpy(points[group])) + nugget * identity
        factors = torch.linalg.cholesky(
            torch.where(is_present[:, None] & is_present[..., None], matrices, identity)
        )
        solved = torch.linalg.solve_triangular(factors.mT, identity[:, -1:], upper=True)
        weights[start : start + rows] = solved[..., 0].numpy()
    entries = np.nonzero(conditioning_sets >= 0)
    return sparse.csc_array((weights[entries], (entries[0], conditioning_sets[entries])))


def _order_by_bisection(points: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return `index` reordered so that every aligned block of 2, 4, 8... points is spatially compact."""
    if len(index) <= 2:
        return index
    subset = points[index]
    index = index[np.argsort(subset[:, np.ptp(subset, axis=0).argmax()], kind="stable")]
    half = 1 << (len(index) - 1).bit_length() - 1
    return np.concatenate(
        [_order_by_bisection(points, index[:half]), _order_by_bisection(points, index[half:])]
    )
