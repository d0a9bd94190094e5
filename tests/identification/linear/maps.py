"""Linear maps written as NumPy functions, and helpers that run the detectors on them."""

import math
from functools import partial

import numpy as np
import torch

from tests.designs import run_design
from tests.problems import assert_gaussian
from zoapmc.identification.linear.detection import identify_operator
from zoapmc.identification.linear.linear_map import LinearMap
from zoapmc.queries import Probes


def create_rng(seed=0):
    return torch.Generator().manual_seed(seed)


def evaluate_rows(forward, shape, rows):
    outputs = np.stack([np.ravel(forward(row.reshape(shape))) for row in rows.numpy()])
    return torch.as_tensor(outputs.astype(np.result_type(outputs, float)).view(float), device="cpu")


def request_responses(directions):
    return (yield Probes(directions))


def build_linear_map(forward, shape, tolerance=1e-4, max_directions=math.inf, **fields):
    output = np.asarray(forward(np.zeros(shape)))
    is_complex = np.iscomplexobj(output)
    tolerances = torch.full((output.size * (1 + is_complex),), tolerance, dtype=torch.float64, device="cpu")
    return LinearMap(
        request_responses, shape, output.shape, tolerances, max_directions, is_complex=is_complex, **fields
    )


def run_detector(forward, shape, detector=identify_operator, **fields):
    """Return the result of `detector` on `forward`, and the LinearMap that counted its queries."""
    linear_map = build_linear_map(forward, shape, **fields)
    return run_design(detector(linear_map, create_rng()), partial(evaluate_rows, forward, shape)), linear_map


def assert_operator_matches(operator, forward, shape, tolerance=1e-4):
    x = torch.randn(2, math.prod(shape), generator=create_rng(9), dtype=torch.float64)
    outputs = operator.apply(x)
    torch.testing.assert_close(outputs, evaluate_rows(forward, shape, x), atol=tolerance, rtol=0)
    torch.testing.assert_close(
        (operator.apply_adjoint(outputs) * x).sum(), outputs.square().sum(), rtol=1e-5, atol=0
    )
    assert operator.apply(x.float()).dtype == operator.apply_adjoint(outputs.float()).dtype == torch.float32


def generate_data(forward, shape):
    return forward(np.random.default_rng(1).normal(size=shape))


def assert_posterior_matches(result, forward, shape, noise_std):
    """Compare with the closed form for `generate_data` under a standard normal prior."""
    size = math.prod(shape)
    matrix = evaluate_rows(forward, shape, torch.eye(size, dtype=torch.float64)).numpy().T
    covariance = np.linalg.inv(np.eye(size) + matrix.T @ matrix / noise_std**2)
    mean = covariance @ matrix.T @ generate_data(forward, shape).ravel().view(float) / noise_std**2
    assert_gaussian(result.samples.reshape(-1, size), mean, np.sqrt(covariance.diagonal()), 0.2)
