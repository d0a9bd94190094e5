"""Posterior and prior predictions of the outputs that were not observed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zoapmc.formats.parameters import compute_statistics
from zoapmc.result import Result

MIN_FORECAST_RUNS = 50
"""The minimum run count for a 90% interval: with fewer, its endpoints are close to the sample extremes."""


@dataclass(frozen=True)
class Forecast:
    """The finite values of one output over the posterior runs and the prior runs."""

    name: str
    posterior: np.ndarray
    prior: np.ndarray


def iter_forecasts(result: Result) -> Iterator[Forecast]:
    """Yield the forecasts of `result`, those named in the job first. A complex output yields two."""
    if not (outputs := result.outputs):
        return
    shape = outputs.values.shape[1:]
    for flat_index in outputs.forecasts.tolist():
        index = np.unravel_index(flat_index, shape)
        name = f"y{list(map(int, index)) or ''}" if outputs.names is None else str(outputs.names[flat_index])
        posterior = outputs.values[(slice(None), *index)]
        prior = posterior[:0] if outputs.prior is None else outputs.prior[(slice(None), *index)]
        posterior, prior = (values[np.isfinite(values)] for values in (posterior, prior))
        if np.iscomplexobj(posterior):
            yield Forecast(f"{name}.real", posterior.real, prior.real)
            yield Forecast(f"{name}.imag", posterior.imag, prior.imag)
        else:
            yield Forecast(name, posterior, prior)


def build_forecast_row(forecast: Forecast) -> dict[str, str | float]:
    """Return the table row of `forecast`: a parameter's columns, and `runs`, the number of values."""
    statistics = compute_statistics(forecast.posterior, forecast.prior) if len(forecast.posterior) else {}
    return {"name": forecast.name, **statistics, "runs": len(forecast.posterior)}
