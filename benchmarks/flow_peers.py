"""Navier-Stokes: InverseBench's own EnKG and DPG beside secant and page, on one simulator and prior.

python benchmarks/flow_peers.py INVERSEBENCH_CHECKOUT [--cases 2]

The fields are 128² flows truncated to a 32² grid's modes, observed at every point after half a time unit. At
that size the peers' hundreds of thousands of queries and denoisings fit on a CPU. No network knows that grid,
so every method gets the same Gaussian field as its prior, through its denoiser.

At each of its sizes of ensemble, a peer's guidance scale is swept on the first case, and the best is kept for
the others. EnKG is scored by its ensemble's mean, DPG by its one sample, and ours by the mean of the samples.
"""

import io
import time
from contextlib import redirect_stderr

import numpy as np
import torch
from common import HELD_OUT_SEED, NOISELESS_NOISE_STD, ResultTable, build_parser, import_inversebench
from matplotlib.figure import Figure
from scipy.signal import resample

import zoapmc
from zoapmc_priors.gaussian_field import GaussianFieldSpec
from zoapmc_simulators.navier_stokes.fields import generate_fields
from zoapmc_simulators.navier_stokes.solver import evolve_vorticity

INVERSEBENCH_UNIT = 10.0
"""The vorticity that InverseBench calls 1. Its schedules and guidance scales assume that unit."""
SIZE = 32
PRIOR = {"type": "gaussian-field", "mean": 0.0, "std": 4.4, "correlation_length": 2}
ENSEMBLE_SIZES = {"EnKG": (256, 1024), "DPG": (200,)}
GUIDANCE = {"EnKG": (1.0, 2.0, 4.0), "DPG": (90.0, 270.0, 810.0)}
BUDGETS = {"secant": (500, 1000, 2000, 4000, 8000), "page": (30_000, 120_000)}


class PriorAdapter:
    """Adapts a zoapmc prior to InverseBench's network interface."""

    img_channels, img_resolution = 1, SIZE
    round_sigma = staticmethod(torch.as_tensor)

    def __init__(self, device):
        self.prior = GaussianFieldSpec(**PRIOR).build((SIZE, SIZE), None, torch.device(device))

    def __call__(self, x, sigma):
        level = float(sigma) * INVERSEBENCH_UNIT / float(self.prior.scale.mean())
        return (
            self.prior.decode(self.prior.denoise(self.prior.encode(x[:, 0] * INVERSEBENCH_UNIT), level))[
                :, None
            ]
            / INVERSEBENCH_UNIT
        ).float()


def make_flow_job(case, time):
    fine = generate_fields(1, 128, torch.Generator().manual_seed(HELD_OUT_SEED + case))[0].double().numpy()
    truth = resample(resample(fine, SIZE, axis=0), SIZE, axis=1)
    return {
        "unknown": {"shape": [SIZE, SIZE]},
        "simulator": {"type": "navier-stokes", "time": time, "stride": 1},
        "measurement": {
            "file": evolve_vorticity(torch.tensor(truth)[None], time)[0].numpy(),
            "noise_std": NOISELESS_NOISE_STD,
        },
        "prior": PRIOR,
        "truth": truth,
        "seed": case,
    }


def run_peer(args, job, method, ensemble, guidance):
    class CountedOperator(import_inversebench(args.checkout, "inverse_problems.base").BaseOperator):
        queries = 0

        def forward(self, inputs):
            self.queries += len(inputs)
            return evolve_vorticity(inputs[:, 0] * INVERSEBENCH_UNIT, args.time)[:, None] / INVERSEBENCH_UNIT

    operator, network = CountedOperator(device=args.device), PriorAdapter(args.device)
    if method == "EnKG":
        steps, batch = 6 if args.quick else 80, ensemble
        enkg = import_inversebench(args.checkout, "algo.enkg").EnKG
        peer = enkg(network, operator, guidance, steps, 2, 80.0, 0.002, ensemble, batch_size=batch, factor=8)
    else:
        schedule = {
            "num_steps": 20 if args.quick else 500,
            "schedule": "vp",
            "timestep": "vp",
            "scaling": "vp",
        }
        peer = import_inversebench(args.checkout, "algo.dpg").DPG(
            network, operator, schedule, guidance, ensemble, ensemble
        )
    torch.manual_seed(job["seed"])
    observed = (
        torch.tensor(job["measurement"]["file"], device=args.device).float()[None, None] / INVERSEBENCH_UNIT
    )
    started = time.perf_counter()
    with redirect_stderr(io.StringIO()):
        mean = INVERSEBENCH_UNIT * peer.inference(observed).detach().mean((0, 1)).cpu().numpy()
    error = np.linalg.norm(mean - job["truth"]) / np.linalg.norm(job["truth"])
    return np.nan_to_num(error, nan=np.inf), operator.queries, time.perf_counter() - started


def run_zoapmc(args, job, estimator, budget):
    sampler = {"estimator": estimator, "max_queries": budget} | (
        {"samples": 2} if estimator == "page" else {}
    )
    result = zoapmc.run(job | {"sampler": sampler}, device=args.device)
    return result.metrics["nrmse"], result.queries, result.seconds


def plot_errors(table, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, cost in zip(figure.subplots(1, 2, sharey=True), ("queries", "seconds"), strict=True):
        for method in (*ENSEMBLE_SIZES, *BUDGETS):
            axes.semilogx(
                table.get_column(cost, method=method),
                table.get_column("error", method=method),
                "o-",
                label=method,
            )
        axes.set(xlabel=cost.capitalize(), ylim=(0, 1.3))
    figure.axes[0].set_ylabel("Relative error")
    figure.axes[0].legend()
    figure.savefig(path, dpi=130)


def main():
    parser = build_parser(__doc__, "checkout")
    parser.add_argument("--cases", type=int, default=2)
    parser.add_argument("--time", type=float, default=0.5)
    args = parser.parse_args()
    table = ResultTable(args.out, "flow_peers")
    cases = range(1 if args.quick else args.cases)
    jobs = [make_flow_job(case, args.time) for case in cases]

    def add_row(method, runs, **settings):
        table.add(
            method=method,
            **settings,
            **dict(zip(("error", "queries", "seconds"), np.mean(runs, 0), strict=True)),
        )

    for method, budgets in BUDGETS.items():
        for budget in [600] if args.quick else budgets:
            add_row(method, [run_zoapmc(args, job, method, budget) for job in jobs], budget=budget)
    for method, ensembles in ENSEMBLE_SIZES.items():
        for ensemble in [8] if args.quick else ensembles:
            sweep = {scale: run_peer(args, jobs[0], method, ensemble, scale) for scale in GUIDANCE[method]}
            best = min(sweep, key=sweep.get)
            runs = [sweep[best], *(run_peer(args, job, method, ensemble, best) for job in jobs[1:])]
            add_row(
                method,
                runs,
                ensemble=ensemble,
                guidance=best,
                swept={k: round(float(v[0]), 3) for k, v in sweep.items()},
            )
    plot_errors(table, args.out / "flow_peers.png")

    best = min((row for row in table.rows if row["method"] in ENSEMBLE_SIZES), key=lambda row: row["error"])
    sufficient_queries = [
        row["queries"] for row in table.rows if row["method"] == "secant" and row["error"] <= best["error"]
    ]
    table.add(
        best_peer=best["method"],
        its_error=best["error"],
        times_fewer_queries=best["queries"] / min(sufficient_queries, default=np.inf),
    )


if __name__ == "__main__":
    main()
