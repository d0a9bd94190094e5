"""Detection of a convolution from a few random probes.

Each probe gives an equation for each output, and all of them share one kernel. So the kernel follows by least
squares, on a support that grows until the residual vanishes. Strides follow from the shapes, and each axis
takes the boundary mode that fits best. Short axes are channels, which the kernel may mix in any way.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from zoapmc.identification.linear.kernel_regression import (
    EQUATIONS_PER_TAP,
    KernelFit,
    KernelRegression,
    center_support,
)
from zoapmc.identification.linear.linear_map import VALIDATION_QUERY_COUNT, LinearMap, StructureCandidate
from zoapmc.operators.convolution import AxisGeometry, ConvolutionOperator
from zoapmc.queries import QueryDesign
from zoapmc.spec import Shape

MAX_CHANNEL_COUNT = 8
"""An axis up to this length holds channels."""
INITIAL_PROBE_COUNT = 3
MAX_INITIAL_UNEXPLAINED_VARIANCE = 0.8
"""The fraction of the responses' variance that a fit to the initial probes may leave unexplained."""


def detect_convolution(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[StructureCandidate | None]:
    templates = list(_enumerate_templates(linear_map)) if linear_map.is_linear_on_grid else []
    if not templates or linear_map.remaining_queries < 2 * (INITIAL_PROBE_COUNT + VALIDATION_QUERY_COUNT):
        return None
    fits = []
    for template in templates:
        regression = yield from _build_regression(linear_map, template, INITIAL_PROBE_COUNT, rng)
        if not bool(regression.is_active.any()):
            return None
        fits.append(regression.select_support(template))
        if is_accurate := regression.is_within_tolerance(fits[-1]):
            break
    best = min(fits, key=lambda fit: fit.unexplained_variance)
    if best.unexplained_variance > MAX_INITIAL_UNEXPLAINED_VARIANCE:
        return None
    if not is_accurate:  # only more probes distinguish a wide kernel from a spatially varying one
        if (grown := (yield from _grow_support(linear_map, best, rng))) is None:
            return None
        best = grown
    fit_operator = partial(_complete_fit, linear_map, best, rng)
    return StructureCandidate(_describe_operator(best.operator), VALIDATION_QUERY_COUNT, fit_operator)


def refit_convolution(
    linear_map: LinearMap, previous: ConvolutionOperator, rng: torch.Generator
) -> QueryDesign[ConvolutionOperator | None]:
    """Fit a kernel on the support of `previous` or, if that fails, on a larger one."""
    count = math.ceil(EQUATIONS_PER_TAP * previous.kernel.numel() / max(int(previous.is_active.sum()), 1))
    regression = yield from _build_regression(linear_map, previous, count, rng)
    fit = regression.fit_kernel(previous)
    if regression.is_within_tolerance(fit) and (yield from linear_map.validate_operator(fit.operator, rng)):
        return fit.operator
    regression = yield from _build_regression(linear_map, previous, max(count, INITIAL_PROBE_COUNT), rng)
    return (yield from _complete_fit(linear_map, regression.select_support(fit.operator), rng))


def _build_regression(
    linear_map: LinearMap, template: ConvolutionOperator, probe_count: int, rng: torch.Generator
) -> QueryDesign[KernelRegression]:
    directions, responses = yield from linear_map.query_random_directions(probe_count, rng)
    return KernelRegression(linear_map, template, directions, responses)


def _complete_fit(
    linear_map: LinearMap, initial: KernelFit, rng: torch.Generator
) -> QueryDesign[ConvolutionOperator | None]:
    if (fit := (yield from _grow_support(linear_map, initial, rng))) is None:
        return None
    if (yield from linear_map.validate_operator(fit.operator, rng)):
        return fit.operator
    # Wide tails of small amplitude affect only the smooth validation query.
    regression = yield from _build_regression(linear_map, fit.operator, 3 * fit.probe_count, rng)
    wider = regression.select_support(fit.operator)
    is_better = wider.unexplained_variance < fit.unexplained_variance / 2
    return (
        wider.operator
        if is_better and (yield from linear_map.validate_operator(wider.operator, rng))
        else None
    )


def _grow_support(
    linear_map: LinearMap, fit: KernelFit, rng: torch.Generator
) -> QueryDesign[KernelFit | None]:
    """Double the probes and enlarge the support until `fit` is within tolerance. None if it stagnates."""
    regression = yield from _build_regression(linear_map, fit.operator, fit.probe_count, rng)
    has_stagnated = False
    while not regression.is_within_tolerance(fit):
        if has_stagnated:
            return None
        regression = yield from _build_regression(linear_map, fit.operator, 2 * fit.probe_count, rng)
        previous, fit = fit.unexplained_variance, regression.select_support(fit.operator)
        current = fit.unexplained_variance
        has_stagnated = current > 0.7 * previous and 1 - current < 1.3 * (1 - previous)
    return fit


def _describe_operator(operator: ConvolutionOperator) -> str:
    axes = operator.axes
    details = [f"a convolution with a kernel of {'×'.join(str(axis.tap_count) for axis in axes)}"]
    if modes := dict.fromkeys(axis.boundary_mode for axis in axes if axis.tap_count > 1):
        details.append(f"edges: {' and '.join(modes)}")
    if any(axis.stride > 1 for axis in axes):
        details.append(f"stride: {'×'.join(str(axis.stride) for axis in axes)}")
    return "; ".join(details)


def _enumerate_templates(linear_map: LinearMap) -> Iterator[ConvolutionOperator]:
    """Yield an operator with a zero kernel for each stride that is consistent with the two shapes."""
    shape, grid, device = tuple(linear_map.shape), linear_map.output_grid, linear_map.device
    if tuple(linear_map.output_shape) == (linear_map.input_size,):
        grid = (*shape, *grid[1:])
    input_dims, output_dims = _find_spatial_dims(shape), _find_spatial_dims(grid)
    if len(grid) - linear_map.is_complex == len(shape) and len(output_dims) < len(input_dims):
        output_dims = input_dims
    if not input_dims or len(input_dims) != len(output_dims):
        return
    inputs, outputs = (
        _index_channels_first(shape, input_dims, device),
        _index_channels_first(grid, output_dims, device),
    )
    output_indices = outputs.flatten().argsort()[linear_map.response_indices]
    is_active = torch.ones_like(output_indices, dtype=torch.bool)
    kernel = inputs.new_zeros(len(outputs), len(inputs), *(1,) * len(input_dims), dtype=torch.float64)
    lengths = list(zip(inputs.shape[1:], outputs.shape[1:], strict=True))
    rules = (round, math.floor, math.ceil, lambda ratio: math.floor(0.7 * ratio))
    for strides in dict.fromkeys(tuple(max(1, rule(n / m)) for n, m in lengths) for rule in rules):
        axes = (center_support(AxisGeometry(n, m, s), 1) for (n, m), s in zip(lengths, strides, strict=True))
        yield ConvolutionOperator(kernel, tuple(axes), inputs, output_indices, is_active)


def _find_spatial_dims(shape: Shape) -> tuple[int, ...]:
    return tuple(dim for dim, length in enumerate(shape) if length > MAX_CHANNEL_COUNT)


def _index_channels_first(shape: Shape, spatial_dims: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the flat index of each entry of an array of `shape`, arranged as (channels, *spatial axes)."""
    channel_dims = [dim for dim in range(len(shape)) if dim not in spatial_dims]
    indices = torch.arange(math.prod(shape), device=device).view(shape).permute(*channel_dims, *spatial_dims)
    return indices.reshape(-1, *(shape[dim] for dim in spatial_dims))
