import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import zoapmc
from tests.problems import FIELD_PRIOR, WHITE_NOISE_PRIOR, make_job, make_linear_problem
from zoapmc.inference.annealing import draw_prior
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.job import parse_job
from zoapmc.problem.noise import Gaussian, Poisson, ScalarMisfit, StudentT
from zoapmc.result import Check
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.goodness_of_fit import check_goodness_of_fit
from zoapmc.runs.plausibility import check_analytic_prior, check_network_prior
from zoapmc.runs.verdict import collect_checks, decide_verdict

FIT, SAMPLER_CHECK = Check("fit", 1, 2, "No fit.", is_fatal=True), Check("own", 1, 2, "Not converged.")
MATRIX, DATA, *_ = make_linear_problem(8, 12)


@pytest.mark.parametrize(
    ("fit", "sampler_values", "exhausted_key", "verdict", "expected_text"),
    [
        (1, [1], None, "verified", "Every check"),
        (1, [1, 3], None, "approximate", "Not converged."),
        (1, [math.nan], None, "approximate", "Not converged."),
        (math.nan, [1], None, "approximate", "No fit."),
        (1, [], None, "approximate", "no check"),
        (1, [1], "max_time", "approximate", "max_time"),
        (3, [3], "max_time", "failed", "No fit."),
        (math.inf, [1], None, "failed", "No fit."),
    ],
)
def test_checks_determine_the_verdict(fit, sampler_values, exhausted_key, verdict, expected_text):
    checks = collect_checks(
        [replace(FIT, value=fit)], [replace(SAMPLER_CHECK, value=f) for f in sampler_values], exhausted_key
    )
    assert decide_verdict(checks)[0] == verdict and expected_text in decide_verdict(checks)[1]


