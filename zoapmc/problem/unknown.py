"""The unknown: one flat latent vector for samplers, named physical parts for simulators and users."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator, Field, SerializeAsAny, model_validator
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.prior import GaussianPrior, Prior, PriorSpec
from zoapmc.prior.discrete import DiscretePrior
from zoapmc.spec import Interval, Shape, ShapeKey, Spec, make_plugin_validator

DEFAULT_PART_NAME = "x"
"""The name of the only part of an unknown that has no `parts`."""
TensorFunction = Callable[[Tensor], Tensor]
TRANSFORMS: dict[str | None, tuple[TensorFunction, TensorFunction]] = {
    None: (lambda x: x, lambda x: x),
    "log": (lambda x: x.clamp(min=0).log(), torch.exp),
    "log10": (lambda x: x.clamp(min=0).log10(), lambda x: 10**x),
    "logit": (lambda x: x.clamp(0, 1).logit(), torch.sigmoid),
}
"""The pair (physical to transformed, transformed to physical) of each transform."""


def _check_finite(pair: tuple[float, float]) -> tuple[float, float]:
    if not all(map(math.isfinite, pair)):
        raise ValueError("should be finite")
    return pair


PriorSection = Annotated[SerializeAsAny[PriorSpec], make_plugin_validator(PriorSpec)]


class PartSpec(Spec):
    shape: ShapeKey | None = None
    range: Annotated[Interval, AfterValidator(_check_finite)] | None = None
    bounds: Interval | None = None
    transform: Literal["log", "log10", "logit"] | None = None
    mask: ArrayFile | None = None
    integer: bool | None = None
    complex: bool | None = None
    prior: PriorSection | None = None

    @model_validator(mode="after")
    def _check_integer_keys(self) -> Self:
        if self.integer and self.transform == "logit":
            raise ValueError("the logit transform allows no integer value for 'integer'")
        return self

    @model_validator(mode="after")
    def _check_complex_keys(self) -> Self:
        for key in ("bounds", "transform", "integer", "categories"):
            if self.complex and getattr(self, key, None):
                raise ValueError(f"a complex unknown takes no '{key}'")
        return self


class UnknownSpec(PartSpec):
    categories: Annotated[int, Field(ge=2)] | None = None
    parts: dict[str, PartSpec] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        other_keys = sorted(key for key, value in self if value is not None and key != "parts")
        if self.parts and other_keys:
            raise ValueError(f"with 'parts', '{other_keys[0]}' belongs inside each part")
        for name in self.parts or ():
            if not re.fullmatch(r"\w[\w .-]*", name):
                raise ValueError(f"the part name '{name}' may hold letters, digits, spaces and _ . - only")
        return self


def transform_interval(spec: PartSpec, pair: tuple[float, float]) -> tuple[float, float]:
    """Return the physical interval `pair` under `spec.transform`."""
    low, high = TRANSFORMS[spec.transform][0](torch.tensor(pair, dtype=torch.float64, device="cpu")).tolist()
    return low, high


class Part:
    """Maps latent values through the prior's units, the transform, the bounds and the mask."""

    def __init__(
        self,
        name: str,
        spec: PartSpec,
        prior: Prior | None,
        device: torch.device,
        discrete_prior: DiscretePrior | None = None,
    ) -> None:
        self.name, self.spec, self.prior, self.discrete_prior = name, spec, prior, discrete_prior
        self.device = device
        self.value_shape: Shape = spec.shape or ()
        """The shape of the physical values."""
        self.size = discrete_prior.sites if discrete_prior else math.prod(self.shape)
        mask = None if spec.mask is None else spec.mask.read(self.value_shape)
        self.active_mask = None if mask is None else torch.as_tensor(mask != 0, device=device)

        self.lower, self.upper = self.encode_interval(
            transform_interval(spec, spec.bounds or (-math.inf, math.inf))
        )
        if not bool((self.lower < self.upper).all()):
            raise JobError(f"The prior of '{name}' has no mass inside its bounds {list(spec.bounds or ())}")

        self.truncation: tuple[Tensor, Tensor] | None = None
        self._apply_bounds(self.lower, self.upper, is_independent=self.size == 1)

    def _apply_bounds(self, lower: Tensor, upper: Tensor, is_independent: bool) -> None:
        """Set the latent bounds to `lower` and `upper`, or replace them by a smooth truncation map.

        The map applies to Gaussian elements that are truncated independently, and leaves their latent
        unbounded.
        """
        self.lower, self.upper, endpoints = lower, upper, torch.stack([lower, upper])
        if not (isinstance(self.prior, GaussianPrior) and endpoints.isfinite().any()):
            return
        if parent := self.prior.get_untruncated_prior(lower, upper):
            lower, upper = parent.encode(self.prior.decode(endpoints.reshape(2, *self.shape))).reshape(2, -1)
            self.prior = parent
        if parent or is_independent:
            self.truncation = lower, upper
            self.lower, self.upper = torch.full_like(lower, -math.inf), torch.full_like(lower, math.inf)

    @property
    def shape(self) -> Shape:
        """The shape of the latent."""
        return self.value_shape

    def encode_interval(self, interval: tuple[float, float]) -> tuple[Tensor, Tensor]:
        """Return the endpoints of `interval`, given in transformed values, as flat latents."""
        endpoints = torch.tensor(interval, dtype=torch.float64, device=self.device).repeat_interleave(
            self.size
        )
        lower, upper = (
            (self._encode(endpoints.reshape(2, *self.shape)) if self.prior else endpoints).flatten().chunk(2)
        )
        return lower, upper

    def _encode(self, value: Tensor) -> Tensor:
        return self.prior.encode(value) if self.prior else value

    def _decode(self, latent: Tensor) -> Tensor:
        return self.prior.decode(latent) if self.prior else latent

    def _compute_feature(self, latent: Tensor) -> Tensor:
        return self._decode(latent)

    @property
    def data_range(self) -> float | None:
        """The width of the range of values, where the job or a network's record states one."""
        if self.spec.range:
            return self.spec.range[1] - self.spec.range[0]
        if self.prior and self.prior.value_range and not self.spec.transform:
            return self.prior.value_range[1] - self.prior.value_range[0]
        return None

    def compute_features(self, latent: Tensor) -> Tensor:
        """Return the transformed values of flat `latent` rows, on the latent's scale.

        A simulator is smoothest as a function of these.
        """
        if not self.prior:
            return latent
        latent = _truncate_normal(latent, *self.truncation) if self.truncation else latent
        low, high = self._reference_values
        values: Tensor = (2 * self._compute_feature(latent.reshape(-1, *self.shape)) - low - high) / (
            high - low
        )
        return values.reshape(latent.shape)

    @cached_property
    def _reference_values(self) -> Tensor:
        assert self.prior
        return self._decode(torch.stack([self.prior.mean - 1, self.prior.mean + 1]))

    def to_physical(self, latent: Tensor) -> Tensor:
        if self.discrete_prior:
            return self.discrete_prior.decode(latent).reshape(-1, *self.shape)
        latent = latent.reshape(-1, *self.shape)
        if not latent.is_floating_point():
            return latent
        if self.truncation:
            latent = _truncate_normal(latent, *self.truncation)
        if self.active_mask is not None:
            latent = torch.where(
                self.active_mask, latent, self.prior.mean.to(latent.dtype) if self.prior else 0
            )
        value = TRANSFORMS[self.spec.transform][1](self._decode(latent))
        return value.clamp(*self.spec.bounds) if self.spec.bounds else value


