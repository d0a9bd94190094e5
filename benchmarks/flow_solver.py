"""The flow solver's accuracy and speed beside InverseBench's, and its stability.

python benchmarks/flow_solver.py DATA_DIRECTORY INVERSEBENCH_CHECKOUT [--size 128] [--fields 1000]
"""

import time

import numpy as np
import torch
from common import HELD_OUT_SEED, ResultTable, build_parser, import_inversebench

from zoapmc_simulators.navier_stokes.fields import generate_fields
from zoapmc_simulators.navier_stokes.solver import evolve_vorticity


def compute_relative_errors(actual, expected):
    return (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def measure_milliseconds(solve, fields):
    """Return the wall and CPU milliseconds per field of `solve`."""
    wall, cpu = time.perf_counter(), time.process_time()
    solve(fields).cpu()
    return 1e3 * np.array([time.perf_counter() - wall, time.process_time() - cpu]) / len(fields)


def main():
    parser = build_parser(__doc__, "data", "checkout")
    parser.add_argument("--size", type=int, default=128, help="of the fields whose stability is checked")
    parser.add_argument("--fields", type=int, default=1000)
    args = parser.parse_args()
    table = ResultTable(args.out, "flow_solver")
    reference = np.load(args.data / "flow/kolmogorov_128.npz")
    initial, observed = (
        torch.tensor(reference[k], device=args.device).float() for k in ("initial", "observed")
    )
    operator = import_inversebench(args.checkout, "inverse_problems.navier_stokes").ForwardNavierStokes2d(
        device=args.device
    )
    solvers = {
        "ours": lambda w: evolve_vorticity(w)[:, ::2, ::2],
        "InverseBench": lambda w: operator.forward(w[:, None])[:, 0],
    }
    batches = [4] if args.quick else [2, 4, 8] * 2 if args.device == "cpu" else [64, 512] * 2
    for name, solve in solvers.items():
        error = float(compute_relative_errors(solve(initial), observed).max())
        wall, cpu = np.min([measure_milliseconds(solve, initial.repeat(n // 2, 1, 1)) for n in batches], 0)
        table.add(solver=name, error=error, ms_per_field=wall, cpu_ms_per_field=cpu)
    table.add(
        **{f"ratio_{k}": np.divide(*table.get_column(k)[::-1]) for k in ("ms_per_field", "cpu_ms_per_field")}
    )

    count, size = (8, 64) if args.quick else (args.fields, args.size)
    fields = generate_fields(count, size, torch.Generator(args.device).manual_seed(HELD_OUT_SEED))
    error = compute_relative_errors(evolve_vorticity(fields), evolve_vorticity(fields, courant=1.4))
    table.add(
        size=size,
        fields=count,
        finite=int(error.isfinite().sum()),
        worst_against_half_steps=float(error.max()),
    )


if __name__ == "__main__":
    main()
