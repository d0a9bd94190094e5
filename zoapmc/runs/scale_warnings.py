"""Warnings that a prior's units or size do not match the data."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from zoapmc.problem.unknown import Unknown
from zoapmc.result import Parts

MAX_SCALE_RATIO = 10
"""A larger ratio between two scales suggests different units."""


def describe_scale_mismatch(data: Tensor, outputs: Tensor) -> str:
    """Return a warning if `data` exceed all `outputs` in magnitude by `MAX_SCALE_RATIO`, or else ""."""
    data_max, output_max = float(data.abs().max()), float(outputs.nan_to_num(0).abs().max())
    if not 0 < MAX_SCALE_RATIO * output_max < data_max:
        return ""
    return (
        f"The data reach {data_max:.3g}, but the simulator's outputs under this prior only {output_max:.3g}. "
        "If their units differ, rescale the data and their noise, or the prior: unknown.range does that "
        "for a diffusion prior."
    )


def iter_prior_suitability_warnings(unknown: Unknown) -> Iterator[str]:
    for part in unknown.parts:
        yield from (f"'{part.name}': {text}" for text in (part.prior.get_warnings() if part.prior else []))


def iter_prior_warnings(unknown: Unknown, parts: Parts) -> Iterator[str]:
    """Yield the priors' warnings, and a warning per part whose sample range mismatches its prior's range."""
    yield from iter_prior_suitability_warnings(unknown)
    for part in unknown.parts:
        if not (part.prior and part.prior.value_range) or part.spec.transform:
            continue
        values = (
            parts[part.name]
            if part.active_mask is None
            else parts[part.name][:, part.active_mask.cpu().numpy()]
        )
        (low, high), (sample_min, sample_max) = part.prior.value_range, (np.min(values), np.max(values))
        if not (high - low) / MAX_SCALE_RATIO < sample_max - sample_min < MAX_SCALE_RATIO * (high - low):
            yield (
                f"The samples of '{part.name}' run from {sample_min:.3g} to {sample_max:.3g}, but its "
                f"prior is for values from {low:.3g} to {high:.3g}. Give the unknown's own 'range'."
            )
