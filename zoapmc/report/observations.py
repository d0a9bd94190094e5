"""Tables of the worst-fitting observations, and of the fit by group."""

import numpy as np

from zoapmc.result import Fit

Row = dict[str, str | float]
_MAX_OBSERVATIONS = 10
_MAX_GROUPS = 30


def find_worst_observations(fit: Fit | None) -> list[Row]:
    """Return rows for the observations with the largest residuals, or none if they are unnamed.

    `residual` is the mean over the samples, in noise standard deviations.
    """
    if fit is None or fit.names is None:
        return []
    residuals, simulated = fit.residuals.mean(0), fit.outputs.mean(0)
    return [
        {
            "name": str(fit.names[i]),
            "measured": float(fit.data[i]),
            "simulated": float(simulated[i]),
            "residual": float(residuals[i]),
        }
        for i in np.argsort(-np.abs(residuals), kind="stable")[:_MAX_OBSERVATIONS]
    ]


def compute_group_fits(fit: Fit | None) -> list[Row]:
    """Return one row per group with its reduced χ² and mean residual, largest χ² first."""
    if fit is None or fit.groups is None:
        return []
    names, group_indices, counts = np.unique(fit.groups, return_inverse=True, return_counts=True)
    chi2, bias = (
        np.bincount(group_indices, values.mean(0)) / counts for values in (fit.residuals**2, fit.residuals)
    )
    return [
        {"name": str(names[i]), "count": int(counts[i]), "chi2": float(chi2[i]), "residual": float(bias[i])}
        for i in np.argsort(-chi2, kind="stable")[:_MAX_GROUPS]
    ]
