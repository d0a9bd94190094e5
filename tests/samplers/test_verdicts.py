"""`page`, FORS and the prior sampler: verdicts are correct, bounds truncate, and `max_time` is respected."""

import numpy as np
import pytest
import torch
from posteriors import NONLINEAR, make_linear_mixture
from scipy import stats

import zoapmc
from tests.problems import FIELD_PRIOR, WHITE_NOISE_PRIOR, assert_gaussian, make_job, make_linear_problem
from zoapmc.samplers.mixing import check_mixing

PAGE, FORS = {"estimator": "page"}, {"type": "fors"}
MATRIX, DATA, MEAN, STD = make_linear_problem(4, 6, noise=0.5)


def get_failed_checks(result):
    return {check.name for check in result.checks if not check.passed}


def build_batched_job(function, data, shape, bounds=None, **keys):
    problem = make_job(function, data, shape, **keys)
    problem["simulator"]["batched"], problem["unknown"]["bounds"] = True, bounds
    return problem


def build_gaussian_job(**sampler):
    return build_batched_job(lambda x: x @ MATRIX.T, DATA, [4], noise=0.5, **{"samples": 300} | sampler)


def build_target_job(log_density, size=2, **sampler):
    section = {"type": "python", "function": log_density, "batched": True}
    return {"unknown": {"shape": [size]}, "target": section, "sampler": {"samples": 300} | sampler}


def build_prior_job(prior, shape, bounds=None, **sampler):
    return {"unknown": {"shape": shape, "bounds": bounds}, "prior": prior, "sampler": sampler}


@pytest.mark.parametrize(("count", "size"), [(64, 2), (500, 40), (200, 3000)])
def test_mixing_checks_detect_autocorrelation_and_drift(count, size):
    before, after = torch.randn(2, count, size, generator=torch.Generator().manual_seed(0))
    modes = torch.arange(count)[:, None] % 2 * 12 / size**0.25
    outcomes = [
        [check.passed for check in check_mixing(a, b, "")]
        for a, b in (
            (before, after),
            (before + modes, after + modes),
            (before, after + 1.5),
            (before, 4 * after),
        )
    ]
    assert outcomes == [[True, True], [False, True], [True, False], [True, False]]


@pytest.mark.parametrize("sampler", [PAGE | {"steps": 1000}, FORS])
def test_a_correct_posterior_is_verified(sampler):
    result = zoapmc.run(build_gaussian_job(**sampler))
    assert_gaussian(result.samples, MEAN, STD)
    assert result.verdict == "verified", result.checks


@pytest.mark.parametrize(
    ("sampler", "name"),
    [
        (PAGE | {"steps": 200, "step_size": 1e-4}, "memory"),
        (PAGE | {"steps": 200, "step_size": 0.1}, "step_error"),
        (PAGE | {"steps": 200, "sigma_min": 1.0}, "step_error"),
        (FORS | {"max_queries": 2000}, "memory"),
        (FORS | {"samples": 16, "max_queries": 4000}, "ancestry"),
    ],
)
def test_an_underbudgeted_or_inaccurate_run_is_not_verified(sampler, name):
    result = zoapmc.run(build_gaussian_job(**sampler))
    assert name in get_failed_checks(result) and result.verdict != "verified"


def test_separate_modes_fail_a_check_with_page_and_are_weighted_by_fors(tmp_path):
    posterior = NONLINEAR["square"]()
    page_result = zoapmc.run(posterior.make_job(tmp_path, samples=200, steps=400, **PAGE))
    assert "memory" in get_failed_checks(page_result)
    fors_result = zoapmc.run(posterior.make_job(tmp_path, samples=500, **FORS))
    assert fors_result.verdict == "verified" and posterior.compute_errors(fors_result.samples).weight < 0.07


def test_page_with_a_network_is_never_verified():
    prior = {"type": "diffusers", "model": "brain"}
    keys = {"prior": prior, "samples": 2, "steps": 3, "step_size": 1e-3, "batch": 2, "noise": 10.0} | PAGE
    result = zoapmc.run(build_batched_job(lambda x: x[:, 0], np.zeros(8), [8, 8], **keys))
    assert result.verdict == "approximate" and get_failed_checks(result) == {"spread"}


