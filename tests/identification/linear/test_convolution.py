import numpy as np
import pytest
import torch
from scipy import ndimage, signal

import zoapmc
from tests.identification.linear.maps import (
    assert_operator_matches,
    assert_posterior_matches,
    create_rng,
    generate_data,
    run_detector,
)
from tests.operators.assertions import assert_svd_reconstructs
from tests.problems import make_job
from zoapmc.identification.linear.detection import identify_or_probe_operator

RNG = np.random.default_rng(0)
KERNEL, MASK = RNG.normal(size=(5, 4)), RNG.random((24, 30)) < 0.5
SHAPE = (24, 30)
CONVOLUTIONS = {
    **{
        mode: (lambda x, mode=mode: ndimage.convolve(x, KERNEL, mode=mode), SHAPE)
        for mode in ("constant", "wrap", "reflect", "mirror", "nearest")
    },
    "two modes": (lambda x: ndimage.gaussian_filter(x, 1.2, mode=("wrap", "nearest")), SHAPE),
    "valid": (lambda x: signal.convolve2d(x, KERNEL, "valid"), SHAPE),
    "full": (lambda x: signal.convolve2d(x, KERNEL, "full"), SHAPE),
    "strided": (lambda x: ndimage.gaussian_filter(x, 1.0)[1::2, ::3], (32, 36)),
    "masked": (lambda x: ndimage.convolve(x, KERNEL) * MASK, SHAPE),
    "flattened": (lambda x: ndimage.convolve(x, KERNEL).ravel(), SHAPE),
    "single precision": (lambda x: ndimage.gaussian_filter(x.astype(np.float32), 1.5), SHAPE),
    "series": (lambda x: np.convolve(x, np.exp(-np.arange(40) / 9))[:400], (400,)),
    "volume": (lambda x: ndimage.uniform_filter(x, 3), (10, 11, 12)),
    "channels": (lambda x: ndimage.convolve(x[0] - 2 * x[2], KERNEL), (3, *SHAPE)),
    "complex": (lambda x: signal.convolve2d(x, KERNEL + 1j * KERNEL[::-1], "same"), SHAPE),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_is_identified_in_few_queries(name):
    forward, shape = CONVOLUTIONS[name]
    operator, linear_map = run_detector(forward, shape)
    assert operator.structure == "convolution" and linear_map.query_count <= 20
    assert_operator_matches(operator, forward, shape)


@pytest.mark.parametrize("name", ["wrap", "two modes", "strided", "masked"])
def test_svd_reconstructs_the_convolution(name):
    operator, linear_map = run_detector(*CONVOLUTIONS[name])
    x = torch.randn(2, linear_map.input_size, generator=create_rng(), dtype=torch.float64)
    assert_svd_reconstructs(operator, torch.full_like(linear_map.tolerance, 7), x, 1e-4)


def test_one_output_outside_the_convolution_is_modeled():
    def forward(x):
        outputs = ndimage.uniform_filter(x, 3)
        outputs[7, 9] += 0.05 * x[20, 2]
        return outputs

    operator, _ = run_detector(forward, SHAPE, identify_or_probe_operator)
    assert_operator_matches(operator, forward, SHAPE)


def test_unstructured_map_is_probed_only_within_max_directions():
    forward = RNG.normal(size=(30, 300)).dot
    operator, linear_map = run_detector(forward, (300,), identify_or_probe_operator, max_directions=200)
    assert operator is None and linear_map.query_count < 10
    operator, _ = run_detector(forward, (300,), identify_or_probe_operator, max_directions=320)
    assert_operator_matches(operator, forward, (300,))


def test_job_posterior_matches_the_closed_form(device):
    shape = (18, 20)

    def forward(x):
        return ndimage.gaussian_filter(x, 0.9)

    result = zoapmc.run(make_job(forward, generate_data(forward, shape), shape, 0.05), device=str(device))
    assert result.diagnostics["sparse_in"] == "convolution" and result.queries < 40
    assert_posterior_matches(result, forward, shape, 0.05)
