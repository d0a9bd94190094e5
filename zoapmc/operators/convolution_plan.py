"""The geometry of a strided convolution, and the steps of its products by FFT."""

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.linalg import sum_by_index

BOUNDARY_MODES = ("zero", "wrap", "reflect", "mirror", "nearest")
"""Named as in scipy.ndimage: `reflect` repeats the last element, and `mirror` does not."""


@stored
class AxisGeometry:
    """Along one axis, output i is Σⱼ kernel[j]·x[start + stride·i + j], with x padded by `boundary_mode`."""

    input_length: int
    output_length: int
    stride: int
    start: int = 0
    tap_count: int = 1
    boundary_mode: str = "zero"

    @property
    def last_offset(self) -> int:
        """The distance between the first taps of the first and the last output."""
        return self.stride * (self.output_length - 1)

    @property
    def padded_length(self) -> int:
        return self.last_offset + self.tap_count

    def compute_source_indices(self, device: torch.device) -> Tensor:
        """Return the input index of each padded element. The index `input_length` denotes a zero."""
        n, index = self.input_length, self.start + torch.arange(self.padded_length, device=device)
        if self.boundary_mode in ("reflect", "mirror"):
            repeat_count = int(self.boundary_mode == "reflect")
            period = 2 * (n - 1 + repeat_count)
            return torch.minimum(index % period, period - repeat_count - index % period)
        if self.boundary_mode == "zero":
            return index.where((index >= 0) & (index < n), n)
        return index % n if self.boundary_mode == "wrap" else index.clamp(0, n - 1)

    def build_matrix(self, kernel: Tensor) -> Tensor:
        """Return the matrix of (output_length, input_length) for a one-dimensional `kernel`."""
        columns = self.compute_source_indices(kernel.device).unfold(0, self.tap_count, self.stride)
        matrix = kernel.new_zeros(self.output_length, self.input_length + 1)
        return matrix.scatter_add_(1, columns, kernel.expand_as(columns))[:, :-1]


class ConvolutionPlan:
    """The steps of a product, on arrays of (n, channels, *spatial axes)."""

    def __init__(self, axes: tuple[AxisGeometry, ...], device: torch.device) -> None:
        self.axes, self.source_indices = axes, [axis.compute_source_indices(device) for axis in axes]
        self.fft_shape = [next_fast_len(axis.padded_length, real=True) for axis in axes]
        self.dims = tuple(range(2, 2 + len(axes)))
        self.output_slices = tuple(slice(0, axis.last_offset + 1, axis.stride) for axis in axes)

    def fft(self, values: Tensor) -> Tensor:
        return torch.fft.rfftn(values, self.fft_shape, self.dims)  # type: ignore[no-any-return]

    def ifft(self, spectra: Tensor) -> Tensor:
        return torch.fft.irfftn(spectra, self.fft_shape, self.dims)  # type: ignore[no-any-return]

    def pad(self, fields: Tensor) -> Tensor:
        fields = torch.nn.functional.pad(fields, (0, 1) * len(self.dims))
        for dim, indices in zip(self.dims, self.source_indices, strict=True):
            fields = fields.index_select(dim, indices)
        return fields

    def pad_adjoint(self, padded: Tensor) -> Tensor:
        for dim, indices, axis in zip(self.dims, self.source_indices, self.axes, strict=True):
            lines = padded.narrow(dim, 0, axis.padded_length).movedim(dim, -1)
            padded = sum_by_index(indices, lines, axis.input_length + 1)[..., :-1].movedim(-1, dim)
        return padded

    def sample_outputs(self, spectra: Tensor) -> Tensor:
        return self.ifft(spectra)[:, :, *self.output_slices]

    def upsample_outputs(self, outputs: Tensor) -> Tensor:
        """Return the spectra of `outputs`, with zeros at the positions that the strides skip."""
        values = outputs.new_zeros(*outputs.shape[:2], *self.fft_shape)
        values[:, :, *self.output_slices] = outputs
        return self.fft(values)


def mix_channels(spectra: Tensor, filters: Tensor) -> Tensor:
    """Apply `filters` of (b, a, …) to `spectra` of (n, a, …), giving (n, b, …)."""
    total = spectra[:, None, 0] * filters[:, 0]
    for channel in range(1, spectra.shape[1]):
        total = total.addcmul(spectra[:, None, channel], filters[:, channel])
    return total
