"""Detection of a map whose outputs each depend on a small region, such as a ray or a patch.

The support is recovered by hierarchical group testing. The field is bisected repeatedly, and each output
keeps the regions to which it responds. Bisecting a region adds one unknown, the difference between its
halves, to those outputs alone. So one random probe serves many regions, which small least squares separate.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zoapmc.identification.linear.linear_map import VALIDATION_QUERY_COUNT, LinearMap, StructureCandidate
from zoapmc.identification.linear.sparse import MAX_CHEAP_NONZEROS
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.numerics.linalg import draw_uniform
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator
from zoapmc.queries import QueryDesign
from zoapmc.spec import Shape

PATCH_SIZE = 4
GROUP_SIZE = 72
"""The approximate number of unknowns in one least squares. More would save a few queries at cubic cost."""
EXTRA_PROBE_COUNT = 3
MAX_DENSITY = 0.5
"""The search ends if the outputs depend on a larger fraction of the regions."""
MIN_DENSITY_REGION_COUNT = 64
"""MAX_DENSITY applies once there are this many regions."""
MAX_NONZERO_COUNT = 1 << 25
MIN_RESPONSE = 1e-3
"""In tolerances. A smaller response is dropped, unless it may be a sum of larger ones that cancel."""


@dataclass(frozen=True)
class _ZeroThreshold:
    """The magnitude up to which a response counts as zero."""

    absolute: Tensor
    relative: float

    def compute_for(self, responses: Tensor) -> Tensor:
        return self.absolute + self.relative * responses.square().mean(0).sqrt()


@dataclass(frozen=True)
class _RegionSums:
    """The non-zero responses of outputs to regions, sorted by output."""

    outputs: Tensor
    regions: Tensor
    values: Tensor
    element_regions: Tensor
    """The region of each input element."""

    @property
    def region_count(self) -> int:
        return int(self.element_regions.max()) + 1


def detect_local_support(
    linear_map: LinearMap, rng: torch.Generator
) -> QueryDesign[StructureCandidate | None]:
    """Test whether the elements of a central patch affect mostly the same outputs as its center."""
    overhead = 6 * math.log2(linear_map.input_size)
    if not linear_map.is_linear_on_grid or linear_map.remaining_queries < overhead:
        return None
    _, responses = yield from linear_map.query_random_directions(1, rng)
    center_count = _count_affected_outputs(linear_map, (yield from _query_center(linear_map)))
    nonzeros = linear_map.input_size * center_count / max(_count_affected_outputs(linear_map, responses), 1)
    query_count = math.ceil(4 * nonzeros + overhead) + VALIDATION_QUERY_COUNT
    if nonzeros < MAX_CHEAP_NONZEROS or query_count > linear_map.remaining_queries:
        return None
    slices = tuple(slice(max(0, (n - PATCH_SIZE) // 2), (n + PATCH_SIZE) // 2) for n in linear_map.shape)
    patch = linear_map.build_index_grid()[slices].flatten()
    direction = linear_map.build_zero_directions(1).index_fill_(1, patch, 1) * _draw_weights(linear_map, rng)
    patch_count = _count_affected_outputs(linear_map, (yield from linear_map.query_directions(direction)))
    if patch_count > len(patch) * center_count / 2:
        return None
    description = f"each output depends on a region of about {nonzeros:.0f} cells"
    return StructureCandidate(description, query_count, partial(fit_local_support, linear_map, rng))


def fit_local_support(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[ProbedOperator | None]:
    """Recover the sparse matrix. The search limit is lifted, as this costs less than a query an element."""
    weights, splits = (
        _draw_weights(linear_map, rng),
        list(_enumerate_splits(linear_map.shape, linear_map.device)),
    )
    output_size, outputs = linear_map.output_size, torch.arange(linear_map.output_size, device=weights.device)
    _, totals = yield from linear_map.query_dropping_failures(weights[None])
    sums = _RegionSums(outputs, torch.zeros_like(outputs), totals[0], outputs.new_zeros(len(weights)))
    threshold = yield from _estimate_zero_threshold(linear_map, weights, totals[0], rng)
    with linear_map.lift_search_limit():
        for level, is_upper in enumerate(splits):
            bisected = yield from _bisect_regions(
                linear_map, sums, is_upper, weights, threshold, len(splits) - level, rng
            )
            if bisected is None or not 0 < len(bisected.values) <= MAX_NONZERO_COUNT:
                return None
            sums, region_count = bisected, bisected.region_count
            is_dense = len(sums.values) > MAX_DENSITY * region_count * output_size
            if is_dense and region_count >= MIN_DENSITY_REGION_COUNT:
                return None
        elements = sums.element_regions.argsort()[sums.regions]
        values = (sums.values / weights[elements]).float()
        block = MatrixBlock(sums.element_regions.sort().values, values, torch.stack([elements, sums.outputs]))
        operator = ProbedOperator(
            (block,), output_size, "cells", (linear_map.shape,), nonzeros_per_output=len(values) / output_size
        )
        return operator if (yield from linear_map.validate_operator(operator, rng)) else None


def _draw_weights(linear_map: LinearMap, rng: torch.Generator) -> Tensor:
    """Unequal, so that a derivative's entries do not cancel, and positive, so that a projection's cannot."""
    return (1 + draw_uniform(linear_map.build_zero_directions(1)[0], rng)) / 2


def _count_affected_outputs(linear_map: LinearMap, responses: Tensor) -> int:
    return int(
        ((responses[0] * linear_map.inverse_tolerance).abs() > 4 * linear_map.noise_std + MIN_RESPONSE).sum()
    )


def _query_center(linear_map: LinearMap) -> QueryDesign[Tensor]:
    center = linear_map.build_index_grid()[tuple(length // 2 for length in linear_map.shape)]
    return linear_map.query_impulses(center[None])


def _estimate_zero_threshold(
    linear_map: LinearMap, weights: Tensor, total: Tensor, rng: torch.Generator
) -> QueryDesign[_ZeroThreshold]:
    """Measure rounding error by one query whose response should be the mean of `total` and a known one."""
    scale, noise_std = linear_map.inverse_tolerance, linear_map.noise_std
    directions, responses = yield from linear_map.query_random_directions(1, rng)
    expected = (total + responses[0]) / 2
    _, measured = yield from linear_map.query_dropping_failures((weights + directions[:1]) / 2)
    variance = (((measured[0] - expected) * scale).square().mean() - 2 * noise_std**2).clamp(min=0)
    rounding_error = float((variance / (expected * scale).square().mean()).sqrt())
    impulse = (yield from _query_center(linear_map)) * scale
    may_cancel = min(float(impulse.max()), -float(impulse.min())) > 4 * noise_std + MIN_RESPONSE
    absolute = 4 * noise_std + MIN_RESPONSE * (not may_cancel)
    return _ZeroThreshold(absolute * linear_map.tolerance, max(20 * rounding_error, 1e-12))


def _enumerate_splits(shape: Shape, device: torch.device) -> Iterator[Tensor]:
    """Bisect the regions' longest axis repeatedly, and yield which elements lie in the upper halves."""
    coordinates = torch.unravel_index(torch.arange(math.prod(shape), device=device), shape)
    segment_counts = [1] * len(shape)
    while max(lengths := [n / count for n, count in zip(shape, segment_counts, strict=True)]) > 1:
        dim = lengths.index(max(lengths))
        segment_counts[dim] *= 2
        yield coordinates[dim] * segment_counts[dim] // shape[dim] % 2 == 1


