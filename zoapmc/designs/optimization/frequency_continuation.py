"""Frequency continuation: fit the low spatial frequencies of a gridded output before the high ones.

Far from the solution, fine features are misplaced, and a gradient that moves them onto their nearest
neighbours in the data leads to a local optimum. So the temperature is highest at the frequencies where the
residual is weak. As the fit improves, the residual's spectrum flattens and the weighting fades. Outputs in no
spatial order have a flat spectrum from the start.
"""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.numerics.basis import CosineBasis
from zoapmc.numerics.linalg import sum_by_index
from zoapmc.operators.matrix import ProbedOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.noise import Gaussian

MIN_OUTPUT_SIZE = 256
FIRST_BAND_SIZE = 16
"""The spectrum is averaged over bands of cosines. Each band has twice as many as the one before."""
WEIGHT_EXPONENT = 0.75
"""A band's weight is its power, relative to the residual's strongest, to this exponent."""
MIN_WEIGHT = 0.005


class FrequencyContinuation:
    def __init__(self, problem: InverseProblem) -> None:
        shape, self.problem = problem.measurement.shape, problem
        self.basis, self.whitener = CosineBasis(shape), problem.likelihood.compute_whitener(problem.data)
        axes = [torch.arange(side, device=problem.device) / side for side in shape]
        frequencies = torch.stack(torch.meshgrid(axes, indexing="ij")).square().sum(0)
        self.bands = (
            (1 + frequencies.flatten().argsort(stable=True).argsort() / FIRST_BAND_SIZE).log2().long()
        )

    @classmethod
    def build(cls, surrogate: SurrogateLikelihood) -> Self | None:
        """Return None unless a dense Jacobian maps to a mostly observed real grid with Gaussian noise."""
        problem, operator = surrogate.problem, surrogate.affine_stage.operator
        is_dense = isinstance(operator, ProbedOperator) and all(
            block.index is None for block in operator.blocks
        )
        is_grid = problem.output_size >= max(MIN_OUTPUT_SIZE, math.prod(problem.measurement.shape) / 2)
        is_real_gaussian = type(problem.likelihood) is Gaussian and not problem.measurement.is_complex
        return cls(problem) if is_dense and is_grid and is_real_gaussian else None

    def transform(self, outputs: Tensor) -> Tensor:
        """Return the cosine coefficients of the whitened outputs."""
        grid = outputs * self.whitener.to(outputs.dtype)
        if (index := self.problem.measurement.fitted.index) is not None:
            grid = grid.new_zeros(len(grid), self.basis.size).index_copy_(1, index, grid)
        return self.basis.analyze(grid)

    def temper(
        self, surrogate: SurrogateLikelihood, damping: float, expected_chi2: float
    ) -> SurrogateLikelihood:
        """Return `surrogate` in cosine coefficients, with `damping` times the weighted excess χ² as noise."""
        stage, variance = surrogate.affine_stage, surrogate.model.error_variance
        assert isinstance(stage.operator, ProbedOperator) and variance is not None
        output, data = self.transform(torch.stack([stage.output, self.problem.data]))
        squares, counts = (output - data).square(), self.bands.bincount().clamp(min=1)
        envelope = (
            (sum_by_index(self.bands, squares, len(counts)) / counts)
            .flip(0)
            .cummax(0)
            .values.flip(0)
            .clamp(min=1)
        )
        weights = ((envelope / envelope[0]) ** WEIGHT_EXPONENT).clamp(min=MIN_WEIGHT)[self.bands]
        weights /= weights.mean()
        temperatures = (damping * (float((weights * squares).mean()) - expected_chi2) / weights).clamp(min=1)
        blocks = tuple(replace(block, values=self.transform(block.values)) for block in stage.operator.blocks)
        operator = replace(stage.operator, blocks=blocks, output_size=self.basis.size)
        variance = temperatures - 1 + (variance * self.whitener.square()).mean()
        model = Model((AffineStage(operator, stage.point, output),), error_variance=variance)
        return SurrogateLikelihood(
            self.problem, model, output_likelihood=Gaussian(data, torch.ones_like(data))
        )
