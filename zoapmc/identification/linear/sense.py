"""Detection of Fourier samples on a grid, of the input times a few sensitivity maps.

Impulse responses give each output's map and frequency. Random probes then give the maps by least squares.
"""

import math
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from zoapmc.identification.linear.frequencies import PAIR_COUNT, estimate_frequencies, find_fft_shape
from zoapmc.identification.linear.linear_map import LinearMap, StructureCandidate
from zoapmc.numerics.linalg import solve_cg
from zoapmc.operators.sense import SenseOperator, to_complex
from zoapmc.queries import QueryDesign

OVERSAMPLING = 4
"""Responses for each element of a map. At 4, the least squares have a condition number of about 9."""
EXTRA_PROBE_COUNT = 6
"""Each output's gain takes one response, and a few more separate the gains from the maps."""
HELD_OUT_COUNT = 6
RELATIVE_TOLERANCE = 1e-4
"""The relative error of an output that single precision explains."""
RETRY_PAIR_COUNT = 12
"""Maps with few distinct values may agree at the first PAIR_COUNT pairs of elements."""

Operator = TypeVar("Operator", bound=SenseOperator)


def detect_sense(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[StructureCandidate | None]:
    if (template := (yield from _estimate_template(linear_map, PAIR_COUNT))) is None:
        return None
    return StructureCandidate(
        f"the outputs look like Fourier samples through {template.map_count} windows",
        count_required_probes(template) + HELD_OUT_COUNT,
        partial(_fit_with_retry, linear_map, template, rng),
    )


def fit_sense(
    linear_map: LinearMap, operator: SenseOperator, rng: torch.Generator
) -> QueryDesign[SenseOperator | None]:
    """Fit maps and gains by alternating least squares. Return None unless held-out probes are predicted."""
    probe_count, weights = count_required_probes(operator) + HELD_OUT_COUNT, linear_map.inverse_tolerance
    directions, responses = yield from linear_map.query_random_directions(probe_count, rng)
    training, measured = directions[HELD_OUT_COUNT:], to_complex(responses[HELD_OUT_COUNT:])
    magnitude = (responses * weights).square().mean(0).sqrt()
    for _ in range(3):
        operator = fit_sensitivity_maps(operator, training, measured)
        predicted = to_complex(operator.apply(training))
        factors = (predicted.conj() * measured).sum(0) / predicted.abs().square().sum(0).clamp(min=1e-300)
        gains = torch.view_as_real(torch.view_as_complex(operator.gains) * factors)
        operator = operator.replace_weights(operator.sensitivity_maps, gains)
        error = (operator.apply(directions[:HELD_OUT_COUNT]) - responses[:HELD_OUT_COUNT]) * weights
        excess = error.square().mean(0).sqrt() - 5 * linear_map.noise_std
        if bool((excess <= RELATIVE_TOLERANCE * (magnitude + 0.1 * magnitude.mean())).all()):
            return operator
    return None


def count_required_probes(operator: SenseOperator) -> int:
    """Return the number of probes that determine the map with the fewest distinct samples."""
    size = math.prod(operator.shape)
    bins = _compute_frequency_bins(operator)[operator.gains.any(1)].unique()
    return math.ceil(OVERSAMPLING * size / max(int((bins // size).bincount().min()), 1)) + EXTRA_PROBE_COUNT


def fit_sensitivity_maps(operator: Operator, directions: Tensor, measured: Tensor) -> Operator:
    """Add the least-squares correction to the maps, in single precision and with equal weight in each bin."""
    gains, bins, sampler = (
        torch.view_as_complex(operator.gains),
        _compute_frequency_bins(operator),
        operator.sampler,
    )
    is_active, maps = gains != 0, operator.sensitivity_maps
    weights = is_active / bins[is_active].bincount(minlength=int(bins.max()) + 1)[bins].clamp(min=1).float()
    residual = (measured - to_complex(operator.apply(directions))) / gains.where(is_active, 1) * is_active
    chunks = directions.float().reshape(-1, 1, *operator.shape).split(sampler.chunk_size)

    def back_project(samples: Tensor) -> Tensor:
        pairs = zip(chunks, (samples * weights).split(sampler.chunk_size), strict=True)
        total = sum(sampler.sample_adjoint(rows).mul_(chunk).sum(0) for chunk, rows in pairs)
        return torch.view_as_real(torch.as_tensor(total, device=samples.device)).reshape(1, -1)

    def apply_normal_matrix(row: Tensor) -> Tensor:
        trial_maps = to_complex(row).view(maps.shape[:-1])
        return back_project(torch.cat([sampler.sample(chunk * trial_maps) for chunk in chunks]))

    scale = residual.abs().max().clamp(min=1e-300)
    rhs = back_project((residual / scale).to(torch.complex64))
    correction = solve_cg(apply_normal_matrix, rhs, 1e-4 * float(rhs.square().mean().sqrt()), 60)
    return operator.replace_weights(maps + scale * correction.view_as(maps), operator.gains)


def _fit_with_retry(
    linear_map: LinearMap, template: SenseOperator, rng: torch.Generator
) -> QueryDesign[SenseOperator | None]:
    if operator := (yield from fit_sense(linear_map, template, rng)):
        return operator
    refined = yield from _estimate_template(linear_map, RETRY_PAIR_COUNT)
    if refined is None or refined.map_count <= template.map_count:
        return None
    return (yield from fit_sense(linear_map, refined, rng))


def _estimate_template(linear_map: LinearMap, pair_count: int) -> QueryDesign[SenseOperator | None]:
    if (estimate := (yield from estimate_frequencies(linear_map, pair_count))) is None:
        return None
    frequencies, shape = estimate.relative_frequencies, linear_map.shape
    if not all(fft_shape := find_fft_shape(frequencies, shape)):
        return None
    center, lengths = frequencies.new_tensor(shape) // 2, frequencies.new_tensor(fft_shape)
    phases = torch.exp(2j * math.pi * ((frequencies * lengths).round() / lengths @ center))
    return replace(estimate, gains=estimate.gains * phases).build_template(frequencies, shape, fft_shape)


def _compute_frequency_bins(operator: SenseOperator) -> Tensor:
    """Return each output's index in spectra without padding. Outputs in one bin are nearly redundant."""
    bins, *wavenumbers = torch.unravel_index(
        operator.sample_indices, (operator.map_count, *operator.fft_shape)
    )
    for wavenumber, length, fft_length in zip(wavenumbers, operator.shape, operator.fft_shape, strict=True):
        bins = bins * length + wavenumber * length // fft_length
    return bins
