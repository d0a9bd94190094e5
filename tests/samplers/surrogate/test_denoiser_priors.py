"""Priors that have only a denoiser, through nonlinear simulators: modes, chains and multi-start."""

import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.special import softmax

import zoapmc
from tests.problems import FIELD_PRIOR, make_job, make_smooth_field
from zoapmc.designs.optimization import multi_start
from zoapmc.designs.optimization.reduced_rank_search import ReducedRankSearch
from zoapmc.inference import table
from zoapmc.inference.methods import guided_diffusion
from zoapmc.inference.methods.linear_diffusion import LINEAR_DIFFUSION
from zoapmc.prior.joint import JointPrior
from zoapmc.samplers.surrogate.strategies import chain, global_regression, linear

BRAIN = {"type": "diffusers", "model": "brain"}
DISC = 0.5 * ndimage.gaussian_filter(1.0 * (np.hypot(*np.mgrid[-8:8, -8:8]) < 5), 1)


@pytest.fixture
def disable_prior_density(monkeypatch):
    monkeypatch.setattr(JointPrior, "has_density", False)
    monkeypatch.setattr(table, "SAMPLING_METHODS", (LINEAR_DIFFUSION, guided_diffusion.GUIDED_DIFFUSION))


@pytest.mark.parametrize("tilt", [0.3, 0.8])
def test_sign_ambiguous_modes_have_approximate_weights_and_verdict(tilt, disable_prior_density):
    prior = {"type": "normal", "mean": [tilt, 0], "std": 1}
    result = zoapmc.run(make_job(lambda x: x[:1] ** 2, [1.0], [2], 0.05, prior, samples=1000))
    grid = np.linspace(-3, 3, 6000)
    density = softmax(stats.norm.logpdf(grid, tilt) + stats.norm.logpdf(grid**2, 1, 0.05))
    assert result.diagnostics["route"] == "guided diffusion"
    assert np.mean(result.samples[:, 0] > 0) == pytest.approx(density[grid > 0].sum(), abs=0.13)
    assert result.verdict == "approximate" and "separate modes" in result.reason
    assert np.std(abs(result.samples[:, 0])) == pytest.approx(0.025, rel=0.2)


def test_the_likelihood_reweights_the_prior_modes(disable_prior_density, tmp_path):
    means, weights = np.array([[-1.0, 3], [0.6, -3]]), [0.8, 0.2]
    np.savez(tmp_path / "p.npz", weights=weights, means=means, covariances=[0.36 * np.eye(2)] * 2)
    prior = {"type": "gaussian-mixture", "file": str(tmp_path / "p.npz")}
    result = zoapmc.run(make_job(lambda x: np.sinh(x[:1]), [0.3], [2], 0.1, prior, samples=1000))
    grid = np.linspace(-4, 4, 4000)
    masses = weights * (stats.norm.pdf(grid, means[:, :1], 0.6) @ stats.norm.pdf(np.sinh(grid), 0.3, 0.1))
    assert np.mean(result.samples[:, 1] < 0) == pytest.approx(masses[1] / masses.sum(), abs=0.13)
    assert result.verdict == "approximate"


def test_a_blur_of_unknown_width_is_learned_from_few_queries(disable_prior_density, monkeypatch):
    def forward(parts):
        return ndimage.gaussian_filter(parts["image"], float(parts["width"]), radius=3)

    monkeypatch.setattr(guided_diffusion, "WEIGHTING_CHAIN_COUNT", 0)
    data = np.random.default_rng(0).normal(forward({"image": make_smooth_field(20), "width": 1.2}), 0.02)
    problem = make_job(forward, data, None, 0.02, None, samples=3, steps=16)
    width = {"prior": {"type": "uniform", "low": 0.7, "high": 1.8}}
    problem["unknown"] = {"parts": {"image": {"shape": [20, 20], "prior": FIELD_PRIOR}, "width": width}}
    result = zoapmc.run(problem)
    assert result.diagnostics["surrogate"].startswith("parametric")
    assert result.queries < 300 and result.chi2 < 1.5


