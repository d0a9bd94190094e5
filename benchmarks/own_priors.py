"""A prior given as a covariance beside the same gaussian-field, and the accuracy of fields on many points.

python benchmarks/own_priors.py [--quick]
"""

import sys
import time
from itertools import product

import numpy as np
import torch

import zoapmc
from zoapmc_priors.kernels import GridKernel, evaluate_kernel
from zoapmc_priors.scattered import ScatteredKernel

CPU = torch.device("cpu")
RNG = np.random.default_rng(0)


def compare_covariance_with_field():
    matrix = RNG.normal(size=(60, 1024)) / 32

    def time_solve(prior):
        start = time.process_time()
        result = zoapmc.solve(
            lambda x: matrix @ x.ravel(), np.ones(60), noise_std=0.1, shape=(32, 32), prior=prior
        )
        return time.process_time() - start, result.queries

    time_solve({"type": "normal"})  # Warm-up, for the imports
    field, covariance = (
        time_solve({"type": "gaussian-field", "correlation_length": 6}),
        time_solve(
            {"type": "gaussian", "covariance": GridKernel("matern", (32, 32), (6, 6), CPU).to_dense().numpy()}
        ),
    )
    print(f"1,024 cells: a covariance takes {covariance[0] / field[0]:.2f} of the field's CPU time", end="")
    print(f", and {covariance[1]:,} queries to its {field[1]:,}")


def measure_scattered_error(count):
    for axes, kernel in product((2, 3), ("matern", "exponential", "gaussian")):
        errors = []
        for length in (0.04, 0.2):
            points = torch.tensor(RNG.random((count, axes)) / length)
            actual = ScatteredKernel(kernel, points.numpy(), CPU).multiply(torch.eye(30, count).double())
            errors.append((actual - evaluate_kernel(kernel, torch.cdist(points[:30], points))).abs().max())
        print(
            f"{count:,} points in {axes}-D, {kernel}: the largest error of a correlation is {max(errors):.3f}"
        )


if __name__ == "__main__":
    compare_covariance_with_field()
    measure_scattered_error(1000 if "--quick" in sys.argv else 50_000)
