"""Queries and error measures that several detectors share."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.linear.linear_map import ROUNDING_ERROR, TOLERANCE, LinearMap
from zoapmc.models.model import Model
from zoapmc.numerics.linalg import compute_rms
from zoapmc.queries import Probes, QueryDesign

MAX_MODEL_ERROR = 1.0
"""The RMS error at the prior's draws, in noise units, above which a model is rejected."""


def query_probes(context: DetectionContext, points: Tensor) -> QueryDesign[Tensor]:
    """Return the outputs at `points`, or raise `BudgetExhausted`."""
    context.budget.require(len(points))
    return (yield Probes(points)).double()


def query_between(context: DetectionContext, first: Tensor, last: Tensor, count: int) -> QueryDesign[Tensor]:
    """Return the outputs at `count` evenly spaced points strictly between `first` and `last`."""
    fractions = torch.linspace(0, 1, count + 2, dtype=first.dtype, device=first.device)[1:-1, None]
    return (yield from query_probes(context, torch.lerp(first, last, fractions)))


def query_first_ray(context: DetectionContext, inner_count: int) -> QueryDesign[Tensor]:
    """Return the outputs along the segment between the context's first two points, ends included."""
    inner = yield from query_between(context, context.points[0], context.points[1], inner_count)
    return torch.cat([context.outputs[:1], inner, context.outputs[1:2]])


def build_linear_map(
    context: DetectionContext,
    respond: Callable[[Tensor], QueryDesign[Tensor]],
    tolerance: Tensor,
    queries_per_direction: int = 1,
    map_count: int = 1,
) -> LinearMap:
    """Return the `LinearMap` that `respond` evaluates, limited to the remaining budget.

    `map_count` is the number of such maps that the detector expects to identify.
    """
    first_query = context.budget.spent

    def announce(direction_count: float, description: str) -> None:
        spent = context.budget.spent - first_query
        total = map_count * (spent + direction_count * queries_per_direction)
        context.budget.announce(total - spent, description)

    max_directions = context.budget.remaining / queries_per_direction
    linear_map = LinearMap.from_problem(
        context.problem, respond, tolerance, max_directions, context.budget.counter
    )
    return replace(linear_map, announce=announce)


def compute_whitened_rms(context: DetectionContext, differences: Tensor) -> float:
    return compute_rms(differences * context.properties.inverse_noise_std)


def compute_tolerance(context: DetectionContext, outputs: Tensor) -> float:
    """Return the RMS error of `outputs`, in noise units, that counts as zero."""
    noise_std = min(context.properties.relative_noise_std, TOLERANCE)
    return TOLERANCE + 3 * noise_std + ROUNDING_ERROR * compute_whitened_rms(context, outputs)


def choose_probe_center(context: DetectionContext, step_fraction: float) -> tuple[Tensor, float]:
    """Return a typical point, and a step that each element can take: `step_fraction` of the largest."""
    step = step_fraction * context.problem.compute_max_step(in_training_range=True)
    return context.problem.project_to_interior(context.points.mean(0), step, in_training_range=True), step


def predicts_known_outputs(context: DetectionContext, model: Model) -> bool:
    """Return True if `model` predicts the context's outputs, which are far from its probes."""
    error = compute_whitened_rms(context, model.predict(context.points) - context.outputs)
    return error <= MAX_MODEL_ERROR + compute_tolerance(context, context.outputs)
