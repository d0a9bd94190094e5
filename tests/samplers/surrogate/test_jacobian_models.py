import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from imperfect import make_flaky, make_quantized
from scipy.ndimage import gaussian_filter
from small_budgets import compute_coverage, large_field, twelve_parameters

import zoapmc
from tests.problems import (
    FIELD_PRIOR,
    RecordingFunction,
    assert_gaussian,
    make_job,
    make_linear_problem,
    make_smooth_field,
)
from zoapmc.designs.optimization import multi_start
from zoapmc.inference.methods import monte_carlo
from zoapmc.operators import svd
from zoapmc.samplers.surrogate.strategies import chain, regression
from zoapmc.samplers.surrogate.strategies.characterization import TAIL_POINT_COUNT


@pytest.fixture(autouse=True)
def disable_chain_detectors(monkeypatch):
    """These simulators are short chains, which stand in for ones without structure."""
    monkeypatch.setattr(chain, "DETECTORS", ())


def simulate_seepage(x):
    return gaussian_filter(np.exp(0.5 * x), 1.5, truncate=20)[::3, ::3]


def make_seepage_job(function=simulate_seepage, noise=0.02, **sampler):
    truth = zoapmc.run(
        {"unknown": {"shape": [16, 16]}, "prior": FIELD_PRIOR, "seed": 5}, device="cpu"
    ).samples[0]
    data = np.random.default_rng(1).normal(simulate_seepage(truth), noise)
    return make_job(function, data, truth.shape, noise, FIELD_PRIOR, **sampler) | {"truth": truth}


def test_a_linear_simulator_gives_the_closed_form_and_every_query_is_counted(device):
    matrix, data, mean, std = make_linear_problem()
    simulator = RecordingFunction(lambda x: matrix @ x)
    result = zoapmc.run(make_job(simulator, data, [40]), device=str(device))
    assert_gaussian(result.samples, mean, std)
    assert result.queries == len(simulator.inputs) < 65 + TAIL_POINT_COUNT
    assert len(result.samples) >= 200
    assert 0.6 < result.chi2 < 1.5 and not result.warnings


def test_exact_gives_the_same_posterior_in_a_few_queries(device):
    matrix, data, mean, std = make_linear_problem()
    weights = torch.as_tensor(matrix, device=device)
    result = zoapmc.run(make_job(lambda x: weights @ x, data, [40], estimator="exact"), device=str(device))
    assert_gaussian(result.samples, mean, std)
    assert result.queries < 25 + TAIL_POINT_COUNT


def test_exact_rejects_a_non_differentiable_function():
    matrix, data, _, _ = make_linear_problem()
    with pytest.raises(zoapmc.JobError, match="written in torch"):
        zoapmc.run(make_job(lambda x: matrix @ x.detach().cpu().numpy(), data, [40], estimator="exact"))


def test_a_model_too_large_to_decompose_is_sampled_matrix_free(monkeypatch, device):
    monkeypatch.setattr(svd, "MAX_RANK", 1)
    monkeypatch.setattr(monte_carlo, "MAX_DENSE_WORK", 0)
    matrix, data, mean, std = make_linear_problem()
    result = zoapmc.run(make_job(lambda x: matrix @ x, data, [40]), device=str(device))
    assert result.diagnostics["route"] == "guided diffusion"
    assert_gaussian(result.samples, mean, std, 0.2)


@pytest.mark.parametrize(
    ("forward", "basis_name", "max_queries"),
    [
        (lambda x: np.fft.fft2(x, norm="ortho")[:9].real, "waves", 120),
        (lambda x: x[::2] + 0.5 * x.T[1::2], "cells", 120),
    ],
)
def test_a_sparse_jacobian_is_found_in_far_fewer_queries_than_unknowns(
    forward, basis_name, max_queries, device
):
    truth = make_smooth_field(32)
    problem = make_job(forward, forward(truth), truth.shape, 0.05, FIELD_PRIOR)
    sparse = zoapmc.run(problem, device=str(device))
    dense = zoapmc.run(problem | {"sampler": {"sparse": False}}, device=str(device))
    assert (
        sparse.diagnostics["sparse_in"] == basis_name
        and sparse.queries < max_queries < 4 * max_queries < dense.queries
    )
    assert_gaussian(sparse.samples, dense.mean, dense.std, 0.2)


