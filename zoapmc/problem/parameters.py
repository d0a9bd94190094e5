"""An unknown whose elements each have a name, a transform and bounds, as in a PEST control file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.prior import Prior, PriorSpec
from zoapmc.problem.unknown import Part, PartSpec
from zoapmc.spec import Shape


@dataclass(frozen=True)
class ParameterTable:
    names: list[str]
    groups: list[str]
    is_log: np.ndarray
    """Whether the prior describes the base-10 logarithm of each value."""
    lower: np.ndarray
    upper: np.ndarray
    """`lower` and `upper` are in physical units."""
    prior: Callable[[PriorSpec | None, Shape], PriorSpec]
    """Returns the prior to use, given the job's prior (or None) and the shape."""


def apply_log_transform(values: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    """Return physical `values`, with parameters along the last axis, in log10 where `is_log`."""
    with np.errstate(divide="ignore"):
        return np.where(is_log, np.log10(np.maximum(values, 0)), values)


class ParameterPart(Part):
    """A part with per-element bounds.

    Independent normal elements are truncated as scalar parts are, by a smooth map from an unbounded latent.
    """

    def __init__(
        self, name: str, spec: PartSpec, prior: Prior, device: torch.device, parameters: ParameterTable
    ) -> None:
        super().__init__(name, spec.model_copy(update={"bounds": None}), prior, device)
        self.parameters = parameters
        limits = np.stack([parameters.lower, parameters.upper])
        limits = np.array(spec.bounds)[:, None] + 0 * limits if spec.bounds else limits
        self._is_log = torch.as_tensor(parameters.is_log, device=device).reshape(self.shape)
        self._limits = torch.as_tensor(limits, device=device).reshape(2, *self.shape)
        transformed_limits = torch.as_tensor(
            apply_log_transform(limits, parameters.is_log), device=device
        ).reshape(2, *self.shape)
        lower, upper = prior.encode(transformed_limits).flatten(1)
        if bool((is_empty := ~(lower < upper)).any()):
            first_name = parameters.names[int(is_empty.nonzero()[0])]
            raise JobError(f"The prior of '{first_name}' has no mass inside its bounds")
        center = prior.mean.flatten()
        is_out_of_bounds = ((center < lower) | (center > upper)) & self._is_log.flatten()
        if 2 * int(is_out_of_bounds.sum()) > int(self._is_log.sum()):
            first_name = parameters.names[int(is_out_of_bounds.nonzero()[0])]
            raise JobError(
                f"The prior lies outside the bounds of most log parameters, such as '{first_name}'. "
                "It should describe their logarithms to base ten."
            )
        self._apply_bounds(lower, upper, is_independent=bool(spec.prior and spec.prior.type == "normal"))

    def to_physical(self, latent: Tensor) -> Tensor:
        value = super().to_physical(latent)
        return (10**value).where(self._is_log, value).clamp(*self._limits.to(value.dtype))
