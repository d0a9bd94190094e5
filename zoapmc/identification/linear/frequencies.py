"""Each Fourier sample's frequency and sensitivity map, estimated from impulse responses.

The magnitudes of an output's responses are its map's. Their phases at adjacent elements give its frequency.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.identification.linear.linear_map import LinearMap
from zoapmc.operators.sense import SenseOperator, to_complex
from zoapmc.queries import QueryDesign
from zoapmc.spec import Shape

MAX_MAP_COUNT = 128
PAIR_COUNT = 3
"""Pairs of elements, opposite about the center, at which the outputs' maps are compared."""
CLUSTER_RADIUS = 0.03
"""Outputs share a map if their features are within this relative distance."""
PAIR_INCREMENTS = (0.7549, 0.5698, 0.4142)
"""Their multiples are a low-discrepancy sequence of offsets for the pairs."""
MAX_SHIFT = 7
"""The offset from the center at which a frequency is refined."""
MAX_PADDING_FACTOR = 4
GRID_TOLERANCE = 0.1
"""The distance that an estimated frequency may have from the grid, in grid steps."""


@dataclass(frozen=True)
class FrequencyEstimate:
    """A row for each complex output. It is zero if the output does not respond to the center element."""

    map_indices: Tensor
    relative_frequencies: Tensor
    """In cycles per element along each axis, relative to the first output with the same map."""
    gains: Tensor
    """The response to the center element."""
    map_count: int
    absolute_frequencies: Tensor | None
    """Known only if there is a single map, of uniform magnitude and linear phase."""

    def build_template(self, frequencies: Tensor, shape: Shape, fft_shape: Shape) -> SenseOperator:
        """Return an operator with zero maps that samples the grid points nearest to `frequencies`."""
        indices = self.map_indices
        for length, axis_frequencies in zip(fft_shape, frequencies.T, strict=True):
            indices = indices * length + (axis_frequencies * length).round().long() % length
        maps = frequencies.new_zeros(self.map_count, *shape, 2)
        return SenseOperator(maps, indices, torch.view_as_real(self.gains), fft_shape)


def estimate_frequencies(
    linear_map: LinearMap, pair_count: int = PAIR_COUNT
) -> QueryDesign[FrequencyEstimate | None]:
    """Estimate from about a dozen impulse responses, which `linear_map` caches for a second call."""
    shape, total_queries = linear_map.shape, linear_map.remaining_queries + linear_map.query_count
    is_affordable = total_queries >= 2 * (1 + 2 * len(shape) + 2 * pair_count)
    if not (linear_map.is_complex and linear_map.is_linear_on_grid and is_affordable):
        return None
    impulse_indices, shifts = _select_impulses(linear_map, pair_count)
    responses = to_complex((yield from linear_map.query_impulses(impulse_indices)))
    magnitude = responses[0].abs() * linear_map.inverse_tolerance[::2]
    is_active = magnitude > 1e-6 * magnitude.max()
    active = is_active.nonzero()[:, 0]
    if not len(active) or bool(responses.isnan().any()):
        return None
    if linear_map.base_output is not None:  # rounding error is least where the response dominates the output
        relative_base = to_complex(linear_map.base_output[None])[0] / responses[0]
        active = active[relative_base[active].abs().argsort(stable=True)]
    ratios = (responses[1:, active] / responses[0, active]).T
    features = _compute_map_features(ratios, shifts)
    if (leaders := _find_cluster_leaders(features)) is None:
        return None
    labels = torch.cdist(features, features[leaders]).argmin(1)

    measured = _compute_frequencies(ratios * ratios[leaders][labels].conj(), shifts)
    frequencies = measured.new_zeros(len(is_active), len(shape)).index_copy_(0, active, measured)
    uniform_features = _compute_map_features(torch.ones_like(ratios[:1]), shifts)
    is_uniform = _find_cluster_leaders(torch.cat([uniform_features, features[leaders]])) == [0]
    return FrequencyEstimate(
        labels.new_zeros(len(is_active)).index_copy_(0, active, labels),
        frequencies,
        responses[0] * is_active,
        len(leaders),
        frequencies + _compute_frequencies(ratios[:1], shifts) if is_uniform else None,
    )