def test_one_dense_output_among_sparse_ones_is_identified():
    weights = np.random.default_rng(0).normal(size=(20, 20))

    def forward(x):
        return np.append(x[::2, ::2], np.sum(weights * x))

    truth = make_smooth_field(20)
    result = zoapmc.run(make_job(forward, forward(truth), truth.shape, 0.05, FIELD_PRIOR))
    assert np.std([forward(x)[-1] for x in result.samples]) < 0.1


def test_a_nonlinear_field_is_fitted_with_a_calibrated_std(device):
    result = zoapmc.run(make_seepage_job(), device=str(device))
    assert not result.diagnostics["linear"]
    assert 0.6 < result.chi2 < 1.5
    assert 0.7 < result.metrics["spread_over_error"] < 1.4


def test_nonlinearity_away_from_the_prior_mean_is_detected():
    matrix = make_linear_problem(60, 10)[0]
    matrix[:] = np.abs(matrix) / 2

    def saturate(x):
        level = matrix @ x
        return np.where(level < 4, level, 4 + 0.4 * (level - 4))

    result = zoapmc.run(make_job(saturate, np.full(10, 4.4), [60], 0.02))
    assert not result.diagnostics["linear"] and result.chi2 < 2


@settings(max_examples=12)
@given(st.integers(30, 400), st.booleans(), st.booleans())
def test_the_budget_is_never_exceeded(budget, is_linear, fails):
    forward = (lambda x: gaussian_filter(x, 1.5, truncate=20)[::3, ::3]) if is_linear else simulate_seepage
    simulator = RecordingFunction(make_flaky(forward) if fails else forward)
    result = zoapmc.run(make_seepage_job(simulator, max_queries=budget))
    assert result.queries == len(simulator.inputs) <= budget
    assert np.isfinite(result.samples).all()


@pytest.mark.parametrize("budget", range(26, 38))
def test_a_budget_that_characterization_could_exhaust_returns_samples(budget):
    result = zoapmc.run(make_seepage_job(lambda x: simulate_seepage(x).round(1), max_queries=budget))
    assert result.queries <= budget and np.isfinite(result.samples).all() and result.verdict != "verified"


@pytest.mark.parametrize("estimator", ["secant", "page"])
@pytest.mark.parametrize("side", [3, 12])
def test_nothing_is_queried_or_returned_outside_the_bounds(estimator, side):
    truth = make_smooth_field(side).clip(0, 1)
    simulator = RecordingFunction(lambda x: gaussian_filter(x, 0.7))
    sampler = {"estimator": "page", "max_queries": 5000, "samples": 4} if estimator == "page" else {}
    problem = make_job(
        simulator, simulator(truth), truth.shape, 0.05, FIELD_PRIOR | {"mean": 0.4, "std": 0.4}, **sampler
    )
    problem["unknown"]["bounds"] = [0, 1]
    result = zoapmc.run(problem)
    for values in (np.array(simulator.inputs), result.samples):
        assert values.min() >= 0 and values.max() <= 1
    assert estimator == "page" or result.chi2 < 1.5


def test_failed_queries_and_six_digits_cost_no_accuracy():
    clean, perturbed = (
        zoapmc.run(make_seepage_job(f)) for f in (simulate_seepage, make_flaky(simulate_seepage))
    )
    assert 0.05 < perturbed.failed_queries / perturbed.queries < 0.15
    assert perturbed.metrics["nrmse"] < 1.1 * clean.metrics["nrmse"]


