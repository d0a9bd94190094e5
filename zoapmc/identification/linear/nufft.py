"""Detection of Fourier samples at frequencies that lie on no grid, with or without sensitivity maps.

Simulators often interpolate much less accurately than `NufftOperator`. The fit then stagnates, and its
residual counts as noise.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from zoapmc.identification.linear.frequencies import FrequencyEstimate, estimate_frequencies
from zoapmc.identification.linear.linear_map import VALIDATION_QUERY_COUNT, LinearMap, StructureCandidate
from zoapmc.identification.linear.sense import count_required_probes, fit_sensitivity_maps
from zoapmc.operators.nufft import PADDING_FACTOR, NufftOperator
from zoapmc.operators.sense import to_complex
from zoapmc.queries import QueryDesign
from zoapmc.spec import Shape

MAX_ITERATIONS = 6
UNIFORM_PROBE_COUNT = 8
"""With a uniform map, each output has only a gain and a frequency to fit."""


def detect_nufft(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[StructureCandidate | None]:
    if (estimate := (yield from estimate_frequencies(linear_map))) is None:
        return None
    template = _build_template(estimate, estimate.relative_frequencies, linear_map.shape)
    return StructureCandidate(
        f"the outputs look like Fourier samples off the grid, through {estimate.map_count} windows",
        count_required_probes(template) + VALIDATION_QUERY_COUNT,
        partial(fit_nufft, linear_map, template, rng),
    )


def detect_uniform_nufft(
    linear_map: LinearMap, rng: torch.Generator
) -> QueryDesign[StructureCandidate | None]:
    """Detect samples without a sensitivity map, whose fit would take many probes if the samples are few."""
    estimate = yield from estimate_frequencies(linear_map)
    if estimate is None or estimate.absolute_frequencies is None:
        return None
    template = _build_template(estimate, estimate.absolute_frequencies, linear_map.shape)
    template.sensitivity_maps[..., 0] = 1
    return StructureCandidate(
        "the outputs look like Fourier samples off the grid",
        UNIFORM_PROBE_COUNT + VALIDATION_QUERY_COUNT,
        partial(_fit_uniform_nufft, linear_map, template, rng),
    )


def fit_nufft(
    linear_map: LinearMap, operator: NufftOperator, rng: torch.Generator
) -> QueryDesign[NufftOperator | None]:
    """Alternate between the maps and each output's gain and frequency until the error stops decreasing."""
    directions, responses = yield from linear_map.query_random_directions(
        count_required_probes(operator), rng
    )
    measured, error = to_complex(responses), math.inf
    for _ in range(MAX_ITERATIONS):
        operator = _refine_frequencies(
            fit_sensitivity_maps(operator, directions, measured), directions, measured
        )
        predicted = operator.apply(directions)
        previous_error, error = error, float(((predicted - responses) * linear_map.inverse_tolerance).norm())
        if error > 0.8 * previous_error or linear_map.compute_error_ratio(predicted, responses) < 0.1:
            break
    is_valid = yield from linear_map.validate_operator(operator, rng, linear_map.approximation_error)
    return operator if is_valid else None


def _fit_uniform_nufft(
    linear_map: LinearMap, operator: NufftOperator, rng: torch.Generator
) -> QueryDesign[NufftOperator | None]:
    directions, responses = yield from linear_map.query_random_directions(UNIFORM_PROBE_COUNT, rng)
    for _ in range(MAX_ITERATIONS // 2):
        operator = _refine_frequencies(operator, directions, to_complex(responses))
    return operator if (yield from linear_map.validate_operator(operator, rng)) else None


def _build_template(estimate: FrequencyEstimate, frequencies: Tensor, shape: Shape) -> NufftOperator:
    fft_shape = tuple(next_fast_len(PADDING_FACTOR * length) for length in shape)
    nearest = estimate.build_template(frequencies, shape, fft_shape)
    return NufftOperator(
        nearest.sensitivity_maps, nearest.sample_indices, nearest.gains, fft_shape, frequencies
    )


def _refine_frequencies(operator: NufftOperator, directions: Tensor, measured: Tensor) -> NufftOperator:
    """Take one Gauss-Newton step in each output's gain and frequency."""
    images = directions.view(-1, *operator.shape)
    ramps = [(torch.arange(length, device=images.device) - length // 2) / length for length in operator.shape]
    factors = [torch.ones_like(images[0]), *torch.meshgrid(ramps, indexing="ij")]
    columns = torch.stack([to_complex(operator.apply((images * f).flatten(1))).T for f in factors], 2)
    gram = columns.mH @ columns
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal.add_(1e-12 * diagonal[:, :1] + (diagonal[:, :1] == 0))
    solution = torch.linalg.solve(gram, columns.mH @ measured.T[..., None])[..., 0]
    shifts = -(solution[:, 1:] / solution[:, :1]).imag.nan_to_num(0).clamp(-1, 1) / (2 * math.pi)
    gains = torch.view_as_real(torch.view_as_complex(operator.gains) * solution[:, 0])
    return replace(
        operator, gains=gains, frequencies=operator.frequencies + shifts / shifts.new_tensor(operator.shape)
    )
