"""The detectors of image simulators that act on single pixels or on their neighbours."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.identification.harness import BRAIN, Harness
from tests.problems import FIELD_PRIOR
from zoapmc.identification import local_network
from zoapmc.identification.block_codec import detect_block_codec
from zoapmc.identification.detectors import DETECTORS
from zoapmc.identification.elementwise import detect_elementwise
from zoapmc.identification.local_network import detect_local_network
from zoapmc.identification.output_layout import detect_output_grid
from zoapmc.models.likelihood_table import tabulate_likelihood
from zoapmc.models.residuals import conv_net
from zoapmc.operators.autograd import RowwiseJacobian

SIDE = 24
RANDOM = np.random.default_rng(0)
THRESHOLDS, PIXELS = RANDOM.normal(size=(3, SIDE, SIDE)), RANDOM.integers(SIDE**2, size=200)
MASK = RANDOM.random((SIDE, SIDE)) < 0.6
NONLOCAL_SIMULATORS = [
    lambda x: np.abs(np.fft.fft2(x, norm="ortho")),
    lambda x: np.tanh(x.cumsum(0).cumsum(1) / 20),
    lambda x: np.angle(np.fft.fft2(x)).ravel()[:50],
]


def saturate(x, mode="reflect"):
    return np.tanh(ndimage.gaussian_filter(x, 1, mode=mode))


@pytest.mark.parametrize("function", NONLOCAL_SIMULATORS)
def test_a_nonlocal_simulator_costs_the_local_detectors_few_queries(function):
    harness = Harness.with_fields(function, 32, prior=BRAIN)
    detectors = detect_elementwise, detect_block_codec, detect_local_network
    assert [harness.run(detect) for detect in detectors] == [None] * 3
    assert harness.query_count <= 6


def test_all_detectors_reject_an_unstructured_simulator_in_few_queries():
    matrix = RANDOM.normal(size=(SIDE**2, SIDE**2)) / SIDE
    harness = Harness.with_fields(lambda x: 2 + np.sin(matrix @ np.sin(2 * x.ravel())), prior=FIELD_PRIOR)
    assert not any(harness.run(detector.detect) for detector in DETECTORS)
    assert harness.query_count <= 12


@pytest.mark.parametrize(
    ("layout", "channel_count"),
    [
        (lambda x: x, 1),
        (lambda x: x.ravel(), 1),
        (lambda x: x[::2, ::2], 1),
        (lambda x: x[2:-2, 2:-2], 1),
        (lambda x: np.stack([x, 1 + 0 * x]), 2),
        (lambda x: np.stack([x, 1 + 0 * x, 1 + 0 * x], 2), 3),
        (lambda x: x + 1j, 2),
    ],
)
def test_each_output_is_positioned_on_its_pixel(layout, channel_count):
    harness = Harness.with_fields(lambda x: layout(x**3))
    grid, point = harness.run(detect_output_grid), harness.draw_prior(1)
    image = grid.scatter_to_images(harness.simulate(point))[0, :, :, 0]
    assert grid.channel_count == channel_count
    assert torch.allclose(image, point.reshape(SIDE, SIDE).float() ** 3 * (image != 0))


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_periodic_boundaries_are_detected(mode):
    assert Harness.with_fields(lambda x: saturate(x, mode)).run(detect_output_grid).is_periodic == (
        mode == "wrap"
    )


def test_a_network_learns_a_masked_local_simulator_and_its_jacobian(tmp_path, monkeypatch):
    monkeypatch.setattr(local_network, "INITIAL_STEP_COUNT", 250)
    monkeypatch.setattr(conv_net, "REFIT_STEP_COUNT", 250)
    harness = Harness.with_fields(lambda x: MASK * saturate(x), data=np.where(MASK.T, 0.0, np.nan))
    model = harness.reload(harness.run(detect_local_network), tmp_path)
    assert harness.compute_squared_error(model) < 0.1
    points, steps = harness.draw_prior(4).float().chunk(2)
    outputs, jacobian = model.linearize(points)
    expected = RowwiseJacobian(model.predict, points)
    assert torch.allclose(outputs, expected.output, atol=1e-5)
    assert torch.allclose(jacobian.apply(steps), expected.apply(steps), atol=1e-4)
    assert torch.allclose(jacobian.apply_adjoint(outputs), expected.apply_adjoint(outputs), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "has_steps"),
    [
        (lambda x: 1.0 * (x > THRESHOLDS), True),
        (lambda x: 1.0 * (np.abs(x.ravel()[PIXELS]) < 1), True),
        (lambda x: np.sin(x.ravel()[PIXELS] + np.arange(200)), False),
    ],
)
def test_elementwise_functions_are_learned(function, has_steps, tmp_path):
    harness = Harness.with_fields(function, noise=0.1)
    model = harness.reload(harness.run(detect_elementwise), tmp_path)
    assert (tabulate_likelihood(model, harness.problem) is not None) == has_steps
    assert harness.compute_squared_error(model) < 0.05
    assert harness.query_count < 130


def test_thresholds_of_a_blur_are_not_elementwise():
    assert Harness.with_fields(lambda x: 1.0 * (saturate(x) > 0)).run(detect_elementwise) is None
