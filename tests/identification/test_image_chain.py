import numpy as np
import pytest
from scipy import ndimage
from scipy.ndimage import gaussian_filter

from tests.identification.harness import BRAIN, Harness, blur
from tests.problems import FIELD_PRIOR
from zoapmc.identification.image_chain import detect_image_chain

MASK = np.random.default_rng(0).random((24, 24)) < 0.6
SIMULATORS = {
    "blur, tanh, blur": (lambda x: gaussian_filter(np.tanh(3 * blur(x)), 0.7), 64, BRAIN),
    "binned": (lambda x: np.tanh(2 * blur(x)).reshape(16, 2, 16, 2).mean((1, 3)), 32, BRAIN),
    "masked square": (lambda x: MASK * blur(x**2), 24, FIELD_PRIOR),
    "zero padding": (
        lambda x: ndimage.uniform_filter(np.tanh(gaussian_filter(x, 1, mode="constant"))),
        32,
        BRAIN,
    ),
    "derivative": (lambda x: gaussian_filter(np.tanh(ndimage.sobel(x) / 3), 0.8), 24, FIELD_PRIOR),
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_a_chain_is_learned_to_well_below_the_noise(name, tmp_path):
    function, side, prior = SIMULATORS[name]
    harness = Harness.with_fields(function, side, 0.01, prior)
    model = harness.reload(harness.run(detect_image_chain), tmp_path)
    assert model.name.startswith("convolution → spline → convolution")
    assert harness.query_count <= 35
    assert harness.compute_squared_error(model) < 0.01


def test_a_local_simulator_that_is_no_chain_is_rejected():
    assert Harness.with_fields(lambda x: ndimage.median_filter(x, 3), 16).run(detect_image_chain) is None


def test_vignetting_before_a_chain_is_learned(tmp_path):
    squares = np.linspace(-1, 1, 32) ** 2
    gain = 1 - 0.25 * (squares[:, None] + squares)
    harness = Harness.with_fields(
        lambda x: gaussian_filter(np.tanh(2 * blur(gain * x)), 0.6), 32, 0.005, BRAIN
    )
    model = harness.reload(harness.run(detect_image_chain), tmp_path)
    assert model.name == "flat field → convolution → spline → convolution"
    assert harness.compute_squared_error(model) < 0.01
