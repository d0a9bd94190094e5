"""Construction of the fitted entries and their likelihood from a job's `measurement` section."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, detect_format
from zoapmc.problem.correlated import CorrelatedErrors, read_covariance
from zoapmc.problem.inequalities import InequalityGaussian
from zoapmc.problem.labels import Column, Labels, read_table_labels
from zoapmc.problem.likelihood import Likelihood
from zoapmc.problem.noise import (
    Gaussian,
    GroupedMarginalizedGaussian,
    IndependentNoise,
    MarginalizedGaussian,
    Poisson,
    ScalarMisfit,
    StudentT,
)
from zoapmc.problem.output_layout import OutputLayout
from zoapmc.problem.quantized import Bernoulli, QuantizedGaussian
from zoapmc.spec import Positive, Shape, ShapeKey, Spec

MIN_RELATIVE_NOISE = 1e-12
"""The minimum noise as a fraction of a datum. Double precision cannot compute a closer fit."""
_LABEL_KEYS = ("name", "group", "time")
_COUNT_LIKELIHOODS = ("poisson", "bernoulli")
"""Likelihoods whose noise follows from the output itself."""
_ESTIMATE_KEYWORDS = ("estimate", "estimate-by-group")


def _classify_noise_key(value: Any) -> str:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, str):
        return "word" if value in _ESTIMATE_KEYWORDS else "array"
    return "number" if isinstance(value, int | float) else "array"


NoiseKey = Annotated[
    Annotated[Positive, Tag("number")]
    | Annotated[Literal["estimate", "estimate-by-group"], Tag("word")]
    | Annotated[ArrayFile, Tag("array")],
    Discriminator(_classify_noise_key),
]


class MeasurementSpec(Spec):
    file: Annotated[list[ArrayFile], BeforeValidator(lambda v: v if isinstance(v, list) else [v])] = Field(
        default_factory=list
    )
    shape: ShapeKey | None = None
    mask: ArrayFile | None = None
    likelihood: Literal["gaussian", "student-t", "poisson", "bernoulli", "misfit"] = "gaussian"
    noise_std: NoiseKey | None = None
    noise_relative: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    covariance: ArrayFile | None = None
    step: Positive | None = None
    """The quantization step of the data."""
    degrees_of_freedom: Positive = 4
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0
    name: Column | None = None
    group: Column | None = None
    time: Column | None = None
    """`name`, `group` and `time` are columns of the measurement's table."""

    @model_validator(mode="wrap")
    @classmethod
    def _nest_read_options(cls, data: Any, handler: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("file"), str | Path):
            read_options = {key: value for key, value in data.items() if key in ArrayFile.model_fields}
            data = {key: value for key, value in data.items() if key not in read_options} | {
                "file": read_options
            }
        if isinstance(data, dict) and isinstance(table := data.get("file"), dict):
            labels = {key: value for key, value in table.items() if key in _LABEL_KEYS}
            table = {key: value for key, value in table.items() if key not in labels}
            data = labels | data | {"file": table}
            if (
                isinstance(noise := data.get("noise_std"), dict)
                and "file" not in noise
                and "columns" in noise
            ):
                data["noise_std"] = table | noise
        return handler(data)

    @model_validator(mode="after")
    def _check_likelihood_keys(self) -> Self:
        if self.likelihood in (*_COUNT_LIKELIHOODS, "misfit") and (self.noise_std or self.noise_relative):
            raise ValueError(f"the {self.likelihood} likelihood takes no noise level")
        if self.likelihood == "misfit" and (self.file or self.mask or self.holdout):
            raise ValueError("a simulator that returns the misfit holds the data itself: give no file")
        if self.covariance and (self.noise_std or self.noise_relative):
            raise ValueError("'covariance' defines the whole noise: omit noise_std and noise_relative")
        if self.covariance and self.likelihood != "gaussian":
            raise ValueError(f"'covariance' is for the gaussian likelihood, not for {self.likelihood}")
        if self.step and (self.likelihood != "gaussian" or self.covariance or self.estimates_noise):
            raise ValueError("'step' requires independent gaussian noise of a known level, or with no noise")
        return self

    @property
    def estimates_noise(self) -> bool:
        return self.noise_std in _ESTIMATE_KEYWORDS

    def read_labels(self) -> Labels:
        return read_table_labels(self.file[0], self.name, self.group, self.time)


