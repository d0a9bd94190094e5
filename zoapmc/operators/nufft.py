"""Fourier samples at frequencies that lie on no grid: radial or spiral MRI, or interferometer baselines.

The products are a type-2 non-uniform FFT with the kernel of Barnett, Magland and af Klinteberg (2019).
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.linalg import Matrix
from zoapmc.operators.sense import FourierSampler, SenseOperator, to_complex
from zoapmc.operators.structured_svd import compute_outer_product

PADDING_FACTOR = 2
TAP_COUNT = 6
KERNEL_SHAPE = 2.3
"""With PADDING_FACTOR and TAP_COUNT, it gives a relative error of about 1e-5."""


@stored
class NufftOperator(SenseOperator):
    """`sample_indices` holds each output's map and nearest grid frequency."""

    frequencies: Tensor
    """Of (complex outputs, axes), in cycles per element."""

    structure = "waves off the grid"

    @cached_property
    def sampler(self) -> FourierSampler:
        return _InterpolatingSampler(self)


class _InterpolatingSampler(FourierSampler):
    """Phases are relative to the center element."""

    def __init__(self, operator: NufftOperator) -> None:
        super().__init__(operator.sample_indices, operator.map_count, operator.shape, operator.fft_shape)
        indices, device = self.indices[:, None] // math.prod(operator.fft_shape), self.indices.device
        weights, apodizations, phases = operator.frequencies.new_ones(len(indices), 1), [], []
        nodes = torch.linspace(-TAP_COUNT / 2, TAP_COUNT / 2, 64 * TAP_COUNT + 1, device=device).double()
        axes = zip(operator.frequencies.T, operator.shape, operator.fft_shape, strict=True)
        for frequencies, length, fft_length in axes:
            positions = frequencies[:, None] * fft_length
            taps = (positions - TAP_COUNT / 2).ceil() + torch.arange(TAP_COUNT, device=device)
            indices = (indices[..., None] * fft_length + taps.long()[:, None] % fft_length).flatten(1)
            weights = (weights[..., None] * _evaluate_kernel(taps - positions)[:, None]).flatten(1)
            angles = 2 * math.pi / fft_length * torch.arange(fft_length, device=device).double()
            cosines = torch.cos((angles[:length] - angles[length // 2])[:, None] * nodes)
            apodizations.append(torch.trapezoid(_evaluate_kernel(nodes) * cosines, nodes))
            phases.append(torch.exp(1j * angles * (length // 2)))
        columns = torch.arange(len(indices), device=device).repeat_interleave(indices.shape[1])
        index, shape = torch.stack([indices.flatten(), columns]), (math.prod(self.grid), len(indices))
        self.matrix = Matrix.from_sparse(index, weights.flatten().float(), shape)
        self.deapodization = 1 / compute_outer_product(apodizations)
        self.phases = compute_outer_product(phases).expand(self.grid).flatten()

    def sample(self, fields: Tensor) -> Tensor:
        spectra = self._fft(fields * self.deapodization.to(fields.real.dtype)) * self.phases.to(fields.dtype)
        return _apply_real_product(self.matrix.multiply, spectra)

    def sample_adjoint(self, samples: Tensor) -> Tensor:
        spectra = _apply_real_product(self.matrix.multiply_transposed, samples)
        fields = self._fft_adjoint(spectra * self.phases.conj().to(samples.dtype))
        return fields * self.deapodization.to(samples.real.dtype)


def _evaluate_kernel(distance: Tensor) -> Tensor:
    semicircle = (1 - (2 * distance / TAP_COUNT).square()).clamp(min=0).sqrt()
    return torch.exp(KERNEL_SHAPE * TAP_COUNT * (semicircle - 1))


def _apply_real_product(product: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply a real matrix's `product` to the real and imaginary parts of complex `rows`."""
    parts = product(torch.view_as_real(rows.T.contiguous()).flatten(1).T)
    return to_complex(parts.T).T
