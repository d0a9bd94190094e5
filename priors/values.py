"""Helpers for continuous priors: per-element settings, and the affine map to physical units."""

from contextlib import suppress
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Discriminator, Tag
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, detect_format
from zoapmc.numerics.basis import MatrixBasis, Spectrum
from zoapmc.prior import Prior
from zoapmc.spec import Finite, Shape

MIN_VARIANCE = 1e-12
"""The minimum variance in a spectrum. Smaller values are rounding error."""


def validate_increasing(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("give the lower value first, then a higher one")
    return pair


Interval = Annotated[tuple[Finite, Finite], AfterValidator(validate_increasing)]


def _get_union_tag(data: Any) -> str:
    if isinstance(data, str):
        with suppress(ValueError):
            data = float(data)
    return "<number>" if isinstance(data, int | float) else "<list>" if isinstance(data, list) else "<file>"


Values = Annotated[
    Annotated[Finite, Tag("<number>")]
    | Annotated[list[Any], Tag("<list>")]
    | Annotated[ArrayFile, Tag("<file>")],
    Discriminator(_get_union_tag),
]
"""One number for all elements, or a nested list or file with one for each."""


def to_real_tensor(data: Any, name: str, device: torch.device) -> Tensor:
    """Return `data` as a float64 tensor. Raise JobError, citing `name`, unless it is real and finite."""
    try:
        array = np.asarray(data).astype(np.float64, casting="same_kind", order="C")
    except (TypeError, ValueError):
        raise JobError(f"{name} should be a regular array of real numbers") from None
    if not np.isfinite(array).all():
        raise JobError(f"{name} holds NaN or infinite values")
    return torch.from_numpy(array).to(device)


def read_rows(source: ArrayFile, shape: Shape | None = None) -> np.ndarray:
    """Read `source`, skipping blank entries. Only tables and raw files are reshaped to `shape`."""
    if detect_format(source) in ("text", "excel"):
        return source.model_copy(update={"skip_blanks": True}).read(shape)
    return source.read(shape if detect_format(source) == "raw" else None)


def resolve_values(values: Values, name: str, shape: Shape, device: torch.device) -> Tensor:
    """Return `values`, the setting `name`, as a tensor of `shape`."""
    data = values.read(shape) if isinstance(values, ArrayFile) else values
    tensor = to_real_tensor(data, f"The prior's {name}", device)
    if tensor.ndim and tensor.shape != shape:
        raise JobError(f"The prior's {name} has shape {list(tensor.shape)}, not the unknown's {list(shape)}")
    return tensor.expand(shape)


def resolve_mean_and_std(
    mean: Values, std: Values, shape: Shape, device: torch.device
) -> tuple[Tensor, Tensor]:
    scale = resolve_values(std, "std", shape, device)
    if (scale <= 0).any():
        raise JobError(f"The prior's std must be positive (got {scale.min():g})")
    return resolve_values(mean, "mean", shape, device), scale


def broadcast_sigma(sigma: float | Tensor, x: Tensor) -> Tensor:
    """Return `sigma` with one value for each row of `x`, shaped to broadcast against `x`."""
    sigma = torch.as_tensor(sigma, dtype=x.dtype, device=x.device)
    return sigma.reshape(-1).expand(len(x)).reshape(len(x), *[1] * (x.ndim - 1))


def compute_principal_components(covariance: Tensor) -> Spectrum:
    variance, vectors = torch.linalg.eigh(covariance)
    return Spectrum(MatrixBasis(vectors.T.flip(0)), variance.flip(0).clamp(min=MIN_VARIANCE))


class AffinePrior(Prior):
    """A prior whose physical value is `offset + scale * latent`."""

    offset: Tensor
    scale: Tensor

    def decode(self, latent: Tensor) -> Tensor:
        return torch.addcmul(self.offset.to(latent.dtype), latent, self.scale.to(latent.dtype))

    def encode(self, value: Tensor) -> Tensor:
        return ((value.double() - self.offset) / self.scale).to(value.dtype)