@dataclass(frozen=True)
class Observation:
    """A measurement that a simulator read from a file in a domain-specific format."""

    data: np.ndarray
    """In the shape of one output."""
    noise_std: np.ndarray | float | None = None
    likelihood: Likelihood | None = None
    """Replaces the job's likelihood. It sees every entry of the output."""
    held_out: np.ndarray | None = None
    """The mask for `measurement.holdout`, if the simulator excluded those entries from its calibration."""
    labels: Labels = field(default_factory=Labels)
    limits: np.ndarray | None = None
    """For data with inequalities, the lower and upper limit of each flat entry, of shape (2, entries).

    An output between its limits fits exactly. An ordinary entry has two equal limits.
    """


def view_as_real_rows(values: Tensor) -> Tensor:
    """Return flat `values` of shape (n, entries) as real rows, with complex entries as adjacent pairs."""
    return torch.view_as_real(values.resolve_conj()).flatten(1) if values.is_complex() else values


@dataclass(frozen=True)
class ObservedEntries:
    """A subset of the entries of the simulator's output, with their data and likelihood."""

    index: Tensor | None
    """Indices into the flattened output. None selects all of it."""
    likelihood: Likelihood
    measured: Tensor
    """The flat measured values, complex if the measurement is."""
    errors: CorrelatedErrors | None = None

    @cached_property
    def data(self) -> Tensor:
        """The measured values, transformed as `select_likelihood_inputs` transforms outputs."""
        return _whiten_as_real(self.measured[None], self.errors)[0]

    def gather_outputs(self, outputs: Tensor) -> Tensor:
        """Return these entries of the flat `outputs`, untransformed."""
        return outputs if self.index is None else outputs.gather(1, self.index.expand(len(outputs), -1))

    def select_likelihood_inputs(self, outputs: Tensor) -> Tensor:
        """Return these entries of `outputs` as likelihood input: real (n, m) rows with independent errors."""
        return _whiten_as_real(self.gather_outputs(outputs), self.errors)

    def compute_standardized_residuals(self, outputs: Tensor) -> Tensor:
        """Return the residual of each entry in units of its marginal noise std."""
        if self.errors:
            return view_as_real_rows(
                (self.gather_outputs(outputs) - self.measured) / self.errors.cholesky_factor.norm(dim=1)
            )
        return self.likelihood.compute_standardized_residuals(self.select_likelihood_inputs(outputs).double())


def _whiten_as_real(rows: Tensor, errors: CorrelatedErrors | None) -> Tensor:
    return view_as_real_rows(errors.whiten(rows) if errors else rows)


@dataclass(frozen=True)
class Measurement:
    shape: Shape
    is_complex: bool
    fitted: ObservedEntries
    held_out: ObservedEntries | None = None
    observed: np.ndarray | None = None
    """The flat mask of the observed entries, or None if all are observed."""
    is_flat_sequence: bool = False
    """Whether the file is a row-major sequence of numbers with no stored shape."""
    labels: Labels = field(default_factory=Labels)
    has_blanks: bool = False
    """Whether the file is a table with wholly blank rows or columns, which `skip_blanks` would leave out."""

    @cached_property
    def layout(self) -> OutputLayout:
        is_misfit = isinstance(self.fitted.likelihood, ScalarMisfit)
        return OutputLayout(self.shape, self.is_complex, self.is_flat_sequence, is_misfit, self.has_blanks)

    @classmethod
    def from_scalar_output(cls, sign: int, device: torch.device) -> "Measurement":
        """Return the measurement for a scalar output: a misfit (`sign` 1) or a log-density (`sign` −1)."""
        return cls(
            (),
            False,
            ObservedEntries(None, ScalarMisfit(sign), torch.zeros(1, dtype=torch.float64, device=device)),
        )


def read_observation(spec: MeasurementSpec) -> Observation:
    if len(spec.file) != 1:
        raise JobError(f"measurement.file should name one file for this simulator, not {len(spec.file)}")
    return Observation(spec.file[0].read(spec.shape), labels=spec.read_labels())


