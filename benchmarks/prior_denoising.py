"""How well, and how fast, the bundled priors denoise fields that they have not seen.

    python benchmarks/prior_denoising.py DATA    # error, beside total variation tuned on the truth
    python benchmarks/prior_denoising.py         # time

DATA holds brain/slices.h5 and kspace/se_t1_sag_data.mat.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from brain_slices import load_slices
from scipy.io import loadmat
from skimage.restoration import denoise_tv_chambolle

import zoapmc_configs
from zoapmc_priors.diffusion import DiffusersSpec
from zoapmc_simulators.blackhole import sources
from zoapmc_simulators.navier_stokes import fields

SIGMA = 0.1


def build_prior(model, shape, precision="auto"):
    spec = DiffusersSpec(type="diffusers", model=model, precision=precision)
    return spec.build(tuple(shape), None, torch.device("cpu"))


def generate_cases(data):
    for side in 64, 128, 256:
        yield "brain", f"8 test slices, {side}²", load_slices(data, side, 8)
    kspace = loadmat(data / "kspace/se_t1_sag_data.mat")["data"]
    image = abs(np.fft.fftshift(np.fft.ifft2(kspace)))
    yield "brain", "sagittal scan, 256²", image[None] / image.max()
    yield "brain", "the same, cut to 181×217", image[None, 30:211, 20:237] / image.max()
    yield "brain", "Colin27", np.load(Path(zoapmc_configs.__file__).parent / "examples/mri/truth.npy")[None]
    rng = torch.Generator().manual_seed(1_000_000)
    for side in 64, 128:
        yield "vorticity", f"4 flows, {side}²", fields.generate_fields(4, side, rng)
    yield "blackhole", "16 sources, 64²", sources.generate_sources(16, 64, rng)


def print_errors(data, quick):
    print(f"RMS error over the noise, at sigma {SIGMA} in network units: float32, default precision, TV")
    for model, name, truth in islice(generate_cases(data), 1 if quick else None):
        priors = [build_prior(model, truth.shape[1:], precision) for precision in ("float32", "auto")]
        clean = priors[0].encode(torch.as_tensor(truth).float())
        noisy = clean + SIGMA * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
        estimates = [prior.denoise(noisy, SIGMA).numpy() for prior in priors]
        estimates += [
            denoise_tv_chambolle(noisy.numpy(), weight, channel_axis=0)
            for weight in SIGMA * np.geomspace(0.25, 4, 13)
        ]
        exact, default, *tv = (np.sqrt(np.mean((x - clean.numpy()) ** 2)) / SIGMA for x in estimates)
        print(f"{model:10} {name:26} {exact:.3f} {default:.3f} {min(tv):.3f}", flush=True)


def print_times(level_count):
    x = torch.randn(8, 64, 64)
    for precision in "auto", "float32":
        prior = build_prior("brain", x.shape[1:], precision)
        wall, cpu = time.perf_counter(), time.process_time()
        for sigma in np.geomspace(prior.sigma_max, prior.sigma_min, level_count):
            prior.denoise(x, sigma)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(
            f"{level_count} levels on 8 images of 64², precision {precision}: "
            f"{wall:.1f} s, {cpu:.1f} s of CPU"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    print_errors(args.data, args.quick) if args.data else print_times(3 if args.quick else 150)
