"""The coordinates in which a small simulator is learned: inputs and targets of order one."""

import math
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored, transient_field
from zoapmc.models.dataset import Dataset, Linearization
from zoapmc.models.training_data import TrainingData
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.noise import ScalarMisfit
from zoapmc.problem.unknown import Unknown

MAX_COMPRESSED_MISFIT = 10
"""In units of `knee`. Larger misfits are clamped to it."""
MAX_TRAINING_DISTANCE = 1.5
"""In normalised inputs, the distance from the well-fitting queries beyond which a misfit is not fitted."""
MAX_WELL_FITTING_COUNT = 1500
MAX_TARGET_SIZE = 256
"""More outputs than this are compressed to their principal components, up to this many."""
MAX_DISCARDED_NORM = 0.01
"""In noise units, the part of a well-fitting query's outputs that the compression may lose."""
MAX_COMPRESSED_ROW_COUNT = 1000


@stored
class Normalization:
    """Inputs are the unknown's features, and targets are (output − origin)·scale.

    A scalar misfit is also compressed logarithmically beyond `knee`. It varies on the scale of its own
    minimum and not of the prior, so its inputs are whitened about `center`.
    """

    origin: Tensor
    scale: Tensor
    knee: float | None = None
    center: Tensor | None = None
    whitener: Tensor | None = None
    unknown: Unknown = transient_field()
    basis: Tensor | None = None
    """If given, the targets are coordinates along its orthonormal rows, of shape (k, m)."""

    @classmethod
    def fit(cls, problem: InverseProblem, dataset: Dataset, previous: Self | None) -> Self:
        """Return the normalization of the outputs in `dataset`.

        `previous` is kept while it is within a factor of two, so that a network can continue training.
        """
        misfits = problem.likelihood.compute_misfit(dataset.outputs)
        if isinstance(problem.likelihood, ScalarMisfit):
            return cls._fit_misfit(problem.unknown, problem.likelihood, dataset, previous)
        scale = problem.compute_inverse_noise_std(dataset.outputs[misfits.argmin()])
        is_current = previous and float((scale / previous.scale).log().abs().median()) < math.log(2)
        if problem.output_size <= MAX_TARGET_SIZE or dataset.linearizations:  # a spline needs its own output
            return previous if previous and is_current else cls(problem.data, scale, unknown=problem.unknown)
        best_output = dataset.outputs[misfits.argmin()]
        rows = _weight_outputs(dataset, best_output, scale)
        if previous and is_current and previous.basis is not None:
            discarded = rows - rows @ previous.basis.T @ previous.basis
            if float(discarded.norm(dim=1).max()) < 4 * MAX_DISCARDED_NORM:
                return previous
        _, values, axes = torch.linalg.svd(rows, full_matrices=False)
        basis = axes[: int((values > MAX_DISCARDED_NORM).sum().clamp(1, MAX_TARGET_SIZE))]
        origin = best_output + ((problem.data - best_output) * scale) @ basis.T @ basis / scale
        return cls(origin, scale, unknown=problem.unknown, basis=basis)

    @classmethod
    def _fit_misfit(
        cls, unknown: Unknown, likelihood: ScalarMisfit, dataset: Dataset, previous: Self | None
    ) -> Self:
        misfits, knee = likelihood.compute_misfit(dataset.outputs), 2.0 * unknown.size + 10
        best_output, excess = dataset.outputs[misfits.argmin()], misfits - misfits.min()
        count = max(3 * unknown.size, 8, int((excess < knee / 2).sum()))
        features = offsets = unknown.compute_features(dataset.points[excess.argsort()[:count]])
        if dataset.modes is not None:
            modes = unknown.compute_features(dataset.modes)
            offsets = features - modes[torch.cdist(features, modes).argmin(1)]
        covariance = torch.atleast_2d(offsets.T.cov())
        if previous and previous.whitener is not None and abs(best_output - previous.origin) < knee / 4:
            stds = torch.linalg.eigvalsh(previous.whitener.T @ covariance @ previous.whitener).sqrt()
            if 0.5 < 2 * stds[0] <= 2 * stds[-1] < 2:
                return previous
        scales = covariance.diagonal().sqrt().clamp(min=1e-12)
        values, axes = torch.linalg.eigh(covariance / scales / scales[:, None])
        whitener = (axes * values.clamp(min=1e-8).rsqrt()) @ axes.T / scales[:, None] / 2
        sign = best_output.new_full((1,), likelihood.sign)
        return cls(best_output, sign, knee, features.mean(0), whitener, unknown)

    def to_inputs(self, x: Tensor) -> Tensor:
        features = self.unknown.compute_features(x.double())
        return (
            features
            if self.center is None or self.whitener is None
            else (features - self.center) @ self.whitener
        )

    def to_targets(self, outputs: Tensor) -> Tensor:
        targets = self._compress((outputs - self.origin) * self.scale)
        if self.knee is None:
            return targets
        return self.knee * (targets / self.knee).clamp(-0.9, MAX_COMPRESSED_MISFIT).log1p()

    def to_outputs(self, targets: Tensor) -> Tensor:
        targets = targets if self.knee is None else self.knee * (targets / self.knee).clamp(max=20).expm1()
        return torch.addcdiv(self.origin, self.expand(targets), self.scale)

    def expand(self, targets: Tensor) -> Tensor:
        """Return the changes of the outputs, in noise units, for these changes of the targets."""
        return targets if self.basis is None else targets @ self.basis

    def _compress(self, changes: Tensor) -> Tensor:
        return changes if self.basis is None else changes @ self.basis.T

    def select_well_fitting(self, dataset: Dataset) -> Tensor:
        """Return the newest rows whose misfit is well below `knee`, or else the best few."""
        targets = self.to_targets(dataset.outputs)[:, 0]
        threshold = targets.sort().values[: 3 * self.unknown.size][-1].clamp(min=0.7 * (self.knee or 0))
        return ((targets <= threshold) & dataset.outputs[:, 0].isfinite()).nonzero()[
            -MAX_WELL_FITTING_COUNT:, 0
        ]

    def build_training_data(self, dataset: Dataset) -> TrainingData:
        def normalize(linearization: Linearization) -> Linearization:
            point, derivatives = (
                linearization.point,
                self.unknown.compute_feature_derivatives(linearization.point),
            )
            jacobian = self._compress(linearization.jacobian * self.scale) / derivatives[:, None]
            return Linearization(
                self.to_inputs(point[None])[0], self.to_targets(linearization.output), jacobian
            )

        inputs, targets = self.to_inputs(dataset.points), self.to_targets(dataset.outputs)
        if self.knee:
            distances = torch.cdist(inputs, inputs[self.select_well_fitting(dataset)]).amin(1)
            is_used = (distances < MAX_TRAINING_DISTANCE) & dataset.outputs[:, 0].isfinite()
            inputs, targets = inputs[is_used], targets[is_used]
        return TrainingData(
            inputs,
            targets,
            targets.new_ones(targets.shape[1]),
            tuple(map(normalize, dataset.linearizations)),
            tuple(map(normalize, dataset.mode_linearizations)),
            is_misfit=self.knee is not None,
        )


def _weight_outputs(dataset: Dataset, best_output: Tensor, scale: Tensor) -> Tensor:
    """Return the rows that a compression must preserve: those far from `best_output` only roughly."""
    changes = (dataset.outputs[-MAX_COMPRESSED_ROW_COUNT:] - best_output) * scale
    rows = torch.cat([changes, *(each.jacobian * scale for each in dataset.mode_linearizations)])
    distances: Tensor = rows.norm(dim=1, keepdim=True) / math.sqrt(2 * dataset.points.shape[1] + 10)
    return rows / distances.clamp(min=1)
