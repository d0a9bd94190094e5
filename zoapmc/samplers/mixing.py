"""Convergence checks of independent chains, from their states at two times."""

import math

import torch
from scipy.special import ndtri
from torch import Tensor

from zoapmc.result import Check

PRINCIPAL_AXIS_COUNT = 4
"""The leading principal axes are tested beside the elements, since they reveal separate modes."""
FALSE_POSITIVE_RATE = 1e-3
AUTOCORRELATION_TOLERANCE = 0.3
"""The correlation that is allowed beyond sampling error."""
DRIFT_TOLERANCE = 0.1
"""The shift, in standard deviations, that is allowed beyond sampling error."""
MAX_AUTOCORRELATION = 0.8
MAX_DRIFT = 1.0
"""These cap the thresholds. With a larger sampling error, the chains are too few to show convergence."""


def check_mixing(before: Tensor, after: Tensor, advice: str) -> list[Check]:
    """Return the checks of autocorrelation and drift, each the worst over many statistics of the chains.

    Row i of `before` and `after`, of (n, d), is chain i. `advice` ends each check's reason.
    """
    if len(after) < 4:
        reason = (
            f"Convergence cannot be checked with {len(after)} chains. Raise sampler.samples to at least 4."
        )
        return [Check("memory", math.nan, AUTOCORRELATION_TOLERANCE, reason)]
    first, second = _compute_statistics(before.double(), after.double())
    critical_z = -float(ndtri(FALSE_POSITIVE_RATE / first.shape[1]))
    pooled_std = ((first.var(0) + second.var(0)) / 2).sqrt().clamp(min=1e-300)
    drift = float(((second - first).mean(0).abs() / pooled_std).max())
    autocorrelation = float((_standardize(first) * _standardize(second)).mean(0).max())
    return [
        Check(
            "memory",
            autocorrelation,
            min(
                MAX_AUTOCORRELATION,
                math.tanh(AUTOCORRELATION_TOLERANCE + critical_z / math.sqrt(len(after) - 3)),
            ),
            f"The chains mixed slowly or never switched modes (autocorrelation {autocorrelation:.2g}), so "
            f"the standard deviations or the modes' weights may be wrong. {advice}",
        ),
        Check(
            "drift",
            drift,
            min(MAX_DRIFT, DRIFT_TOLERANCE + critical_z * math.sqrt(2 / len(after))),
            f"The chains drifted by {drift:.2g} standard deviations, so they have not converged or are too "
            f"few to show it. {advice}",
        ),
    ]


def _compute_statistics(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """Return the elements, the norm, their absolute deviations, and the principal components."""
    both = _standardize(torch.cat([before, after]))
    count = len(before)
    axes = torch.linalg.svd(both[:count][:256], full_matrices=False)[2][:PRINCIPAL_AXIS_COUNT]
    # The axes are fitted to `before`, so they can test only autocorrelation, and not drift.
    components = torch.cat([_standardize(state @ axes.T) for state in both.chunk(2)])
    statistics = torch.cat([both, both.norm(dim=1, keepdim=True)], 1)
    statistics = torch.cat([statistics, (statistics - statistics.median(0).values).abs(), components], 1)
    return statistics[:count], statistics[count:]


def _standardize(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-300)
