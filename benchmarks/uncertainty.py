"""4,000 samples against posteriors that are known, and the Fisher information of `page`."""

import tempfile
from pathlib import Path

import numpy as np
from common import ResultTable, build_parser
from posteriors import (
    NONLINEAR,
    compute_relative_fisher_information,
    make_bimodal_posterior,
    make_linear_mixture,
)

import zoapmc


def main():
    args = build_parser(__doc__).parse_args()
    table = ResultTable(args.out, "uncertainty")
    sizes = [(2, True)] if args.quick else [(2, True), (32, True), (256, False), (256, True)]
    cases = [
        (f"linear, d {d}, unequal {u}", lambda s, d=d, u=u: make_linear_mixture(d, u, seed=s), {})
        for d, u in sizes
    ]
    cases += [
        (name, lambda s, make_posterior=make_posterior: make_posterior(), {})
        for name, make_posterior in NONLINEAR.items()
    ]
    cases += [
        ("page, overlapping", lambda s: make_linear_mixture(2, separation=2.5, seed=s), {"estimator": "page"})
    ]
    quick_settings = {"samples": 200} if args.quick else {}
    with tempfile.TemporaryDirectory() as directory:
        for name, make_posterior, sampler in cases:
            for seed in range(10, 11 if args.quick else 13):
                posterior = make_posterior(seed)
                result = zoapmc.run(
                    posterior.make_job(Path(directory), seed, **sampler | quick_settings), device=args.device
                )
                table.add(
                    case=name,
                    queries=result.queries,
                    seconds=result.seconds,
                    **vars(posterior.compute_errors(result.samples)),
                )
        posterior = make_bimodal_posterior()
        for sampler in ({}, {"p": 0.5, "batch": 20, "small_batch": 5, "steps": 4000}):
            job = posterior.make_job(
                Path(directory), estimator="page", **{"samples": 16_000} | sampler | quick_settings
            )
            result = zoapmc.run(job, device=args.device)
            information = compute_relative_fisher_information(result.samples, posterior)
            table.add(
                case="two modes", settings=sampler, queries=result.queries, fisher=np.float64(information)
            )


if __name__ == "__main__":
    main()
