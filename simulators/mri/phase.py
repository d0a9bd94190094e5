"""The image's phase, which must be known for a real-valued prior to apply.

Most of it is smooth, but fat and flowing blood add fine detail that is far above the noise. So it is taken
from a pilot reconstruction of the complex image, which deviates from a smooth phase only where the data
require it. K-space has shape (coils, rows, columns).
"""

import numpy as np
import torch
from torch import Tensor

from .fourier import MaskedFourier, compute_radial_frequency, to_image, to_kspace

CONTINUATION_STEPS = 3
MAX_LBFGS_ITERATIONS = 35
WAVELET_WEIGHT = 0.12
"""The weight of the pilot's wavelet penalty, for an image in units of the noise."""
BAND_WEIGHTS = (1, 1, 1.5, 0.3, 0.3, 0.4)
QUADRATURE_DETAIL_WEIGHT = 3.0
QUADRATURE_WEIGHT = 0.3
"""The weight of the component in quadrature with the smooth phase. The detail weight scales its wavelets."""


def extract_asymmetry_noise(kspace: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """Return (y(k) − y(−k)*) / √2, which is pure noise, if one coil's data fit a real image; else None."""
    mirror = np.ix_(*((2 * (n // 2) - np.arange(n)) % n for n in mask.shape))
    paired = mask & mask[mirror]
    order = np.argsort(compute_radial_frequency(mask.shape)[paired], kind="stable")
    values, mirrored_values = kspace[0][paired][order], kspace[0][mirror].conj()[paired][order]
    if len(order) < 2:
        return None
    central_count = min(len(order) // 2, max(len(order) // 10, 24))
    signal, error = (
        np.abs(values + mirrored_values)[:central_count] ** 2,
        np.abs(values - mirrored_values) ** 2,
    )
    tolerance = min(4 * error[central_count:].mean() + 1e-10 * signal.mean(), signal.mean() / 4)
    image = to_image(kspace[0]).real
    is_negated = (image.clip(0) ** 2).sum() < 0.05 * (image**2).sum()
    return (
        None
        if error[:central_count].mean() > tolerance or is_negated
        else (values - mirrored_values)[None] / np.sqrt(2)
    )


def combine_coils(coil_images: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return the least-squares image for `coil_images`, given `maps`."""
    power = (np.abs(maps) ** 2).sum(0)
    return (maps.conj() * coil_images).sum(0) / np.maximum(power, 1e-4 * power.max())  # type: ignore[no-any-return]


def estimate_smooth_phase(coil_images: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return the unit phasors of the image after a low-pass filter centred on the k-space peak."""
    kspace = to_kspace(coil_images)
    peak = np.unravel_index((np.abs(kspace) ** 2).sum(0).argmax(), kspace.shape[1:])
    rows, columns = (
        np.exp(-0.5 * ((np.arange(n) - k) / min(12, n / 10)) ** 2)
        for n, k in zip(kspace.shape[1:], peak, strict=True)
    )
    phasors: np.ndarray = np.exp(
        1j * np.angle(combine_coils(to_image(kspace * np.outer(rows, columns)), maps))
    )
    return phasors


def reconstruct_pilot(
    kspace: np.ndarray, mask: np.ndarray, maps: np.ndarray, noise_std: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pilot's magnitude and unit phasors. It runs on the CPU, so all devices get one result."""
    gain = np.sqrt((np.abs(maps) ** 2).sum(0).max())
    kspace, maps, noise_std = kspace / gain, maps / gain, noise_std / gain
    coil_images = to_image(kspace)
    image = combine_coils(coil_images, maps)
    max_magnitude = np.abs(image).max()
    # Very low noise makes the problem ill-conditioned, so the noise level is lowered in stages.
    for noise_level in np.geomspace(
        max(noise_std, max_magnitude / 60), max(noise_std, max_magnitude / 3000), CONTINUATION_STEPS
    ):
        smooth = estimate_smooth_phase(coil_images, maps)
        demodulated = _reconstruct(
            kspace[:, mask] / noise_level, mask, maps * smooth, image / smooth / noise_level
        )
        image = demodulated * smooth * noise_level
        coil_images = maps * image
    # Where there is no signal, the phase falls back to the smooth estimate.
    return np.abs(image), smooth * np.exp(1j * np.arctan2(demodulated.imag, np.hypot(demodulated.real, 1)))


def _reconstruct(data: np.ndarray, mask: np.ndarray, maps: np.ndarray, start: np.ndarray) -> np.ndarray:
    fourier = MaskedFourier(mask, torch.device("cpu"))
    target, sensitivities = (torch.tensor(array, dtype=torch.complex64) for array in (data, maps))
    parts = torch.tensor(np.array([start.real, start.imag]), dtype=torch.float32, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [parts], max_iter=MAX_LBFGS_ITERATIONS, history_size=6, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        error = torch.view_as_real(fourier(sensitivities * torch.complex(parts[0], parts[1])) - target)
        value = 0.5 * error.square().sum() + WAVELET_WEIGHT * _compute_penalty(parts)
        value.backward()
        return value

    optimizer.step(compute_loss)
    return torch.complex(parts[0], parts[1]).detach().numpy()


def _compute_penalty(parts: Tensor) -> Tensor:
    """Return the group sparsity of two undecimated Haar levels, pooled over neighbours and both `parts`."""
    bands, coarse = [], parts
    for step in (1, 2):
        low, high = _apply_haar_step(coarse, step, 2)
        coarse, across = _apply_haar_step(low, step, 1)
        bands += [across, *_apply_haar_step(high, step, 1)]
    real, imaginary = torch.stack(bands, 1).square()
    energy = real + QUADRATURE_DETAIL_WEIGHT * imaginary
    for axis in (1, 2):
        energy = (energy + energy.roll(1, axis)) / 2
    details: Tensor = (energy + 0.1).sqrt().sum((1, 2)) @ torch.tensor(BAND_WEIGHTS)
    return details + QUADRATURE_WEIGHT * (parts[1].square() + 0.5).sqrt().sum()


def _apply_haar_step(x: Tensor, step: int, axis: int) -> tuple[Tensor, Tensor]:
    mean = (x + x.roll(step, axis)) / 2
    return mean, x - mean