def build_measurement(
    spec: MeasurementSpec, observation: Observation, seed: int, device: torch.device
) -> Measurement:
    data = observation.data.astype(np.result_type(observation.data, np.float64))
    is_complex = np.iscomplexobj(data)
    if observation.likelihood:
        if (
            spec.mask
            or spec.holdout
            or spec.noise_std
            or spec.noise_relative
            or spec.covariance
            or spec.step
            or spec.likelihood != "gaussian"
        ):
            raise JobError("This simulator defines its own likelihood: 'measurement' takes only 'file'")
        flat = torch.as_tensor(data, device=device).flatten()
        return Measurement(data.shape, is_complex, ObservedEntries(None, observation.likelihood, flat))

    observation.labels.check_length(data.size)
    observed = ~np.isnan(data).ravel()
    if spec.mask:
        observed &= np.nan_to_num(spec.mask.read(data.shape)).ravel() != 0
    if not observed.any():
        raise JobError("The measurement has no observed entry: all are NaN, blank or masked")
    if np.isinf(data.ravel()[observed]).any():
        raise JobError("The measurement holds infinite values; write NaN where nothing was observed")
    if spec.likelihood == "bernoulli" and (is_non_binary := observed & ~np.isin(data, (0, 1)).ravel()).any():
        raise JobError(
            f"The bernoulli likelihood needs data that are 0 or 1, but entry {is_non_binary.argmax() + 1} is "
            f"{data.ravel()[is_non_binary.argmax()]:g}"
        )
    limits = _select_limits(spec, observation, observed)
    covariance = read_covariance(spec.covariance, observed) if spec.covariance else None
    std = covariance.std if covariance else compute_noise_std(spec, data, observed, observation.noise_std)
    groups = None
    if spec.noise_std == "estimate-by-group":
        groups, std = _build_noise_groups(observation.labels, np.abs(data).ravel(), observed)
    if spec.step and spec.step < MIN_RELATIVE_NOISE * np.abs(data.ravel()[observed]).max():
        raise JobError(f"measurement.step is {spec.step:g}, too small relative to the data to compute with")
    if not (spec.likelihood in _COUNT_LIKELIHOODS or spec.step or spec.estimates_noise):
        _check_noise_resolution(std.ravel(), np.abs(data).ravel(), observed)

    def build_entries(selection_mask: np.ndarray) -> ObservedEntries:
        index = np.flatnonzero(selection_mask)
        measured = torch.as_tensor(data.ravel()[index], device=device)
        errors = covariance.select_errors(selection_mask, device) if covariance else None
        component_index = index.repeat(1 + is_complex)
        likelihood = build_likelihood(
            spec,
            _whiten_as_real(measured[None], errors)[0],
            np.ones(len(component_index)) if errors else std.ravel()[component_index],
            None if groups is None else groups[component_index],
            None if limits is None else limits[:, component_index],
        )
        output_indices = None if selection_mask.all() else torch.as_tensor(index, device=device)
        return ObservedEntries(output_indices, likelihood, measured, errors)

    holdout_mask = np.zeros_like(observed)
    if observation.held_out is not None:
        holdout_mask = observation.held_out.ravel()
    elif spec.holdout:
        zeros_are_data = spec.likelihood in _COUNT_LIKELIHOODS or bool(spec.step)
        candidates = np.flatnonzero(observed & ((data.ravel() != 0) | zeros_are_data))
        count = math.ceil(spec.holdout * len(candidates))
        if not 0 < count < observed.sum():
            raise JobError(f"measurement.holdout: {observed.sum()} observations are too few to split")
        holdout_mask[np.random.default_rng(seed).choice(candidates, count, replace=False)] = True
    if groups is not None:
        _check_group_sizes(observation.labels, groups, observed, observed & ~holdout_mask)
    return Measurement(
        data.shape,
        is_complex,
        build_entries(observed & ~holdout_mask),
        build_entries(holdout_mask) if spec.holdout else None,
        None if observed.all() else observed,
        any(
            detect_format(file) in ("text", "excel", "raw") and file.order == "C" and file.file.exists()
            for file in spec.file
        ),
        observation.labels,
        _has_blanks(spec, data),
    )


def _select_limits(
    spec: MeasurementSpec, observation: Observation, observed: np.ndarray
) -> np.ndarray | None:
    """Return the limits of `observation` if an `observed` entry is an inequality, and otherwise None."""
    limits = observation.limits
    if limits is None or not (is_inequality := observed & (limits[0] < limits[1])).any():
        return None
    if spec.likelihood != "gaussian" or spec.estimates_noise or spec.covariance or spec.step:
        index, names = int(is_inequality.argmax()), observation.labels.names
        raise JobError(
            f"The observation {repr(names[index]) if names else index + 1} is an inequality, which needs "
            "independent gaussian noise of a known level. In 'measurement', give no other likelihood, "
            "no covariance, no step and no estimated noise_std."
        )
    return limits


def _has_blanks(spec: MeasurementSpec, data: np.ndarray) -> bool:
    if not any(
        detect_format(f) in ("text", "excel") and not f.skip_blanks and f.file.exists() for f in spec.file
    ):
        return False
    is_blank = np.isnan(np.atleast_2d(data))
    return bool(is_blank.all(-1).any() or is_blank.all(-2).any())


