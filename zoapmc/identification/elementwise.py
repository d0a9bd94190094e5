"""Detects a simulator each of whose outputs is its own function of one element, steps included.

Binary-coded queries identify the element. Each further query adds a knot to every spline, in the interval of
largest estimated error.
"""

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.probing import query_probes
from zoapmc.models.model import Model
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.linear_spline import PerOutputSplineStage
from zoapmc.numerics.linalg import draw_uniform, sum_by_index
from zoapmc.operators.gather import GatherOperator
from zoapmc.problem.noise import IndependentNoise, MarginalizedGaussian
from zoapmc.queries import QueryDesign

INITIAL_KNOT_COUNT = 17
TYPICAL_KNOT_COUNT = 80
MAX_KNOT_COUNT = 256
MAX_CODING_ROUNDS = 6
EQUALITY_TOLERANCE = 1e-3
"""In noise units."""
TARGET_SQUARED_ERROR = 0.003
"""The mean squared error, in noise units, at which no more knots are added."""
MIN_STEP_STEEPNESS = 100
"""A spline has a step where its slope is this many times its mean absolute slope."""


def detect_elementwise(context: DetectionContext) -> QueryDesign[Model | None]:
    """Initialise the chain selection → spline."""
    problem = context.problem
    context.budget.require(2 * INITIAL_KNOT_COUNT + _count_bits(context))
    if not (yield from _test_exchange(context)):
        return None
    context.budget.announce(TYPICAL_KNOT_COUNT + _count_bits(context), "each output depends on one element")
    lower, upper = _compute_knot_range(context)
    fractions = torch.linspace(0, 1, INITIAL_KNOT_COUNT, dtype=lower.dtype, device=lower.device)
    knots = lower.lerp(upper, fractions[:, None])
    values = yield from query_probes(context, knots)
    if (
        bool(values.isnan().any())
        or (indices := (yield from _decode_indices(context, knots, values))) is None
    ):
        return None
    knots, values = yield from _add_knots(context, indices, knots, values)
    rises = values.diff().abs() * context.properties.inverse_noise_std[:, None]
    widths = knots.diff() / (knots[:, -1:] - knots[:, :1])
    has_steps = bool(((rises > 1) & (rises > MIN_STEP_STEEPNESS * widths * rises.sum(1, keepdim=True))).any())
    can_tabulate = isinstance(problem.likelihood, IndependentNoise) and not isinstance(
        problem.likelihood, MarginalizedGaussian
    )
    if has_steps and not can_tabulate:
        return None
    selection = LinearStage(GatherOperator(indices, problem.input_size))
    return Model((selection, PerOutputSplineStage(knots, values, has_steps)))


def _count_bits(context: DetectionContext) -> int:
    return (context.problem.input_size - 1).bit_length()


def _compute_output_tolerances(context: DetectionContext) -> Tensor:
    properties = context.properties
    noise = 0 if properties.is_deterministic else 10 * properties.relative_noise_std
    return (EQUALITY_TOLERANCE + noise) / properties.inverse_noise_std


def _test_exchange(context: DetectionContext) -> QueryDesign[bool]:
    """Return True if two points only exchange outputs when they exchange half of their elements."""
    (first, second), expected = context.points[:2], context.outputs[:2].sort(0).values
    for _ in range(2):
        is_kept = draw_uniform(first, context.rng).argsort() % 2 == 0
        points = torch.stack([first.where(is_kept, second), second.where(is_kept, first)])
        outputs = yield from query_probes(context, points)
        if not bool(((outputs.sort(0).values - expected).abs() <= _compute_output_tolerances(context)).all()):
            return False
    return True


def _compute_knot_range(context: DetectionContext) -> tuple[Tensor, Tensor]:
    """Return limits slightly beyond the training range or, without one, far into the prior's tails."""
    prior, unknown = context.problem.prior, context.problem.unknown
    std = prior.spectrum.variance.mean().sqrt()
    lower, upper = prior.mean - 6 * std, prior.mean + 6 * std
    if limits := unknown.training_range:
        margin = (limits[1] - limits[0]) / 14
        lower = (limits[0] - margin).where(margin.isfinite(), lower)
        upper = (limits[1] + margin).where(margin.isfinite(), upper)
    return unknown.clip(lower.minimum(context.points.amin(0))), unknown.clip(
        upper.maximum(context.points.amax(0))
    )


def _decode_indices(context: DetectionContext, knots: Tensor, values: Tensor) -> QueryDesign[Tensor | None]:
    """Return each output's element. Query b sets each element to one of two knots, by bit b of its index."""
    size, tolerances = context.problem.input_size, _compute_output_tolerances(context)
    bits = torch.arange(_count_bits(context), device=knots.device)[:, None]
    is_set = torch.arange(size, device=knots.device) >> bits & 1 == 1
    indices = torch.zeros_like(values[0], dtype=torch.long)
    differs = (values - values[0]).abs() > 2 * tolerances
    for _ in range(MAX_CODING_ROUNDS):
        if not bool(differs.any()):
            return indices if int(indices.max()) < size else None
        other = int(differs.sum(1).argmax())
        outputs = yield from query_probes(context, knots[other].where(is_set, knots[0]))
        is_other = (outputs - values[other]).abs() <= tolerances
        if not bool((is_other | ((outputs - values[0]).abs() <= tolerances)).all()):
            break
        indices = (is_other.long() << bits).sum(0).where(differs[other], indices)
        differs = differs & ~differs[other]
    return None


def _add_knots(
    context: DetectionContext, indices: Tensor, knots: Tensor, values: Tensor
) -> QueryDesign[tuple[Tensor, Tensor]]:
    """Bisect each element's worst interval. The error at its midpoint estimates the error of its halves."""
    properties, knots, values = context.properties, knots.T.contiguous(), values.T.contiguous()
    weights = properties.inverse_noise_std[:, None]
    errors = values.diff().abs() * weights / 2
    target = TARGET_SQUARED_ERROR + (
        0 if properties.is_deterministic else 2 * properties.relative_noise_std**2
    )
    while knots.shape[1] < MAX_KNOT_COUNT and context.budget.remaining > 0:
        squares = sum_by_index(indices, errors.square().T, len(knots)).T
        squares = squares * knots.diff() / (knots[:, -1:] - knots[:, :1])
        if float(squares.sum()) < target * len(indices):
            break
        worst = squares.argmax(1, keepdim=True)
        midpoints = (knots.gather(1, worst) + knots.gather(1, worst + 1)) / 2
        output, intervals = (yield from query_probes(context, midpoints.T)).T, worst[indices]
        if bool(output.isnan().any()):
            break
        ends = values.gather(1, torch.cat([intervals, intervals + 1], 1))
        midpoint_errors = (output - ends.mean(1, keepdim=True)).abs()
        left, right = (midpoint_errors.minimum((ends - output).abs()) * weights).split(1, 1)
        knots, values = _insert_after(knots, worst, midpoints), _insert_after(values, intervals, output)
        errors = _insert_after(errors.scatter(1, intervals, left), intervals, right)
    return knots[indices], values


def _insert_after(rows: Tensor, indices: Tensor, entries: Tensor) -> Tensor:
    columns = torch.arange(rows.shape[1] + 1, device=rows.device)
    return rows.gather(1, columns - (columns > indices).long()).scatter(1, indices + 1, entries)
