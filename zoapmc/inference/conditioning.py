"""A Gaussian conditioned on linear data, for every method that needs one."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.inference.likelihood import LinearizedResidual, SurrogateLikelihood
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.numerics.linalg import solve_cg
from zoapmc.operators.linear_operator import Svd

MAX_STORED_RANK = 4096
MAX_STORED_ENTRIES = 1 << 27
GAIN_TOLERANCE = 0.02
"""The root mean square residual of the gain's conjugate gradients, in noise units."""
MAX_GAIN_ITERATIONS = 1000
VARIANCE_DRAW_COUNT = 16
"""The draws that estimate the diagonal preconditioner of those conjugate gradients."""
GPU_TEST_INTERVAL = 8
"""The iterations between two tests of convergence, each of which stalls a GPU."""


class GaussianConditioning:
    """A Gaussian of covariance C, given data with the whitened Jacobian G.

    With G's SVD, `update` applies the Kalman gain: in closed form if C is isotropic, from a stored Cholesky
    factor if that is affordable, and otherwise by conjugate gradients. `solve_step` needs only products, so
    each row may have its own G, and an SVD that approximates them is its preconditioner.
    """

    def __init__(
        self,
        apply_covariance: Callable[[Tensor], Tensor],
        svd: Svd | None = None,
        draw_samples: Callable[[int, torch.Generator], Tensor] | None = None,
    ) -> None:
        self._apply_prior_covariance, self._draw_samples = apply_covariance, draw_samples
        self._optional_svd, self.rank = svd, len(svd.values) if svd else 0

    @property
    def svd(self) -> Svd:
        assert self._optional_svd
        return self._optional_svd

    def update(self, draws: Tensor, residual: LinearizedResidual) -> Tensor:
        """Map the prior mean to the posterior mean, or prior draws with perturbed data to posterior draws."""
        if not self.rank:
            return draws
        innovation = self.svd.to_coordinates(residual.point - draws)
        return draws + self.apply_gain(innovation - self.svd.solve_coordinates(residual.residual))

    def apply_covariance(self, rows: Tensor) -> Tensor:
        """Multiply each row by the posterior covariance."""
        product = self._apply_prior_covariance(rows)
        return product - self.apply_gain(self.svd.to_coordinates(product)) if self.rank else product

    def apply_gain(self, coordinates: Tensor) -> Tensor:
        """Return C·Vᵀ(V·C·Vᵀ + values⁻²)⁻¹ times an innovation in singular coordinates."""
        values, (variance, is_isotropic, size) = self.svd.values, self._covariance_summary
        if is_isotropic:
            return self.svd.from_coordinates(coordinates / (1 + 1 / (variance * values.square())))
        if self.rank <= MAX_STORED_RANK and self.rank * size <= MAX_STORED_ENTRIES:
            cross_covariance, cholesky_factor = self._stored_gain
            return torch.cholesky_solve((coordinates * values).T, cholesky_factor).T @ cross_covariance
        solution = solve_cg(
            lambda rows: rows + self._observe(self._apply_cross_covariance(rows)),
            coordinates * values,
            GAIN_TOLERANCE,
            MAX_GAIN_ITERATIONS,
            1 + self._coordinate_variance * values.square(),
        )
        return self._apply_cross_covariance(solution)

    def solve_step(
        self, residual: LinearizedResidual, rhs: Tensor, tolerance: float, max_iterations: int
    ) -> tuple[Tensor, Tensor]:
        """Solve (C⁻¹ + GᵀG)·step = rhs for each row. Return the step and its dual, C⁻¹·step.

        These conjugate gradients never invert C (Derber and Rosati 1989). They stop when the root mean
        square of every row's increment, whitened by C, is below `tolerance`.
        """
        step = dual_step = direction = dual_direction = torch.zeros_like(rhs)
        previous_norm = torch.full_like(rhs[:, :1], math.inf)
        for iteration in range(1, max_iterations + 1):
            dual = self._precondition(rhs)
            primal = self._apply_prior_covariance(dual)
            norm = _dot(rhs, primal)
            retention, previous_norm = norm / previous_norm.clamp(min=1e-30), norm
            direction = primal.addcmul(retention, direction)
            dual_direction = dual.addcmul(retention, dual_direction)
            change, prior_curvature = residual.apply(direction), _dot(direction, dual_direction)
            length = norm / (prior_curvature + _dot(change, change)).clamp(min=1e-30)
            step, dual_step = step.addcmul(length, direction), dual_step.addcmul(length, dual_direction)
            is_tested = not rhs.is_cuda or iteration % GPU_TEST_INTERVAL == 0
            if is_tested and float((length.square() * prior_curvature).max()) < tolerance**2 * rhs.shape[1]:
                break
            rhs = rhs.addcmul(-length, dual_direction + residual.apply_adjoint(change))
        return step.nan_to_num(0, 0, 0), dual_step.nan_to_num(0, 0, 0)

    def _precondition(self, rows: Tensor) -> Tensor:
        """Multiply by C⁻¹ times the posterior covariance under the SVD."""
        if not self.rank:
            return rows
        cross_covariance, cholesky_factor = self._stored_gain
        weights = torch.cholesky_solve(cross_covariance @ rows.T, cholesky_factor).T
        return rows - self.svd.from_coordinates(weights * self.svd.values)

    def _observe(self, x: Tensor) -> Tensor:
        return self.svd.to_coordinates(x) * self.svd.values

    def _apply_cross_covariance(self, rows: Tensor) -> Tensor:
        return self._apply_prior_covariance(self.svd.from_coordinates(rows * self.svd.values))

    @cached_property
    def _covariance_summary(self) -> tuple[Tensor, bool, int]:
        """The variance along one generic vector, whether that is an eigenvector of C, and C's size."""
        size = self.svd.from_coordinates(self.svd.values[None]).shape[1]
        probe = (
            torch.arange(1, size + 1, dtype=torch.float64, device=self.svd.values.device).square().sin()[None]
        )
        product = self._apply_prior_covariance(probe)
        variance = (product * probe).sum() / probe.square().sum()
        return variance, torch.allclose(product, variance * probe, rtol=1e-10, atol=0), size

    @cached_property
    def _coordinate_variance(self) -> Tensor:
        if not self._draw_samples:
            return self._covariance_summary[0]
        draws = self._draw_samples(VARIANCE_DRAW_COUNT, torch.Generator(self.svd.values.device))
        return self.svd.to_coordinates(draws).var(0)

    @cached_property
    def _stored_gain(self) -> tuple[Tensor, Tensor]:
        """G·C, and the Cholesky factor of G·C·Gᵀ + I, both in the singular basis."""
        identity = torch.eye(self.rank, dtype=torch.float64, device=self.svd.values.device)
        chunk_rows = 8 * compute_chunk_rows(self._covariance_summary[2], identity.device)
        chunks = [self._apply_cross_covariance(rows) for rows in identity.split(chunk_rows)]
        gram = torch.cat([self._observe(chunk) for chunk in chunks])
        gram = (gram + gram.T) / 2 + identity * (1 + 1e-9 * gram.diagonal())
        return torch.cat(chunks), torch.linalg.cholesky(gram)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


def can_condition_prior(surrogate: SurrogateLikelihood) -> bool:
    prior = surrogate.problem.optional_prior
    return bool(prior and prior.is_gaussian and surrogate.svd)


def condition_prior(surrogate: SurrogateLikelihood) -> GaussianConditioning | None:
    """Return None unless the prior is Gaussian and the model is affine with an affordable SVD."""
    if not can_condition_prior(surrogate):
        return None
    return GaussianConditioning(
        surrogate.problem.prior.apply_covariance, surrogate.svd, surrogate.problem.prior.draw
    )
