"""A 32² colour photograph through a blur of 1 pixel and a gamma of 0.5, with google/ddpm-cifar10-32."""

import numpy as np
from brain_slices import compute_image_psnr
from common import ResultTable, build_parser, collect_metrics
from scipy.ndimage import gaussian_filter
from skimage import data, transform

import zoapmc

NOISE_STD = 0.005


def simulate_camera(x):
    return np.sqrt(gaussian_filter(x, (0, 1, 1)).clip(0))


def make_job(name):
    image = getattr(data, name)()
    side = min(image.shape[:2])
    truth = transform.resize(image[:side, :side], (32, 32), anti_aliasing=True).transpose(2, 0, 1)
    return {
        "unknown": {"shape": truth.shape},
        "simulator": {"type": "python", "function": simulate_camera},
        "measurement": {
            "file": simulate_camera(truth) + np.random.default_rng(0).normal(0, NOISE_STD, truth.shape),
            "noise_std": NOISE_STD,
        },
        "prior": {"type": "diffusers", "model": "google/ddpm-cifar10-32"},
        "truth": truth,
    }


def main():
    args = build_parser(__doc__).parse_args()
    table = ResultTable(args.out, "photograph")
    for name in ("astronaut", "coffee", "chelsea")[: 1 if args.quick else None]:
        job = make_job(name)
        sampler = {"samples": 2, "steps": 5, "max_queries": 24} if args.quick else {}
        result = zoapmc.run(job | {"sampler": sampler}, device=args.device)
        table.add(
            image=name,
            gamma_undone=compute_image_psnr(job["measurement"]["file"] ** 2, job["truth"]),
            **collect_metrics(result),
        )


if __name__ == "__main__":
    main()