def _bisect_regions(
    linear_map: LinearMap,
    sums: _RegionSums,
    is_upper: Tensor,
    weights: Tensor,
    threshold: _ZeroThreshold,
    remaining_levels: int,
    rng: torch.Generator,
) -> QueryDesign[_RegionSums | None]:
    """Return the sums over the halves. None if `remaining_levels` such levels would exceed the budget."""
    halves, element_halves = (2 * sums.element_regions + is_upper).unique(return_inverse=True)
    children = halves.new_full((2 * sums.region_count,), -1)
    children = children.index_copy(0, halves, torch.arange(len(halves), device=halves.device)).view(-1, 2)
    groups = list(_design_groups(sums, (children >= 0).all(1), rng))
    if remaining_levels * sum(len(codes) for _, codes in groups) > linear_map.remaining_queries:
        return None

    differences = sums.values * (2 * (children[sums.regions, 1] >= 0) - 1)
    cutoff, signed_weights = torch.zeros_like(linear_map.tolerance), weights * (2 * is_upper - 1)
    for entries, codes in groups:
        responses = yield from linear_map.query_directions(codes[:, sums.element_regions] * signed_weights)
        if bool(responses.isnan().any()):
            return None
        differences[entries] = _decode_responses(
            codes, responses, sums.outputs[entries], sums.regions[entries]
        )
        cutoff = cutoff.maximum(threshold.compute_for(responses))
    values = torch.stack([sums.values - differences, sums.values + differences], 1) / 2
    regions, outputs = children[sums.regions], sums.outputs[:, None].expand(-1, 2)
    is_kept = (regions >= 0) & (values.abs() > cutoff[outputs])
    return _RegionSums(outputs[is_kept], regions[is_kept], values[is_kept], element_halves)


