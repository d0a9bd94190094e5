"""Fourier samples of an image at arbitrary frequencies, by the exact sum."""

import math
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.operators.linear_operator import LinearOperator


def compute_phasors(cycles: Tensor) -> Tensor:
    return (2j * math.pi * cycles).exp()


@stored
class FourierSumOperator(LinearOperator):
    """Returns (real, imaginary) pairs, with phases relative to the image's center."""

    shape: tuple[int, ...]
    frequencies: Tensor
    """Of shape (f, 2), in cycles per pixel."""

    name = "Fourier"

    @cached_property
    def _factors(self) -> list[Tensor]:
        """The phasors along each axis, of shape (side, f)."""
        offsets = (torch.arange(side, device=self.frequencies.device) - side // 2 for side in self.shape)
        pairs = zip(offsets, self.frequencies.T, strict=True)
        return [compute_phasors(offset[:, None] * frequency) for offset, frequency in pairs]

    def _get_factors(self, rows: Tensor) -> tuple[Tensor, Tensor, int]:
        """Return the complex vertical factor, the horizontal one as real pairs, and the rows of a chunk."""
        vertical, horizontal = self._factors
        return (
            vertical.to(rows.dtype.to_complex()),
            torch.view_as_real(horizontal).flatten(1).to(rows.dtype),
            compute_chunk_rows(2 * vertical.numel(), rows.device),
        )

    def apply(self, inputs: Tensor) -> Tensor:
        vertical, horizontal, chunk_rows = self._get_factors(inputs)
        samples = [
            (torch.view_as_complex((images @ horizontal).unflatten(2, (-1, 2))) * vertical).sum(1)
            for images in inputs.unflatten(1, self.shape).split(chunk_rows)
        ]
        return torch.view_as_real(torch.cat(samples)).flatten(1)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        vertical, horizontal, chunk_rows = self._get_factors(outputs)
        samples = torch.complex(outputs[:, ::2], outputs[:, 1::2])
        images = [
            torch.view_as_real(chunk[:, None] * vertical.conj()).flatten(2) @ horizontal.T
            for chunk in samples.split(chunk_rows)
        ]
        return torch.cat(images).flatten(1)