def test_the_bootstrap_recovers_the_posterior_of_a_measured_gain(device):
    def forward(parts):
        return np.append(parts["gain"] * parts["image"], 10 * parts["gain"])

    data = np.random.default_rng(0).normal(forward({"image": DISC, "gain": 1.2}), 0.05)
    problem = make_job(forward, data, None, 0.05, BRAIN, samples=12, steps=25)
    gain = {"prior": {"type": "uniform", "low": 0.7, "high": 1.5}}
    problem["unknown"] = {"parts": {"image": {"shape": [16, 16]}, "gain": gain}}
    result = zoapmc.run(problem, device=str(device))
    assert result.parts["gain"].mean() == pytest.approx(data[-1] / 10, abs=0.015)
    assert 0.003 < result.parts["gain"].std() < 0.02
    assert result.chi2 < 1.5 and "inexact_route" in [check.name for check in result.checks]


def test_transmission_counts_are_fitted_under_a_network_prior(device):
    def forward(x):
        return 500 * np.exp(-3 * ndimage.gaussian_filter(x, 1.0))

    problem = make_job(
        forward, np.random.default_rng(0).poisson(forward(DISC)), [16, 16], None, BRAIN, steps=30
    )
    problem["measurement"]["likelihood"] = "poisson"
    result = zoapmc.run(problem, device=str(device))
    assert result.diagnostics["surrogate"] == "convolution → exponential"
    assert result.queries < 100 and 0.7 < result.chi2 < 1.4
    assert np.sqrt(np.mean((result.mean - DISC) ** 2)) < 0.3 * DISC.std()


@pytest.mark.parametrize(("budget", "searches"), [(8000, 2), (400, 1)])
def test_a_second_start_confirms_the_mode_if_the_budget_allows(budget, searches, monkeypatch):
    results, summarize = [], ReducedRankSearch.summarize
    monkeypatch.setattr(chain, "DETECTORS", ())
    monkeypatch.setattr(global_regression, "MAX_OUTPUT_SIZE", 0)
    monkeypatch.setattr(multi_start, "MAX_CANDIDATE_COUNT", 2)
    monkeypatch.setattr(ReducedRankSearch, "summarize", lambda *args: results.append(0) or summarize(*args))
    problem = make_job(lambda x: np.sinh(x[::2, ::2]), np.sinh(DISC[::2, ::2]), [16, 16], 0.03, BRAIN)
    result = zoapmc.run(problem | {"sampler": {"max_queries": budget, "samples": 4, "steps": 20}})
    assert len(results) == searches
    assert any(check.name == "unconfirmed_modes" and not check.passed for check in result.checks) == (
        searches == 1
    )


@pytest.mark.parametrize(("forward", "has_separate_modes"), [(np.square, True), (np.sinh, False)])
def test_a_few_samples_in_separate_modes_are_not_verified(forward, has_separate_modes, disable_prior_density):
    result = zoapmc.run(make_job(lambda x: forward(x[:1]), [1.0], [2], 0.05, samples=16))
    assert [not check.passed for check in result.checks if check.name == "mode_shares"] == [
        has_separate_modes
    ]


def test_a_budget_exhausted_before_validation_returns_samples(monkeypatch):
    def spend_budget(self, context, state):
        yield state.anchor[0].expand(int(context.budget.remaining), -1)
        return state

    monkeypatch.setattr(linear.LinearStrategy, "refine", spend_budget)
    problem = make_job(ndimage.laplace, ndimage.laplace(DISC), [16, 16], 0.1, BRAIN, samples=2, steps=3)
    problem["sampler"] |= {"sparse": False, "max_queries": 60}
    result = zoapmc.run(problem)
    assert len(result.samples) == 2 and result.verdict != "verified"
