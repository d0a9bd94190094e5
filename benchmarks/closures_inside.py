"""Ten unseen sources with the closures inside the simulator: secant, by queries alone, beside exact.

python benchmarks/closures_inside.py DATA_DIRECTORY [--estimators secant]

The coverage and thermal noise are those of M87 on 11 April 2017, with station errors. Fits and their χ²
use the default noise floor; `--noise-floor 0` holds them to the thermal noise alone.
A run is in the right mode if it has not `failed`, and its spread is at least half of its error.
"""

import numpy as np
import torch
from common import (
    HELD_OUT_SEED,
    ResultTable,
    build_parser,
    collect_metrics,
    make_blackhole_job,
    write_observation,
)

import zoapmc
from zoapmc_simulators.blackhole.sources import generate_sources


def main():
    parser = build_parser(__doc__, "data")
    parser.add_argument("--noise-floor", type=float, default=0.03)
    parser.add_argument("--estimators", nargs="+", default=["secant", "exact"])
    args = parser.parse_args()
    table = ResultTable(args.out, "closures_inside")
    coverage = args.data / "eht/SR1_M87_2017_101_lo_hops_netcal_StokesI.uvfits"
    sources = generate_sources(10, 64, torch.Generator().manual_seed(HELD_OUT_SEED + 1)).double().numpy()
    for case, source in enumerate(sources[: 1 if args.quick else None]):
        truth = 0.6 * source / source.sum()
        job = make_blackhole_job(
            write_observation(truth, coverage, args.out, case),
            truth,
            closures=True,
            noise_floor=args.noise_floor,
        )
        for estimator in args.estimators:
            sampler = {"estimator": estimator}
            sampler |= {"samples": 2, "steps": 12, "max_queries": 400} if args.quick else {}
            result = zoapmc.run(job | {"sampler": sampler, "seed": case}, device=args.device)
            table.add(
                case=case,
                estimator=estimator,
                verdict=result.verdict,
                right=result.verdict != "failed" and bool(result.metrics["spread_over_error"] >= 0.5),
                **{k: v for k, v in collect_metrics(result).items() if "ring" not in k},
            )
    for estimator in args.estimators:
        names = ("chi2_closure_phase", "chi2_log_closure_amplitude", "queries")
        medians = {f"median_{name}": np.median(table.get_column(name, estimator=estimator)) for name in names}
        table.add(
            estimator=estimator, mean_psnr=np.mean(table.get_column("psnr", estimator=estimator)), **medians
        )


if __name__ == "__main__":
    main()
