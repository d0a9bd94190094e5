"""Orthonormal bases of the unknown, applied to batches of flat vectors without forming a matrix."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from zoapmc.spec import Shape

MAX_MATRIX_DCT_LENGTH = 512
"""Up to this length, a product with the DCT matrix is several times quicker than an FFT."""


class Basis(ABC):
    """An orthonormal basis of R^size. Both maps take and return (n, size), keeping dtype and device."""

    size: int

    @abstractmethod
    def analyze(self, x: Tensor) -> Tensor:
        """Return the coefficients of `x`."""

    @abstractmethod
    def synthesize(self, coefficients: Tensor) -> Tensor:
        """Return the vectors that have these `coefficients`."""

    def get_vectors(self, indices: Tensor) -> Tensor:
        """Return the basis vectors at `indices`, in float64."""
        coefficients = torch.zeros(len(indices), self.size, dtype=torch.float64, device=indices.device)
        return self.synthesize(coefficients.scatter_(1, indices[:, None], 1.0))


class IdentityBasis(Basis):
    """The standard basis."""

    def __init__(self, shape: Shape) -> None:
        self.size = math.prod(shape)

    def analyze(self, x: Tensor) -> Tensor:
        return x

    synthesize = analyze  # type: ignore[assignment]


class HartleyBasis(Basis):
    """The Hartley basis, cos + sin, in the order of `torch.fft.fftn`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape or (1,)
        self.size = math.prod(shape)

    def analyze(self, x: Tensor) -> Tensor:
        axes = tuple(range(1, len(self.shape) + 1))
        spectrum = torch.fft.fftn(x.reshape(-1, *self.shape), dim=axes, norm="ortho")
        return (spectrum.real - spectrum.imag).flatten(1)  # type: ignore[no-any-return]

    synthesize = analyze  # type: ignore[assignment]


class CosineBasis(Basis):
    """Non-periodic cosines (the DCT-II) along every axis."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape or (1,)
        self.size = math.prod(shape)

    def analyze(self, x: Tensor) -> Tensor:
        return self._transform_axes(x, _apply_dct)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self._transform_axes(coefficients, _apply_inverse_dct)

    def _transform_axes(self, x: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        x = x.reshape(-1, *self.shape)
        for n in self.shape:
            x = x.movedim(1, -1)
            x = (
                x @ _build_matrix(transform, n, x.dtype, x.device)
                if n <= MAX_MATRIX_DCT_LENGTH
                else transform(x)
            )
        return x.flatten(1)


def _apply_dct(x: Tensor) -> Tensor:
    n = x.shape[-1]
    return (torch.fft.rfft(x, n=2 * n)[..., :n] * _compute_twiddle_factors(n, x)).real  # type: ignore[no-any-return]


def _apply_inverse_dct(x: Tensor) -> Tensor:
    n = x.shape[-1]
    return torch.fft.fft(x * _compute_twiddle_factors(n, x), n=2 * n)[..., :n].real  # type: ignore[no-any-return]


def _compute_twiddle_factors(n: int, like: Tensor) -> Tensor:
    k = torch.arange(n, dtype=like.dtype, device=like.device)
    return torch.polar(((1 + k.sign()) / n).sqrt(), -math.pi * k / (2 * n))


@lru_cache(maxsize=32)
def _build_matrix(
    transform: Callable[[Tensor], Tensor], n: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return transform(torch.eye(n, dtype=torch.float64, device=device)).to(dtype).contiguous()


class MatrixBasis(Basis):
    """The rows of an orthogonal matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self.size = len(matrix)

    def analyze(self, x: Tensor) -> Tensor:
        return (x.to(self.matrix.dtype) @ self.matrix.T).to(x.dtype)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return (coefficients.to(self.matrix.dtype) @ self.matrix).to(coefficients.dtype)


class BlockBasis(Basis):
    """The direct sum of several bases, one for each part of the unknown."""

    def __init__(self, bases: Sequence[Basis]) -> None:
        self.bases = bases
        self.sizes = [basis.size for basis in bases]
        self.size = sum(self.sizes)

    def analyze(self, x: Tensor) -> Tensor:
        return torch.cat([b.analyze(v) for b, v in zip(self.bases, x.split(self.sizes, 1), strict=True)], 1)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        blocks = coefficients.split(self.sizes, 1)
        return torch.cat([b.synthesize(v) for b, v in zip(self.bases, blocks, strict=True)], 1)


class RepeatedBasis(Basis):
    """The same basis for each of `count` consecutive blocks, such as the slices of a stack."""

    def __init__(self, basis: Basis, count: int) -> None:
        self.basis, self.size = basis, count * basis.size

    def analyze(self, x: Tensor) -> Tensor:
        return self.basis.analyze(x.reshape(-1, self.basis.size)).reshape(x.shape)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self.basis.synthesize(coefficients.reshape(-1, self.basis.size)).reshape(coefficients.shape)


@dataclass(frozen=True)
class Spectrum:
    """A basis that nearly decorrelates a prior, and the prior's variance along each of its vectors."""

    basis: Basis
    variance: Tensor

    def repeat(self, count: int) -> "Spectrum":
        """Return the spectrum of `count` independent copies, concatenated."""
        return Spectrum(RepeatedBasis(self.basis, count), self.variance.flatten().repeat(count))
