"""A strided, multichannel convolution, and its singular value decomposition where that has a closed form."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.basis import CosineBasis, HartleyBasis
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.operators.convolution_plan import AxisGeometry, ConvolutionPlan, mix_channels
from zoapmc.operators.linear_operator import LinearOperator, Svd
from zoapmc.operators.structured_svd import (
    compute_kronecker_svd,
    compute_outer_product,
    compute_output_basis_svd,
    factor_rank_one,
)
from zoapmc.operators.svd import compute_explicit_svd
from zoapmc.spec import Shape

__all__ = ["AxisGeometry", "ConvolutionOperator"]

MAX_AXIS_LENGTH = 2048
"""The matrix of an axis of this length is decomposed in a few seconds."""
MAX_KERNEL_PERTURBATION = 0.01
"""A change of the whitened operator, in spectral norm, that does not affect the posterior."""


@stored
class ConvolutionOperator(LinearOperator):
    kernel: Tensor
    """Of (output channels, input channels, *taps)."""
    axes: tuple[AxisGeometry, ...]
    input_indices: Tensor
    """The flat input's indices, arranged as (channels, *spatial axes)."""
    output_indices: Tensor
    """Each output's index in the flattened `output_grid`."""
    is_active: Tensor
    """False for outputs that the simulator holds constant."""

    name = "convolution"
    structure = "convolution"

    @property
    def output_grid(self) -> Shape:
        return (len(self.kernel), *(axis.output_length for axis in self.axes))

    @cached_property
    def plan(self) -> ConvolutionPlan:
        return ConvolutionPlan(self.axes, self.kernel.device)

    @cached_property
    def _filters(self) -> Tensor:
        return self.plan.fft(self.kernel)

    @cached_property
    def _input_order(self) -> Tensor:
        return self.input_indices.flatten().argsort()

    @property
    def _chunk_size(self) -> int:
        row_size = max(self.kernel.shape[:2]) * math.prod(self.plan.fft_shape)
        return compute_chunk_rows(row_size, self.kernel.device)

    def apply(self, inputs: Tensor) -> Tensor:
        plan, filters = self.plan, self._filters.to(inputs.dtype.to_complex()).conj_physical()
        fields = inputs.index_select(1, self.input_indices.flatten()).view(-1, *self.input_indices.shape)
        spectra = (plan.fft(plan.pad(chunk)) for chunk in fields.split(self._chunk_size))
        outputs = torch.cat([plan.sample_outputs(mix_channels(chunk, filters)) for chunk in spectra])
        return outputs.flatten(1).index_select(1, self.output_indices) * self.is_active

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        plan, filters = self.plan, self._filters.to(outputs.dtype.to_complex()).transpose(0, 1)
        chunks = self.scatter_to_grid(outputs * self.is_active).split(self._chunk_size)
        spectra = (mix_channels(plan.upsample_outputs(chunk), filters) for chunk in chunks)
        fields = torch.cat([plan.pad_adjoint(plan.ifft(chunk)) for chunk in spectra])
        return fields.flatten(1).index_select(1, self._input_order)

    def scatter_to_grid(self, outputs: Tensor) -> Tensor:
        """Arrange rows of (n, m) as (n, *output_grid), with zeros where there is no output."""
        grid = outputs.new_zeros(len(outputs), math.prod(self.output_grid))
        return grid.index_copy(1, self.output_indices, outputs).view(-1, *self.output_grid)

    def resize_kernel(self, axes: tuple[AxisGeometry, ...]) -> "ConvolutionOperator":
        """Return the operator with its kernel cropped or zero-padded to the supports of `axes`."""
        padding: list[int] = []
        for old, new in zip(self.axes, axes, strict=True):
            padding = [old.start - new.start, new.start + new.tap_count - old.start - old.tap_count, *padding]
        return replace(self, kernel=torch.nn.functional.pad(self.kernel, padding), axes=axes)

    def compute_svd(self, whitener: Tensor, max_bytes: float = math.inf) -> Svd | None:
        svd = None
        if whitener.ndim == 1:
            svd = self._compute_separable_svd(whitener * self.is_active) or self._compute_spectral_svd(
                whitener
            )
        return svd or compute_explicit_svd(self, self.input_indices.numel(), whitener)

    def _is_equivalent_kernel(self, kernel: Tensor, whitener: Tensor) -> bool:
        """Return True if `kernel` changes the whitened operator by at most MAX_KERNEL_PERTURBATION."""
        difference = self.plan.fft(kernel - self.kernel).abs().sum(1).max()
        return float(difference * whitener.max()) <= MAX_KERNEL_PERTURBATION

    def _compute_separable_svd(self, whitener: Tensor) -> Svd | None:
        """Decompose the operator if its kernel is an outer product of one vector for each axis."""
        if max(max(axis.input_length, axis.output_length) for axis in self.axes) > MAX_AXIS_LENGTH:
            return None
        mixing, *kernels = factors = factor_rank_one(self.kernel.flatten(0, 1))
        if not self._is_equivalent_kernel(compute_outer_product(factors).view_as(self.kernel), whitener):
            return None
        matrices = [mixing.view(self.kernel.shape[:2])]
        matrices += [axis.build_matrix(kernel) for axis, kernel in zip(self.axes, kernels, strict=True)]
        return compute_kronecker_svd(matrices, self._input_order, self.output_indices, whitener)

    def _compute_spectral_svd(self, whitener: Tensor) -> Svd | None:
        """Use the Hartley basis for a circular kernel, and the DCT for a symmetric one that reflects."""
        modes = {axis.boundary_mode for axis in self.axes if axis.tap_count > 1}
        if len(self.output_indices) < math.prod(self.output_grid):
            return None
        if modes <= {"wrap"}:
            return compute_output_basis_svd(
                self, HartleyBasis(self.output_grid), self.output_indices, whitener
            )
        symmetric = self.kernel
        for dim in self.plan.dims:
            symmetric = (symmetric + symmetric.flip(dim)) / 2
        if modes != {"reflect"} or not self._is_equivalent_kernel(symmetric, whitener):
            return None
        operator = replace(self, kernel=symmetric)
        return compute_output_basis_svd(
            operator, CosineBasis(self.output_grid), self.output_indices, whitener
        )
