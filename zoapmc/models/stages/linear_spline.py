"""Piecewise-linear functions, shared by all entries or one for each. They extrapolate linearly."""

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.likelihood_table import LikelihoodTable, SteppedStage
from zoapmc.models.stage import Stage
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.pointwise import InvertibleStage, PointwiseStage
from zoapmc.numerics.linalg import sum_by_index
from zoapmc.operators.gather import GatherOperator
from zoapmc.operators.matrix import IdentityOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.noise import IndependentNoise

BIN_COUNT = 1024
BINS_PER_CHUNK = 32


@stored
class MonotoneSplineStage(InvertibleStage):
    knots: Tensor
    values: Tensor
    """Both are increasing vectors."""

    name = "spline"

    def apply(self, inputs: Tensor) -> Tensor:
        return _interpolate(inputs.reshape(1, -1), self.knots[None], self.values[None]).view_as(inputs)

    def invert(self, outputs: Tensor) -> Tensor:
        return MonotoneSplineStage(self.values, self.knots).apply(outputs)


@stored
class PerOutputSplineStage(PointwiseStage, SteppedStage):
    knots: Tensor
    values: Tensor
    """Both have the shape (m, knots). Each row of `knots` increases."""
    has_steps: bool = False

    name = "spline"

    def apply(self, inputs: Tensor) -> Tensor:
        return _interpolate(inputs.T, self.knots, self.values).T

    def tabulate_likelihood(
        self, before: tuple[Stage, ...], after: tuple[Stage, ...], problem: InverseProblem
    ) -> LikelihoodTable | None:
        """Tabulate over the latent's elements, if this stage's input is a selection of them."""
        match before, after, problem.likelihood:
            case [LinearStage(GatherOperator() as selection)], [], IndependentNoise() as likelihood:
                if self.has_steps:
                    return self._tabulate(selection, likelihood, problem.unknown.training_range)
        return None

    def _tabulate(
        self,
        selection: GatherOperator,
        likelihood: IndependentNoise,
        valid_range: tuple[Tensor, Tensor] | None,
    ) -> LikelihoodTable:
        size, device = selection.input_size, self.knots.device
        lower, upper = self.knots.aminmax()
        centers = lower.lerp(upper, (torch.arange(BIN_COUNT, device=device).double() + 0.5) / BIN_COUNT)
        misfits = [
            sum_by_index(selection.indices, likelihood.compute_elementwise_misfit(self.apply(inputs)), size)
            for inputs in centers[:, None].expand(-1, len(self.knots)).split(BINS_PER_CHUNK)
        ]
        return LikelihoodTable(
            IdentityOperator(), lower.expand(size), upper.expand(size), torch.cat(misfits).T, 1, valid_range
        )


def _interpolate(inputs: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Evaluate each row's spline at that row of `inputs`, in double precision."""
    x = inputs.double().contiguous()
    pieces = (torch.searchsorted(knots.contiguous(), x.detach()) - 1).clamp(0, knots.shape[1] - 2)
    left, width = knots.gather(1, pieces), knots.gather(1, pieces + 1) - knots.gather(1, pieces)
    outputs = values.gather(1, pieces).lerp(
        values.gather(1, pieces + 1), (x - left) / width.clamp(min=1e-300)
    )
    return outputs.to(inputs.dtype)
