"""The result of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

Parts = dict[str, np.ndarray]
Verdict = Literal["verified", "approximate", "failed"]
NO_VERDICT_REASON = "This result was made before zoapmc checked its runs. Run the job again for a verdict."


def get_noise_metric_name(group: str | None) -> str:
    """Return the name of the metric that holds the estimated noise level of `group`."""
    return "noise_std" if group is None else f"{group}.noise_std"


@dataclass(frozen=True)
class Fit:
    """The data and the simulator's outputs at returned samples, as real vectors of the observed entries."""

    data: np.ndarray
    outputs: np.ndarray
    """Shape (verified samples, m)."""
    residuals: np.ndarray
    """In noise standard deviations; shape (verified samples, m′)."""
    names: np.ndarray | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    """`names`, `groups` and `times` have shape (m,), or are None if the measurement lacks them."""
    has_dates: np.ndarray | None = None
    """A true scalar if `times` are dates, in days since 1970-01-01."""
    query_indices: np.ndarray | None = None
    """The index of the query that gave each of `outputs`, which determined its seed."""


@dataclass(frozen=True)
class Outputs:
    """The complete simulator outputs of the samples that were evaluated."""

    values: np.ndarray
    """Shape (runs, *output shape), with NaN where the simulator returned no value."""
    rows: np.ndarray
    """The sample index of each run."""
    forecasts: np.ndarray
    """The indices of the forecasts in the flattened output."""
    names: np.ndarray | None = None
    """The name of each entry of the flattened output."""
    prior: np.ndarray | None = None
    """The outputs of prior draws, if any were requested."""


@dataclass(frozen=True)
class Check:
    """A statistic that must not exceed its threshold. `value` is NaN if it could not be measured."""

    name: str
    value: float
    threshold: float
    reason: str
    """What it means if the check does not pass, and what to do next."""
    is_fatal: bool = False
    """Whether a value above the threshold means that the samples do not fit the data or the prior."""

    @property
    def passed(self) -> bool:
        return bool(self.value <= self.threshold)

    @property
    def figure(self) -> float:
        """`value`, under its key in `summary.json`."""
        return self.value

    @property
    def limit(self) -> float:
        """`threshold`, under its key in `summary.json`."""
        return self.threshold


@dataclass(frozen=True)
class Result:
    """Samples in physical units, with their cost, diagnostics and verdict."""

    parts: Parts
    """Samples by part, each of shape (n, *shape). Masked elements are NaN; categories are integers."""
    has_parts: bool
    """Whether the job named its parts. If not, there is one, and `samples` is that array."""
    job: dict[str, Any]
    """The resolved job, as JSON values."""
    seed: int
    versions: dict[str, str]
    queries: int
    failed_queries: int
    prior_evaluations: int
    seconds: float
    chi2: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    diagnostics: dict[str, float | int | str | bool] = field(default_factory=dict)
    """What the sampler found and chose, such as whether the simulator is linear."""
    warnings: list[str] = field(default_factory=list)
    history: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    """Rows of (queries so far, misfit). The misfit is reduced χ² wherever `chi2` is defined."""
    fit: Fit | None = None
    truth: Parts = field(default_factory=dict)
    prior_samples: Parts = field(default_factory=dict)
    """Prior draws of the scalar parts, to show how much the data narrowed them."""
    details: Parts = field(default_factory=dict)
    """The simulator's own arrays."""
    verdict: Verdict | None = None
    """None only in a stored result from before there were verdicts."""
    reason: str = NO_VERDICT_REASON
    """The explanation of the verdict, and what to do next."""
    checks: list[Check] = field(default_factory=list)
    outputs: Outputs | None = None
    job_folder: str | None = None
    """The directory that the job's commands and modules are relative to."""
    conflicts: list[str] = field(default_factory=list)
    """One message for each conflict between the prior and the data."""

    @property
    def samples(self) -> np.ndarray | Parts:
        return self._unwrap_parts(self.parts)

    @property
    def mean(self) -> np.ndarray | Parts:
        return self._unwrap_parts({name: values.mean(0) for name, values in self.parts.items()})

    @property
    def std(self) -> np.ndarray | Parts:
        """The standard deviation of the samples; for complex ones, the RMS distance from their mean."""
        return self._unwrap_parts({name: v.std(0, ddof=int(len(v) > 1)) for name, v in self.parts.items()})

    def as_real(self, with_magnitudes: bool = False) -> "Result":
        """Return the result with each complex part split into `NAME.real` and `NAME.imag`.

        `with_magnitudes` adds `NAME.abs`. Tables and figures use this form.
        """
        complex_names = {name for name, values in self.parts.items() if np.iscomplexobj(values)}
        views: dict[str, Callable[[np.ndarray], np.ndarray]] = {".abs": np.abs} if with_magnitudes else {}
        views |= {".real": np.real, ".imag": np.imag}
        parts, truth = (
            {
                name + suffix: view(values)
                for name, values in arrays.items()
                for suffix, view in (views if name in complex_names else {"": np.asarray}).items()
            }
            for arrays in (self.parts, self.truth)
        )
        return replace(self, parts=parts, truth=truth, has_parts=True) if complex_names else self

    def _unwrap_parts(self, parts: Parts) -> np.ndarray | Parts:
        return parts if self.has_parts else next(iter(parts.values()))
