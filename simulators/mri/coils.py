"""Receive coils: their axis, noise and sensitivities. K-space has shape (coils, rows, columns)."""

import numpy as np

from zoapmc.errors import JobError, import_extra
from zoapmc.spec import Shape, squeeze_shape

from .fourier import compute_radial_frequency, to_image

CALIBRATION_SIZES = range(8, 25)
"""The side lengths of a fully sampled centre that ESPIRiT can use."""
MAX_VIRTUAL_COILS = 12
"""ESPIRiT's time and memory are quadratic in the coil count, so it runs on principal components."""


def find_coil_axis(stored_shape: Shape, axis: int | None, image_shape: Shape | None, name: str) -> int | None:
    """Return the coil axis of an array of `stored_shape` after squeezing, or None for a single coil."""
    shape = squeeze_shape(stored_shape)
    if axis is not None and not -len(stored_shape) <= axis < len(stored_shape):
        raise JobError(f"simulator.coil_axis is {axis}, but {name} has the shape {stored_shape}")
    if len(shape) not in (2, 3) or (axis is not None and len(shape) - (stored_shape[axis] > 1) != 2):
        raise JobError(
            f"{name} has the shape {stored_shape}, but one slice has two axes and perhaps one of coils"
        )
    if len(shape) == 2:
        return None
    if axis is not None:
        return len(squeeze_shape(stored_shape[:axis]))
    candidates = []
    for end, sides in ((0, shape[1:]), (2, shape[:2])):
        is_unambiguous = 2 * shape[end] <= min(sides) or shape[end] < sides[0] == sides[1]
        if sides == image_shape if image_shape else is_unambiguous:
            candidates.append(end)
    if len(candidates) != 1:
        shape_hint = f" for images of {image_shape}" if image_shape else ""
        raise JobError(
            f"{name} has the shape {stored_shape}: which axis holds the coils{shape_hint}? "
            "Set simulator.coil_axis"
        )
    return candidates[0]


def move_coils_first(array: np.ndarray, axis: int | None) -> np.ndarray:
    return array.squeeze()[None] if axis is None else np.moveaxis(array.squeeze(), axis, 0)


def restore_coil_axis(array: np.ndarray, axis: int | None) -> np.ndarray:
    return array[0] if axis is None else np.moveaxis(array, 0, axis)


def mix_coils(matrix: np.ndarray, coils: np.ndarray) -> np.ndarray:
    return np.tensordot(matrix, coils, 1)


def select_noise_samples(kspace: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the part of `kspace` with the least signal, as (coils, samples).

    That is the edge of k-space or, for fully sampled readout lines, their pixels outside the body.
    """
    radius = compute_radial_frequency(mask.shape)
    count = min(mask.sum(), max(mask.sum() // 10, 40 * len(kspace)))
    candidates = [kspace[:, mask][:, np.argsort(-radius[mask], kind="stable")[:count]]]
    for lines, is_fully_sampled in ((kspace, mask.all(0)), (kspace.swapaxes(1, 2), mask.all(1))):
        line_indices = np.flatnonzero(is_fully_sampled)
        if len(line_indices) >= 16 and lines.shape[1] >= 20:
            outer = np.append(
                line_indices[: len(line_indices) // 4], line_indices[-(len(line_indices) // 4) :]
            )
            profiles = to_image(lines[:, :, outer, None].swapaxes(1, 2))[..., 0]
            # Half of the lines select the pixels and the other half are measured, to avoid selection bias.
            # The lowest-power pixels are skipped, because the receiver's filter attenuates them.
            order = np.argsort((np.abs(profiles[:, ::2]) ** 2).sum((0, 1)))
            candidates.append(
                profiles[:, 1::2, order[len(order) // 25 : len(order) // 6]].reshape(len(kspace), -1)
            )
    return min(candidates, key=lambda samples: np.mean(np.abs(samples) ** 2))


def compute_whitening_matrix(noise: np.ndarray) -> np.ndarray:
    """Return the coil mixing matrix that whitens `noise` and preserves its mean power."""
    coils, count = noise.shape
    if not noise.any():
        return np.eye(coils)
    covariance = noise @ noise.conj().T / (count * np.mean(np.abs(noise) ** 2))
    # One pseudo-sample of white noise per coil regularises a short or degenerate scan.
    values, vectors = np.linalg.eigh((count * covariance + coils * np.eye(coils)) / (count + coils))
    return vectors / np.sqrt(values) @ vectors.conj().T  # type: ignore[no-any-return]


def find_calibration_region(mask: np.ndarray) -> np.ndarray:
    """Return the largest fully sampled central square of `mask`, up to the size that ESPIRiT uses."""
    block = np.zeros_like(mask)
    for side in range(1, min(CALIBRATION_SIZES[-1], *mask.shape) + 1):
        square = tuple(slice(n // 2 - side // 2, n // 2 - side // 2 + side) for n in mask.shape)
        block[square] |= mask[square].all()
    return block


def estimate_maps(kspace: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return unit-norm sensitivity maps, by SigPy's ESPIRiT (Uecker et al. 2014)."""
    block = find_calibration_region(mask)
    side = int(block.any(0).sum())
    if side not in CALIBRATION_SIZES:
        raise JobError(
            f"Estimating coil maps needs a fully sampled centre of "
            f"{CALIBRATION_SIZES[0]} × {CALIBRATION_SIZES[0]}, "
            f"and this scan's is {side} × {side}. Supply simulator.coil_maps"
        )
    components = np.linalg.svd(kspace[:, block], full_matrices=False)[0][:, :MAX_VIRTUAL_COILS]
    virtual = mix_coils(components.conj().T, kspace * block / np.abs(kspace).max()).astype(np.complex64)
    espirit = import_extra("sigpy.mri", "mri").app.EspiritCalib
    maps = espirit(virtual, side, kernel_width=min(6, side // 2), crop=0, max_iter=30, show_pbar=False).run()
    return mix_coils(components, np.nan_to_num(maps))
