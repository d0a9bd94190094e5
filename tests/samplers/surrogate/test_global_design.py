"""Small problems whose difficulty lies away from the prior's mean, or in the scale of their data."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

import zoapmc
from tests.problems import assert_gaussian, make_job
from zoapmc.problem.noise import Poisson

TIMES = np.linspace(0, 3, 20)


def assert_matches_grid(samples, grid, log_density):
    mass = softmax(log_density)
    std = np.sqrt(mass @ (grid - mass @ grid) ** 2)
    assert stats.wasserstein_distance(samples, grid, v_weights=mass) < 0.2 * std


@pytest.mark.parametrize("threshold", [-2.0, 2.2])
def test_a_threshold_in_the_tail_of_the_prior_is_found(threshold):
    def forward(x):
        return np.r_[x[0], x[0] + np.maximum(np.sign(threshold) * (x[1] - threshold), 0)]

    result = zoapmc.run(make_job(forward, [0.0, 0.6], [2], 0.05))
    grid = np.linspace(-5, 5, 4001)
    excess = np.maximum(np.sign(threshold) * (grid - threshold), 0)
    assert result.verdict == "verified"
    assert_matches_grid(result.samples[:, 1], grid, -(grid**2) / 2 - ((excess - 0.6) / 0.05) ** 2 / 4)


@pytest.mark.parametrize("edge", [-0.3, 0.4], ids=["mean succeeds", "mean fails"])
def test_a_region_that_fails_has_no_posterior_mass(edge):
    def forward(x):
        return x.copy() if x[0] > edge else np.full(2, np.nan)

    result = zoapmc.run(make_job(forward, [edge, 0.2], [2], 0.3, samples=300))
    grid = np.linspace(edge, 4, 4001)
    assert result.verdict == "verified" and result.samples[:, 0].min() > edge
    assert_matches_grid(result.samples[:, 0], grid, -(grid**2) / 2 - ((grid - edge) / 0.3) ** 2 / 2)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_an_estimated_noise_level_does_not_depend_on_an_offset(offset):
    noise = np.random.default_rng(0).normal(0, 0.01, len(TIMES))
    result = zoapmc.run(
        make_job(lambda x: offset + x[0] * TIMES, offset + 0.7 * TIMES + noise, [1], "estimate")
    )
    grid = np.linspace(0.68, 0.72, 4001)
    squares = (((grid[:, None] - 0.7) * TIMES - noise) ** 2).sum(1)
    assert_matches_grid(result.samples[:, 0], grid, -(grid**2) / 2 - len(TIMES) / 2 * np.log(squares))


@given(st.integers(1, 5000), st.integers(0, 30), st.floats(1e-3, 50))
def test_splitting_a_poisson_bin_does_not_change_misfit_differences(bin_count, count, rate):
    counts = np.random.default_rng(0).multinomial(count, np.full(bin_count, 1 / bin_count))
    rates = torch.tensor([[rate], [7.0]], dtype=torch.float64)
    misfits = Poisson(torch.tensor(counts).double()).compute_misfit(rates.expand(-1, bin_count) / bin_count)
    expected = stats.poisson.logpmf(count, 7.0) - stats.poisson.logpmf(count, rate)
    assert float(misfits[0] - misfits[1]) == pytest.approx(expected, abs=1e-8)


def test_thousands_of_outputs_are_compressed_and_both_modes_are_found(device):
    times = np.linspace(0, 1, 2500)

    def forward(x):
        return x[0] ** 2 * times + x[1] * np.cos(5 * times * (1 + 0.1 * x[1]))

    data = np.random.default_rng(0).normal(forward([1.0, 0.5]), 0.5)
    result = zoapmc.run(make_job(forward, data, [2], 0.5), device=str(device))
    assert result.verdict == "verified"
    assert np.mean(result.samples[:, 0] > 0) == pytest.approx(0.5, abs=0.08)
    grid = np.stack(np.meshgrid(np.linspace(0.9, 1.1, 60), np.linspace(0.4, 0.6, 60)), -1).reshape(-1, 2)
    mass = softmax([-(x @ x) / 2 - (((forward(x) - data) / 0.5) ** 2).sum() / 2 for x in grid])
    assert_gaussian(np.abs(result.samples), mass @ grid, np.sqrt(mass @ (grid - mass @ grid) ** 2))
