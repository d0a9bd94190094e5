"""Navier-Stokes: the relative error of the mean on unseen fields, within a budget of queries.

python benchmarks/flow_inversion.py [--only SIZE NOISE BUDGET] [--cases 3] [--full-jacobian]

`--full-jacobian` samples again under autograd's whole Jacobian at the mean, to show what the probes miss.
"""

import math
from unittest.mock import patch

import numpy as np
import torch
from common import ResultTable, build_parser, collect_metrics, make_flow_job

import zoapmc
from zoapmc.designs import jacobian
from zoapmc_simulators.navier_stokes.solver import evolve_vorticity

RUNS = [(64, 0, 10_000), (128, 0, 16_000), (128, 1, 16_000), (128, 0, 32_000), (128, 1, 32_000)]


def solve_with_full_jacobian(job, mean, device):
    simulator_keys, center = job["simulator"], torch.tensor(mean, device=device).float().requires_grad_()
    output = evolve_vorticity(center[None], simulator_keys["time"])[
        0, :: simulator_keys["stride"], :: simulator_keys["stride"]
    ]
    matrix = torch.stack(
        [torch.autograd.grad(value, center, retain_graph=True)[0].flatten() for value in output.flatten()]
    )
    center, output = center.detach(), output.detach()

    def linear(x):
        return (output + ((x.float() - center).flatten(1) @ matrix.T).unflatten(1, output.shape)).double()

    simulator = {"type": "python", "function": linear, "batched": True, "tensors": True}
    with patch.object(jacobian, "MAX_TRACED_ENTRIES", math.inf):
        return zoapmc.run(job | {"simulator": simulator, "sampler": {"estimator": "exact"}}, device=device)


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--only", type=int, nargs=3, metavar=("SIZE", "NOISE", "BUDGET"))
    parser.add_argument("--cases", type=int, default=3)
    parser.add_argument("--full-jacobian", action="store_true")
    args = parser.parse_args()
    runs = [args.only] if args.only else [(32, 0, 400)] if args.quick else RUNS
    for size, noise, budget in runs:
        table = ResultTable(args.out, f"flow_inversion_{size}_{noise}_{budget}")
        for case in range(1 if args.quick else args.cases):
            job = make_flow_job(size, case, noise, args.device) | {"sampler": {"max_queries": budget}}
            result = zoapmc.run(job, device=args.device)
            table.add(case=case, verdict=result.verdict, **collect_metrics(result))
            if args.full_jacobian:
                reference = solve_with_full_jacobian(job, result.mean, args.device).metrics
                table.add(case=case, **{f"full_jacobian_{name}": value for name, value in reference.items()})
        means = {
            name: np.mean(table.get_column(name))
            for name in ("nrmse", "spread_over_error", "queries", "seconds")
        }
        table.add(case="mean", size=size, noise=noise, budget=budget, **means)


if __name__ == "__main__":
    main()
