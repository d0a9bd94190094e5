"""Finds where the outputs lie on the unknown's image, if each depends only on the pixels near it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.probing import query_probes
from zoapmc.models.output_grid import OutputGrid
from zoapmc.numerics.linalg import sum_by_index
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryDesign

MAX_CHANNEL_COUNT = 8
MAX_RADIUS = 16
MIN_IMAGE_SIDE = 12
MIN_OUTPUTS_PER_TAP = 0.2
"""With fewer outputs for each pixel of the receptive field, a few dozen queries do not determine a kernel."""
MAX_TAIL_ENERGY = 1e-4
"""The fraction of an impulse response's energy that may lie beyond the radius."""


def get_image_shape(problem: InverseProblem) -> tuple[int, int, int] | None:
    """Return the unknown's channels, rows and columns, if it is one image."""
    shape = problem.unknown.shape
    if (
        len(shape) not in (2, 3)
        or min(shape[-2:]) < MIN_IMAGE_SIDE
        or math.prod(shape[:-2]) > MAX_CHANNEL_COUNT
    ):
        return None
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def detect_output_grid(context: DetectionContext) -> QueryDesign[OutputGrid | None]:
    """Make at most three queries, each of which changes four pixels of a known point."""
    shape = get_image_shape(context.problem)
    if not shape or not (layouts := list(_list_layouts(context.problem, *shape[1:]))):
        return None
    _, rows, columns = shape
    radii, max_radius = [0] * len(layouts), min(MAX_RADIUS, min(rows, columns) * 3 // 8)
    for corner in (rows // 3, columns * 3 // 5), (rows * 3 // 5, columns * 2 // 5), (0, 0):
        energy = yield from _measure_response_energy(context, shape, corner)
        radii = [
            max(radius, _compute_radius(positions, corner, (rows, columns), energy))
            for radius, positions in zip(radii, layouts, strict=True)
        ]
        if min(radii) > max_radius:
            return None
    if context.problem.output_size < MIN_OUTPUTS_PER_TAP * (2 * min(radii) + 1) ** 2:
        return None
    positions = layouts[radii.index(min(radii))]
    distances = positions[:2].amax(0)  # from the last patch, which is at the origin
    is_periodic = energy[distances > max_radius + 1].sum() > 0.1 * energy[distances > 1].sum()
    return OutputGrid(shape, positions, max(min(radii), 2), bool(is_periodic))


def _list_layouts(problem: InverseProblem, rows: int, columns: int) -> Iterator[Tensor]:
    """Yield the outputs' positions, for each way to read the measurement as strided or cropped images."""
    measurement = problem.measurement
    shape, component_count = tuple(size for size in measurement.shape if size > 1), 1 + measurement.is_complex
    total, index = math.prod(shape), measurement.fitted.index
    index = torch.arange(total, device=problem.device) if index is None else index
    if len(shape) == 1:
        grids = [(math.ceil(rows / stride), math.ceil(columns / stride), 1) for stride in (1, 2, 3, 4)]
    else:
        grids = [
            (shape[axis], shape[axis + 1], math.prod(shape[axis + 2 :])) for axis in range(len(shape) - 1)
        ]
    for height, width, inner in grids:
        count, fits_image = total / (height * width), height <= rows and width <= columns
        if not (fits_image and count.is_integer() and count * component_count <= MAX_CHANNEL_COUNT):
            continue
        row = _center_indices(index // (inner * width) % height, height, rows)
        column = _center_indices(index // inner % width, width, columns)
        channel = index // (inner * width * height) * inner + index % inner
        positions = torch.stack([row, column, channel * component_count]).repeat_interleave(
            component_count, 1
        )
        positions[2] += torch.arange(positions.shape[1], device=positions.device) % component_count
        yield positions


def _center_indices(indices: Tensor, count: int, size: int) -> Tensor:
    """Map indices below `count` to the middle of an axis of length `size`, at the largest stride."""
    stride = (size - 1) // (count - 1)
    return indices * stride + (size - 1 - stride * (count - 1)) // 2


def _measure_response_energy(
    context: DetectionContext, shape: tuple[int, int, int], corner: tuple[int, int]
) -> QueryDesign[Tensor]:
    """Return each output's squared change, beyond simulator noise, when the patch at `corner` changes."""
    properties, point, (row, column) = context.properties, context.points[0], corner
    image = point.reshape(shape).clone()
    patch = image[:, row : row + 2, column : column + 2]
    patch.copy_(point.min().where(patch > (point.min() + point.max()) / 2, point.max()))
    output = (yield from query_probes(context, image.reshape(1, -1)))[0]
    change = (output - context.outputs[0]) * properties.inverse_noise_std
    threshold = 0.0 if properties.is_deterministic else 7 * properties.relative_noise_std
    return change.square().where(change.abs() > threshold, 0)


def _compute_radius(
    positions: Tensor, corner: tuple[int, int], sizes: tuple[int, int], energy: Tensor
) -> int:
    """Return the periodic distance from the patch within which all but MAX_TAIL_ENERGY of `energy` lies."""
    offsets = (positions[:2] - positions.new_tensor(corner)[:, None] - 0.5).abs()
    distances = offsets.minimum(positions.new_tensor(sizes)[:, None] - offsets).amax(0).long()
    cumulative = sum_by_index(distances, energy, int(distances.max()) + 1).cumsum(0)
    return int((cumulative < (1 - MAX_TAIL_ENERGY) * cumulative[-1]).sum())
