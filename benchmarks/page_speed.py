"""One step of the page estimator beside the authors' code, with their MRI operator's mask and batch sizes.

python benchmarks/page_speed.py CHECKOUT_OF_zo-posterior-sampling

A step at p 0.2, b 10,000 and b′ 1,000 is 0.2 large estimates and 0.8 small ones. Both sides are timed without
the prior's network, in float32.
"""

import sys
import time
import types
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from common import ResultTable, build_parser

from zoapmc.jobs.job import parse_job
from zoapmc.numerics.devices import choose_device
from zoapmc.runs.assembly import open_problem
from zoapmc.samplers.page.estimator import PageEstimator

P = 0.2
LARGE_BATCH = 10_000
SMALL_BATCH = 1_000
MU = 1e-4
VARIANCE = 5e-5


def measure_min_seconds(function, device, repeats):
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def load_reference_operator(checkout, side, device):
    for package in ("pmc", "pmc.forward_models", "pmc.utils"):  # their packages' own imports are not needed
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(checkout / "main" / package.replace(".", "/"))]
    return import_module("pmc.forward_models.radial_mri").MRIRadial(
        40, VARIANCE, (side, side), side // 4, device
    )


@torch.no_grad()
def main():
    args = build_parser(__doc__, "checkout").parse_args()
    table, device = ResultTable(args.out, "page_speed"), choose_device(args.device)
    for side in (64,) if args.quick else (64, 256):
        repeats = 1 if side > 64 and device.type == "cpu" else 3
        operator = load_reference_operator(args.checkout, side, device)
        x, previous = torch.rand(2, 1, 1, side, side, device=device)
        y = operator.forward(torch.rand_like(x))
        theirs = P * measure_min_seconds(lambda: operator.zograd(x, y, MU, LARGE_BATCH), device, repeats)  # noqa: B023
        theirs += (1 - P) * measure_min_seconds(
            lambda: operator.zo_grad_diff(x, previous, y, MU, SMALL_BATCH),  # noqa: B023
            device,
            repeats,
        )
        ours = time_zoapmc_step(y[0, 0], x.flatten(1), previous.flatten(1), device)
        table.add(side=side, theirs=theirs, ours=ours, ratio=theirs / ours)


def time_zoapmc_step(kspace, x, previous, device):
    job = {
        "simulator": {"type": "mri", "phase": "none"},
        "measurement": {"file": kspace.cpu().numpy(), "noise_std": VARIANCE**0.5},
        "prior": {"type": "normal", "mean": 0, "std": 1},
    }
    with open_problem(parse_job(job, Path()), device) as problem:
        rng, page = torch.Generator(device), PageEstimator(problem, 1.0, LARGE_BATCH, SMALL_BATCH, MU)
        first = page(previous, problem.simulator(previous), None, rng)
        large = measure_min_seconds(lambda: page(x, problem.simulator(x), None, rng), device, 3)
        small = measure_min_seconds(
            lambda: replace(page, p=1e-12)(x, problem.simulator(x), first, rng), device, 3
        )
    return P * large + (1 - P) * small


if __name__ == "__main__":
    main()