def _design_groups(
    sums: _RegionSums, is_split: Tensor, rng: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the entries of `sums` that are solved together, and their probes' codes, of (probes, regions).

    Adjacent regions go to different groups, so that each output has about as many in every group.
    """
    is_unknown = is_split & (sums.regions.bincount(minlength=len(is_split)) > 0)
    regions = is_unknown.nonzero()[:, 0]
    if not len(regions):
        return
    group_count = math.ceil(int(sums.outputs[is_unknown[sums.regions]].bincount().max()) / GROUP_SIZE)
    keys = draw_uniform(sums.values.new_empty(math.ceil(len(regions) / group_count), group_count), rng)
    labels = regions.new_full(is_split.shape, -1).index_copy(
        0, regions, keys.argsort(1).flatten()[: len(regions)]
    )
    for label in range(group_count):
        members = (labels == label).nonzero()[:, 0]
        entries = (labels[sums.regions] == label).nonzero()[:, 0]
        probe_count = min(int(sums.outputs[entries].bincount().max()) + EXTRA_PROBE_COUNT, len(members))
        codes = sums.values.new_zeros(probe_count, len(is_split))
        if probe_count == len(members):
            yield entries, codes.scatter_(1, members[:, None], 1.0)
        else:
            values = 2 * draw_uniform(codes[:, members], rng) - 1
            yield entries, codes.index_copy_(1, members, (values + values.sign()) / 2)


def _decode_responses(codes: Tensor, responses: Tensor, outputs: Tensor, regions: Tensor) -> Tensor:
    """Return, for each output, the least-squares values at its `regions` that explain its `responses`."""
    rows, counts = outputs.unique_consecutive(return_counts=True)
    starts, solution, columns = counts.cumsum(0) - counts, codes.new_empty(len(regions)), codes.T.contiguous()
    for chunk in counts.argsort().split(compute_chunk_rows(len(codes) ** 2, codes.device)):
        offsets = torch.arange(int(counts[chunk].max()), device=codes.device)
        is_used = offsets < counts[chunk, None]
        entries = (starts[chunk, None] + offsets) * is_used
        design = columns[regions[entries]].mul_(is_used[..., None])
        gram = design @ design.mT
        gram.diagonal(dim1=1, dim2=2).add_(~is_used)
        values = torch.cholesky_solve(
            design @ responses.T[rows[chunk], :, None], torch.linalg.cholesky_ex(gram).L
        )
        solution[entries[is_used]] = values[..., 0][is_used]
    return solution
