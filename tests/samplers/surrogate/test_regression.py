"""Sequential regression of a nonlinear simulator: model families, multi-start, checks and budgets."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zoapmc
from tests.problems import RecordingFunction, assert_gaussian, make_job, make_linear_problem
from tests.samplers.separable import RESPONSES, SeparableProblem
from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.models import families, selection
from zoapmc.samplers.surrogate.strategies import chain, regression


def restrict_families(monkeypatch, *names):
    monkeypatch.setattr(selection, "FAMILIES", {name: families.FAMILIES[name] for name in names})


def make_misfit_job(function, size, **sampler):
    problem = make_job(function, [0], [size], **sampler)
    problem["simulator"]["batched"] = True
    return problem | {"measurement": {"likelihood": "misfit"}}


def test_mixed_outputs_are_learned_by_a_gaussian_process(tmp_path, device):
    problem = SeparableProblem(6, response="nonlinear", mixes_outputs=True)
    result = zoapmc.run(problem.make_job(tmp_path), device=str(device))
    assert (result.diagnostics["surrogate"], result.verdict) == ("gaussian process", "verified")
    problem.assert_matches_marginals(result.samples)


def test_mixed_outputs_are_learned_by_a_network_after_a_search(tmp_path, monkeypatch, device):
    restrict_families(monkeypatch, "local linear", "mlp")
    problem = SeparableProblem(20, response="nonlinear", mixes_outputs=True)
    result = zoapmc.run(problem.make_job(tmp_path, max_queries=1500), device=str(device))
    assert (result.diagnostics["surrogate"], result.verdict) == ("jacobian + network", "verified")
    assert "unconfirmed_modes" in [check.name for check in result.checks]
    problem.assert_matches_marginals(result.samples)


def test_initially_constant_outputs_are_fitted_by_splines(tmp_path):
    matrix = make_linear_problem(20, 60)[0]
    truth = np.random.default_rng(1).normal(size=20)
    data = np.random.default_rng(2).normal((matrix @ truth).clip(0), 0.05)
    result = zoapmc.run(make_job(lambda x: (matrix @ x).clip(0), data, [20], 0.05))
    assert (result.diagnostics["surrogate"], result.verdict) == ("linear → spline", "verified")
    assert np.abs((result.mean - truth) / result.std).max() < 4


@pytest.mark.parametrize("is_single_index", [True, False])
def test_mirrored_modes_are_weighted_by_the_prior(is_single_index):
    rng = np.random.default_rng(0)
    matrix, truth = rng.normal(size=(120, 20)) / 20**0.5, rng.normal(size=20)
    rotation = np.eye(120) if is_single_index else np.linalg.qr(rng.normal(size=(120, 120)))[0]
    data = rng.normal((matrix @ truth) ** 2, 0.1) @ rotation
    mean = 0.5 * truth / (truth @ truth)
    prior = {"type": "normal", "mean": mean.tolist(), "std": 1}
    result = zoapmc.run(make_job(lambda x: (matrix @ x) ** 2 @ rotation, data, [20], 0.1, prior))
    assert np.mean(result.samples @ truth > 0) == pytest.approx(1 / (1 + math.exp(-1)), abs=0.06)
    assert result.verdict == "verified"


def test_a_simulator_that_returns_only_the_misfit_is_learned(device):
    matrix, data, mean, std = make_linear_problem(5, 8, noise=0.3)
    problem = make_misfit_job(lambda x: (((x @ matrix.T - data) / 0.3) ** 2).sum(1) / 2, 5)
    result = zoapmc.run(problem, device=str(device))
    assert result.diagnostics["estimator"] == "secant" and result.verdict == "verified"
    assert result.queries < 1000
    assert_gaussian(result.samples, mean, std)


def test_the_modes_of_a_misfit_are_weighted_by_their_volumes():
    def misfit(x):
        narrow, wide = (((x - center) ** 2).sum(1) / (2 * s**2) for center, s in ((1, 0.1), (-1, 0.2)))
        return -np.logaddexp(-narrow, -wide)

    volumes = np.array([s**2 / (1 + s**2) * math.exp(-1 / (1 + s**2)) for s in (0.1, 0.2)])
    result = zoapmc.run(make_misfit_job(misfit, 2))
    assert np.mean(result.samples.sum(1) > 0) == pytest.approx(volumes[0] / volumes.sum(), abs=0.05)


@pytest.mark.parametrize(("center", "scale"), [(0, 1), (50, 0.01), (-3e3, 200)])
def test_a_target_is_learned_at_any_location_and_scale(center, scale):
    std = scale * np.array([1, 2, 0.7])
    result = zoapmc.sample(lambda x: -(((x - center) / std) ** 2).sum(1) / 2, shape=[3], batched=True)
    assert result.queries < 2000 and result.verdict == "verified"
    assert_gaussian(result.samples, center, std)


def test_a_bounded_flat_target_is_uniform():
    result = zoapmc.sample(lambda x: 0 * x[:, 0], shape=[2], bounds=(2, 3), batched=True)
    assert_gaussian(result.samples, 2.5, 12**-0.5)


def test_a_target_is_never_sampled_where_its_density_is_zero():
    result = zoapmc.sample(
        lambda x: np.where(x[:, 0] > -1, -(x[:, 0] ** 2) / 2, -np.inf), shape=[1], batched=True
    )
    assert result.samples.min() > -1 and result.samples.mean() == pytest.approx(0.288, abs=0.12)


@pytest.mark.parametrize("observed_value", [1.88, 1.98])
def test_clipping_beyond_the_characterized_range_is_detected(observed_value):
    grid = np.linspace(1, 6, 5001)
    mass = np.exp(-(grid**2) / 2 - ((grid.clip(max=2) - observed_value) / 0.05) ** 2 / 2)
    result = zoapmc.run(make_job(lambda x: x.clip(-2, 2), [observed_value, 0.3], [2], 0.05))
    assert np.mean(result.samples[:, 0] > 2) == pytest.approx(mass[grid > 2].sum() / mass.sum(), abs=0.07)


def test_exact_takes_a_small_jacobian_from_autograd(tmp_path):
    problem = SeparableProblem(40, response="nonlinear")
    keys = problem.make_job(tmp_path, estimator="exact")
    keys["simulator"]["function"] = lambda x: x[:, :20] + 0.8 * torch.tanh(2 * x[:, :20])
    exact, probed = zoapmc.run(keys), zoapmc.run(problem.make_job(tmp_path))
    assert exact.diagnostics["estimator"] == "exact" and exact.queries < probed.queries
    problem.assert_matches_marginals(exact.samples)
    keys["simulator"]["function"] = lambda x: problem.forward(x.numpy(force=True))
    with pytest.raises(zoapmc.JobError, match="written in torch"):
        zoapmc.run(keys)


@pytest.fixture
def round_counts(monkeypatch):
    """Return a list that records, for each batch, its number of rounds of 32 queries."""
    evaluate_in_chunks, counts = CountedSimulator.evaluate_in_chunks, []

    def count_rounds(self, latent):
        counts.append(math.ceil(len(latent) / 32))
        return evaluate_in_chunks(self, latent)

    monkeypatch.setattr(CountedSimulator, "evaluate_in_chunks", count_rounds)
    return counts


def test_thirty_two_workers_need_few_rounds_for_a_single_index_model(round_counts):
    matrix, data, _, _ = make_linear_problem(40, 30)
    result = zoapmc.run(make_job(lambda x: np.tanh(matrix @ x), np.tanh(data), [40]))
    assert 5 < sum(round_counts) <= 20 and result.verdict == "verified"


def test_thirty_two_workers_need_few_rounds_for_a_hammerstein_model(round_counts, device):
    problem = SeparableProblem(40, response="nonlinear", mixes_outputs=True)
    result = zoapmc.run(problem.make_job(None), device=str(device))
    assert 5 < sum(round_counts) <= 20 and (result.diagnostics["surrogate"], result.verdict) == (
        "polynomial → jacobian",
        "verified",
    )
    problem.assert_matches_marginals(result.samples)


def test_thirty_two_workers_need_few_rounds_for_a_simulator_without_structure(round_counts):
    rng = np.random.default_rng(0)
    weights, truth = rng.normal(size=(3, 60, 40)) / 40**0.5, rng.normal(size=40)

    def forward(x):
        first, second, third = weights @ x
        return first + 0.15 * second * np.sin(third)

    result = zoapmc.run(make_job(forward, rng.normal(forward(truth), 0.05), [40], 0.05))
    assert 5 < sum(round_counts) <= 20 and result.verdict == "verified"
    assert np.abs((result.mean - truth) / result.std).max() < 4


def test_second_derivatives_about_the_mode_give_the_posterior(monkeypatch, device):
    restrict_families(monkeypatch, "local linear", "quadratic")
    monkeypatch.setitem(RESPONSES, "nonlinear", lambda x: x + 0.1 * x**2)
    problem = SeparableProblem(20, response="nonlinear", mixes_outputs=True)
    result = zoapmc.run(problem.make_job(None), device=str(device))
    assert result.verdict == "verified"
    problem.assert_matches_marginals(result.samples)


@pytest.mark.parametrize("seed", range(3))
def test_a_mode_that_mirrors_one_unknown_of_many_is_found(seed):
    rng = np.random.default_rng(seed)
    matrix, truth = rng.normal(size=(40, 20)) / 20**0.5, np.r_[1.2, rng.normal(size=19)]

    def forward(x):
        return matrix @ np.r_[x[0] ** 2, x[1:]]

    result = zoapmc.run(make_job(forward, rng.normal(forward(truth), 0.1), [20]))
    assert np.mean(result.samples[:, 0] > 0) == pytest.approx(0.5, abs=0.08)


@settings(max_examples=10)
@given(st.integers(20, 260), st.booleans(), st.booleans())
def test_a_small_budget_is_respected_and_an_inaccurate_posterior_is_not_verified(
    budget, mixes_outputs, is_bounded
):
    problem = SeparableProblem(12, response="nonlinear", is_bounded=is_bounded, mixes_outputs=mixes_outputs)
    keys = problem.make_job(None, max_queries=budget, samples=200)
    simulator = keys["simulator"]["function"] = RecordingFunction(problem.forward)
    result = zoapmc.run(keys)
    assert result.queries == sum(map(len, simulator.inputs)) <= budget
    assert result.verdict != "verified" or problem.compute_wasserstein_distances(result.samples).mean() < 0.3


def test_a_run_that_cannot_afford_to_confirm_its_mode_resumes_with_a_larger_budget(tmp_path):
    problem = SeparableProblem(12, response="nonlinear", mixes_outputs=True)
    short = zoapmc.run(problem.make_job(None, max_queries=150), tmp_path)
    assert [check.name for check in short.checks if not check.passed] == ["unconfirmed_modes"]
    longer = zoapmc.run(problem.make_job(None, max_queries=2000), tmp_path, resume=True)
    assert longer.verdict == "verified"
    problem.assert_matches_marginals(longer.samples)


def test_the_query_count_is_bounded_for_a_noisy_simulator():
    problem, rng = SeparableProblem(6, response="nonlinear"), np.random.default_rng(0)
    keys = problem.make_job(None)
    keys["simulator"]["function"] = lambda x: rng.normal(problem.forward(x), 0.15)
    result = zoapmc.run(keys)
    assert result.queries < 1500
    problem.assert_matches_marginals(result.samples, max_mean_distance=0.2, max_distance=0.4)


def test_one_jacobian_is_not_verified_while_the_mirror_image_fits(monkeypatch):
    monkeypatch.setattr(regression, "MAX_DENSE_WORK", 0)
    monkeypatch.setattr(chain, "DETECTORS", ())
    rng = np.random.default_rng(0)
    matrix, truth = rng.normal(size=(80, 10)) / 10**0.5, rng.normal(size=10)
    result = zoapmc.run(make_job(lambda x: (matrix @ x) ** 2, rng.normal((matrix @ truth) ** 2, 0.1), [10]))
    assert result.verdict == "approximate" and "mirror image" in result.reason
