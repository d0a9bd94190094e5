"""Uniform quantisation of transform coefficients, as in JPEG."""

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.likelihood_table import LikelihoodTable, SteppedStage
from zoapmc.models.stage import Stage
from zoapmc.models.stages.block_decoding import BlockDecoder, quantize
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.pointwise import ClipStage, PointwiseStage
from zoapmc.operators.block_dct import BlockDctOperator
from zoapmc.problem.inverse_problem import InverseProblem

BIN_COUNT = 105
"""A multiple of 3, 5 and 7, so that bin edges fall on the edges of that many quantisation intervals."""
TABLE_HALF_WIDTH = 6
"""In standard deviations of a coefficient's estimate."""


@stored
class QuantizerStage(PointwiseStage, SteppedStage):
    """Rounds entry i of each block of `len(steps)` entries to offsets[i] plus a multiple of steps[i]."""

    steps: Tensor
    offsets: Tensor

    name = "quantiser"

    def apply(self, inputs: Tensor) -> Tensor:
        blocks = inputs.double().unflatten(1, (-1, len(self.steps)))
        return quantize(blocks, self.steps, self.offsets).flatten(1).to(inputs.dtype)

    def tabulate_likelihood(
        self, before: tuple[Stage, ...], after: tuple[Stage, ...], problem: InverseProblem
    ) -> LikelihoodTable | None:
        """Tabulate over the coefficients, if the chain is a block codec whose outputs are scaled pixels."""
        match before, after:
            case [ClipStage(), LinearStage(BlockDctOperator() as transform)], [
                _,
                ClipStage() as clip,
                *readout,
            ]:
                decoder = BlockDecoder(transform, self.steps, self.offsets, clip, tuple(readout), problem)
                return self._tabulate(transform, *decoder.estimate_coefficients())
        return None

    def _tabulate(self, transform: BlockDctOperator, means: Tensor, stds: Tensor) -> LikelihoodTable:
        """Return the table of each coefficient's misfit.

        `means` and `stds` describe a Gaussian measurement of each quantised coefficient.
        """
        half_widths = ((TABLE_HALF_WIDTH * stds / self.steps).ceil() + 0.5) * self.steps
        nearest = quantize(means, self.steps, self.offsets)
        lower, upper = nearest - half_widths, nearest + half_widths
        fractions = (torch.arange(BIN_COUNT, device=means.device).double() + 0.5) / BIN_COUNT
        centers = lower.lerp(upper, fractions[:, None, None])
        misfits = ((quantize(centers, self.steps, self.offsets) - means) / stds).square() / 2
        return LikelihoodTable(
            transform, lower.flatten(), upper.flatten(), misfits.flatten(1).T, len(self.steps)
        )
