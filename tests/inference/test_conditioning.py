"""Each solver of the Gaussian conditioning against dense algebra, and the estimates that are built on it."""

import numpy as np
import pytest
import torch

from tests.inference.exact_models import build_separable_request
from tests.samplers.separable import SeparableProblem
from zoapmc.inference import conditioning
from zoapmc.inference.conditioning import GaussianConditioning
from zoapmc.inference.likelihood import LinearizedResidual
from zoapmc.inference.posterior_mean import estimate_mode_cost, estimate_posterior_mean
from zoapmc.inference.table import sample_posterior
from zoapmc.operators.matrix import DenseOperator


@pytest.fixture
def system(device):
    """A covariance of 12 unknowns, a whitened Jacobian of (12, 7), and its residual at zero."""
    rng = np.random.default_rng(0)
    factor, matrix, residual = (
        torch.tensor(rng.normal(size=shape), device=device) for shape in [(12, 12), (12, 7), (1, 7)]
    )
    ones = torch.ones_like(residual)
    linearized = LinearizedResidual(DenseOperator(matrix), ones, 0 * factor[:1], residual, ones)
    return factor @ factor.T / 12, matrix, linearized


@pytest.mark.parametrize("solver", ["isotropic", "stored gain", "conjugate gradients"])
def test_the_kalman_update_gives_the_posterior_mean_and_covariance(solver, system, monkeypatch):
    covariance, matrix, linearized = system
    identity = torch.ones_like(covariance[0]).diag()
    if solver == "isotropic":
        covariance = 0.3 * identity
    monkeypatch.setattr(conditioning, "MAX_STORED_RANK", 7 if solver == "stored gain" else 0)
    monkeypatch.setattr(conditioning, "GAIN_TOLERANCE", 1e-9)
    svd = linearized.jacobian.compute_svd(linearized.whitener[0])
    gaussian = GaussianConditioning(lambda rows: rows @ covariance, svd)
    expected = (covariance.inverse() + matrix @ matrix.T).inverse()
    torch.testing.assert_close(gaussian.apply_covariance(identity), expected)
    mean = gaussian.update(linearized.point, linearized)
    torch.testing.assert_close(mean, -linearized.residual @ matrix.T @ expected)


@pytest.mark.parametrize(("has_svd", "iteration_count"), [(False, 30), (True, 1)])
def test_a_step_solves_the_normal_equations(has_svd, iteration_count, system):
    covariance, matrix, linearized = system
    svd = linearized.jacobian.compute_svd(linearized.whitener[0]) if has_svd else None
    gaussian, rhs = GaussianConditioning(lambda rows: rows @ covariance, svd), covariance[:3]
    step, dual = gaussian.solve_step(linearized, rhs, 1e-10, iteration_count)
    torch.testing.assert_close(dual @ covariance, step)
    torch.testing.assert_close(dual + step @ matrix @ matrix.T, rhs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("problem", "as_network"),
    [({}, False), ({"prior": "mixture"}, True), ({"prior": "mixture", "likelihood": "student-t"}, False)],
)
def test_the_quick_mean_is_near_the_posterior_mean(problem, as_network, tmp_path):
    reference = SeparableProblem(8, **problem)
    request = build_separable_request(reference, tmp_path, as_network=as_network)
    observed = sample_posterior(request).samples[:, : reference.observed_count]
    mean = estimate_posterior_mean(request.surrogate, request.rng)
    assert mean.shape == (8,)
    assert ((mean[: reference.observed_count] - observed.mean(0)).abs() < 0.5 * observed.std(0)).all()


def test_a_mode_costs_more_where_the_prior_explains_the_data_less(tmp_path):
    request = build_separable_request(SeparableProblem(8), tmp_path)
    surrogate, stage = request.surrogate, request.surrogate.affine_stage
    cost, _, _ = estimate_mode_cost(surrogate, request.rng)
    shifted_cost, mean, _ = estimate_mode_cost(surrogate.move_to(stage.point, stage.output - 5), request.rng)
    data, variance = request.problem.data, 1 + 0.3**2
    log_evidence_ratio = float(((data + 5).square() - data.square()).sum()) / variance / 2
    assert shifted_cost - cost == pytest.approx(log_evidence_ratio, rel=0.3)
    torch.testing.assert_close(mean[:4], (data + 5) / variance, atol=0.5, rtol=0)
