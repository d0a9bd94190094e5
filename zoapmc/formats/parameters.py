"""Summary statistics of a result's scalar parts."""

from dataclasses import replace

import numpy as np

from zoapmc.result import Result

QUANTILES = {"q05": 0.05, "q25": 0.25, "median": 0.5, "q75": 0.75, "q95": 0.95}


def compute_statistics(samples: np.ndarray, prior: np.ndarray | None = None) -> dict[str, float]:
    """Return the mean, std and quantiles of `samples`.

    With `prior` samples, add their 90% interval and `narrowing`, its width divided by the posterior's.
    """
    statistics = {"mean": samples.mean(), "std": samples.std(ddof=int(len(samples) > 1))}
    statistics |= zip(QUANTILES, np.quantile(samples, list(QUANTILES.values())), strict=True)
    if prior is not None and len(prior):
        low, high = np.quantile(prior, [0.05, 0.95])
        width = statistics["q95"] - statistics["q05"]
        statistics |= {
            "prior_q05": low,
            "prior_q95": high,
            "narrowing": (high - low) / width if width else np.nan,
        }
    return {key: float(value) for key, value in statistics.items()}


def get_parameter_names(result: Result) -> list[str]:
    """Return the element names of a single-part result, if the simulator's files define them."""
    names = result.details.get("parameter_names")
    return [] if names is None else np.char.decode(names, "utf-8").tolist()


def split_named_parameters(result: Result) -> Result:
    """Return `result` with each named element as a scalar part."""
    if not (names := get_parameter_names(result)):
        return result
    ((part, samples),) = result.parts.items()
    parts = dict(zip(names, samples.reshape(len(samples), -1).T, strict=True))
    truth = dict(zip(names, result.truth[part].ravel(), strict=True)) if result.truth else {}
    return replace(result, parts=parts, has_parts=True, truth=truth, prior_samples={}, details={})


def build_parameter_rows(result: Result) -> list[dict[str, str | float]]:
    result = split_named_parameters(result).as_real()
    rows: list[dict[str, str | float]] = []
    for name, samples in result.parts.items():
        if samples.ndim == 1:
            truth = {"truth": float(result.truth[name].item())} if name in result.truth else {}
            rows.append(
                {"name": name, **compute_statistics(samples, result.prior_samples.get(name)), **truth}
            )
    return rows
