import numpy as np
import pytest

import zoapmc
from tests.problems import assert_gaussian, make_job, make_linear_problem


@pytest.mark.parametrize(("center", "scale"), [(0, 1), (50, 0.01), (-3e3, 200)])
def test_a_target_is_sampled_at_any_location_and_scale(center, scale, device):
    std = scale * np.array([1, 2, 0.7])
    result = zoapmc.sample(
        lambda x: -(((x - center) / std) ** 2).sum(1) / 2,
        shape=[3],
        batched=True,
        steps=1500,
        device=str(device),
    )
    assert_gaussian(result.samples, center, std)


def test_a_density_of_zero_is_never_entered():
    result = zoapmc.sample(
        lambda x: np.where(x[:, 0] > -1, -(x[:, 0] ** 2) / 2, -np.inf), shape=[1], batched=True, steps=1000
    )
    assert result.samples.min() > -1 and result.failed_queries == 0
    assert result.samples.mean() == pytest.approx(0.288, abs=0.12)


def test_a_bounded_flat_target_is_uniform():
    result = zoapmc.sample(lambda x: 0 * x[:, 0], shape=[2], bounds=(2, 3), batched=True, steps=300)
    assert_gaussian(result.samples, 2.5, 12**-0.5)


def test_a_simulator_that_returns_only_the_misfit():
    matrix, data, mean, std = make_linear_problem(6, 8, noise=0.3)
    problem = make_job(
        lambda x: (((x @ matrix.T - data) / 0.3) ** 2).sum(1) / 2,
        data,
        [6],
        max_queries=4_000_000,
        estimator="page",
    )
    problem["simulator"]["batched"] = True
    result = zoapmc.run(problem | {"measurement": {"likelihood": "misfit"}})
    assert result.diagnostics["estimator"] == "page" and result.queries <= 4_000_000
    assert_gaussian(result.samples, mean, std, 0.2)


def test_an_insufficient_budget_is_rejected_with_the_minimum():
    with pytest.raises(zoapmc.JobError, match=r"at least \d+"):
        zoapmc.sample(lambda x: -x @ x, shape=[2], max_queries=50, estimator="page")
