import numpy as np
import pytest
import torch

import zoapmc
from tests.identification.linear.maps import (
    assert_operator_matches,
    assert_posterior_matches,
    generate_data,
    run_detector,
)
from tests.problems import make_job
from zoapmc.formats.state import load_state, save_state


def build_nonuniform_dft(shape, coil_count, sample_count, seed=0):
    rng = np.random.default_rng(seed)
    coordinates = np.indices(shape).reshape(len(shape), -1)
    matrix = np.exp(-2j * np.pi * rng.uniform(-0.5, 0.5, (sample_count, len(shape))) ** 3 * 4 @ coordinates)
    maps_shape = (coil_count, coordinates.shape[1])
    maps = rng.uniform(0.3, 1, maps_shape) * np.exp(6j * rng.random(maps_shape))
    return lambda x: (maps * x.ravel()) @ matrix.T / np.sqrt(x.size)


def build_inexact_dft(shape, coil_count, relative_error):
    exact = build_nonuniform_dft(shape, coil_count, 400)
    errors = np.random.default_rng(2).normal(0, relative_error / shape[0], (coil_count, 400, np.prod(shape)))
    return lambda x: exact(x) + errors @ x.ravel()


@pytest.mark.parametrize(("shape", "coil_count"), [((21, 24), 1), ((20, 20), 3), ((400,), 2), ((8, 9, 8), 2)])
def test_nonuniform_samples_are_identified_and_stored(shape, coil_count, tmp_path):
    forward = build_nonuniform_dft(shape, coil_count, 300)
    operator, linear_map = run_detector(forward, shape)
    save_state(operator, tmp_path / "operator")
    loaded = load_state(tmp_path / "operator", torch.device("cpu"))
    assert loaded.structure == "waves off the grid" and linear_map.query_count < 50
    assert_operator_matches(loaded, forward, shape, 2e-4)


def test_few_samples_without_a_sensitivity_map_take_few_queries():
    frequencies = np.random.default_rng(0).uniform(-0.5, 0.5, (6, 2))
    matrix = np.exp(-2j * np.pi * frequencies @ np.indices((30, 30)).reshape(2, -1))

    def forward(x):
        return np.arange(1, 7) * (matrix @ x.ravel()) / 30

    operator, linear_map = run_detector(forward, (30, 30))
    assert_operator_matches(operator, forward, (30, 30), 2e-4)
    assert linear_map.query_count < 30


def test_padded_fft_of_phase_masks_is_identified_on_its_grid():
    masks = np.exp(6j * np.random.default_rng(0).random((3, 18, 20)))

    def forward(x):
        return np.fft.fft2(masks * x, (36, 30), norm="ortho")

    operator, _ = run_detector(forward, (18, 20))
    assert (operator.structure, operator.fft_shape, operator.map_count) == ("windowed waves", (36, 30), 3)
    assert_operator_matches(operator, forward, (18, 20), 2e-4)


@pytest.mark.parametrize(("approximation_error", "is_identified"), [(0.0, False), (0.015, True)])
def test_inexact_interpolation_is_accepted_only_within_approximation_error(
    approximation_error, is_identified
):
    forward = build_inexact_dft((20, 20), 1, 0.003)
    operator, linear_map = run_detector(forward, (20, 20), approximation_error=approximation_error)
    assert (operator is not None) == is_identified == linear_map.is_approximate


def test_job_posterior_matches_the_closed_form(device):
    shape = (18, 20)
    forward = build_nonuniform_dft(shape, 2, 150)
    result = zoapmc.run(make_job(forward, generate_data(forward, shape), shape, 0.2), device=str(device))
    assert result.diagnostics["sparse_in"] == "waves off the grid" and result.queries < 80
    assert_posterior_matches(result, forward, shape, 0.2)


def test_job_posterior_is_not_widened_by_interpolation_error_above_the_noise():
    shape, noise_std = (18, 20), 0.0005
    forward = build_inexact_dft(shape, 3, 0.002)
    result = zoapmc.run(make_job(forward, generate_data(forward, shape), shape, noise_std, samples=200))
    assert result.diagnostics["sparse_in"] == "waves off the grid" and result.queries < 100
    assert_posterior_matches(result, forward, shape, noise_std)