def find_fft_shape(frequencies: Tensor, shape: Shape) -> Shape:
    """Return the shortest FFT length along each axis whose grid has all `frequencies`, or 0 if none has."""
    fft_shape = []
    for axis_frequencies, length in zip(frequencies.T, shape, strict=True):
        lengths = torch.arange(length, MAX_PADDING_FACTOR * length + 1, device=frequencies.device)
        positions = lengths[:, None] * axis_frequencies.sort().values[:: 1 + len(frequencies) // 4096]
        distances = (positions - positions.round()).abs()
        lengths = lengths[(distances.amax(1) < 3 * GRID_TOLERANCE) & (distances.mean(1) < GRID_TOLERANCE / 3)]
        fft_shape.append(int(lengths[0]) if len(lengths) else 0)
    return tuple(fft_shape)


def _select_impulses(linear_map: LinearMap, pair_count: int) -> tuple[Tensor, Tensor]:
    """Return the flat indices of the center, its near and far neighbors and the pairs, and the far shifts."""
    dim_count, device = len(linear_map.shape), linear_map.device
    lengths, axes = (
        torch.tensor(linear_map.shape, device=device),
        torch.eye(dim_count, dtype=torch.long, device=device),
    )
    increments = torch.tensor([PAIR_INCREMENTS[dim % 3] for dim in range(dim_count)], device=device)
    fractions = torch.arange(1, pair_count + 1, device=device)[:, None] * increments % 1
    offsets, shifts = (0.8 * lengths * (fractions - 0.5)).long(), ((lengths - 1) // 2).clamp(1, MAX_SHIFT)
    coordinates = (lengths // 2 + torch.cat([axes[:1] * 0, axes, shifts * axes, offsets, -offsets])) % lengths
    return linear_map.build_index_grid()[tuple(coordinates.T)], shifts


def _compute_frequencies(ratios: Tensor, shifts: Tensor) -> Tensor:
    """Return frequencies, in cycles per pixel, from the phases of `ratios`.

    The adjacent element gives a coarse frequency, which unwraps the phase of the one at `shifts`.
    """
    coarse, fine = (-ratios[:, : 2 * len(shifts)].angle() / (2 * math.pi)).chunk(2, 1)
    return (fine + (shifts * coarse - fine).round()) / shifts


def _compute_map_features(ratios: Tensor, shifts: Tensor) -> Tensor:
    """Return frequency-invariant features of `ratios`, the responses divided by the center element's."""
    near, far, positive, negative = ratios.split(
        [len(shifts)] * 2 + [ratios.shape[1] // 2 - len(shifts)] * 2, 1
    )
    curvature = far * torch.exp(-1j * shifts * near.angle()) * near.abs().clamp(max=1) / 3
    phases = torch.cat([curvature, positive.abs().minimum(negative.abs()) * (positive * negative).sgn()], 1)
    return torch.cat([ratios.abs(), phases.real, phases.imag], 1)


def _find_cluster_leaders(features: Tensor) -> list[int] | None:
    """Return the first row of each cluster (leader clustering), or None if MAX_MAP_COUNT is exceeded."""
    leaders: list[int] = []
    is_unassigned = torch.ones_like(features[:, 0], dtype=torch.bool)
    while bool(is_unassigned.any()):
        if len(leaders) == MAX_MAP_COUNT:
            return None
        leaders.append(leader := int(is_unassigned.int().argmax()))
        is_unassigned &= (features - features[leader]).norm(dim=1) > CLUSTER_RADIUS * (
            1 + features[leader].norm()
        )
    return leaders
