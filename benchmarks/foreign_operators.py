"""Other projects' own forward models, each wrapped in a few lines as `type: python`, and inverted.

python benchmarks/foreign_operators.py DATA_DIRECTORY INVERSEBENCH_CHECKOUT [--only flow|sky]

The sky needs eht-imaging to be importable.
"""

import contextlib
import io

import numpy as np
import torch
from common import (
    HELD_OUT_SEED,
    ResultTable,
    build_parser,
    collect_metrics,
    import_inversebench,
    make_flow_job,
)

import zoapmc
from zoapmc_simulators.blackhole.sources import generate_kind
from zoapmc_simulators.blackhole.units import MICROARCSECOND, TYPICAL_MEAN


def flow(args):
    size = 32 if args.quick else 64
    module = import_inversebench(args.checkout, "inverse_problems.navier_stokes")
    operator = module.ForwardNavierStokes2d(size, adaptive=False, delta_t=0.25 / size, device=args.device)

    def forward(fields):
        return operator.forward(torch.tensor(fields[:, None], device=args.device).float())[:, 0].cpu().numpy()

    job = make_flow_job(size, 0, 0, args.device)
    job["measurement"]["file"] = forward(job["truth"][None])[0]
    simulator = {"type": "python", "function": forward, "batched": True}
    return job | {"simulator": simulator, "sampler": {"max_queries": 200 if args.quick else 5000}}


def sky(args):
    import ehtim

    size, noise = 64, 0.01
    file = args.data / "eht/SR1_M87_2017_101_lo_hops_netcal_StokesI.uvfits"
    coverage = ehtim.obsdata.load_uvfits(str(file)).avg_coherent(600)

    def forward(pixels):
        image = ehtim.image.Image(
            pixels, 128 / size * MICROARCSECOND, coverage.ra, coverage.dec, rf=coverage.rf
        )
        with contextlib.redirect_stdout(io.StringIO()):
            return image.observe_same_nonoise(coverage, ttype="direct").data["vis"]

    truth = generate_kind("ring", 1, size, torch.Generator().manual_seed(HELD_OUT_SEED))[0].double().numpy()
    truth *= 0.6 / truth.sum()
    visibilities = forward(truth)
    visibilities += np.random.default_rng(0).normal(0, noise, (len(visibilities), 2)) @ [1, 1j]
    return {
        "unknown": {"shape": truth.shape, "range": [0, 0.6 / (TYPICAL_MEAN * truth.size)]},
        "simulator": {"type": "python", "function": forward},
        "measurement": {"file": visibilities, "noise_std": noise},
        "prior": {"type": "diffusers", "model": "blackhole"},
        "sampler": {"max_queries": 200 if args.quick else 1500},
        "truth": truth,
    }


def main():
    parser = build_parser(__doc__, "data", "checkout")
    parser.add_argument("--only", choices=["flow", "sky"])
    args = parser.parse_args()
    for problem in (flow, sky):
        if args.only in (None, problem.__name__):
            result = zoapmc.run(problem(args), device=args.device)
            ResultTable(args.out, f"foreign_{problem.__name__}").add(
                problem=problem.__name__, **collect_metrics(result)
            )


if __name__ == "__main__":
    main()
