"""The likelihood under a surrogate model. It is the only place where model error becomes noise."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from zoapmc.models.likelihood_table import LikelihoodTable, tabulate_likelihood
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.operators.linear_operator import LinearOperator, Svd
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.likelihood import Likelihood

MAX_CURVATURE_RATIO = 1.7
"""Between a chain's own curvature and the shared one. From 2, a Gauss-Newton step would overshoot."""


@dataclass(frozen=True)
class LinearizedResidual:
    """Chain j's misfit is ½|residual_j + G_j(x − point_j)|², with G_j = whitener_j·jacobian.

    Each tensor has one row for each chain, or one row for all. A whitener's row is a diagonal or a matrix.
    """

    jacobian: LinearOperator
    whitener: Tensor
    point: Tensor
    residual: Tensor
    damping: Tensor
    """The factor, at most 1, by which temperature and model error have scaled the whitener's rows."""

    def apply(self, steps: Tensor) -> Tensor:
        change, whitener = self.jacobian.apply(steps), self.whitener.to(steps.dtype)
        return change * whitener if whitener.ndim == 2 else _multiply_rowwise(change, whitener.mT)

    def apply_adjoint(self, residual: Tensor) -> Tensor:
        whitener = self.whitener.to(residual.dtype)
        weights = residual * whitener if whitener.ndim == 2 else _multiply_rowwise(residual, whitener)
        return self.jacobian.apply_adjoint(weights)

    def evaluate(self, x: Tensor) -> Tensor:
        return self.residual.to(x.dtype) + self.apply(x - self.point.to(x.dtype))

    def project_data(self, svd: Svd) -> Tensor:
        """Return the data in singular coordinates, where they equal x + noise/value."""
        return svd.to_coordinates(self.point) - svd.solve_coordinates(self.residual)


def _multiply_rowwise(rows: Tensor, matrices: Tensor) -> Tensor:
    return rows @ matrices[0] if len(matrices) == 1 else (rows[:, None] @ matrices)[:, 0]