@pytest.mark.parametrize(
    ("log_density", "size", "is_verified"),
    [
        (lambda x: -(x - 30).cosh().log().sum(1), 3, True),
        (lambda x: -x.square().sum(1) / 2 + (5 * x[:, 0]).cosh().log() + x[:, 0] / 5, 20, False),
        (lambda x: torch.logaddexp(-((x + 3) ** 2) / 2 - 15, -((x - 3) ** 2) * 8 + 15).sum(1), 1, False),
    ],
)
def test_the_proximal_sampler_is_verified_only_with_one_mode(log_density, size, is_verified):
    result = zoapmc.run(build_target_job(log_density, size, max_queries=600_000, **FORS))
    assert (result.verdict == "verified") == is_verified, result.checks


@pytest.mark.parametrize(
    ("sampler", "names"),
    [
        ({}, set()),
        (FORS, set()),
        ({"steps": 8}, {"level_step"}),
        (FORS | {"method": "ddpm", "steps": 40}, {"level_step"}),
        (FORS | {"steps": 3}, {"clip_rate"}),
        (FORS | {"sigma_min": 0.5}, {"blur"}),
        ({"samples": 5000, "max_time": 1e-9}, {"missing_samples", "stopped_early"}),
    ],
)
def test_the_prior_is_sampled_without_a_simulator(sampler, names, tmp_path):
    mixture = make_linear_mixture(2).make_job(tmp_path)["prior"]
    assert get_failed_checks(zoapmc.run(build_prior_job(mixture, [2], **sampler))) == names


def assert_truncated(values, low, high):
    assert low < values.min() and values.max() < high
    assert stats.kstest(values.ravel(), "truncnorm", (low, high)).statistic < 0.03


@pytest.mark.parametrize("size", [40, 300])
@pytest.mark.parametrize("bounds", [(0, np.inf), (-0.5, 1), (9, 12)])
def test_bounds_truncate_a_prior_alone(size, bounds):
    result = zoapmc.run(build_prior_job(WHITE_NOISE_PRIOR, [size], bounds))
    assert_truncated(result.samples, *bounds)
    assert result.verdict == "verified"


@pytest.mark.parametrize("size", [40, 300])
@pytest.mark.parametrize("sampler", [PAGE | {"steps": 800, "batch": 2}, FORS])
def test_bounds_truncate_a_posterior(size, sampler):
    keys = {"noise": 1.0, "samples": 200} | sampler
    result = zoapmc.run(build_batched_job(lambda x: x[:, :5], np.zeros(5), [size], (0.3, np.inf), **keys))
    assert_truncated(result.samples[:, 5:], 0.3, np.inf)
    assert (
        stats.kstest(result.samples[:, :5].ravel() * 2**0.5, "truncnorm", (0.3 * 2**0.5, 9)).statistic < 0.07
    )
    assert result.verdict == "verified", result.checks


@pytest.mark.parametrize("sampler", [{}, FORS])
def test_bounds_truncate_a_mixture(sampler, tmp_path):
    np.savez(tmp_path / "prior.npz", weights=[1.0], means=np.zeros((1, 2)), covariances=np.eye(2)[None])
    prior = {"type": "gaussian-mixture", "file": str(tmp_path / "prior.npz")}
    result = zoapmc.run(build_prior_job(prior, [2], (0, np.inf), samples=2000, **sampler))
    assert_truncated(result.samples, 0, np.inf)
    assert result.verdict == "verified" and len(result.samples) == 2000


@pytest.mark.parametrize("has_data", [False, True])
def test_a_field_that_cannot_be_truncated_fails_a_check_and_is_not_clipped(has_data):
    keys = build_batched_job(
        lambda x: x[:, :1], [1.0], [300], (0, np.inf), noise=1.0, prior=FIELD_PRIOR, samples=50, **FORS
    )
    result = zoapmc.run(keys if has_data else build_prior_job(FIELD_PRIOR, [300], (0, np.inf)))
    assert "truncation" in get_failed_checks(result) and result.samples.min() > 0


@pytest.mark.parametrize("samples", [None, 500])
@pytest.mark.parametrize("seconds", [0.05, 10, 100])
@pytest.mark.parametrize("kind", ["page", "fors", "proximal"])
def test_max_time_is_respected(kind, seconds, samples, monkeypatch):
    """Uses a fake clock that only the simulator advances."""
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def simulate_slowly(x):
        now[0] += seconds * len(x)
        return -x.square().sum(1) if kind == "proximal" else x @ MATRIX.T

    keys = {"max_time": 3600, "samples": samples} | (PAGE if kind == "page" else FORS)
    problem = (
        build_target_job(simulate_slowly, **keys)
        if kind == "proximal"
        else build_batched_job(simulate_slowly, DATA, [4], noise=0.5, **keys)
    )
    result = zoapmc.run(problem)
    assert now[0] <= 3600 and np.isfinite(result.samples).all()
    assert seconds < 1 or result.verdict != "verified"
