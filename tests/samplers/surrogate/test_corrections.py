"""A correction is the identity under an exact model."""

import pytest
import torch

from tests.designs import run_design
from tests.samplers.separable import SeparableProblem
from tests.samplers.surrogate.requests import build_correction_request, open_inverse_problem
from zoapmc.inference.corrections.iterative_smoother import JACOBIAN_ITERATION
from zoapmc.inference.corrections.rejection import REJECTION
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.operators.matrix import DenseOperator


@pytest.mark.parametrize("correction", [JACOBIAN_ITERATION, REJECTION], ids=["iteration", "rejection"])
@pytest.mark.parametrize("prior", ["normal", "mixture"])
def test_a_correction_is_the_identity_under_an_exact_model(prior, correction, tmp_path):
    with open_inverse_problem(SeparableProblem(8, prior).make_job(tmp_path)) as (problem, simulator):
        origin = torch.zeros(8, dtype=torch.float64)
        output, *responses = simulator(torch.cat([origin[None], torch.eye(8)]))
        model = Model((AffineStage(DenseOperator(torch.stack(responses) - output), origin, output),))
        request = build_correction_request(problem, model, sample_count=50, query_count=150)
        corrected = run_design(correction.apply(request), simulator)
    torch.testing.assert_close(corrected.posterior.samples, request.posterior.samples)
    assert all(check.passed for check in corrected.checks)
