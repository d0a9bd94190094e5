"""Image registration of samples, since closure quantities do not determine a source's position."""

import numpy as np
from scipy import ndimage
from skimage.registration import phase_cross_correlation

MIN_PHASE_AGREEMENT = 0.75
"""The agreement with the measured phases (1 is perfect) above which they determine the position."""


def align_samples(samples: np.ndarray, reference: np.ndarray | None, dirty_image: np.ndarray) -> np.ndarray:
    """Return `samples` aligned with each other, and their mean with `reference`.

    Without `reference`, the mean is aligned with `dirty_image` if the visibility phases are calibrated, and
    is otherwise not shifted. `dirty_image` is scaled so that its inner product with an image that fits the
    visibilities is 1.
    """
    mean = samples[0]
    for _ in range(2):
        offsets = np.array([_estimate_offset(mean, sample) for sample in samples])
        offsets -= offsets.mean(0)
        mean = _shift_images(samples, offsets).mean(0)
    common_offset = _estimate_offset(dirty_image if reference is None else reference, mean)
    if (
        reference is None
        and (_shift_images(mean[None], common_offset[None]) * dirty_image).sum() < MIN_PHASE_AGREEMENT
    ):
        common_offset *= 0
    return _shift_images(samples, offsets + common_offset)


def _estimate_offset(target: np.ndarray, image: np.ndarray) -> np.ndarray:
    if not (target.any() and image.any()):
        return np.zeros(2)
    padded = (np.pad(x / np.abs(x).max(), [(0, n) for n in x.shape]) for x in (target, image))
    return np.asarray(phase_cross_correlation(*padded, upsample_factor=20, normalization=None)[0], float)


def _shift_images(images: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Shift `images` by cubic splines, which preserve long-baseline amplitudes, and clip to their range."""
    shifted = [
        ndimage.shift(x, offset, mode="grid-constant") for x, offset in zip(images, offsets, strict=True)
    ]
    return np.asarray(np.clip(shifted, images.min(), images.max()))
