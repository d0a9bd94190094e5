"""Detection of complex outputs that are Fourier samples on the input's own grid.

Each output is then a combination of two Hartley basis vectors, so the operator is sparse in that basis.
"""

from functools import partial

import torch
from torch import Tensor

from zoapmc.identification.linear.frequencies import estimate_frequencies, find_fft_shape
from zoapmc.identification.linear.linear_map import VALIDATION_QUERY_COUNT, LinearMap, StructureCandidate
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator
from zoapmc.operators.sense import to_complex
from zoapmc.queries import QueryDesign

PROBE_COUNT = 3
"""Random probes determine each output's gain more accurately than one impulse does."""


def detect_fourier(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[StructureCandidate | None]:
    estimate = yield from estimate_frequencies(linear_map)
    if estimate is None or (frequencies := estimate.absolute_frequencies) is None:
        return None
    if find_fft_shape(frequencies, linear_map.shape) != tuple(linear_map.shape):
        return None
    wavenumbers = (frequencies * frequencies.new_tensor(linear_map.shape)).round().long()
    return StructureCandidate(
        "the outputs look like Fourier samples",
        PROBE_COUNT + VALIDATION_QUERY_COUNT,
        partial(_fit_gains, linear_map, wavenumbers, (estimate.gains != 0).nonzero()[:, 0], rng),
    )


def _fit_gains(
    linear_map: LinearMap, wavenumbers: Tensor, active: Tensor, rng: torch.Generator
) -> QueryDesign[ProbedOperator | None]:
    shape, grid = linear_map.shape, linear_map.build_index_grid()
    positive, negative = (
        grid[tuple((sign * wavenumbers[active] % grid.new_tensor(shape)).T)] for sign in (1, -1)
    )
    directions, responses = yield from linear_map.query_random_directions(PROBE_COUNT, rng)
    dims = tuple(range(-len(shape), 0))
    samples = torch.fft.fftn(directions.view(-1, *shape), dim=dims, norm="ortho").flatten(1)[:, positive]
    gains = (samples.conj() * to_complex(responses)[:, active]).sum(0) / samples.abs().square().sum(0)

    # With H = cos + sin, exp(−iθ) = ((1 − i)·H(θ) + (1 + i)·H(−θ))/2.
    values = torch.view_as_real(torch.stack([(1 - 1j) * gains, (1 + 1j) * gains]) / 2)
    rows = torch.stack([positive, negative])[..., None].expand_as(values)
    columns = torch.stack([2 * active, 2 * active + 1], 1).expand_as(values)
    block = MatrixBlock(grid.flatten(), values.flatten(), torch.stack([rows.flatten(), columns.flatten()]))
    operator = ProbedOperator((block,), linear_map.output_size, "waves", (shape,), nonzeros_per_output=2.0)
    return operator if (yield from linear_map.validate_operator(operator, rng)) else None