def _truncate_normal(normal: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map standard `normal` values to ones truncated to [`low`, `high`], using the more precise tail."""
    sign = torch.where(low > 0, -1.0, 1.0).double()
    cdf_low, cdf_high = (torch.special.ndtr(sign * edge) for edge in (low, high))
    quantile = torch.lerp(
        cdf_low, cdf_high, torch.special.ndtr(normal.reshape(len(normal), len(low)).double())
    )
    value: Tensor = sign * torch.special.ndtri(quantile.clamp(1e-300, 1 - 1e-16))
    return value.to(normal.dtype).reshape(normal.shape)


@dataclass(frozen=True)
class Unknown:
    parts: list[Part]
    has_parts: bool = False
    categories: int | None = None

    @property
    def discrete_prior(self) -> DiscretePrior | None:
        return self.parts[0].discrete_prior

    @property
    def latent_category_count(self) -> int | None:
        """The number of categories of the latent. A VQ prior has them though the physical values are real."""
        return self.discrete_prior.categories if self.discrete_prior else self.categories

    @property
    def has_integers(self) -> bool:
        return any(part.spec.integer for part in self.parts)

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def shape(self) -> Shape:
        """The shape of the only part, or flat if there are several."""
        return self.parts[0].shape if len(self.parts) == 1 else (self.size,)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor] | None:
        """The latent's lower and upper bounds, each of shape (d,), or None if it is unbounded."""
        lower, upper = torch.cat([p.lower for p in self.parts]), torch.cat([p.upper for p in self.parts])
        return (lower, upper) if bool(lower.isfinite().any() | upper.isfinite().any()) else None

    @cached_property
    def training_range(self) -> tuple[Tensor, Tensor] | None:
        """The latent's range in the training data of its network priors, or None if it has none."""
        if not any(part.prior and part.prior.value_range for part in self.parts):
            return None
        edges = [
            part.encode_interval((part.prior and part.prior.value_range) or (-math.inf, math.inf))
            for part in self.parts
        ]
        return torch.cat([edge[0] for edge in edges]), torch.cat([edge[1] for edge in edges])

    def clip(self, latent: Tensor) -> Tensor:
        return latent.clamp(*(limit.to(latent.dtype) for limit in self.bounds)) if self.bounds else latent

    def reflect(self, latent: Tensor) -> Tensor:
        """Return `latent` reflected at the bounds, so that no mass accumulates on them."""
        return self.clip(2 * self.clip(latent) - latent)

    def compute_features(self, latent: Tensor) -> Tensor:
        if self._is_affine:
            return latent
        return torch.cat([part.compute_features(part_latent) for part, part_latent in self.split(latent)], 1)

    def compute_feature_derivatives(self, point: Tensor) -> Tensor:
        """Return the derivative of each element's feature at `point`."""
        with torch.enable_grad():
            x = point[None].clone().requires_grad_()
            return torch.autograd.grad(self.compute_features(x).sum(), x)[0][0].clamp(min=1e-9)

    @cached_property
    def _is_affine(self) -> bool:
        """Whether `compute_features` is the identity, so that the per-part computation can be skipped."""
        probes = [(part, part.lower.new_full((1, part.size), 2.0)) for part in self.parts]
        return not self.has_integers and all(
            torch.allclose(part.compute_features(x), x) for part, x in probes
        )

    def split(self, latent: Tensor) -> list[tuple[Part, Tensor]]:
        return list(zip(self.parts, latent.split([part.size for part in self.parts], 1), strict=True))

    def to_physical(self, latent: Tensor) -> dict[str, Tensor]:
        """Return `latent` rows of shape (n, d) as physical parts of shape (n, *shape), within bounds."""
        return {part.name: part.to_physical(part_latent) for part, part_latent in self.split(latent)}
