"""The metadata of a trained prior: its units, mean and power spectrum."""

import json
import math
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.numerics.basis import Basis, CosineBasis, HartleyBasis, Spectrum
from zoapmc.spec import Finite, Shape, validate_spec

from .values import Interval

METADATA_FILE = "zoapmc_prior.json"
FORMAT_VERSION = 1

BasisName = Literal["waves", "cosines"]
BASES = {"waves": HartleyBasis, "cosines": CosineBasis}


class ChannelMixingBasis(Basis):
    """The basis `spatial`, applied to each orthonormal combination of channels in the rows of `mixtures`."""

    def __init__(self, mixtures: Tensor, spatial: Basis) -> None:
        self.mixtures, self.spatial = mixtures, spatial
        self.size = len(mixtures) * spatial.size

    def analyze(self, x: Tensor) -> Tensor:
        mixed = self.mixtures.to(x) @ x.reshape(-1, len(self.mixtures), self.spatial.size)
        return self.spatial.analyze(mixed.flatten(0, 1)).reshape(x.shape)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        mixed = self.spatial.synthesize(coefficients.reshape(-1, self.spatial.size))
        x = self.mixtures.to(mixed).T @ mixed.reshape(-1, len(self.mixtures), self.spatial.size)
        return x.reshape(coefficients.shape)


def compute_frequencies(basis: BasisName, side: int) -> Tensor:
    """Return the frequency, in cycles per pixel, of each basis vector along an axis of length `side`."""
    if basis == "waves":
        return torch.fft.fftfreq(side, dtype=torch.float64).abs()  # type: ignore[no-any-return]
    return torch.arange(side, dtype=torch.float64) / (2 * side)


def _build_interpolation_matrix(basis: BasisName, side: int, training_side: int) -> Tensor:
    """Return the (side, knots) matrix that interpolates linearly between asinh-spaced frequencies."""
    position = torch.asinh(compute_frequencies(basis, side) * training_side / 3)
    last = math.asinh(training_side / 6)
    intervals = math.ceil(3 * last)
    return (1 - (position[:, None] * intervals / last - torch.arange(intervals + 1)).abs()).clamp(min=0)


class PowerSpectrum(BaseModel):
    """The smoothed spectrum at one training size: log variance by mixture, row and column frequency."""

    sides: tuple[int, int]
    log_variance: list[list[list[Finite]]]

    @classmethod
    def fit(cls, variance: Tensor, basis: BasisName) -> Self:
        """Fit the log-variance table to `variance` (C, H, W)."""
        _, height, width = variance.shape
        rows, columns = (torch.linalg.pinv(_build_interpolation_matrix(basis, n, n)) for n in (height, width))
        table = rows @ variance.clamp(min=1e-10).log() @ columns.T
        return cls(sides=(height, width), log_variance=table.round(decimals=2).tolist())

    def interpolate(self, sides: Shape, basis: BasisName) -> Tensor:
        rows, columns = (
            _build_interpolation_matrix(basis, *pair) for pair in zip(sides, self.sides, strict=True)
        )
        return (rows @ torch.tensor(self.log_variance, dtype=torch.float64) @ columns.T).exp()


class PriorMetadata(BaseModel):
    """The contents of `zoapmc_prior.json`. The defaults suit a model of photographs without that file."""

    format_version: int = FORMAT_VERSION
    description: str = ""
    range: Interval = (0.0, 1.0)
    """The physical values that correspond to the limits of the network's units."""
    units: Interval | None = None
    """The limits of the network's units, overriding the scheduler family's default."""
    periodic: bool = False
    bfloat16_from: float | None = 0.05
    """The minimum noise level at which bfloat16 leaves the denoising error unchanged, or None."""
    basis: BasisName = "waves"
    mean: list[Finite] = []
    """The mean of each channel. It and the variances are in network units."""
    mixtures: list[list[Finite]] = []
    spectra: list[PowerSpectrum] = []
    training: dict[str, Any] = {}

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / METADATA_FILE
        if not path.exists():
            return cls()
        data = read_json(path)
        if data.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise JobError(
                f"{path} has format version {data.get('format_version')}; update zoapmc to read it"
            )
        return validate_spec(cls, data, directory, str(path))

    def build_spectrum(self, channels: int, sides: Shape, span: float, device: torch.device) -> Spectrum:
        """Return the spectrum for `channels` and `sides`. `span` is the width of the network's range."""
        if self.spectra:
            nearest = min(self.spectra, key=lambda p: abs(math.log(math.prod(p.sides) / math.prod(sides))))
            mixtures = torch.tensor(self.mixtures, dtype=torch.float64)
            variance = nearest.interpolate(sides, self.basis)
        else:
            # Luminance, then colour differences with a twentieth of its power.
            mixtures = CosineBasis((channels,)).synthesize(torch.eye(channels, dtype=torch.float64))
            rows, columns = (compute_frequencies(self.basis, n) for n in sides)
            power_law = (rows[:, None] ** 2 + columns**2 + (0.5 / max(sides)) ** 2) ** -1.25
            variance = torch.stack([power_law] + [power_law / 20] * (channels - 1))
            variance *= (span / 4) ** 2 / variance.mean()
        # A network cannot constrain a coefficient to exactly zero, so the constant component gets a variance
        # even if every training field had zero mean.
        variance[:, 0, 0] = variance[:, 0, 0].maximum(variance.mean((1, 2)))
        spatial = BASES[self.basis](sides)
        basis = spatial if channels == 1 else ChannelMixingBasis(mixtures.to(device), spatial)
        return Spectrum(basis, variance.flatten().to(device))


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise JobError(f"Cannot read {path}: {error}") from None
    if not isinstance(data, dict):
        raise JobError(f"{path} should hold a JSON object")
    return data
