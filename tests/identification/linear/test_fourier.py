import numpy as np
import pytest
import torch

from tests.identification.linear.maps import assert_operator_matches, create_rng, run_detector
from tests.operators.assertions import assert_svd_reconstructs
from zoapmc.identification.linear.detection import identify_or_probe_operator


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", [(400,), (17, 24), (9, 9, 10)])
def test_fourier_samples_take_few_queries_and_have_an_svd(shape, dtype):
    rng = np.random.default_rng(0)
    gains = rng.normal(size=shape) * (rng.random(shape) < 0.4)

    def forward(x):
        return gains * np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(x.astype(dtype)), norm="ortho"))

    operator, linear_map = run_detector(forward, shape)
    assert operator.structure == "waves" and linear_map.query_count <= 18
    assert_operator_matches(operator, forward, shape)
    x = torch.randn(2, linear_map.input_size, generator=create_rng(), dtype=torch.float64)
    assert_svd_reconstructs(operator, torch.ones_like(linear_map.tolerance), x)


def test_nearly_uniform_sensitivity_map_is_modeled():
    sensitivity_map = 1 + 0.003 * np.random.default_rng(0).normal(size=(20, 20))

    def forward(x):
        return np.fft.fft2(sensitivity_map * x, norm="ortho")[:9]

    operator, _ = run_detector(forward, (20, 20), identify_or_probe_operator)
    assert_operator_matches(operator, forward, (20, 20), 2e-4)
