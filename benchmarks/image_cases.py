"""Imaging simulators as opaque functions. Each case turns a true image into the keys of its job."""

import io
from functools import partial

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.transform import radon

NOISE_STD = 0.01
NON_NEGATIVE_BOUNDS = [0, np.inf]


def _make_job(forward, truth, measurement, **unknown):
    return {
        "unknown": unknown,
        "simulator": {"type": "python", "function": forward},
        "measurement": measurement,
        "prior": {"type": "diffusers", "model": "brain"},
        "truth": truth,
    }


def _add_noise(clean, rng):
    noise = rng.normal(0, NOISE_STD, (*clean.shape, 2)) @ [1, 1j if np.iscomplexobj(clean) else 0]
    return {"file": clean + noise, "noise_std": NOISE_STD}


def _make_gaussian_job(forward, truth, rng, **unknown):
    return _make_job(forward, truth, _add_noise(forward(truth), rng), shape=truth.shape, **unknown)


def make_blur_job(truth, rng):
    return _make_gaussian_job(partial(gaussian_filter, sigma=2.0), truth, rng)


def make_radial_job(truth, rng):
    """Return a job of side / 4 spokes of off-grid Fourier samples, computed by the exact sum."""
    side = len(truth)
    angles, radii = np.linspace(0, np.pi, side // 4, endpoint=False), np.arange(-side, side) / (2 * side)
    rows, columns = (
        np.exp(-2j * np.pi * np.outer(np.outer(along, radii), np.arange(side) - side // 2))
        for along in (np.cos(angles), np.sin(angles))
    )
    return _make_gaussian_job(lambda x: (rows @ x * columns).sum(1) / side, truth, rng)


def make_ct_counts_job(truth, rng):
    """Return a job of transmitted photon counts in 30 views, with 2,000 photons per ray."""

    def forward(x):
        return 2000 * np.exp(-7 / len(x) * radon(x, np.linspace(0, 180, 30, endpoint=False), circle=False))

    counts = {"file": rng.poisson(forward(truth)), "likelihood": "poisson"}
    return _make_job(forward, truth, counts, shape=truth.shape)


def make_coded_diffraction_job(truth, rng):
    """Return a job of Fourier magnitudes behind two random phase plates."""
    phase_masks = np.exp(2j * np.pi * rng.random((2, *truth.shape)))
    return _make_gaussian_job(
        lambda x: abs(np.fft.fft2(phase_masks * x, norm="ortho")), truth, rng, bounds=NON_NEGATIVE_BOUNDS
    )


def make_phase_retrieval_job(truth, rng):
    """Return a job of Fourier magnitudes, oversampled twice along each axis."""
    padded = [2 * side for side in truth.shape]
    return _make_gaussian_job(
        lambda x: abs(np.fft.fft2(x, padded, norm="ortho")), truth, rng, bounds=NON_NEGATIVE_BOUNDS
    )


def make_jpeg_job(truth, rng):
    def forward(x):
        Image.fromarray(np.uint8(np.rint(255 * x.clip(0, 1)))).save(file := io.BytesIO(), "JPEG", quality=15)
        return np.asarray(Image.open(file)) / 255

    return _make_gaussian_job(forward, truth, rng)


def make_one_bit_job(truth, rng):
    """Return a job that compares each pixel with four random thresholds."""
    thresholds = rng.uniform(0, 0.8, (4, *truth.shape))

    def forward(x):
        return (x > thresholds).astype(float)

    return _make_job(forward, truth, {"file": forward(truth), "likelihood": "bernoulli"}, shape=truth.shape)


def make_blind_blur_job(truth, rng):
    """Return a job of a blur whose unknown width is drawn from its prior."""

    def forward(parts):
        return gaussian_filter(parts["image"], float(parts["width"]), radius=8)

    widths = {"low": 0.5, "high": 2.5}
    true_parts = {"image": truth, "width": rng.uniform(**widths)}
    parts = {"image": {"shape": truth.shape}, "width": {"prior": {"type": "uniform", **widths}}}
    return _make_job(forward, true_parts, _add_noise(forward(true_parts), rng), parts=parts)


def make_local_job(truth, rng):
    """Return a job of a saturating sensor between two blurs, which is not a single-index model."""
    return _make_gaussian_job(
        lambda x: gaussian_filter(np.tanh(3 * gaussian_filter(x, 1.0)), 0.7), truth, rng
    )


CASES = {
    "blur-64": (make_blur_job, 64),
    "blur-128": (make_blur_job, 128),
    "true-radial": (make_radial_job, 64),
    "ct-counts": (make_ct_counts_job, 48),
    "coded-diffraction": (make_coded_diffraction_job, 32),
    "jpeg": (make_jpeg_job, 64),
    "one-bit": (make_one_bit_job, 32),
    "blind-blur": (make_blind_blur_job, 64),
    "phase-retrieval": (make_phase_retrieval_job, 64),
    "local": (make_local_job, 64),
}
"""Each case's job factory and image side."""
