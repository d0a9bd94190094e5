"""A dense simulator with no Fourier structure: scikit-image's `radon` with 30 views, of a 128² brain slice.

python benchmarks/tomography.py DATA_DIRECTORY [--only default|quarter|passes] [--side 128]

`quarter` caps the memory at a quarter of the dense model. `passes` also forbids the search for sparsity, so
that three quarters of the model are never held.
"""

import resource

import numpy as np
from brain_slices import compute_image_psnr, load_slices
from common import ResultTable, build_parser, collect_metrics
from skimage.transform import iradon, radon

import zoapmc

ANGLES = np.linspace(0, 180, 30, endpoint=False)
RELATIVE_NOISE_STD = 0.01
"""As a fraction of the sinogram's RMS."""


def main():
    parser = build_parser(__doc__, "data")
    parser.add_argument("--only", choices=["default", "quarter", "passes"])
    parser.add_argument("--side", type=int, default=128)
    args = parser.parse_args()
    side = 16 if args.quick else args.side
    (truth,) = load_slices(args.data, side, 1)

    def forward(image):
        return radon(image, ANGLES, circle=False)

    clean = forward(truth)
    noise = RELATIVE_NOISE_STD * np.sqrt(np.mean(clean**2))
    data = np.random.default_rng(0).normal(clean, noise)
    quarter = {"max_memory_gb": truth.size * data.size / 2**30}
    samplers = {"default": {}, "quarter": quarter, "passes": quarter | {"sparse": False}}
    for case in [args.only] if args.only else samplers:
        job = {
            "unknown": {"shape": truth.shape},
            "simulator": {"type": "python", "function": forward},
            "measurement": {"file": data, "noise_std": noise},
            "prior": {"type": "diffusers", "model": "brain"},
            "sampler": samplers[case],
            "truth": truth,
        }
        result = zoapmc.run(job, device=args.device)
        ResultTable(args.out, f"tomography_{side}_{case}").add(
            case=case,
            **collect_metrics(result),
            **{name: result.diagnostics[name] for name in ("modes", "sparse_in", "passes")},
            backprojection=compute_image_psnr(iradon(data, ANGLES, side, circle=False), truth),
            peak_gigabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        )


if __name__ == "__main__":
    main()
