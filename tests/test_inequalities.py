"""The one-sided likelihood of inequality observations."""

import numpy as np
import pytest
import torch
from scipy import stats

import zoapmc
from tests.blackbox.pest_cases import VERSION_1, VERSION_2, open_pest_problem, write_data_set
from tests.problems import assert_gaussian
from zoapmc.errors import JobError
from zoapmc.problem.inequalities import InequalityGaussian


def make_likelihood(device="cpu"):
    """Return an equality, an upper limit, a lower limit and a range, all with the datum 1 and the std 0.5."""
    rows = [[1] * 4, [0.5] * 4, [0, -np.inf, 1, 0], [0, 1, np.inf, 2]]
    return InequalityGaussian(*torch.tensor(rows, dtype=torch.float64, device=device))


def test_only_outputs_outside_their_limits_have_a_misfit(device):
    outputs = torch.tensor(
        [[0, -50, 50, 1.9], [2, 2, 0, 3], [1, 1, 1, -1]], dtype=torch.float64, device=device
    )
    likelihood = make_likelihood(device)
    assert likelihood.compute_residual(outputs).tolist() == [[-2, 0, 0, 0], [2, 2, -2, 4], [0, 0, 0, -4]]
    assert likelihood.compute_misfit(outputs).tolist() == [2, 14, 8]
    assert likelihood.compute_chi2(outputs).tolist() == [4, 7, 4]
    assert likelihood.is_least_squares and not likelihood.is_quadratic


def test_whitener_times_residual_is_the_gradient():
    outputs = 3 * torch.randn(20, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    likelihood, traced = make_likelihood(), outputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(likelihood.compute_misfit(traced).sum(), traced)
    whiteners = torch.vmap(likelihood.compute_whitener)(outputs)
    assert bool((whiteners > 0).all())
    torch.testing.assert_close(whiteners * likelihood.compute_residual(outputs), gradient)


def test_posterior_of_a_pest_job_matches_quadrature(tmp_path, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    files = {
        "observations.csv": "obsnme,obsval,weight,obgnme,greater_than,less_than\n"
        "h1,2,10,less_than,,\nh2,1,4,head,0,2\nh3,-20,10,g_head,,\n",
    }
    path = write_data_set(tmp_path, VERSION_2 + "++par_sigma_range(20)", files)
    result = zoapmc.run({"simulator": {"type": "pest", "control": path}})
    k1, k2 = grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 600)] * 2)).reshape(2, -1)
    misfit = (10 * (k1 + k2 - 2)).clip(min=0) ** 2 + (abs(k1 - k2 - 1) >= 1) * (4 * (k1 - k2 - 1)) ** 2
    weights = np.exp(-misfit / 2) * stats.norm.pdf(k1, 2, 2) * stats.norm.pdf(k2, 0.5, 0.8)
    mean = np.average(grid.T, 0, weights)
    assert_gaussian(result.samples, mean, np.sqrt(np.average((grid.T - mean) ** 2, 0, weights)), 0.2)
    assert result.verdict == "verified"


@pytest.mark.parametrize("keys", [{"noise_std": "estimate"}, {"likelihood": "student-t"}, {"step": 0.1}])
def test_an_inequality_needs_known_gaussian_noise(tmp_path, keys):
    path = write_data_set(tmp_path, VERSION_1.replace("5.0 head", "5.0 l_head"))
    with pytest.raises(JobError, match="'h2' is an inequality"), open_pest_problem(path, measurement=keys):
        pass
