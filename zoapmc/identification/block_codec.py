"""Detects a transform codec such as JPEG, which quantises each block's DCT coefficients and clips.

A probe sets two coefficients of each block, so least squares recovers both from some of the block's pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.output_layout import get_image_shape
from zoapmc.identification.probing import query_probes
from zoapmc.models.model import Model
from zoapmc.models.stages.block_decoding import quantize
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.pointwise import ClipStage, ScaleStage
from zoapmc.models.stages.quantizer import QuantizerStage
from zoapmc.numerics.linalg import compute_rms, draw_uniform
from zoapmc.operators.block_dct import BlockDctOperator, InverseBlockDctOperator
from zoapmc.operators.gather import GatherOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.noise import Gaussian
from zoapmc.queries import QueryDesign

BLOCK_SIDES = (8, 4, 16)
PROBES_PER_COEFFICIENT = 48
STEP_CANDIDATE_COUNT = 1500
MAX_UNEXPLAINED_FRACTION = 0.25
"""Of the change that the simulator makes to a probe."""
MAX_RELATIVE_CHANGE = 0.7
"""A simulator that changes an image by more than this fraction of its standard deviation is no codec."""
MAX_STRIDE = 4
MIN_OBSERVED_FRACTION = 0.25
"""Of the pixels of a block that is probed."""
BYTE_RANGE = 255.0


@dataclass(frozen=True)
class CodecFrame:
    """The stages before and after a codec's transform."""

    clip: ClipStage
    scale: ScaleStage
    """From the latent's units to the outputs'."""
    selection: GatherOperator

    @classmethod
    def from_gain(cls, problem: InverseProblem, gain: float, pixel_indices: Tensor) -> "CodecFrame":
        """Return the frame of a codec that reads the elements at `pixel_indices`.

        An output is `gain` times a physical value. Without a stated range, pixels lie in [0, 1].
        """
        part = problem.unknown.parts[0]
        physical = (part.prior and part.prior.value_range) or part.spec.range or (0.0, 1.0)
        lower, upper = (end[0] for end in part.encode_interval(physical))
        slope = gain * (physical[1] - physical[0]) / (upper - lower)
        scale = ScaleStage(slope, gain * physical[0] - slope * lower)
        return cls(
            ClipStage(float(lower), float(upper)), scale, GatherOperator(pixel_indices, problem.input_size)
        )

    def build_model(self, transform: BlockDctOperator, steps: Tensor, offsets: Tensor) -> Model:
        codec = (
            LinearStage(transform),
            QuantizerStage(steps, offsets),
            LinearStage(InverseBlockDctOperator(transform)),
        )
        return Model((self.clip, *codec, self.clip, self.scale, LinearStage(self.selection)))


def detect_block_codec(context: DetectionContext) -> QueryDesign[Model | None]:
    """Initialise the chain clip → block DCT → quantiser → inverse block DCT → clip → scale → selection."""
    problem, shape = context.problem, get_image_shape(context.problem)
    is_gaussian = isinstance(problem.likelihood, Gaussian) and problem.likelihood.is_quadratic
    if not (shape and is_gaussian) or problem.measurement.fitted.errors or problem.measurement.is_complex:
        return None
    context.budget.require(2 * PROBES_PER_COEFFICIENT + 1)
    if not (frame := _select_frame(context, shape)):
        return None
    for side in (side for side in BLOCK_SIDES if shape[1] % side == 0 == shape[2] % side):
        prober = _BlockProber(context, frame, BlockDctOperator.from_sides(side, shape[2], problem.device))
        if not len(prober.blocks):
            continue
        frequencies, before = prober.draw_amplitudes(1)
        after, unexplained, _ = yield from prober.measure(frequencies, before)
        change = compute_rms(after - before)
        if not change < MAX_RELATIVE_CHANGE * compute_rms(before):
            return None
        if unexplained < MAX_UNEXPLAINED_FRACTION * change:
            reencoded, _, _ = yield from prober.measure(frequencies, after)
            is_idempotent = compute_rms(reencoded - after) < MAX_UNEXPLAINED_FRACTION * change
            return (yield from _fit_quantizer(prober)) if is_idempotent else None
    return None


def _select_frame(context: DetectionContext, shape: tuple[int, int, int]) -> CodecFrame | None:
    """Return the frame in which the known outputs are closest to their inputs, if they are close."""
    best, min_error = None, MAX_RELATIVE_CHANGE
    for gain in (1.0, BYTE_RANGE):
        frame = CodecFrame.from_gain(context.problem, gain, context.points.new_zeros(0))
        images = frame.scale.apply(frame.clip.apply(context.points))
        for indices in _list_pixel_indices(context.problem, shape):
            error = float((images[:, indices] - context.outputs).square().mean().sqrt() / images.std())
            if error < min_error:
                best, min_error = (gain, indices), error
    return CodecFrame.from_gain(context.problem, *best) if best else None


