"""Likelihoods of quantized and binary data."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import zoapmc
from tests.problems import WHITE_NOISE_PRIOR, assert_gaussian
from zoapmc.errors import JobError
from zoapmc.problem.quantized import Bernoulli, QuantizedGaussian
from zoapmc.runs.goodness_of_fit import check_goodness_of_fit


def make_tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


BITS = make_tensor(1, 0, 1, 0)
PROBABILITIES = make_tensor([0.3, 0.6, 0.99, 0.02], [0.0, 1.0, 1.0, 0.0], [-0.2, 1.3, 1.1, -0.1])
LEVELS = make_tensor(0, 1, -2, 3)
VALUES = make_tensor([0.0, 1.4, -2.6, 3.1], [0.7, -1.0, -2.5, 300.0], [1e-9, 1.0, -1e4, 2.0])


@pytest.mark.parametrize("noise", [0.1, 0.5, 20.0])
def test_quantized_misfit_is_negative_log_bin_mass(noise):
    distribution = stats.norm(VALUES[0], noise)
    mass, max_mass = (
        distribution.cdf(LEVELS + 0.5) - distribution.cdf(LEVELS - 0.5),
        2 * special.ndtr(0.5 / noise) - 1,
    )
    misfit = QuantizedGaussian(LEVELS, make_tensor(noise), 1.0).compute_misfit(VALUES[:1])
    assert float(misfit) == pytest.approx(-np.log(mass / max_mass).sum())


def test_bernoulli_misfit_is_exact_in_interior_and_finite_at_boundary():
    interior_misfit, boundary_misfit, _ = Bernoulli(BITS).compute_misfit(PROBABILITIES).tolist()
    assert interior_misfit == pytest.approx(-stats.bernoulli(PROBABILITIES[0]).logpmf(BITS).sum())
    assert boundary_misfit == pytest.approx(2 * 7.9, abs=0.05)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (Bernoulli(BITS), PROBABILITIES),
        *((QuantizedGaussian(LEVELS, make_tensor(s), 1.0), VALUES) for s in (0, 0.3, 50)),
    ],
)
def test_whitener_times_residual_is_the_gradient(likelihood, outputs):
    traced = outputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(likelihood.compute_misfit(traced).sum(), traced)
    whiteners = torch.stack([likelihood.compute_whitener(output) for output in outputs])
    assert bool((whiteners > 0).all())
    torch.testing.assert_close(
        whiteners * likelihood.compute_residual(outputs), gradient, rtol=1e-4, atol=1e-8
    )


LIKELIHOOD_FACTORIES = {
    "bits": Bernoulli,
    "rounded": lambda data: QuantizedGaussian(data, make_tensor(0), 0.004),
    "noisy": lambda data: QuantizedGaussian(data, make_tensor(0.002), 0.004),
}


@pytest.mark.parametrize("name", LIKELIHOOD_FACTORIES)
def test_the_truth_has_a_chi2_of_one_and_other_outputs_fail_the_fit(name):
    rng = torch.Generator().manual_seed(0)
    truth, other = (3 * torch.randn(2, 1, 20_000, generator=rng, dtype=torch.float64)).sigmoid()
    likelihood = LIKELIHOOD_FACTORIES[name](LIKELIHOOD_FACTORIES[name](truth[0]).add_noise(truth[0], rng))
    assert float(likelihood.compute_chi2(truth)) == pytest.approx(1, abs=0.05)
    assert check_goodness_of_fit(likelihood, truth, 1, 1).passed
    assert not check_goodness_of_fit(likelihood, other, 1, 1).passed


@pytest.mark.parametrize("probability", [0.0, 0.003, 0.05, 0.5])
def test_small_binary_dataset_rarely_fails_fit_check(probability):
    rng, truth = torch.Generator().manual_seed(0), torch.full((1, 40), probability, dtype=torch.float64)
    draws = torch.bernoulli(truth.expand(500, -1), generator=rng)
    assert sum(not check_goodness_of_fit(Bernoulli(bits), truth, 1, 1).passed for bits in draws) <= 1


def make_job(function, data, **keys):
    return {
        "unknown": {"shape": [2]},
        "simulator": {"type": "python", "function": function, "batched": True},
        "measurement": {"file": np.asarray(data, float), **keys},
        "prior": WHITE_NOISE_PRIOR,
    }


MATRIX = np.random.default_rng(0).normal(size=(2, 12))
CLEAN = np.array([0.6, -0.4]) @ MATRIX


def make_bin_likelihood(noise):
    return lambda a, y: special.ndtr((y + 0.5 - a) / noise) - special.ndtr((y - 0.5 - a) / noise)


JOBS = {
    "rounded": (lambda x: x @ MATRIX[:, :3], CLEAN[:3].round(), {"step": 1}, lambda a, y: abs(a - y) < 0.5),
    "noisy": (lambda x: x @ MATRIX, CLEAN.round(), {"step": 1, "noise_std": 0.2}, make_bin_likelihood(0.2)),
    "bits": (
        lambda x: special.expit(x @ MATRIX),
        CLEAN > 0.2,
        {"likelihood": "bernoulli"},
        lambda a, y: np.where(y, a, 1 - a),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_posterior_matches_quadrature(name):
    function, data, keys, likelihood = JOBS[name]
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 400)] * 2), -1).reshape(-1, 2)
    weights = likelihood(function(grid), data).prod(1) * stats.norm.pdf(grid).prod(1)
    mean = np.average(grid, 0, weights)
    result = zoapmc.run(make_job(function, data, **keys))
    assert_gaussian(result.samples, mean, np.sqrt(np.average((grid - mean) ** 2, 0, weights)), 0.2)
    assert result.verdict == "verified"


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ([0, 0.5], {"likelihood": "bernoulli"}, "0 or 1, but entry 2 is 0.5"),
        ([0, 1], {"likelihood": "bernoulli", "noise_std": 0.1}, "takes no noise level"),
        ([0, 1], {"step": 1, "noise_std": "estimate"}, "'step' requires"),
        ([0, 1], {"step": 1, "likelihood": "poisson"}, "'step' requires"),
        ([0, 1], {"step": 1e-20}, "too small relative to the data"),
    ],
)
def test_invalid_input_raises(data, keys, message):
    with pytest.raises(JobError, match=message):
        zoapmc.run(make_job(lambda x: x, data, **keys))
