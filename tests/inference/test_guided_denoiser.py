"""The posterior's denoiser at one noise level."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import stats

from tests.inference.exact_models import FunctionStage, build_affine_stage, build_problem, build_request
from tests.problems import make_job
from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.guided_denoiser import GuidedDenoiser, compute_truncated_mean
from zoapmc.inference.smoothing import PERTURBATION_SCALE, smooth_likelihood
from zoapmc.models.model import Model


@pytest.fixture
def sampling_request(tmp_path):
    problem = build_problem(make_job(np.ravel, [1.0, -1, 2], [5]), tmp_path)
    return build_request(problem, [build_affine_stage(problem, lambda x: x[:, :3] + x[:, 1:4])], count=4)


def test_the_truncated_mean_is_accurate_far_into_either_tail():
    mean = torch.tensor([-30.0, -1, 0.2, 1, 30], dtype=torch.float64)
    for lower, upper in ((0, np.inf), (-np.inf, 0), (-0.3, 0.5)):
        actual = compute_truncated_mean(mean, 0.5, torch.full_like(mean, lower), torch.full_like(mean, upper))
        limits = ((limit - mean.numpy()) / 0.5 for limit in (lower, upper))
        np.testing.assert_allclose(actual, stats.truncnorm(*limits, mean.numpy(), 0.5).mean(), atol=1e-6)


@pytest.mark.parametrize("sigma", [20, 1, 0.1, 0.01])
def test_the_informed_estimate_is_the_identity_for_a_gaussian_denoiser(sigma, sampling_request):
    anneal = AnnealingSchedule.from_request(sampling_request)
    denoiser, z = GuidedDenoiser(anneal, sampling_request.surrogate, None, sigma), anneal.draw_noise(5)
    informed, plain = denoiser.denoise(z, is_informed=True), denoiser.denoise(z)
    torch.testing.assert_close(informed.posterior, plain.posterior, atol=1e-8, rtol=0)


def test_each_chain_may_have_its_own_point_and_output(sampling_request):
    anneal, surrogate = AnnealingSchedule.from_request(sampling_request), sampling_request.surrogate
    z, points, outputs = anneal.draw_noise(5), anneal.draw_noise(5), anneal.draw_noise(3)
    stage = replace(surrogate.affine_stage, point=points, output=outputs)
    actual = GuidedDenoiser(anneal, replace(surrogate, model=Model((stage,))), None, 1.0).denoise(z).posterior
    matrix, data = stage.operator.matrix, sampling_request.problem.data
    precision = 2 * torch.eye(5) + matrix @ matrix.T / 0.1**2
    expected = (z + (data - outputs + points @ matrix) @ matrix.T / 0.1**2) @ precision.inverse()
    torch.testing.assert_close(actual, expected)


@dataclass
class RoughResidual(FunctionStage):
    def get_roughness_scale(self):
        return torch.tensor([1.0, 1, 2], dtype=torch.float64)


def test_the_error_of_a_rough_jacobian_counts_as_noise(sampling_request):
    model = Model((), RoughResidual(torch.square), error_variance=torch.full((3,), 0.5).double())
    center = torch.ones(4, 3).double()
    smoothed = smooth_likelihood(replace(sampling_request.surrogate, model=model), center, lambda: 2 * center)
    total_error = 3 * (2 * PERTURBATION_SCALE) ** 4
    torch.testing.assert_close(
        smoothed.model.error_variance, 0.5 + total_error * model.residual.get_roughness_scale() ** 2 / 6
    )
