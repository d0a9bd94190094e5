"""The position of each output on the unknown's image, for simulators that act on neighbouring pixels."""

import torch
from torch import Tensor

from zoapmc.formats.state import stored


@stored
class OutputGrid:
    shape: tuple[int, int, int]
    """The input's channels, rows and columns."""
    positions: Tensor
    """The row, column and channel of each output, of shape (3, m)."""
    radius: int
    """The radius of an output's receptive field."""
    is_periodic: bool

    @property
    def channel_count(self) -> int:
        return int(self.positions[2].max()) + 1

    @property
    def flat_indices(self) -> Tensor:
        """Each output's index in a flattened image of shape (rows, columns, channels)."""
        row, column, channel = self.positions.unbind()
        return (row * self.shape[2] + column) * self.channel_count + channel

    def pad_inputs(self, inputs: Tensor, margin: int, padding_flag: float = 1.0) -> Tensor:
        """Return wrapped or reflected images, with a last channel that is `padding_flag` in the margin."""
        images = inputs.float().reshape(-1, *self.shape).permute(0, 2, 3, 1)
        is_outside = []
        for axis, size in enumerate(self.shape[1:], 1):
            indices = torch.arange(-margin, size + margin, device=inputs.device)
            folded = indices % (2 * size)
            reflected = folded.minimum(2 * size - 1 - folded)
            images = images.index_select(axis, indices % size if self.is_periodic else reflected)
            is_outside.append((indices < 0) | (indices >= size))
        flags = (is_outside[0][:, None] | is_outside[1]) * padding_flag
        return torch.cat([images, flags.expand(len(images), -1, -1)[..., None]], 3)

    def scatter_to_images(self, outputs: Tensor) -> Tensor:
        """Return rows of outputs as images, which are zero where there is no output."""
        images = outputs.new_zeros(len(outputs), *self.shape[1:], self.channel_count, dtype=torch.float32)
        images[:, *self.positions] = outputs.float()
        return images
