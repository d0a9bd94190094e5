"""The cost and error of FORS on known posteriors and log-concave targets.

python -m benchmarks.fors_samplers [CASE]...
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import zoapmc
from benchmarks.posteriors import NONLINEAR, make_linear_mixture


def run_posterior_case(make_posterior, directory):
    known = make_posterior()
    result = zoapmc.run(known.make_job(directory, type="fors"))
    return result, known.compute_errors(*result.parts.values())


def run_target_case(log_density, size, marginal, directory):
    """Sample `log_density` and compare with `marginal`, the distribution of every element."""
    result = zoapmc.sample(log_density, shape=[size], batched=True, type="fors")
    (samples,) = result.parts.values()
    distance = stats.kstest(samples.ravel(), marginal.cdf).statistic
    return result, f"deviation {np.std(samples) / marginal.std():.3f}, Kolmogorov distance {distance:.3f}"


def compute_logistic_log_density(x):
    return (x - 2 * torch.nn.functional.softplus(x)).sum(1)


CASES = {
    **{f"linear-{size}": partial(run_posterior_case, partial(make_linear_mixture, size)) for size in (2, 16)},
    **{name: partial(run_posterior_case, make_posterior) for name, make_posterior in NONLINEAR.items()},
    "logistic-2": partial(run_target_case, compute_logistic_log_density, 2, stats.logistic()),
    "logistic-100": partial(run_target_case, compute_logistic_log_density, 100, stats.logistic()),
    "laplace-2": partial(run_target_case, lambda x: -(x - 50).abs().sum(1), 2, stats.laplace(50)),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            result, errors = CASES[name](Path(directory))
        print(
            f"{name}: {errors}; {result.queries:,} queries, clip rate {result.diagnostics['clip_rate']:.2%}, "
            f"{time.process_time() - start:.1f} s of CPU",
            *result.warnings,
            flush=True,
        )
