"""The paper's setting at 256², by queries alone, beside `exact` and BART's `pics`.

python benchmarks/mri_peers.py DATA_DIRECTORY [--slices 2]

It takes that many whole heads of the test subjects, and as many skull-stripped slices. For each slice, `pics`
gets its best regulariser and weight, with and without the constraint that the image is real, and is scored by
its magnitude or its clipped real part, whichever is better.
"""

import resource

import numpy as np
from bart_pics import run_pics
from brain_slices import compute_image_psnr, load_slices, make_mri_case, make_scanner
from common import ResultTable, build_parser, collect_metrics

import zoapmc


def find_best_bart_setting(job, quick):
    truth = job["truth"]
    kspace = np.zeros(truth.shape, complex)
    kspace[make_scanner(len(truth))[0]] = job["measurement"]["file"]
    return max(
        (
            max(compute_image_psnr(abs(image), truth), compute_image_psnr(image.real.clip(0), truth)),
            f"{flags} {name}".strip(),
        )
        for flags in ("", "-c")
        for name, (image,) in run_pics(kspace[None], quick, flags)
    )


def main():
    parser = build_parser(__doc__, "data")
    parser.add_argument("--slices", type=int, default=2)
    args = parser.parse_args()
    table = ResultTable(args.out, "mri_peers")
    side, count = (32, 1) if args.quick else (256, args.slices)
    for has_skull in (True, False):
        for seed, truth in enumerate(load_slices(args.data, side, count, has_skull=has_skull)):
            job, zero_filled = make_mri_case(truth, seed)
            result = zoapmc.run(job, device=args.device)
            exact = zoapmc.run(
                job | {"sampler": {"estimator": "exact"}, "seed": 100 + seed}, device=args.device
            )
            bart, setting = find_best_bart_setting(job, args.quick)
            table.add(
                whole_head=has_skull,
                **collect_metrics(result),
                exact=exact.metrics["psnr"],
                bart=bart,
                setting=setting,
                zero_filled=zero_filled,
                peak_gigabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            )


if __name__ == "__main__":
    main()