def test_eight_bit_quantization_costs_less_than_a_decibel():
    simulator, noise = make_quantized(simulate_seepage, 0, 4)
    smooth = make_seepage_job(noise=noise)
    quantized = make_seepage_job(simulator, noise)
    quantized["measurement"]["file"] = simulator(smooth["truth"])
    assert zoapmc.run(quantized).metrics["psnr"] > zoapmc.run(smooth).metrics["psnr"] - 1


def test_the_step_size_increases_for_a_noisy_simulator():
    rng = np.random.default_rng(0)
    clean, noisy = (
        zoapmc.run(make_seepage_job(f))
        for f in (simulate_seepage, lambda x: rng.normal(simulate_seepage(x), 1e-3))
    )
    assert not noisy.diagnostics["repeatable"]
    assert noisy.diagnostics["probe_size"] > clean.diagnostics["probe_size"]
    assert noisy.metrics["nrmse"] < 1.1 * clean.metrics["nrmse"] and noisy.chi2 < 1.5


@pytest.mark.parametrize(("simulator_noise_std", "max_queries"), [(0.01, 800), (0.05, 2800)])
def test_a_noisy_linear_simulator_is_solved_as_linear(simulator_noise_std, max_queries):
    rng, (matrix, data, mean, std) = np.random.default_rng(1), make_linear_problem(250, 80)
    result = zoapmc.run(
        make_job(lambda x: rng.normal(matrix @ x, simulator_noise_std), data, [250], samples=200)
    )
    assert (result.diagnostics["surrogate"], result.verdict) == ("linear", "verified")
    assert result.queries < max_queries
    assert_gaussian(result.samples, mean, std)
    assert np.mean((result.samples @ matrix.T - data) ** 2) < 1.5 * 0.1**2


@pytest.mark.parametrize("seed", range(4))
def test_occasional_solver_outliers_do_not_reduce_accuracy(seed):
    def simulate_with_outliers(x):
        return simulate_seepage(x) + 0.004 * (zlib.crc32(x.tobytes()) % 25 == 0)

    clean, perturbed = (
        zoapmc.run(make_seepage_job(f) | {"seed": seed}) for f in (simulate_seepage, simulate_with_outliers)
    )
    assert perturbed.metrics["nrmse"] < 1.1 * clean.metrics["nrmse"] and perturbed.chi2 < 1.5


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_samples_are_invariant_to_scaling_data_and_noise(scale):
    baseline, scaled = make_seepage_job(), make_seepage_job(lambda x: scale * simulate_seepage(x))
    scaled["measurement"] = {key: scale * value for key, value in scaled["measurement"].items()}
    np.testing.assert_allclose(zoapmc.run(scaled).samples, zoapmc.run(baseline).samples, atol=1e-3)


def test_samples_scale_with_the_prior_and_the_data():
    matrix, data, _, _ = make_linear_problem()
    baseline = zoapmc.run(make_job(lambda x: matrix @ x, data, [40]))
    tiny = make_job(lambda x: matrix @ x, 1e-6 * data, [40], 1e-7, {"type": "normal", "mean": 0, "std": 1e-6})
    np.testing.assert_allclose(zoapmc.run(tiny).samples, 1e-6 * baseline.samples, atol=1e-11)


@pytest.mark.parametrize("size", [8, 60])
def test_an_unknown_noise_level_is_estimated(size):
    matrix, data, mean, std = make_linear_problem(size, 200, noise=0.2)
    result = zoapmc.run(make_job(lambda x: matrix @ x, data, [size], "estimate"))
    assert result.metrics["noise_std"] == pytest.approx(0.2, rel=0.15)
    assert_gaussian(result.samples, mean, std, 0.3)


@pytest.mark.parametrize("size", [8, 60])
def test_student_t_ignores_outliers(size):
    matrix, data, mean, std = make_linear_problem(size, 200)
    data[::20] += 30
    problem = make_job(lambda x: matrix @ x, data, [size])
    problem["measurement"]["likelihood"] = "student-t"
    assert np.sqrt(np.mean(((zoapmc.run(problem).mean - mean) / std) ** 2)) < 1


