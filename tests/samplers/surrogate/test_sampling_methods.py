"""End-to-end runs of each sampling method, against quadrature."""

import itertools

import numpy as np
import pytest

import zoapmc
from tests.problems import FIELD_PRIOR, assert_gaussian, make_job, make_linear_problem, make_smooth_field
from tests.samplers.separable import SeparableProblem
from zoapmc.inference import table
from zoapmc.inference.methods import closed_form, guided_diffusion, monte_carlo
from zoapmc.prior.joint import JointPrior

GRID = list(
    itertools.product(
        (8, 40),
        ("normal", "mixture"),
        ("gaussian", "student-t", "poisson"),
        ("linear", "nonlinear"),
        (False, True),
    )
)


@pytest.mark.parametrize("case", GRID, ids=str)
def test_the_default_method_matches_quadrature(case, tmp_path):
    size, prior, likelihood, response, is_bounded = case
    problem = SeparableProblem(*case)
    result = zoapmc.run(problem.make_job(tmp_path))
    is_closed = (prior, likelihood, response) == ("normal", "gaussian", "linear") and not (
        is_bounded and size > 8
    )
    assert result.diagnostics["route"] == ("closed form" if is_closed else "monte carlo")
    assert (result.diagnostics["surrogate"] == "linear") == (response == "linear")
    problem.assert_matches_marginals(result.samples)
    assert result.verdict == "verified", result.reason


@pytest.fixture
def disable_dense_methods(monkeypatch):
    monkeypatch.setattr(monte_carlo, "MAX_DENSE_WORK", 0)


@pytest.mark.parametrize("size", [8, 40])
@pytest.mark.parametrize(
    ("method", "keys", "verdict"),
    [
        ("soft walls", {"is_bounded": True}, "verified"),
        ("randomised fit", {"likelihood": "poisson"}, "verified"),
        ("linear diffusion", {"prior": "mixture"}, "verified"),
    ],
)
def test_the_methods_for_large_problems_match_quadrature(
    method, keys, verdict, size, disable_dense_methods, tmp_path, monkeypatch
):
    monkeypatch.setattr(closed_form, "MAX_DRAWS_PER_SAMPLE", 1)
    problem = SeparableProblem(size, **keys)
    result = zoapmc.run(problem.make_job(tmp_path))
    assert (result.diagnostics["route"], result.verdict) == (method, verdict)
    problem.assert_matches_marginals(result.samples, max_mean_distance=0.15)


@pytest.fixture
def disable_prior_density(monkeypatch):
    monkeypatch.setattr(JointPrior, "has_density", False)
    monkeypatch.setattr(guided_diffusion, "WEIGHTING_CHAIN_COUNT", 400)


@pytest.mark.parametrize("case", GRID[::5], ids=str)
def test_a_denoiser_alone_matches_quadrature(case, disable_prior_density, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "SAMPLING_METHODS", (guided_diffusion.GUIDED_DIFFUSION,))
    problem = SeparableProblem(*case)
    result = zoapmc.run(problem.make_job(tmp_path))
    assert result.diagnostics["route"] == "guided diffusion"
    failed_checks = {check.name for check in result.checks if not check.passed}
    assert failed_checks <= ({"mode_shares"} if problem.prior == "mixture" else set())
    problem.assert_matches_marginals(result.samples)


def test_linear_diffusion_preserves_the_modes_of_a_denoiser(disable_prior_density, tmp_path):
    problem = SeparableProblem(8, "mixture")
    result = zoapmc.run(problem.make_job(tmp_path))
    assert result.diagnostics["route"] == "linear diffusion"
    problem.assert_matches_marginals(result.samples)


def test_bounds_truncate_a_thousand_unknowns(tmp_path):
    problem = SeparableProblem(1000, is_bounded=True)
    result = zoapmc.run(problem.make_job(tmp_path, samples=100))
    assert result.diagnostics["route"] == "soft walls"
    problem.assert_matches_marginals(result.samples, max_mean_distance=0.16, max_distance=0.55)


def test_penalized_and_reflecting_hmc_agree_on_a_correlated_field(monkeypatch):
    truth = make_smooth_field(8).clip(0)
    problem = make_job(lambda x: x[::3, ::3], truth[::3, ::3], [8, 8], 0.2, FIELD_PRIOR, samples=500)
    problem["unknown"]["bounds"] = [0, np.inf]
    reflecting = zoapmc.run(problem)
    monkeypatch.setattr(monte_carlo, "MAX_DENSE_WORK", 0)
    penalized = zoapmc.run(problem)
    assert (reflecting.diagnostics["route"], penalized.diagnostics["route"]) == ("monte carlo", "soft walls")
    assert_gaussian(penalized.samples, reflecting.mean, reflecting.std)


def test_a_gaussian_may_be_given_as_a_mixture_of_one(tmp_path):
    matrix, data, mean, std = make_linear_problem()
    np.savez(tmp_path / "one.npz", weights=[1.0], means=np.zeros((1, 40)), covariances=np.eye(40)[None])
    prior = {"type": "gaussian-mixture", "file": str(tmp_path / "one.npz")}
    assert_gaussian(zoapmc.run(make_job(lambda x: matrix @ x, data, [40], prior=prior)).samples, mean, std)


def test_student_t_with_many_degrees_of_freedom_is_gaussian():
    matrix, data, mean, std = make_linear_problem()
    problem = make_job(lambda x: matrix @ x, data, [40])
    problem["measurement"] |= {"likelihood": "student-t", "degrees_of_freedom": 1e8}
    assert_gaussian(zoapmc.run(problem).samples, mean, std)