@pytest.mark.parametrize("size", [3, 24, 2000])
@pytest.mark.parametrize("noise", ["gaussian", "poisson", "student-t", "cauchy"])
def test_the_truth_fits_its_own_data_and_other_outputs_do_not(noise, size):
    rng, one = np.random.default_rng(0), torch.ones(size).double()
    for _ in range(50):
        rates = torch.tensor(np.exp(1.3 * rng.normal(size=(1, size))))
        if noise == "poisson":
            likelihood = Poisson(torch.tensor(rng.poisson(rates[0])).double())
        elif noise == "gaussian":
            likelihood = Gaussian(rates[0] + torch.tensor(rng.normal(size=size)), one)
        else:
            freedom = 1 if noise == "cauchy" else 4
            errors = rng.standard_t(freedom, size) + 50 * (np.arange(size) < size // 6)
            likelihood = StudentT(rates[0] + torch.tensor(errors), one, freedom)
        assert check_goodness_of_fit(likelihood, rates, 1, 5).passed
        assert not check_goodness_of_fit(likelihood, rates + 300, 1, 5).passed


@pytest.mark.parametrize(("last", "passed"), [(103, True), (900, False), (math.inf, False)])
def test_a_scalar_misfit_is_checked_by_its_dispersion(last, passed):
    assert (
        check_goodness_of_fit(ScalarMisfit(1), torch.tensor([[100.0], [104], [last]]), 1, 5).passed == passed
    )


@pytest.mark.parametrize(
    ("shape", "prior"),
    [
        ([1], WHITE_NOISE_PRIOR),
        ([64], WHITE_NOISE_PRIOR),
        ([32], FIELD_PRIOR | {"kernel": "gaussian", "correlation_length": 8}),
        ([50, 50], FIELD_PRIOR | {"kernel": "gaussian", "correlation_length": 30}),
        ([50, 50], FIELD_PRIOR),
        ([6], "mixture"),
    ],
)
def test_the_prior_check_accepts_prior_draws_and_rejects_diverged_samples(shape, prior, tmp_path):
    if prior == "mixture":
        means, covariances = np.outer([0, 40], np.ones(6)), [np.eye(6), np.diag([1.0, 1, 1, 1, 1, 0])]
        np.savez(tmp_path / "prior.npz", weights=[0.98, 0.02], means=means, covariances=covariances)
        prior = {"type": "gaussian-mixture", "file": tmp_path / "prior.npz"}
    rng = torch.Generator().manual_seed(0)
    with open_problem(
        parse_job({"unknown": {"shape": shape}, "prior": prior}, tmp_path), rng.device
    ) as problem:
        draws = draw_prior(problem.prior, 100, rng)
        perturbed = draws + 0.01 * torch.randn(draws.shape, generator=rng)
        diverged = torch.cat([draws, 60 * draws[:5]])
        passed = [
            check_analytic_prior(problem.unknown, x, rng)[0].passed for x in (draws, perturbed, diverged)
        ]
    assert passed == [True, True, False]


@pytest.mark.parametrize(("bounds", "center"), [(None, 2.5), ([30, 40], 30.1)])
def test_data_and_bounds_may_shift_every_element(bounds, center, tmp_path):
    rng = torch.Generator().manual_seed(0)
    keys = {"unknown": {"shape": [64], "bounds": bounds}, "prior": WHITE_NOISE_PRIOR}
    with open_problem(parse_job(keys, tmp_path), rng.device) as problem:
        assert check_analytic_prior(problem.unknown, torch.full((3, 64), center).double(), rng)[0].passed


BRAIN = {"type": "diffusers", "model": "brain"}


@pytest.mark.parametrize(("noise", "verdict"), [(0.03, "verified"), (0.25, "approximate"), (0.7, "failed")])
def test_one_noisy_sample_is_unlike_a_network_prior(noise, verdict, tmp_path, device):
    images = np.load(get_example_directory("mri") / "truth.npy")[None].repeat(3, 0)
    images[1] = np.random.default_rng(0).normal(images[1], noise)
    with open_problem(
        parse_job({"unknown": {"shape": [64, 64]}, "prior": BRAIN}, tmp_path), device
    ) as problem:
        latent = problem.unknown.parts[0].prior.encode(torch.as_tensor(images, device=device).double())
        checks = check_network_prior(
            problem.unknown, latent.flatten(1), torch.Generator(device).manual_seed(0)
        )
    assert decide_verdict(checks)[0] == verdict


@pytest.mark.parametrize(("shape", "prior"), [([2], WHITE_NOISE_PRIOR), ([32, 32], FIELD_PRIOR)])
def test_a_denoiser_no_better_than_the_linear_filter_passes_its_own_draws(shape, prior, tmp_path):
    rng = torch.Generator().manual_seed(0)
    with open_problem(
        parse_job({"unknown": {"shape": shape}, "prior": prior}, tmp_path), rng.device
    ) as problem:
        draws = draw_prior(problem.prior, 200, rng)
        problem.unknown.parts[0].prior.is_network = True
        assert [check_network_prior(problem.unknown, x, rng)[0].passed for x in (draws, 10 * draws)] == [
            True,
            False,
        ]


def test_noise_that_fits_the_data_is_not_verified_under_a_network():
    noise = np.random.default_rng(0).normal(0.3, 0.5, (16, 16))
    result = zoapmc.run(make_job(lambda x: x, noise, noise.shape, 0.002, BRAIN, samples=2, steps=30))
    checks = {check.name: check.passed for check in result.checks}
    assert checks["fit"] and not checks["network_prior"] and result.verdict != "verified"


def test_a_run_that_cannot_fit_has_failed():
    result = zoapmc.run(make_job(lambda x: MATRIX @ x, DATA, [8], noise=0.005))
    assert result.verdict == "failed" and "do not fit the data" in result.reason
    assert result.diagnostics["sampler"] == "zo-apmc"


def test_a_fit_far_outside_the_prior_has_failed():
    result = zoapmc.run(make_job(lambda x: x, np.full(4, 60.0), [4], noise=0.001))
    assert result.verdict == "failed" and "do not fit the prior" in result.reason


@pytest.mark.parametrize(("keys", "name"), [({"verify": 0}, "fit"), ({"max_time": 1e-9}, "stopped_early")])
def test_an_unchecked_or_stopped_run_is_not_verified(keys, name):
    result = zoapmc.run(make_job(lambda x: MATRIX @ x, DATA, [8], **keys))
    assert result.verdict != "verified"
    assert name in [check.name for check in result.checks if not check.passed]
