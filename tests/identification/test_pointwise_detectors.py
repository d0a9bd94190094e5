"""The detectors of one pointwise function after a linear operator."""

import numpy as np
import pytest
import torch
from skimage.transform import radon

from tests.identification.harness import BRAIN, Harness, blur, draw_images, make_rng
from tests.problems import FIELD_PRIOR
from zoapmc.identification.detectors import DETECTORS
from zoapmc.identification.modulus import detect_modulus
from zoapmc.identification.wiener import detect_wiener_model

SHAPE = (32, 30)
RNG = np.random.default_rng(0)
MASKS = np.exp(6j * RNG.random((2, *SHAPE)))
GAINS, DENSE = RNG.uniform(0.5, 2, SHAPE), RNG.normal(size=(40, 12, 2)) @ [0.3, 0.3j]
OCTANARY = 1j ** RNG.integers(4, size=(6, *SHAPE)) * np.where(RNG.random((6, *SHAPE)) < 0.8, 0.71, 1.73)


SIMULATORS = {
    "counts": (detect_wiener_model, lambda x: 500 * np.exp(-0.1 * radon(x, [0, 50, 110], circle=False)), 300),
    "flat field": (detect_wiener_model, lambda x: GAINS * np.exp(-2 * blur(x)), 300),
    "gamma": (detect_wiener_model, lambda x: (blur(x) + 0.01) ** 0.45, 20),
    "saturating": (detect_wiener_model, lambda x: np.tanh(2.5 * blur(x)), 30),
    "falling": (
        detect_wiener_model,
        lambda x: 0.3 + 1 / (1 + np.exp(5 * blur(x.astype(np.float32)) - 2)),
        30,
    ),
    "coded": (detect_modulus, lambda x: abs(np.fft.fft2(MASKS * x, norm="ortho")), 200),
    "signs": (detect_modulus, lambda x: abs(np.fft.fft2(np.sign(MASKS.real) * x, norm="ortho")), 200),
    "octanary": (
        detect_modulus,
        lambda x: abs(np.fft.fftshift(np.fft.fft2(OCTANARY * x, norm="ortho"))) ** 2,
        280,
    ),
    "padded": (detect_modulus, lambda x: abs(np.fft.fft2(x, (64, 60), norm="ortho")), 200),
    "single precision": (
        detect_modulus,
        lambda x: abs(np.fft.fft2(x.astype(np.float32), (48, 48), norm="ortho")),
        280,
    ),
    "intensities": (
        detect_modulus,
        lambda x: 0.2 + abs(np.fft.fft2(MASKS * x, (40, 40), norm="ortho") + 0.3) ** 2,
        200,
    ),
    "gradient": (detect_modulus, lambda x: np.hypot(*np.gradient(x)), 400),
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_the_chain_predicts_new_images(name):
    detect, function, max_queries = SIMULATORS[name]
    harness = Harness.with_images(function, SHAPE)
    model, x = harness.run(detect), draw_images(2, SHAPE, make_rng(5))
    assert harness.query_count <= max_queries
    for dtype in (torch.float32, torch.float64):
        torch.testing.assert_close(
            model.predict(x.to(dtype)), harness.simulate(x).to(dtype), atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("prior", [FIELD_PRIOR, BRAIN], ids=["field", "brain"])
@pytest.mark.parametrize("link", [np.exp, np.tanh, lambda t: np.tanh(3 * t)])
def test_a_link_after_a_blur_takes_few_queries_under_either_prior(link, prior):
    harness = Harness.with_fields(lambda x: link(blur(x)), 32, 0.01, prior)
    model = next(filter(None, (harness.run(detector.detect) for detector in DETECTORS)))
    assert model.residual is None and harness.query_count <= 40
    assert harness.compute_squared_error(model) < 0.01


@pytest.mark.parametrize(
    ("detect", "function"),
    [
        (detect_modulus, lambda x: abs(DENSE @ x)),
        (detect_modulus, lambda x: (DENSE.real @ x) ** 2),
        (detect_wiener_model, lambda x: np.exp(DENSE.real @ x)),
    ],
)
def test_a_small_dense_operator_is_probed_fully_and_gives_derivatives(detect, function, tmp_path):
    harness = Harness.with_images(function, (12,))
    model = harness.reload(harness.run(detect), tmp_path)
    x, steps = torch.rand(2, 3, 12, generator=make_rng(), dtype=torch.float64)
    expected = (harness.simulate(x + 1e-6 * steps) - harness.simulate(x)) / 1e-6
    _, jacobian = model.linearize(x)
    torch.testing.assert_close(jacobian.apply(steps), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        (jacobian.apply_adjoint(expected) * steps).sum(), expected.square().sum(), atol=0, rtol=1e-3
    )


@pytest.mark.parametrize("detect", [detect_wiener_model, detect_modulus])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: blur(np.sin(3 * x)) + 1,
        lambda x: blur(x**2),
        lambda x: (abs(np.fft.fft2(MASKS * x, norm="ortho")) ** 2).sum(0),
        lambda x: np.round(8 * blur(x)),
        lambda x: 1e-3 * blur(x**3),
    ],
)
def test_another_kind_of_simulator_is_rejected_after_few_queries(detect, function):
    harness = Harness.with_images(function, SHAPE)
    assert harness.run(detect) is None and harness.query_count <= 14


@pytest.mark.parametrize("name", ["counts", "coded"])
@pytest.mark.parametrize("max_queries", [1, 8, 60])
def test_the_budget_is_respected(name, max_queries):
    detect, function, _ = SIMULATORS[name]
    harness = Harness.with_images(function, SHAPE)
    assert harness.run(detect, context=harness.build_context(max_queries=max_queries)) is None
    assert harness.query_count <= max_queries
