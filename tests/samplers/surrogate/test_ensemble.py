"""Few data, many unknowns and a small budget, with a solver that is not converged."""

import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from imperfect import make_flaky
from large_field import NOISE_STD, PRIOR, simulate_heads

import zoapmc
from tests.problems import RecordingFunction, make_job
from zoapmc.inference.methods.ensemble_smoother import LeaveOneOutGain
from zoapmc.models.stages.ensemble import EnsembleStage

SIZE = 1000
ROWS = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, 4)))[0].T
TRUE_PROJECTIONS = np.array([1.0, -0.5, 0.2, -1.2])


def add_solver_error(function, error):
    def solve(x):
        return np.random.default_rng(zlib.crc32(x.tobytes())).normal(function(x), error)

    return solve


def apply_response(u):
    return u + 0.3 * np.sin(u + 1)


def simulate(x):
    return apply_response(ROWS @ x)


def make_ensemble_job(function=simulate, **sampler):
    return make_job(
        add_solver_error(function, 0.005), apply_response(TRUE_PROJECTIONS), [SIZE], 0.1, **sampler
    )


def test_each_sample_has_the_gain_of_the_other_draws(device):
    rng = np.random.default_rng(0)
    outputs, rhs = (torch.tensor(rng.normal(size=(n, 3)), device=device) for n in (7, 4))
    surrogate = SimpleNamespace(likelihood=SimpleNamespace(compute_residual=lambda rows: rows))
    gain = LeaveOneOutGain(surrogate, EnsembleStage(outputs, outputs))
    for index, weights in enumerate(gain.solve(rhs).cpu().numpy()):
        anomalies = gain.anomalies.cpu().numpy() * (np.arange(7) != index)[:, None]
        naive = np.linalg.solve(np.eye(7) + anomalies @ anomalies.T, anomalies @ rhs[index].cpu().numpy())
        np.testing.assert_allclose(weights, naive, atol=1e-12)


def test_the_posterior_matches_quadrature_and_is_reported_approximate(device):
    result = zoapmc.run(make_ensemble_job(max_queries=900, samples=150), device=str(device))
    assert result.diagnostics["surrogate"] == "ensemble" and result.verdict == "approximate"
    grid = np.linspace(-4, 4, 4001)[:, None]
    density = np.exp(
        -(grid**2) / 2 - ((apply_response(grid) - apply_response(TRUE_PROJECTIONS)) / 0.1) ** 2 / 2
    )
    mean = (grid * density).sum(0) / density.sum(0)
    std = np.sqrt(((grid - mean) ** 2 * density).sum(0) / density.sum(0))
    projections = result.samples @ ROWS.T
    assert np.abs((projections.mean(0) - mean) / std).max() < 0.3
    np.testing.assert_allclose(projections.std(0), std, rtol=0.2)
    null_space_components = result.samples - projections @ ROWS
    assert (
        0.99 < null_space_components.std(0, ddof=1).mean() < 1.03
        and np.sqrt(np.mean(null_space_components.mean(0) ** 2)) < 0.2
    )


def test_a_small_ensemble_covers_a_truth_outside_its_span():
    """Its exact posterior, in 39 directions of which the data fix 12, covers about 70%."""
    rng = np.random.default_rng(1)
    truth, *members = rng.normal(size=(41, SIZE)).clip(-2, 2)
    rows = rng.normal(size=(12, SIZE)) / np.sqrt(SIZE)
    simulator = RecordingFunction(lambda x: apply_response(rows @ x))
    prior = {"type": "ensemble", "file": np.array(members)}
    keys = make_job(
        simulator, rng.normal(simulator(truth), 0.1), [SIZE], 0.1, prior, max_queries=250, samples=32
    )
    result = zoapmc.run(keys | {"unknown": {"shape": [SIZE], "bounds": [-2, 2]}})
    low, high = np.quantile(result.samples, [0.05, 0.95], axis=0)
    assert np.mean((low < truth) & (truth < high)) > 0.8 and result.chi2 < 2
    assert np.abs(simulator.inputs).max() <= 2


@pytest.mark.parametrize("budget", [90, 130, 300])
def test_the_budget_is_respected_with_failures_and_bounds(budget):
    simulator = RecordingFunction(make_flaky(simulate))
    result = zoapmc.run(
        make_ensemble_job(simulator, max_queries=budget) | {"unknown": {"shape": [SIZE], "bounds": [-2, 3]}}
    )
    assert result.diagnostics["surrogate"] == "ensemble" and len(result.samples) == 48
    assert result.failed_queries and result.queries == len(simulator.inputs) <= budget
    assert np.min(simulator.inputs) >= -2 and np.max(simulator.inputs) <= 3
    assert result.chi2 < (2 if budget == 300 else 20)


@pytest.mark.parametrize(("budget", "surrogate"), [(400, "ensemble"), (3100, "jacobian")])
def test_a_larger_budget_continues_the_run(tmp_path, budget, surrogate):
    first = zoapmc.run(make_ensemble_job(max_queries=100), tmp_path / "out")
    later = zoapmc.run(make_ensemble_job(max_queries=budget), tmp_path / "out", resume=True)
    assert later.diagnostics["surrogate"] == surrogate and later.chi2 < min(first.chi2, 1.6)


def test_a_sparse_jacobian_is_still_recovered():
    def forward(x):
        return np.exp(0.2 * x[::50]) + 0.1 * x[1::50]

    keys = make_job(forward, np.full(20, 1.1), [SIZE], 0.02, max_queries=600)
    assert zoapmc.run(keys).diagnostics["sparse_in"] == "cells"


def test_solver_error_does_not_halve_the_rank_for_a_smooth_field():
    """Central differences could afford a rank of about 30."""
    truth = zoapmc.run({"unknown": {"shape": [32, 32]}, "prior": PRIOR, "seed": 3}).samples[0]
    data = np.random.default_rng(0).normal(simulate_heads(truth), NOISE_STD)
    result = zoapmc.run(
        make_job(
            add_solver_error(simulate_heads, 0.03 * NOISE_STD),
            data,
            [32, 32],
            NOISE_STD,
            PRIOR,
            max_queries=300,
        )
    )
    assert result.diagnostics["surrogate"] == "jacobian" and result.diagnostics["modes"] > 40
    assert result.chi2 < 2.5


@pytest.mark.parametrize("seed", [1, 6])
def test_bounds_do_not_hide_a_nonlinearity_below_the_solver_error(seed):
    keys = make_ensemble_job(make_flaky(simulate), max_queries=90)
    result = zoapmc.run(keys | {"unknown": {"shape": [SIZE], "bounds": [-2, 3]}, "seed": seed})
    assert result.diagnostics["linear"] is False
