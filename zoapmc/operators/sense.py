"""Fourier samples of the input times sensitivity maps: receive coils, a primary beam or an illumination.

Complex output i is gainᵢ·FFT(map·x)[kᵢ], optionally with zero padding (SENSE; Pruessmann et al., 1999).
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.numerics.linalg import sum_by_index
from zoapmc.operators.linear_operator import LinearOperator, Svd
from zoapmc.operators.svd import compute_explicit_svd
from zoapmc.spec import Shape


def to_complex(pairs: Tensor) -> Tensor:
    """Convert rows of interleaved real and imaginary parts to complex rows."""
    return torch.view_as_complex(pairs.reshape(len(pairs), -1, 2).contiguous())


class FourierSampler:
    """Samples the flattened, zero-padded spectra of complex fields of (n, maps, *shape) at `indices`."""

    def __init__(self, indices: Tensor, map_count: int, shape: Shape, fft_shape: Shape) -> None:
        self.indices, self.shape, self.grid = indices, shape, (map_count, *fft_shape)
        self.dims = tuple(range(-len(shape), 0))
        self.chunk_size = compute_chunk_rows(math.prod(self.grid), indices.device)

    def sample(self, fields: Tensor) -> Tensor:
        return self._fft(fields).index_select(1, self.indices)

    def sample_adjoint(self, samples: Tensor) -> Tensor:
        return self._fft_adjoint(sum_by_index(self.indices, samples, math.prod(self.grid)))

    def _fft(self, fields: Tensor) -> Tensor:
        return torch.fft.fftn(fields, self.grid[1:], self.dims).flatten(1)  # type: ignore[no-any-return]

    def _fft_adjoint(self, spectra: Tensor) -> Tensor:
        fields = torch.fft.ifftn(spectra.reshape(-1, *self.grid), dim=self.dims, norm="forward")
        return fields[(..., *map(slice, self.shape))]  # type: ignore[no-any-return]


@stored
class SenseOperator(LinearOperator):
    sensitivity_maps: Tensor
    """Of (maps, *shape, 2): real and imaginary parts, as in `gains`."""
    sample_indices: Tensor
    """Each complex output's index in the flattened spectra of all the maps."""
    gains: Tensor
    fft_shape: Shape
    """The shape of a map after zero padding."""

    name = "fourier"
    structure = "windowed waves"

    @property
    def shape(self) -> Shape:
        return tuple(self.sensitivity_maps.shape[1:-1])

    @property
    def map_count(self) -> int:
        return len(self.sensitivity_maps)

    @cached_property
    def sampler(self) -> FourierSampler:
        return FourierSampler(self.sample_indices, self.map_count, self.shape, self.fft_shape)

    def replace_weights(self, sensitivity_maps: Tensor, gains: Tensor) -> Self:
        """Return an operator with these `sensitivity_maps` and `gains` that shares the cached `sampler`."""
        operator = replace(self, sensitivity_maps=sensitivity_maps, gains=gains)
        vars(operator)["sampler"] = self.sampler
        return operator

    def apply(self, inputs: Tensor) -> Tensor:
        maps, gains = self._get_complex_weights(inputs.dtype)
        chunks = inputs.reshape(-1, 1, *self.shape).split(self.sampler.chunk_size)
        samples = torch.cat([self.sampler.sample(chunk * maps) for chunk in chunks])
        return torch.view_as_real(samples * gains).flatten(1)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        maps, gains = (weights.conj_physical() for weights in self._get_complex_weights(outputs.dtype))
        chunks = (to_complex(outputs) * gains).split(self.sampler.chunk_size)
        fields = [self.sampler.sample_adjoint(chunk).mul_(maps).sum(1).real for chunk in chunks]
        return torch.cat(fields).flatten(1)

    def compute_svd(self, whitener: Tensor, max_bytes: float = math.inf) -> Svd | None:
        return compute_explicit_svd(self, math.prod(self.shape), whitener)

    def _get_complex_weights(self, dtype: torch.dtype) -> list[Tensor]:
        return [torch.view_as_complex(w).to(dtype.to_complex()) for w in (self.sensitivity_maps, self.gains)]
