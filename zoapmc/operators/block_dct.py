"""The orthonormal two-dimensional DCT of each square block of an image."""

from typing import Self

import torch
from scipy import fft
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.operators.linear_operator import LinearOperator


@stored
class BlockDctOperator(LinearOperator):
    """From flat images to coefficients, which are ordered by block and then by frequency."""

    block_side: int
    column_count: int
    basis: Tensor
    """Of shape (frequencies, pixels of a block)."""

    name = "block DCT"

    @classmethod
    def from_sides(cls, block_side: int, column_count: int, device: torch.device) -> Self:
        identity = torch.eye(block_side, device="cpu").double().numpy()
        matrix = torch.tensor(fft.dct(identity, norm="ortho").T, device=device).contiguous()
        return cls(block_side, column_count, torch.kron(matrix, matrix))

    def split_blocks(self, images: Tensor) -> Tensor:
        """Return flat images in the shape (n, blocks, pixels)."""
        side = self.block_side
        grid = images.reshape(len(images), -1, side, self.column_count // side, side)
        return grid.transpose(2, 3).reshape(len(images), -1, side**2)

    def apply(self, inputs: Tensor) -> Tensor:
        return (self.split_blocks(inputs) @ self.basis.T.to(inputs.dtype)).flatten(1)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        side = self.block_side
        pixels = outputs.reshape(-1, side**2) @ self.basis.to(outputs.dtype)
        grid = pixels.reshape(len(outputs), -1, self.column_count // side, side, side)
        return grid.transpose(2, 3).flatten(1)


@stored
class InverseBlockDctOperator(LinearOperator):
    transform: BlockDctOperator

    name = "inverse block DCT"

    def apply(self, inputs: Tensor) -> Tensor:
        return self.transform.apply_adjoint(inputs)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return self.transform.apply(outputs)
