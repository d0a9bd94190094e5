"""MRI cases from the brain slices: 4x radial lines, noise 0.01, and the scanner as an opaque function."""

import h5py
import numpy as np
import torch

from zoapmc_simulators.mri.masks import make_radial_mask

NOISE_STD = 0.01


def load_slices(data, side, count, subjects=None, has_skull=None):
    """Return `count` evenly spaced slices of `subjects` (default: the test set), block-averaged to `side`."""
    with h5py.File(data / "brain/slices.h5") as file:
        is_selected = np.isin(file["subject"][:].astype(str), subjects) if subjects else file["is_test"][:]
        rows = np.flatnonzero(
            is_selected if has_skull is None else is_selected & (file["has_skull"][:] == has_skull)
        )
        rows = rows[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
        images = file["images"][rows] / 255
    return images.reshape(count, side, 256 // side, side, 256 // side).mean((2, 4))


def make_scanner(side):
    """Return the mask and the forward function, which takes batches of NumPy arrays or tensors."""
    mask = make_radial_mask((side, side), 4)

    def forward(x):
        fft, sampled = (
            (torch.fft, torch.as_tensor(mask, device=x.device)) if torch.is_tensor(x) else (np.fft, mask)
        )
        return fft.fftshift(fft.fft2(fft.ifftshift(x, (-2, -1)), norm="ortho"), (-2, -1))[..., sampled]

    return mask, forward


def compute_image_psnr(image, truth):
    return -10 * np.log10(np.mean((image - truth) ** 2))


def make_mri_case(truth, seed):
    """Return the job for `truth`, and the higher PSNR of the zero-filled real part and magnitude."""
    mask, forward = make_scanner(len(truth))
    noise = np.random.default_rng(seed).normal(0, NOISE_STD, (mask.sum(), 2)) @ [1, 1j]
    kspace = np.zeros(mask.shape, complex)
    kspace[mask] = forward(truth) + noise
    zero_filled = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace), norm="ortho"))
    job = {
        "unknown": {"shape": truth.shape},
        "simulator": {"type": "python", "function": forward, "batched": True},
        "measurement": {"file": kspace[mask], "noise_std": NOISE_STD},
        "prior": {"type": "diffusers", "model": "brain"},
        "truth": truth,
        "seed": seed,
    }
    return job, max(compute_image_psnr(zero_filled.real, truth), compute_image_psnr(abs(zero_filled), truth))
