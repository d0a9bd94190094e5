"""Goodness of fit of the samples' true simulator outputs to the data."""

import math

import torch
from scipy import special
from torch import Tensor

from zoapmc.problem.likelihood import Likelihood
from zoapmc.problem.noise import Poisson, ScalarMisfit, StudentT
from zoapmc.problem.quantized import Bernoulli
from zoapmc.result import Check

FALSE_POSITIVE_RATE = 1e-4
"""The probability that noise alone exceeds the threshold."""
MIN_CHI2_THRESHOLD = 1.5
"""The threshold of reduced χ² for many observations, since no noise level is known exactly."""
MAX_OUTLIER_FRACTION = 0.2
"""The fraction of the data excluded as outliers under a Student-t likelihood."""


def build_unmeasured_fit_check(reason: str) -> Check:
    return Check("fit", math.nan, MIN_CHI2_THRESHOLD, reason, is_fatal=True)


def check_goodness_of_fit(
    likelihood: Likelihood, outputs: Tensor, expected_chi2: float, unknown_count: int
) -> Check:
    """Return the `fit` check of `outputs`, the fitted entries of successfully evaluated samples, of shape (n,
    m).
    """
    if isinstance(likelihood, ScalarMisfit):
        return _check_misfit_dispersion(likelihood.compute_misfit(outputs), unknown_count)
    count = _count_degrees_of_freedom(likelihood, outputs)
    threshold = expected_chi2 * max(
        MIN_CHI2_THRESHOLD, float(special.chdtri(count, FALSE_POSITIVE_RATE)) / count
    )
    reason = (
        f"The samples do not fit the data: χ² is {float(likelihood.compute_chi2(outputs).mean()):.3g}, "
        f"where a fit gives about {expected_chi2:.2g}. The budget may be too small, the noise understated, "
        "or the prior or the simulator wrong for these data."
    )
    return Check(
        "fit", float(_compute_discrepancy(likelihood, outputs).mean()), threshold, reason, is_fatal=True
    )


def _count_degrees_of_freedom(likelihood: Likelihood, outputs: Tensor) -> float:
    if isinstance(likelihood, Bernoulli):
        return likelihood.compute_degrees_of_freedom(outputs[0])
    return max(int((likelihood.compute_standardized_residuals(outputs[:1]) != 0).sum()), 1)


def _compute_discrepancy(likelihood: Likelihood, outputs: Tensor) -> Tensor:
    """Return reduced χ² per row, or its analog for Poisson and heavy-tailed noise."""
    if isinstance(likelihood, Poisson):
        return 2 * likelihood.compute_misfit(outputs) / likelihood.count_data_entries(outputs)  # the deviance
    if isinstance(likelihood, StudentT):
        tail_probabilities = special.stdtr(
            likelihood.degrees_of_freedom, -likelihood.standardize(outputs).abs().cpu().numpy()
        )
        squares = torch.from_numpy(special.ndtri(tail_probabilities.clip(min=1e-300))).square().sort(1).values
        count = int(likelihood.count_data_entries(outputs).max())
        outlier_count = int(MAX_OUTLIER_FRACTION * count)
        return squares[:, : squares.shape[1] - outlier_count].sum(1) / (count - outlier_count)
    return likelihood.compute_chi2(outputs)


def _check_misfit_dispersion(misfits: Tensor, unknown_count: int) -> Check:
    """Check the mean excess of `misfits` over their minimum. A scalar misfit has no absolute scale, but its
    posterior std is about √(unknown_count/2).
    """
    excess = float((misfits - misfits.min()).nan_to_num(math.inf, math.inf).mean())
    reason = (
        f"The samples do not fit the data: their misfit is on average {excess:.3g} above that of the best "
        "of them. Raise sampler.max_queries."
    )
    return Check("fit", excess, 10.0 + 2 * unknown_count, reason, is_fatal=True)
