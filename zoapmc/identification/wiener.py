"""Detects a Wiener model: one monotone link after a linear operator, as in CT counts or a saturating sensor.

Outputs along a few rays give the link. Its inverse makes the simulator linear, for the linear detectors.
"""

from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.linear.detection import identify_or_probe_operator
from zoapmc.identification.linear.linear_map import TOLERANCE
from zoapmc.identification.link_fitting import compute_link_error, fit_power_link, fit_spline_link
from zoapmc.identification.probing import (
    build_linear_map,
    choose_probe_center,
    compute_tolerance,
    compute_whitened_rms,
    predicts_known_outputs,
    query_between,
    query_first_ray,
    query_probes,
)
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.stages.pointwise import InvertibleStage
from zoapmc.numerics.linalg import draw_uniform
from zoapmc.queries import QueryDesign

INNER_POINT_COUNT = 3
STEP_FRACTION = 0.15
"""Small enough that the probes' outputs stay within the range of the rays."""
MAX_RELATIVE_CURVATURE = 0.003
"""The fraction of a probe's response that the link may leave unexplained."""
MAX_NONMONOTONE_FRACTION = 0.02
"""Of the outputs along a ray."""


def detect_wiener_model(context: DetectionContext) -> QueryDesign[Model | None]:
    """Initialise the chain linear → power, or linear → spline."""
    if not (fitted := (yield from _fit_link(context))):
        return None
    link, link_error = fitted
    weights, (center, step) = (
        context.properties.inverse_noise_std,
        choose_probe_center(context, STEP_FRACTION),
    )
    # Rays between smooth images do not test the high frequencies, which the probes contain.
    direction = step * (2 * draw_uniform(center, context.rng) - 1)
    ray = yield from query_probes(context, torch.stack([center - direction, center, center + direction]))
    max_error = MAX_RELATIVE_CURVATURE * compute_whitened_rms(context, ray[2] - ray[0])
    if not compute_link_error(link, ray[None], weights) <= min(max_error, compute_tolerance(context, ray)):
        return None
    inner = link.invert(ray[1])
    gains = link.linearize(inner)[1].derivatives.abs() * weights

    def respond(directions: Tensor) -> QueryDesign[Tensor]:
        return (link.invert((yield from query_probes(context, center + step * directions))) - inner) / step

    linear_map = build_linear_map(context, respond, TOLERANCE / gains.clamp(min=0.1 * float(gains.mean())))
    linear_map = replace(linear_map, noise_std=link_error / step / TOLERANCE)
    if not (operator := (yield from identify_or_probe_operator(linear_map, context.rng))):
        return None
    model = Model((AffineStage(operator, center, inner), link))
    return model if predicts_known_outputs(context, model) else None


def _fit_link(context: DetectionContext) -> QueryDesign[tuple[InvertibleStage, float] | None]:
    """Return the link and its error. A power needs one ray; a spline also needs rays to extreme images."""
    weights = context.properties.inverse_noise_std
    ray = yield from query_first_ray(context, INNER_POINT_COUNT)
    rises, tolerance = ray.diff(dim=0) * weights, compute_tolerance(context, ray)
    is_nonmonotone = rises.amax(0).minimum(-rises.amin(0)) > tolerance
    if bool(ray.isnan().any()) or float(is_nonmonotone.double().mean()) > MAX_NONMONOTONE_FRACTION:
        return None
    power = fit_power_link(ray[None], weights)
    if (error := compute_link_error(power, ray[None], weights)) <= tolerance - 0.99 * TOLERANCE:
        return power, error

    rays = [ray]
    for level, point, output in zip(
        context.points.aminmax(), context.points[-2:], context.outputs[-2:], strict=True
    ):
        end = context.problem.unknown.clip(level.expand_as(point))
        inner = yield from query_between(context, point, end, INNER_POINT_COUNT)
        rays.append(torch.cat([output[None], inner, (yield from query_probes(context, end[None]))]))
    successful = torch.stack([ray for ray in rays if not bool(ray.isnan().any())])
    links: list[InvertibleStage | None] = [power, fit_spline_link(successful, weights)]
    errors = [(link, compute_link_error(link, successful, weights)) for link in links if link]
    best = min(errors, key=lambda pair: pair[1])
    return best if best[1] <= compute_tolerance(context, successful) else None
