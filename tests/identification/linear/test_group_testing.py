import numpy as np
import pytest
from scipy import ndimage
from skimage.transform import radon

from tests.identification.linear.maps import assert_operator_matches, run_detector
from zoapmc.identification.linear.detection import identify_or_probe_operator
from zoapmc.identification.linear.group_testing import detect_local_support

RAMP = np.linspace(0, 1, 50)


def compute_projections(x):
    return radon(x, [0, 37, 90, 135], circle=False, preserve_range=True)


def apply_varying_blur(x):
    return RAMP * ndimage.uniform_filter(x, 5) + (1 - RAMP) * ndimage.laplace(x)


@pytest.mark.parametrize(
    ("forward", "shape", "max_queries"),
    [
        (compute_projections, (45, 45), 480),
        (lambda x: compute_projections(x.astype(np.float32)), (45, 45), 480),
        (apply_varying_blur, (37, 50), 200),
        (lambda x: x.sum(1) + x.sum(0), (12, 12, 13), 200),
    ],
)
def test_local_support_takes_far_fewer_queries_than_elements(forward, shape, max_queries):
    def detect_and_fit(linear_map, rng):
        candidate = yield from detect_local_support(linear_map, rng)
        return (yield from candidate.fit_operator())

    operator, linear_map = run_detector(forward, shape, detect_and_fit)
    assert linear_map.query_count < max_queries
    assert_operator_matches(operator, forward, shape, 3e-4)


def test_one_dense_output_among_local_ones_is_modeled():
    weights = np.random.default_rng(0).normal(size=(30, 30))

    def forward(x):
        return np.append(ndimage.uniform_filter(x, 4), np.sum(weights * x))

    operator, linear_map = run_detector(forward, (30, 30), identify_or_probe_operator)
    assert_operator_matches(operator, forward, (30, 30))
    assert linear_map.query_count < 1000


def test_search_ends_early_if_max_directions_is_too_small():
    operator, linear_map = run_detector(
        compute_projections, (45, 45), identify_or_probe_operator, max_directions=200
    )
    assert operator is None and linear_map.query_count < 20


def test_scattered_support_is_rejected():
    indices = np.random.default_rng(0).integers(2500, size=(2000, 10))
    candidate, _ = run_detector(lambda x: x.ravel()[indices].sum(1), (50, 50), detect_local_support)
    assert candidate is None
