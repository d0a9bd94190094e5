"""The Fourier transform of a sky image at the points that an array measures."""

import numpy as np
import torch
from torch import Tensor

from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.spec import Shape

from .units import MICROARCSECOND


class SkyFourier:
    """V(u, v) = sinc²(uΔ) sinc²(vΔ) Σ x exp(+2πi(ul + vm)), with north in row 0 and east in column 0.

    The sum is exact, and separable: a product with a small matrix along each axis.
    """

    def __init__(self, uv: np.ndarray, shape: Shape, pixel_uas: float, device: torch.device) -> None:
        cycles = uv * pixel_uas * MICROARCSECOND
        self.east, self.north = (
            torch.as_tensor(
                np.sinc(f) ** 2 * np.exp(2j * np.pi * np.outer((n - 1) / 2 - np.arange(n), f))
            ).to(device)
            for f, n in zip(cycles.T, shape[::-1], strict=True)
        )

    def __call__(self, images: Tensor) -> Tensor:
        """Map `images` (n, rows, columns), in Jy per pixel, to complex visibilities (n, points), in Jy."""
        east = torch.view_as_real(self.east).flatten(1).to(images.dtype)
        north = self.north.to(images.dtype.to_complex())
        chunks = images.split(compute_chunk_rows(2 * north.numel(), images.device))
        return torch.cat(
            [(torch.view_as_complex((x @ east).unflatten(2, (-1, 2))) * north).sum(1) for x in chunks]
        )

    def apply_adjoint(self, values: np.ndarray) -> np.ndarray:
        """Return the dirty image of the weighted visibilities `values`."""
        weighted = self.north * torch.as_tensor(values.conj(), device=self.north.device)
        return (weighted @ self.east.T).real.cpu().numpy()
