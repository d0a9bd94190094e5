"""A UNet2DModel and its schedule as one function D(x, σ), for training and for sampling alike."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from .schedules import Schedule

PERIODIC_PADDING = 8
"""The pixels of circular padding at each edge of a periodic field."""


@dataclass(frozen=True)
class Denoiser:
    unet: Any
    schedule: Schedule
    periodic: bool = False

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Denoise `x` (n, C, H, W), of any size, at `sigma` (n). Only the network runs in its own dtype."""
        skip, output, scale, time = self.schedule.compute_scalings(sigma.reshape(-1, 1, 1, 1))
        time = time.flatten().float()
        if self.unet.config.time_embedding_type == "learned":
            time = time.round().long()
        padded, top = self._pad((scale * x).to(self.unet.conv_in.weight.dtype), 2)
        padded, left = self._pad(padded, 3)
        # A model with a learned variance returns it in additional channels.
        _, channels, height, width = x.shape
        prediction = self.unet(padded, time).sample[:, :channels, top : top + height, left : left + width]
        return skip * x + output * prediction.to(x.dtype)  # type: ignore[no-any-return]

    def _pad(self, x: Tensor, axis: int) -> tuple[Tensor, int]:
        """Pad `axis` of `x`, circularly or by reflection, to a length that every UNet level can halve.

        Return the padded tensor and the width of the leading padding.
        """
        side = x.shape[axis]
        padding = 2 * PERIODIC_PADDING * self.periodic
        padding += -(side + padding) % 2 ** (len(self.unet.config.block_out_channels) - 1)
        if not padding:
            return x, 0
        indices = torch.arange(side + padding, device=x.device) - padding // 2
        if self.periodic:
            indices = indices % side
        else:
            period = max(2 * side - 2, 1)
            indices = torch.minimum(indices % period, -indices % period)
        return x.index_select(axis, indices), padding // 2

    def cast(self, dtype: torch.dtype) -> Self:
        """Return a copy whose network runs in `dtype`."""
        return replace(self, unet=copy.deepcopy(self.unet).type(dtype))


def move_to_device(unet: Any, device: torch.device) -> Any:
    """Move `unet` to `device`, in the memory format that is fastest there."""
    layout = torch.channels_last if device.type == "cpu" else torch.contiguous_format
    return unet.to(device, memory_format=layout)
