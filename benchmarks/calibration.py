"""How often 90% intervals cover truths drawn from the `brain` prior, through three kinds of simulator.

python benchmarks/calibration.py [--truths 20] [--side 64] [--steps 400] [--only blur-64]

The minimum and maximum of 19 samples bound a 90% interval, whatever the posterior's shape.
"""

import numpy as np
from common import ResultTable, build_parser
from image_cases import CASES
from images import draw_from_prior

import zoapmc

CASE_NAMES = ["blur-64", "ct-counts", "coded-diffraction"]


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--truths", type=int, default=20)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--only", nargs="+", choices=CASE_NAMES, default=CASE_NAMES)
    args = parser.parse_args()
    table = ResultTable(args.out, f"calibration_{args.side}_{args.steps}")
    sampler = {"samples": 19, "steps": 6 if args.quick else args.steps}
    for seed in range(1 if args.quick else args.truths):
        truth = draw_from_prior(16 if args.quick else args.side, seed, args.device)
        for name in args.only:
            job = CASES[name][0](truth, np.random.default_rng(seed))
            job["unknown"].pop("bounds", None)
            result = zoapmc.run(job | {"sampler": sampler, "seed": seed}, device=args.device)
            is_covered = (result.samples.min(0) <= truth) & (truth <= result.samples.max(0))
            posterior_std = np.sqrt(result.samples.var(0).mean())
            table.add(
                case=name, seed=seed, covered=is_covered.mean(), spread=posterior_std, verdict=result.verdict
            )
    for name in args.only:
        table.add(
            mean_of=name, **{key: np.mean(table.get_column(key, case=name)) for key in ("covered", "spread")}
        )


if __name__ == "__main__":
    main()
