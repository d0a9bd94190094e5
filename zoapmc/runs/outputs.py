"""The complete simulator outputs of samples, as stored in a result."""

from typing import Any

import numpy as np

from zoapmc.blackbox.runner import NO_VALUE_MAGNITUDE
from zoapmc.blackbox.simulator import Simulator
from zoapmc.problem.labels import Labels
from zoapmc.result import Outputs

MAX_UNNAMED_FORECASTS = 20_000
"""If more outputs than this are unobserved, `solve` lists only the forecasts that the job names."""


def mask_invalid_outputs(values: np.ndarray, spec: Any, simulator: Simulator, labels: Labels) -> np.ndarray:
    """Return `values`, of shape (n, *shape), with NaN for the simulator's no-data markers and zero for
    padding.
    """
    values = np.where(_compute_support_mask(values, simulator, labels).reshape(values.shape[1:]), values, 0)
    markers = getattr(spec, "invalid", None)
    is_invalid = ~(np.abs(values) < np.float64(np.inf if markers == () else NO_VALUE_MAGNITUDE * (1 - 1e-7)))
    for marker in markers or ():
        is_invalid |= np.isclose(values, marker, rtol=1e-7, atol=0)
    return np.where(is_invalid, np.nan, values)


def build_outputs(
    values: np.ndarray,
    rows: np.ndarray,
    is_forecast: np.ndarray,
    simulator: Simulator,
    labels: Labels,
    max_unnamed_count: float = np.inf,
) -> Outputs:
    """Return the outputs with their forecast indices: the named forecasts, then those in the flat
    `is_forecast`.
    """
    indices = {name: index for index, name in enumerate(labels.names or ())}
    named = np.array([indices[name] for name in dict.fromkeys(labels.forecasts) if name in indices], int)
    unnamed = np.setdiff1d(
        np.flatnonzero(is_forecast & _compute_support_mask(values, simulator, labels)), named
    )
    forecasts = np.concatenate([named, unnamed]) if len(unnamed) <= max_unnamed_count else named
    return Outputs(values, rows, forecasts, None if labels.names is None else np.array(labels.names))


def _compute_support_mask(values: np.ndarray, simulator: Simulator, labels: Labels) -> np.ndarray:
    """Return a flat mask that excludes padding: entries that the simulator neither measures nor names."""
    if simulator.measured_mask is None or labels.names:
        return np.ones(values[0].size, bool)
    return np.broadcast_to(simulator.measured_mask, values.shape[1:]).ravel()
