import numpy as np
import pytest
import torch

from tests.identification.harness import Harness, blur, draw_images, make_rng
from zoapmc.identification.closure import detect_closure_quantities

SHAPE = (32, 30)


def build_array(max_frequency):
    """Return a simulator of the visibilities between each pair of five stations, at six times."""
    positions = np.random.default_rng(1).uniform(-max_frequency / 2, max_frequency / 2, (6, 5, 2))
    frequencies = positions[:, :, None] - positions[:, None]
    phasors = np.exp(-2j * np.pi * np.tensordot(frequencies, np.indices(SHAPE), 1))
    return lambda x: np.tensordot(phasors, x, 2)


def compute_bispectra(v):
    return np.ravel(v[:, 0, 1:4] * v[:, 1:4, 4] * v[:, 4, :1])


def compute_closure_amplitudes(v):
    return np.ravel(abs(v[:, 0, 1:3] * v[:, 3, 4:] / (v[:, 0, 3:4] * v[:, 1:3, 4])))


def compute_degrees(v):
    return np.concatenate(
        [np.angle(compute_bispectra(v), deg=True) / 100, np.log(compute_closure_amplitudes(v))]
    )


def compute_phasors(v):
    phasors = compute_bispectra(v) / abs(compute_bispectra(v))
    return np.concatenate([phasors.real, phasors.imag, abs(v[:, 0, 1]), v[0, 0, :1].real])


def compute_normalized_squares(v):
    return abs(v[:, 0, 1:] / v[:, 0, :1]).ravel() ** 2


@pytest.mark.parametrize(
    ("quantities", "max_frequency", "max_queries"),
    [(compute_degrees, 0.2, 140), (compute_phasors, 0.2, 140), (compute_normalized_squares, 0.45, 270)],
)
def test_closure_quantities_are_learned_from_a_lattice_of_pixels(
    quantities, max_frequency, max_queries, tmp_path
):
    array = build_array(max_frequency)
    harness = Harness.with_images(lambda x: quantities(array(x)), SHAPE)
    model, points = harness.run(detect_closure_quantities), draw_images(9, SHAPE, make_rng(5))
    assert harness.query_count <= max_queries
    assert (model.predict(points) - harness.simulate(points)).square().mean().sqrt() < 0.003
    assert torch.equal(harness.reload(model, tmp_path).predict(points), model.predict(points))


def test_a_simulator_that_is_not_translation_invariant_costs_two_queries():
    harness = Harness.with_images(lambda x: np.tanh(blur(x)), SHAPE)
    assert (harness.run(detect_closure_quantities), harness.query_count) == (None, 2)


def test_other_translation_invariant_outputs_are_rejected():
    harness = Harness.with_images(lambda x: np.array([np.sum(x**2), np.sum(x * blur(x))]), SHAPE)
    assert harness.run(detect_closure_quantities) is None