def _list_pixel_indices(problem: InverseProblem, shape: tuple[int, int, int]) -> Iterator[Tensor]:
    """Yield the outputs' pixels, for each slice of rows or columns that has the measurement's size."""
    pixels = torch.arange(problem.input_size, device=problem.device).view(shape)
    total, fitted_index = math.prod(problem.measurement.shape), problem.measurement.fitted.index
    for axis in (1, 2):
        count, remainder = divmod(total * shape[axis], problem.input_size)
        for stride in range(1, MAX_STRIDE + 1) if count and not remainder else ():
            for start in range(shape[axis] - stride * (count - 1)):
                lines = start + stride * torch.arange(count, device=problem.device)
                indices = pixels.index_select(axis, lines).flatten()
                yield indices if fitted_index is None else indices[fitted_index]


@dataclass(frozen=True)
class _BlockProber:
    """Amplitudes have the shape (n, probed blocks, 2): the offset from mid-grey, then one cosine."""

    context: DetectionContext
    frame: CodecFrame
    transform: BlockDctOperator

    @cached_property
    def _is_observed(self) -> Tensor:
        counts = self.frame.selection.apply_adjoint(torch.ones_like(self.context.outputs[:1]))
        return self.transform.split_blocks(counts)[0]

    @cached_property
    def blocks(self) -> Tensor:
        return (self._is_observed.mean(1) >= MIN_OBSERVED_FRACTION).nonzero()[:, 0]

    @property
    def grey(self) -> float:
        return (self.frame.clip.lower + self.frame.clip.upper) / 2

    def draw_amplitudes(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the frequencies and amplitudes of `count` probes."""
        basis, clip = self.transform.basis, self.frame.clip
        cosines = torch.arange(count * len(self.blocks), device=basis.device) % (len(basis) - 1) + 1
        frequencies = torch.stack([0 * cosines, cosines], 1).view(count, -1, 2)
        peaks = basis.new_tensor([0.1, 0.3]) * (clip.upper - clip.lower)
        limits = peaks / basis.abs().amax(1)[frequencies]
        return frequencies, (2 * draw_uniform(limits, self.context.rng) - 1) * limits

    def measure(self, frequencies: Tensor, amplitudes: Tensor) -> QueryDesign[tuple[Tensor, float, Tensor]]:
        """Return the coded amplitudes, the pixels' RMS residual, and which blocks were not clipped."""
        transform, frame = self.transform, self.frame
        coefficients = amplitudes.new_zeros(len(amplitudes), *self._is_observed.shape)
        coefficients[:, self.blocks] = coefficients[:, self.blocks].scatter(2, frequencies, amplitudes)
        probes = frame.clip.apply(self.grey + transform.apply_adjoint(coefficients.flatten(1)))
        outputs = yield from query_probes(self.context, self.context.problem.unknown.clip(probes))
        images = frame.selection.apply_adjoint((outputs - frame.scale.offset) / frame.scale.gain - self.grey)
        pixels = transform.split_blocks(images)[:, self.blocks]
        is_observed = self._is_observed[self.blocks]
        design = transform.basis[frequencies] * is_observed[:, None]
        coded = (torch.linalg.pinv(design.mT) @ pixels[..., None])[..., 0]
        residuals = pixels - (coded[..., None] * design).sum(2)
        is_unclipped = pixels.abs().amax(2) <= 0.495 * (frame.clip.upper - frame.clip.lower)
        return coded, compute_rms(residuals[:, is_observed > 0]), is_unclipped


def _fit_quantizer(prober: _BlockProber) -> QueryDesign[Model | None]:
    size = len(prober.transform.basis)
    count = math.ceil(PROBES_PER_COEFFICIENT * size / len(prober.blocks))
    prober.context.budget.announce(count, "the simulator looks like a block codec")
    frequencies, before = prober.draw_amplitudes(count)
    after, _, is_unclipped = yield from prober.measure(frequencies, before)
    frequencies, before, after = (values[is_unclipped].flatten() for values in (frequencies, before, after))
    members = [
        (frequencies == frequency).nonzero()[: 4 * PROBES_PER_COEFFICIENT, 0] for frequency in range(size)
    ]
    if min(map(len, members)) < PROBES_PER_COEFFICIENT // 4:
        return None
    steps, offsets = torch.stack([_fit_lattice(before[rows], after[rows]) for rows in members], 1)
    errors = quantize(before, steps[frequencies], offsets[frequencies]) - after
    if not errors.abs().mean() < MAX_UNEXPLAINED_FRACTION * (before - after).abs().mean():
        return None
    return prober.frame.build_model(
        prober.transform, steps, offsets + prober.grey * prober.transform.basis.sum(1)
    )


def _fit_lattice(before: Tensor, after: Tensor) -> Tensor:
    """Return the step and offset that best round one coefficient's values `before` to `after`."""
    span, median = before.max() - before.min(), after.median()
    steps = (
        span * torch.logspace(-2.7, 0.5, STEP_CANDIDATE_COUNT, dtype=span.dtype, device=span.device)[:, None]
    )
    phasors = torch.polar(span.new_ones(()), 2 * math.pi * (after - median) / steps).mean(1, keepdim=True)
    offsets = median + steps * phasors.angle() / (2 * math.pi)
    best = (quantize(before, steps, offsets) - after).abs().mean(1).argmin()
    levels = ((after - offsets[best]) / steps[best]).round()
    step = (levels * (after - after.mean())).sum() / (levels * (levels - levels.mean())).sum()
    step = step if bool(step.isfinite()) else steps[-1, 0]
    return torch.stack([step, (after - step * levels).mean()])