@pytest.mark.parametrize("size", [4, 50])
def test_poisson_counts_give_gamma_like_posteriors(size):
    counts = np.random.default_rng(0).poisson(200, size).astype(float)
    problem = make_job(lambda x: x, counts, [size], None, {"type": "normal", "mean": 200, "std": 100})
    problem["measurement"]["likelihood"] = "poisson"
    assert_gaussian(zoapmc.run(problem).samples, counts + 1, np.sqrt(counts), 0.2)


def test_a_run_that_cannot_fit_warns():
    matrix, data, _, _ = make_linear_problem(5, 50)
    result = zoapmc.run(make_job(lambda x: matrix @ x, data, [5], noise=0.01))
    assert result.chi2 > 20 and "do not fit the data" in result.warnings[0]


def test_holdout_and_missing_entries_are_excluded_from_the_fit():
    matrix, data, _, _ = make_linear_problem(10, 60)
    problem = make_job(lambda x: matrix @ x, np.where(np.arange(60) < 10, np.nan, data), [10])
    problem["measurement"]["holdout"] = 0.2
    result = zoapmc.run(problem)
    assert len(result.fit.data) == 40 and 0.2 < result.metrics["holdout_chi2"] < 4


def test_a_saved_model_is_reused_only_if_it_passes_validation(tmp_path):
    matrix, data, mean, std = make_linear_problem(100)
    zoapmc.run(make_job(lambda x: matrix @ x, -data, [100]), tmp_path / "first")
    repeated = zoapmc.run(make_job(lambda x: matrix @ x, data, [100], reuse=tmp_path / "first"))
    assert repeated.diagnostics["model_reused"] and repeated.queries < 20
    assert_gaussian(repeated.samples, mean, std)
    matrix[3, 7] += 0.2
    assert not zoapmc.run(make_job(lambda x: matrix @ x, data, [100], reuse=tmp_path / "first")).diagnostics[
        "model_reused"
    ]


def test_unprobed_directions_retain_their_prior_variance():
    problems = [large_field(seed, (24, 24, 6), 40, 250) for seed in range(2)]
    assert 0.8 < np.mean([compute_coverage(zoapmc.run(problem), truth) for problem, truth in problems]) < 0.97


def test_twelve_parameters_of_very_different_scales():
    problem, truth = twelve_parameters(0)
    result = zoapmc.run(problem)
    assert result.queries <= 500 and compute_coverage(result, truth) >= 0.75
    assert result.metrics["noise_std"] == pytest.approx(0.02, rel=0.4)
    assert result.std["peak_time"] < 0.3 * result.prior_samples["peak_time"].std()


def test_a_search_that_ends_in_a_local_optimum_restarts(monkeypatch):
    monkeypatch.setattr(regression, "MAX_DENSE_WORK", 0)
    weights = np.ones(40) / np.sqrt(40)

    def simulate_oscillation(x):
        t = weights @ x
        return np.array([np.sin(4 * t), np.cos(4 * t), 0.3 * t])

    monkeypatch.setattr(multi_start, "MAX_CANDIDATE_COUNT", 1)
    results = [
        zoapmc.run(
            make_job(simulate_oscillation, simulate_oscillation(1.3 * weights), [40], 0.02) | {"seed": seed}
        )
        for seed in range(8)
    ]
    assert sum(result.chi2 < 3 for result in results) >= 5
    monkeypatch.setattr(multi_start, "MAX_POOR_VISIT_COUNT", 1)
    results = [
        zoapmc.run(
            make_job(simulate_oscillation, simulate_oscillation(1.3 * weights), [40], 0.02) | {"seed": seed}
        )
        for seed in range(8)
    ]
    assert sum(result.chi2 < 3 for result in results) < 5
