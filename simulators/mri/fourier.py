"""The centred orthonormal 2-D Fourier transform, in full and at the points of a mask."""

import math

import numpy as np
import torch
from torch import Tensor

from zoapmc.spec import Shape

AXES = (-2, -1)


def to_kspace(images: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, AXES), norm="ortho"), AXES)


def to_image(kspace: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, AXES), norm="ortho"), AXES)


def compute_radial_frequency(shape: Shape) -> np.ndarray:
    """Return each point's distance from the centre of k-space, in cycles per pixel."""
    rows, columns = ((np.arange(n) - n // 2) / n for n in shape)
    return np.hypot(rows[:, None], columns)


class MaskedFourier:
    """`to_kspace(x)[..., mask]`, by one plain FFT and one gather.

    The two shifts become an index and a phase. A real image needs only half of the spectrum, since
    the other half is its conjugate.
    """

    def __init__(self, mask: np.ndarray, device: torch.device) -> None:
        height, width = mask.shape
        rows, columns = (k - n // 2 for k, n in zip(np.nonzero(mask), mask.shape, strict=True))
        phase_cycles = rows * (height // 2) / height + columns * (width // 2) / width
        sign = np.where(columns < 0, -1, 1)
        self.full_index, self.half_index, self.conjugation, self.phase = (
            torch.as_tensor(array, device=device)
            for array in (
                rows % height * width + columns % width,
                sign * rows % height * (width // 2 + 1) + sign * columns,
                np.stack([np.ones_like(sign), sign], 1).astype(np.float32),
                np.exp(2j * math.pi * phase_cycles) / math.sqrt(mask.size),
            )
        )

    def __call__(self, images: Tensor) -> Tensor:
        """Map real or complex `images` (..., height, width) to the sampled values (..., points)."""
        if images.is_complex():
            values = _gather(torch.fft.fft2(images), self.full_index)
        else:
            pairs = torch.view_as_real(_gather(torch.fft.rfft2(images), self.half_index))
            values = torch.view_as_complex(pairs * self.conjugation)
        return values * self.phase.to(values.dtype)


def _gather(spectrum: Tensor, index: Tensor) -> Tensor:
    return spectrum.flatten(-2).gather(-1, index.expand(*spectrum.shape[:-2], -1))
