from pathlib import Path

import numpy as np
import pytest
import torch

from tests.problems import make_job, make_linear_problem
from zoapmc.jobs.job import parse_job
from zoapmc.runs.assembly import open_problem
from zoapmc.samplers.page.estimator import Directions, PageEstimator, measure_curvature

MATRIX, DATA, _, _ = make_linear_problem(12, 20)
HESSIAN = MATRIX.T @ MATRIX / 0.01


def open_test_problem(function=lambda x: x @ MATRIX.T, size=12):
    problem = make_job(function, DATA, [size])
    problem["simulator"]["batched"] = True
    return open_problem(parse_job(problem, Path()), torch.device("cpu"))


def compute_gradient(x):
    return (x.numpy() @ MATRIX.T - DATA) @ MATRIX / 0.01


def test_directions_are_standard_normal_and_average_as_written():
    rng, x = torch.Generator().manual_seed(0), torch.zeros(4000, 5, dtype=torch.float64)
    directions = Directions(x, 7, rng)
    u = directions.build_points(x, 1.0, slice(None), slice(None))
    np.testing.assert_allclose(u[:, 3].T.cov(), np.eye(5), atol=0.08)
    derivatives = torch.randn(4000, 7, generator=rng, dtype=torch.float64)
    torch.testing.assert_close(directions.average(derivatives), (derivatives[..., None] * u).mean(1))


def test_the_recursion_adds_the_change_to_the_previous_estimate():
    rng = torch.Generator().manual_seed(0)
    before = torch.randn(1, 12, generator=rng, dtype=torch.float64).repeat(3000, 1)
    after = before + 0.1
    with open_test_problem() as problem:
        page = PageEstimator(problem, 1e-12, 50, 4, 1e-5)
        first = page(before, problem.simulator(before), None, rng)
        output, query_count = problem.simulator(after), problem.simulator.queries
        second = page(after, output, first, rng)
        assert problem.simulator.queries - query_count == 3000 * 2 * 4
    change = compute_gradient(after)[0] - compute_gradient(before)[0]
    np.testing.assert_allclose(
        (second.gradient - first.gradient).mean(0), change, atol=0.04 * np.linalg.norm(change)
    )
    np.testing.assert_allclose(
        first.gradient.mean(0),
        compute_gradient(before)[0],
        atol=0.02 * np.linalg.norm(compute_gradient(before)[0]),
    )


def test_each_chain_resets_independently():
    rng, x = torch.Generator().manual_seed(0), torch.zeros(2000, 12, dtype=torch.float64)
    with open_test_problem() as problem:
        page, output = PageEstimator(problem, 0.2, 10, 2, 1e-5), problem.simulator(x)
        first, query_count = page(x, output, None, rng), problem.simulator.queries
        reset_count = int((page(x, output, first, rng).gradient != first.gradient).any(1).sum())
        assert problem.simulator.queries - query_count == 10 * reset_count + 2 * 2 * (2000 - reset_count)
    assert reset_count == pytest.approx(400, abs=60)


def test_no_batch_grows_with_the_number_of_directions():
    max_batch_sizes = []

    def simulate(x):
        max_batch_sizes[-1] = max(max_batch_sizes[-1], len(x))
        return x[:, :20]

    with open_test_problem(simulate, 4096) as problem:
        for count in (500, 5000):
            max_batch_sizes.append(0)
            x = torch.zeros(1, 4096)
            PageEstimator(problem, 1, count, 1, 1e-2)(x, problem.simulator(x), None, torch.Generator())
    assert max_batch_sizes[0] == max_batch_sizes[1] < 500


def test_curvature_is_measured_by_queries():
    with open_test_problem() as problem:
        curvature = measure_curvature(
            problem, torch.zeros(16, 12), 300, 0.1, torch.Generator().manual_seed(0)
        )
    assert curvature.trace == pytest.approx(np.trace(HESSIAN), rel=0.4)
    assert curvature.max_eigenvalue == pytest.approx(np.linalg.eigvalsh(HESSIAN)[-1], rel=0.4)