def compute_noise_std(
    spec: MeasurementSpec, data: np.ndarray, observed: np.ndarray, default: np.ndarray | float | None = None
) -> np.ndarray:
    """Return the noise std of each entry of `data`, per real component."""
    if spec.likelihood in _COUNT_LIKELIHOODS:
        counts = data.ravel()[observed]
        if np.iscomplexobj(counts) or (counts < 0).any():
            raise JobError(f"The {spec.likelihood} likelihood needs counts that are real and not negative")
        return np.ones(data.shape)
    if spec.estimates_noise:
        if spec.likelihood != "gaussian" or spec.noise_relative:
            raise JobError(
                f"noise_std: {spec.noise_std} is for the gaussian likelihood, with no noise_relative"
            )
        return np.full(data.shape, MIN_RELATIVE_NOISE * (np.abs(data.ravel()[observed]).mean() or 1.0))
    absolute = spec.noise_std.read(data.shape) if isinstance(spec.noise_std, ArrayFile) else spec.noise_std
    absolute = default if absolute is None else absolute
    if absolute is None and not (spec.noise_relative or spec.step):
        raise JobError("measurement.noise_std is missing: give a number, a file or 'estimate'")
    absolute = np.broadcast_to(0.0 if absolute is None else absolute, data.shape)
    if np.iscomplexobj(absolute):
        raise JobError("measurement.noise_std should be real: it is the noise of each real component")
    std: np.ndarray = np.hypot(absolute, spec.noise_relative * np.abs(data))
    is_invalid = observed & ~(np.isfinite(std) & ((std > 0) | bool(spec.step)) & (absolute >= 0)).ravel()
    if is_invalid.any():
        position = tuple(int(i) for i in np.unravel_index(is_invalid.argmax(), data.shape))
        raise JobError(
            f"measurement.noise_std should be positive and finite, but is {absolute[position]:g} "
            f"at entry {position}"
        )
    return std


def _build_noise_groups(
    labels: Labels, magnitudes: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's group index, and the lower bound on that group's noise std."""
    if labels.groups is None:
        raise JobError("noise_std: estimate-by-group needs groups: name their column as measurement.group")
    groups = np.unique(labels.groups, return_inverse=True)[1]
    means = np.bincount(groups, np.where(observed, magnitudes, 0)) / np.bincount(groups, observed).clip(min=1)
    return groups, MIN_RELATIVE_NOISE * np.where(means > 0, means, 1)[groups]


def _check_group_sizes(labels: Labels, groups: np.ndarray, observed: np.ndarray, fitted: np.ndarray) -> None:
    """Raise `JobError` if an observed group has fewer than two `fitted` entries."""
    if labels.groups and (is_undersized := observed & (np.bincount(groups, fitted) < 2)[groups]).any():
        raise JobError(
            f"noise_std: estimate-by-group needs several fitted values in each group, but "
            f"'{labels.groups[is_undersized.argmax()]}' has fewer than two. Merge it with another group."
        )


def _check_noise_resolution(std: np.ndarray, magnitudes: np.ndarray, observed: np.ndarray) -> None:
    """Raise `JobError` if `std` is too small relative to `magnitudes` for double precision.

    A zero datum uses the smallest nonzero magnitude, or the largest `std` if that is smaller.
    """
    reference_magnitudes = np.concatenate([magnitudes[observed & (magnitudes > 0)], [std[observed].max()]])
    min_std = np.maximum(
        MIN_RELATIVE_NOISE * np.where(magnitudes > 0, magnitudes, reference_magnitudes.min()), 1e-150
    )
    if (is_invalid := observed & (std < min_std)).any():
        entry = int(is_invalid.argmax())
        raise JobError(
            f"measurement.noise_std is {std[entry]:g} at entry {entry + 1}, too small to compute with. "
            f"For a value that is known exactly, give at least {1e4 * min_std[entry]:.0e}."
        )


def build_likelihood(
    spec: MeasurementSpec,
    data: Tensor,
    std: np.ndarray,
    groups: np.ndarray | None = None,
    limits: np.ndarray | None = None,
) -> IndependentNoise:
    scale = torch.as_tensor(std, dtype=torch.float64, device=data.device)
    if limits is not None:
        return InequalityGaussian(data, scale, *torch.as_tensor(limits, device=data.device))
    if spec.likelihood == "poisson":
        return Poisson(data)
    if spec.likelihood == "bernoulli":
        return Bernoulli(data)
    if spec.step:
        return QuantizedGaussian(data, scale, spec.step)
    if spec.likelihood == "student-t":
        return StudentT(data, scale, spec.degrees_of_freedom)
    if groups is not None:
        return GroupedMarginalizedGaussian(data, scale, torch.as_tensor(groups, device=data.device))
    return MarginalizedGaussian(data, scale) if spec.noise_std == "estimate" else Gaussian(data, scale)
