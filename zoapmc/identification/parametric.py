"""Detects a simulator that is linear in an image, by an operator that depends on one or two parameters.

The operator is identified at Chebyshev nodes of the parameters and interpolated. The number of intervals
doubles until the interpolant predicts the known outputs.
"""

import itertools
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.linear.detection import MIN_INPUT_SIZE, identify_operator
from zoapmc.identification.linear.linear_map import TOLERANCE
from zoapmc.identification.probing import (
    build_linear_map,
    choose_probe_center,
    compute_tolerance,
    compute_whitened_rms,
    query_between,
    query_probes,
)
from zoapmc.models.model import Model
from zoapmc.models.stages.parametric import PARAMETER_HALF_WIDTH, ParametricLinearStage
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import BudgetExhausted, QueryDesign

MAX_PARAMETER_COUNT = 2
MAX_OPERATOR_COUNT = 25
TYPICAL_NODE_COUNT = 5
STEP_FRACTION = 0.5
TARGET_ERROR = 0.2
"""The largest RMS error at a known point, in noise units, at which no nodes are added."""
AffineMap = tuple[Tensor, LinearOperator]


def detect_parametric_operator(context: DetectionContext) -> QueryDesign[Model | None]:
    unknown = context.problem.unknown
    image = max(unknown.parts, key=lambda part: part.size)
    if not 0 < unknown.size - image.size <= MAX_PARAMETER_COUNT or image.size < MIN_INPUT_SIZE:
        return None
    is_parameter = torch.cat(
        [torch.full_like(part.lower, part is not image).bool() for part in unknown.parts]
    )
    if not (yield from _test_linearity(context, is_parameter)):
        return None
    return (
        yield from _interpolate(context, is_parameter, choose_probe_center(context, STEP_FRACTION)[0], {})
    )


def refine_parametric_operator(context: DetectionContext, model: Model) -> QueryDesign[Model]:
    """Add nodes if the samples lie where no draw of the prior tested the interpolant. Else return `model`."""
    (stage,) = model.stages
    assert isinstance(stage, ParametricLinearStage)
    nodes, _ = _compute_nodes(context.problem, stage.is_parameter, len(stage.nodes))
    known = dict(zip(nodes, stage.affine_maps, strict=True))
    with suppress(BudgetExhausted):
        refined = yield from _interpolate(context, stage.is_parameter, stage.center, known)
        if refined and len(known) > len(stage.affine_maps):
            return refined
    return model


def _test_linearity(context: DetectionContext, is_parameter: Tensor) -> QueryDesign[bool]:
    """Return True if the outputs are linear along a ray on which the parameters are constant."""
    first = context.points[0]
    last = first.where(is_parameter, context.points[1])
    inner = yield from query_between(context, first, last, 2)
    ray = torch.cat([context.outputs[:1], inner, (yield from query_probes(context, last[None]))])
    return compute_whitened_rms(context, ray.diff(2, dim=0)) <= 2 * compute_tolerance(context, ray)


def _interpolate(
    context: DetectionContext, is_parameter: Tensor, center: Tensor, known: dict[tuple[float, ...], AffineMap]
) -> QueryDesign[Model | None]:
    """Return a model that interpolates affine maps over the parameters, or None.

    `known` maps parameter values to their affine maps, and receives the new ones.
    """
    model, count = None, 2
    while (count := 2 * count - 1) ** int(is_parameter.sum()) <= MAX_OPERATOR_COUNT:
        nodes, features = _compute_nodes(context.problem, is_parameter, count)
        for node in (node for node in nodes if node not in known):
            point = center.masked_scatter(is_parameter, center.new_tensor(node))
            if not (affine_map := (yield from _identify_affine_map(context, is_parameter, point))):
                return None
            known[node] = affine_map
        affine_maps = tuple(known[node] for node in nodes)
        model = Model(
            (ParametricLinearStage(is_parameter, center, features, affine_maps, context.problem.unknown),)
        )
        errors = model.predict(context.points) - context.outputs
        if max(compute_whitened_rms(context, row) for row in errors) < TARGET_ERROR:
            break
    return model


def _identify_affine_map(
    context: DetectionContext, is_parameter: Tensor, point: Tensor
) -> QueryDesign[AffineMap | None]:
    step = choose_probe_center(context, STEP_FRACTION)[1]
    output = (yield from query_probes(context, point[None]))[0]
    if bool(output.isnan().any()):
        return None

    def respond(directions: Tensor) -> QueryDesign[Tensor]:
        points = point.repeat(len(directions), 1)
        points[:, ~is_parameter] += step * directions
        return ((yield from query_probes(context, points)) - output) / step

    image = max(context.problem.unknown.parts, key=lambda part: part.size)
    tolerance, dimension = TOLERANCE / context.properties.inverse_noise_std, int(is_parameter.sum())
    linear_map = build_linear_map(context, respond, tolerance, map_count=TYPICAL_NODE_COUNT**dimension)
    linear_map = replace(linear_map, shape=tuple(image.shape), part_shapes=(), base_output=output)
    operator = yield from identify_operator(linear_map, context.rng)
    return (output, operator) if operator else None


def _compute_nodes(
    problem: InverseProblem, is_parameter: Tensor, count: int
) -> tuple[list[tuple[float, ...]], Tensor]:
    """Return each combination of `count` latent values, and their features: about Chebyshev nodes."""
    mean, unknown = problem.prior.mean, problem.unknown
    offsets = torch.linspace(-PARAMETER_HALF_WIDTH, PARAMETER_HALF_WIDTH, 1025, device=mean.device)
    line = unknown.clip(mean + offsets[:, None] * is_parameter)
    latents, features = line[:, is_parameter], unknown.compute_features(line)[:, is_parameter]
    fractions = (1 - torch.linspace(0, torch.pi, count, device=mean.device).double().cos()[:, None]) / 2
    rows = (torch.lerp(features[:1], features[-1:], fractions)[:, None] - features).abs().argmin(1)
    return list(itertools.product(*latents.gather(0, rows).T.tolist())), features.gather(0, rows)
