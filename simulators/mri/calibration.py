"""Estimating the noise, the coil maps, and the image's phase and scale from a scan."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from . import coils, phase
from .fourier import to_image

HEADROOM = 1.1
"""The upper limit of a network prior's range, as a multiple of the 99.9th percentile of brightness."""
MAX_NEGLIGIBLE_PHASE = 0.03
"""With a smaller RMS phase in bright regions, in radians, supplied maps are assumed to include it."""
NOISE_RATIO_RANGE = (0.7, 2.0)
"""The accepted ratio of the data's noise estimate to a noise scan's. Residual signal raises the ratio."""


@dataclass(frozen=True)
class Calibration:
    maps: np.ndarray | None
    """Whitened sensitivity times phase, (coils, rows, columns). None means one coil and no phase."""
    whitening: np.ndarray
    noise_std: float
    max_intensity: float
    zero_filled: np.ndarray
    notes: list[str]


def calibrate(
    kspace: np.ndarray,
    mask: np.ndarray,
    maps: np.ndarray | None,
    phase_mode: Literal["auto", "estimate", "none"],
    noise: np.ndarray | float | None,
    allow_whitening: bool,
    reference: np.ndarray | None = None,
) -> Calibration:
    """Calibrate from `kspace`, which is zero outside `mask`.

    `noise` is the known standard deviation, or the samples of a noise scan.

    `reference` is a separate scan to estimate the coil maps from.
    """
    notes, asymmetry_noise = [], None
    if len(kspace) == 1 and maps is None and phase_mode != "estimate":
        asymmetry_noise = phase.extract_asymmetry_noise(kspace, mask)
        if asymmetry_noise is not None:
            phase_mode = "none"
    whitening = np.eye(len(kspace))
    if not isinstance(noise, float):
        samples = coils.select_noise_samples(kspace, mask) if asymmetry_noise is None else asymmetry_noise
        if noise is not None:
            scan_std, data_std = _compute_noise_std(noise), _compute_noise_std(samples)
            if NOISE_RATIO_RANGE[0] * scan_std <= data_std <= NOISE_RATIO_RANGE[1] * scan_std:
                samples = noise
            else:
                notes.append(
                    f"The noise scan has {scan_std:.3g}, but the quietest part of k-space "
                    f"has {data_std:.3g}, "
                    "so the noise scan is not used."
                )
        noise = max(_compute_noise_std(samples), 1e-6 * float(np.abs(kspace).max()))
        if allow_whitening and len(kspace) > 1:
            whitening = coils.compute_whitening_matrix(samples)
        whitening_note = ", whitened across coils" * (allow_whitening and len(kspace) > 1)
        notes.append(f"The noise is about {noise:.3g}{whitening_note}.")
    kspace = coils.mix_coils(whitening, kspace)

    is_estimated = maps is None and len(kspace) > 1
    if is_estimated:
        # Unit norm before whitening gives the image the shading of a root sum of squares.
        calibration_data = (
            (kspace, mask) if reference is None else (coils.mix_coils(whitening, reference), reference.any(0))
        )
        maps = coils.mix_coils(np.linalg.inv(whitening), coils.estimate_maps(*calibration_data))
        maps /= np.linalg.norm(maps, axis=0).clip(1e-6)
        notes.append("Coil maps are estimated by ESPIRiT.")
    effective_maps = np.ones(kspace.shape) if maps is None else coils.mix_coils(whitening, maps)
    zero_filled = magnitude = np.abs(phase.combine_coils(to_image(kspace), effective_maps))
    if phase_mode == "auto" and maps is not None and not is_estimated:
        angle = np.angle(phase.estimate_smooth_phase(to_image(kspace), effective_maps))
        phase_mode = (
            "none" if np.average(angle**2, weights=magnitude**4) < MAX_NEGLIGIBLE_PHASE**2 else "estimate"
        )
    if phase_mode != "none":
        magnitude, phasors = phase.reconstruct_pilot(kspace, mask, effective_maps, noise)
        effective_maps = effective_maps * phasors
        notes.append("The image's phase is estimated; the result is its magnitude.")
    max_intensity = HEADROOM * float(np.quantile(magnitude, 0.999))
    return Calibration(
        None if np.all(effective_maps == 1) else effective_maps,
        whitening,
        noise,
        max_intensity,
        zero_filled,
        notes,
    )


def _compute_noise_std(samples: np.ndarray) -> float:
    """Return the standard deviation of each real component of `samples`."""
    return float(np.sqrt(np.mean(np.abs(samples) ** 2) / 2))