@dataclass(frozen=True)
class SurrogateLikelihood:
    problem: InverseProblem
    model: Model
    temperature: float = 1.0
    """A factor on the noise variance."""
    output_likelihood: Likelihood | None = None
    """Replaces the problem's likelihood, for a model whose outputs are transformed."""
    reference_output: Tensor | None = None
    """The output at which the whitener that all chains share is evaluated, if not the default."""

    @property
    def likelihood(self) -> Likelihood:
        return self.output_likelihood or self.problem.likelihood

    @property
    def is_quadratic(self) -> bool:
        """Whether the misfit is quadratic in the latent, so that `linearize` is exact everywhere."""
        return self.likelihood.is_quadratic and self.model.affine_stage is not None

    def compute_misfit(self, x: Tensor) -> Tensor:
        """Return the negative log-likelihood of each row. Autograd can differentiate it."""
        if self._compressed_residual:
            matrix, offset = self._compressed_residual
            return torch.addmm(offset, self.model.predict_targets(x), matrix).square().sum(1) / 2
        outputs = self.model.predict(x)
        if self.model.error_variance is None:
            return self.likelihood.compute_misfit(outputs) / self.temperature
        damping = self._shared_whitening[1]
        if not self.likelihood.is_quadratic:
            return self.likelihood.compute_misfit(outputs) * self._misfit_scale
        residual = self.likelihood.compute_residual(outputs) * damping
        return (residual.square().sum(1) - (residual @ self._error_projection).square().sum(1)) / 2

    def linearize(self, points: Tensor) -> LinearizedResidual:
        """Linearise about each row of `points`, with a Jacobian and a whitener of its own."""
        outputs, jacobian = self.model.linearize(points)
        whitener, damping = self._damp_whitener(
            self.likelihood.compute_whitener(outputs[0])[None]
            if self.likelihood.is_quadratic
            else torch.vmap(self.likelihood.compute_whitener)(outputs)
        )
        residual = (self.likelihood.compute_residual(outputs) * damping).to(points.dtype)
        return LinearizedResidual(jacobian, whitener.to(points.dtype), points, residual, damping)

    def compute_damped_misfit(self, x: Tensor, damping: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the misfit under `damping`, with `noise` added to the whitened residual."""
        outputs = self.model.predict(x)
        if self.likelihood.is_quadratic:
            misfit = (self.likelihood.compute_residual(outputs) * damping).square().sum(1) / 2
        else:
            misfit = self.likelihood.compute_misfit(outputs) * damping.square().mean(1)
        if noise is not None:
            misfit = misfit + (self.likelihood.compute_residual(outputs) * damping * noise).sum(1)
        return misfit.nan_to_num(torch.inf, torch.inf)

    @cached_property
    def likelihood_table(self) -> LikelihoodTable | None:
        """The likelihood of each coordinate, if the model has steps."""
        return tabulate_likelihood(self.model, self.problem)

    def finalize_samples(self, x: Tensor) -> Tensor:
        """Remove the artefacts of `smooth_likelihood` from samples."""
        return x

    @property
    def affine_stage(self) -> AffineStage:
        """The members from here on need an affine model, whose Jacobian all chains share."""
        assert self.model.affine_stage
        return self.model.affine_stage

    @cached_property
    def shared_residual(self) -> LinearizedResidual:
        """The linearisation about the model's own point."""
        return self.linearize_shared(self.affine_stage.point[None], self.affine_stage.output[None])

    @cached_property
    def svd(self) -> Svd | None:
        """The SVD of the whitened Jacobian. None if too expensive, or the model is nonlinear."""
        if not (stage := self.model.affine_stage):
            return None
        return stage.operator.compute_svd(self._shared_whitening[0][0], self.problem.max_memory_bytes)

    def linearize_shared(
        self, points: Tensor, outputs: Tensor, noise: Tensor | float = 0.0
    ) -> LinearizedResidual:
        """Linearise about `outputs` with the whitener of `svd`. Each chain keeps its own gradient."""
        whitener, damping = self._shared_whitening
        residual = self.likelihood.compute_residual(outputs) * damping + noise
        if not self.likelihood.is_quadratic and whitener.ndim == 2:
            ratio = (
                torch.stack([self.likelihood.compute_whitener(output) for output in outputs])
                * damping
                / whitener
            )
            residual = residual / ratio * ratio.square().clamp(max=MAX_CURVATURE_RATIO)
        return LinearizedResidual(self.affine_stage.operator, whitener, points, residual, damping)

    def move_to(self, point: Tensor, output: Tensor) -> Self:
        """Translate the model so that it passes through (`point`, `output`), keeping its decomposition."""
        model = replace(self.model, stages=(replace(self.affine_stage, point=point, output=output),))
        moved = replace(self, model=model, reference_output=self._get_reference_output())
        vars(moved)["svd"] = self.svd
        return moved

    def _get_reference_output(self) -> Tensor:
        if self.reference_output is not None:
            return self.reference_output
        return self.model.affine_stage.output if self.model.affine_stage else self.problem.data

    @cached_property
    def _shared_whitening(self) -> tuple[Tensor, Tensor]:
        return self._damp_whitener(self.likelihood.compute_whitener(self._get_reference_output())[None])

    def _damp_whitener(self, whitener: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitener of the noise plus the independent model error, and its ratio to `whitener`."""
        variance = self.model.error_variance
        variance = whitener.new_zeros(whitener.shape[-1]) if variance is None else variance
        relative_variance = (
            whitener.square() * variance if whitener.ndim == 2 else whitener.square() @ variance
        )
        damping = (self.temperature + relative_variance).rsqrt()
        return whitener * (damping if whitener.ndim == 2 else damping[..., None]), damping

    @cached_property
    def _whitened_error_factor(self) -> Tensor:
        whitener, factor = self._shared_whitening[0][0], self.model.error_factor
        factor = whitener.new_zeros(0, whitener.shape[-1]) if factor is None else factor
        return factor * whitener if whitener.ndim == 1 else factor @ whitener.T

    @cached_property
    def _error_projection(self) -> Tensor:
        """P such that I − P·Pᵀ inverts the covariance of the damped residual (Woodbury identity)."""
        _, values, axes = torch.linalg.svd(self._whitened_error_factor, full_matrices=False)
        return axes.T * values / (1 + values.square()).sqrt()  # type: ignore[no-any-return]

    @cached_property
    def _compressed_residual(self) -> tuple[Tensor, Tensor] | None:
        """(A, b) such that the misfit is ½|targets·A + b|², if it is quadratic in compressed targets."""
        normalization = self.model.normalization
        if not (normalization and normalization.basis is not None and self.likelihood.is_quadratic):
            return None
        whitener, damping = self._shared_whitening
        offset = self.likelihood.compute_residual(normalization.origin[None]) * damping
        rows = torch.cat([normalization.basis / normalization.scale * whitener, offset])
        projections = rows @ self._error_projection
        values, axes = torch.linalg.eigh(rows @ rows.T - projections @ projections.T)
        factor = axes * values.clamp(min=0).sqrt()
        return factor[:-1], factor[-1]

    @cached_property
    def _misfit_scale(self) -> Tensor:
        """A likelihood that is not Gaussian is tempered by the ratio of the noise to the total variance."""
        return self._shared_whitening[1].square().mean() / (
            1 + self._whitened_error_factor.square().sum(0).mean()
        )
