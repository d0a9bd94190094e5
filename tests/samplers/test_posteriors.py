"""The one statistical test that every sampler must pass."""

import pytest
from posteriors import (
    NONLINEAR,
    compute_relative_fisher_information,
    make_bimodal_posterior,
    make_linear_mixture,
)

import zoapmc

CASES = {
    "secant, d 2": (lambda: make_linear_mixture(2), {}),
    "secant, d 32": (lambda: make_linear_mixture(32), {}),
    "secant, d 128": (lambda: make_linear_mixture(128), {}),
    **{f"secant, {name}": (make, {}) for name, make in NONLINEAR.items()},
    "fors, d 2": (lambda: make_linear_mixture(2), {"type": "fors"}),
    "fors, d 8": (lambda: make_linear_mixture(8), {"type": "fors"}),
    "fors, square": (NONLINEAR["square"], {"type": "fors"}),
    "fors, kink": (NONLINEAR["kink"], {"type": "fors"}),
    "page, d 2": (lambda: make_linear_mixture(2, separation=2.5), {"estimator": "page", "steps": 2000}),
    "page with its recursion": (
        lambda: make_linear_mixture(2, separation=2.5),
        {"estimator": "page", "p": 0.5, "batch": 8, "small_batch": 2, "steps": 2000},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_and_stds_match_the_true_posterior(case, tmp_path):
    make, sampler = CASES[case]
    posterior = make()
    errors = posterior.compute_errors(zoapmc.run(posterior.make_job(tmp_path, **sampler)).samples)
    assert errors.weight < 0.05, errors
    assert errors.narrowest > 0.9 and errors.widest < 1.1, errors
    assert errors.mean < 0.15, errors


def test_page_reduces_the_relative_fisher_information_below_a_hundredth(tmp_path):
    posterior = make_bimodal_posterior()
    result = zoapmc.run(posterior.make_job(tmp_path, estimator="page", steps=2000, samples=16_000))
    assert compute_relative_fisher_information(result.samples, posterior) < 0.01
