"""The checks of a surrogate model and of the samples drawn under it. docs/verdict.md lists them."""

import math

from torch import Tensor

from zoapmc.result import Check

RESUME_ADVICE = "Raise sampler.max_queries and use --resume."
MAX_DRIFT = 0.8
MAX_ROUNDING = 1.5
"""A stated noise that is all rounding gives about 1."""
_UNCONFIRMED = (
    "True queries of the samples did not confirm the model of the simulator, so their spread may be wrong. "
    + RESUME_ADVICE
)


def compute_dispersion(log_weights: Tensor) -> float:
    """Return the dispersion of log importance weights. It is 0 if the surrogate's posterior is the true one.

    It is the mean absolute deviation, scaled to a Gaussian's standard deviation, so outliers count in full.
    """
    known = log_weights[~log_weights.isnan()]
    if len(known) < max(4, len(log_weights) / 2):
        return math.nan
    known = known.clamp(min=float(known.max()) - 1e3)
    dispersion = 1.25 * float((known - known.median()).abs().mean())
    return dispersion if math.isfinite(dispersion) else math.inf


def get_max_dispersion(input_size: int) -> float:
    """Divided among the unknowns, this dispersion shifts each by a quarter of its standard deviation."""
    return min(2.0, max(0.5, math.sqrt(input_size) / 4))


def check_dispersion(value: float, input_size: int) -> Check:
    return Check("surrogate_scatter", value, get_max_dispersion(input_size), _UNCONFIRMED)


def check_corrected_dispersion(value: float, input_size: int) -> Check:
    """Corrected samples fit by their own queries, so the threshold has no upper limit."""
    reason = (
        "One Jacobian, with a correction of each sample, does not describe the simulator across the "
        f"posterior, so the spread may be wrong. {RESUME_ADVICE}"
    )
    return Check("correction_scatter", value, max(0.5, math.sqrt(input_size) / 4), reason)


def check_model_error(value: float, threshold: float) -> Check:
    """Return the `model_error` check. `value` is the mean squared error of an output, in noise units."""
    return Check("model_error", value, threshold, _UNCONFIRMED)


def check_failures(fraction: float) -> Check:
    reason = (
        "The simulator fails in a region that the samples reach, and some of them may lie in it. "
        f"Exclude it by bounds or the prior. Or: {RESUME_ADVICE}"
    )
    return Check("failed_samples", fraction, 0, reason)


def check_drift(value: float) -> Check:
    return Check(
        "drift", value, MAX_DRIFT, f"The samples were still moving from round to round. {RESUME_ADVICE}"
    )


def check_unseen_modes(probability: float, threshold: float) -> Check:
    reason = f"Independent starts have not agreed on the modes, so one may be missing. {RESUME_ADVICE}"
    return Check("unconfirmed_modes", probability, threshold, reason)


def check_mirrored_mode(ratio: float) -> Check:
    """Return the `mirrored_mode` check.

    `ratio` is the excess misfit at the prior's mean over that at the mode's mirror image.
    """
    reason = (
        "The samples' mirror image about the prior's mean fits too, and that mode was not sampled. "
        "Bounds or a prior that exclude it would fix this."
    )
    return Check("mirrored_mode", ratio, 4, reason)


def check_temperature(value: float) -> Check:
    """Return the `left_over_misfit` check.

    `value` is the factor on the noise variance under which the samples were drawn.
    """
    reason = (
        "The optimiser stopped above the noise level, and the remaining misfit counted as noise, so the "
        f"samples spread too much. {RESUME_ADVICE}"
    )
    return Check("left_over_misfit", value, 2, reason)


def check_rounding(value: float) -> Check:
    """Return the `rounding` check.

    `value` is the error of a deterministic simulator's linear model, in noise units.
    """
    reason = (
        "The simulator's rounding exceeds the noise and was treated as more noise, so the spread may be "
        "wrong. Keep more digits, or give measurement.step."
    )
    return Check("rounding", value, MAX_ROUNDING, reason)


def check_exactness(reason: str, is_exact: bool = False) -> Check:
    return Check("inexact_route", float(not is_exact), 0, reason)
