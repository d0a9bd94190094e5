"""Two real scans beside BART's `pics`, whose regulariser and weight are tuned on the same score.

python benchmarks/raw_mri.py DATA_DIRECTORY [--estimator exact] [--only coils|radial|cartesian|random]
    [--seed 0]

The 8-coil scan is scored by its error on a held-out tenth of k-space. The fully sampled scan is undersampled
3 times, and scored by PSNR against the magnitude of the full reconstruction. `bart` must be on the path.
"""

from pathlib import Path

import numpy as np
import torch
from bart_pics import run_pics
from common import ResultTable, build_parser, collect_metrics
from skimage.metrics import peak_signal_noise_ratio

import zoapmc
from zoapmc.formats.arrays import read_array
from zoapmc.jobs.job import parse_job
from zoapmc.runs.assembly import open_problem
from zoapmc_simulators.mri.fourier import to_image, to_kspace
from zoapmc_simulators.mri.masks import PATTERNS


def make_random_mask(shape, factor):
    """Return fastMRI's mask: the central 8% of the columns, and others at random."""
    width = shape[1]
    scores = np.random.default_rng(0).random(width) - (
        abs(np.arange(width) - width // 2 + 0.5) < 0.04 * width
    )
    return np.tile(scores.argsort().argsort() < width / factor, (shape[0], 1))


MASKS = PATTERNS | {"random": make_random_mask}


def prepare_multicoil_case(args, job):
    file = args.data / "kspace/cartesian_ksp.npy"
    job |= {"simulator": {"type": "mri"}, "measurement": {"file": file, "holdout": 0.1}}
    with open_problem(parse_job(job, Path.cwd()), torch.device("cpu")) as problem:
        is_held_out = problem.simulator.backend.observation.held_out[0]
    kspace = np.load(file)

    def compute_error(images):
        return np.linalg.norm((to_kspace(images) - kspace)[:, is_held_out]) / np.linalg.norm(
            kspace[:, is_held_out]
        )

    peer = min((compute_error(images), name) for name, images in run_pics(kspace * ~is_held_out, args.quick))
    return lambda result: {
        "ours": compute_error(result.details["coil_maps"] * result.mean),
        "pics": peer[0],
        "with": peer[1],
    }


def prepare_undersampled_case(args, job, pattern):
    full = read_array(args.data / "kspace/se_t1_sag_data.mat")
    truth, kspace = np.abs(to_image(full)), full * MASKS[pattern](full.shape, 3)
    job |= {"simulator": {"type": "mri"}, "measurement": {"file": kspace}, "truth": truth}

    def compute_psnr(image):
        return peak_signal_noise_ratio(truth, np.abs(image), data_range=truth.max())

    def complete_kspace(result):
        """Return the image of the measured, noisy k-space, completed from the posterior mean."""
        return to_image(
            np.where(kspace != 0, kspace, to_kspace(result.details["coil_maps"][0] * result.mean))
        )

    peer = max((compute_psnr(images[0]), name) for name, images in run_pics(kspace[None], args.quick))
    scores = {"zero_filled": compute_psnr(to_image(kspace)), "pics": peer[0], "with": peer[1]}
    return lambda result: (
        {"ours": compute_psnr(result.mean), "completed": compute_psnr(complete_kspace(result))} | scores
    )


def main():
    parser = build_parser(__doc__, "data")
    parser.add_argument("--estimator", default="secant")
    parser.add_argument("--only", choices=["coils", *MASKS])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for case in [args.only] if args.only else ["radial"] if args.quick else ["coils", *MASKS]:
        sampler = {"estimator": args.estimator} | ({"samples": 2, "steps": 10} if args.quick else {})
        job = {"prior": {"type": "diffusers", "model": "brain"}, "sampler": sampler, "seed": args.seed}
        score = (
            prepare_multicoil_case(args, job)
            if case == "coils"
            else prepare_undersampled_case(args, job, case)
        )
        name = f"raw_mri_{case}_{sampler['estimator']}"
        result = zoapmc.run(job, args.out / name, device=args.device, overwrite=True)
        ResultTable(args.out, name).add(case=case, **score(result), **collect_metrics(result))


if __name__ == "__main__":
    main()
