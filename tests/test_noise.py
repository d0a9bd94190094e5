import numpy as np
import pytest
import torch
from scipy import stats

from zoapmc.problem.noise import Gaussian, MarginalizedGaussian, Poisson, StudentT

DATA = torch.tensor([3.0, 0.0, 12.0, 7.0], dtype=torch.float64)
STD = torch.tensor([0.5, 1.0, 2.0, 0.1], dtype=torch.float64)
OUTPUTS = torch.tensor([[2.5, 0.4, 15.0, 7.3], [4.0, 2.0, 9.0, 5.0]], dtype=torch.float64)
LIKELIHOOD_CASES = {
    "gaussian": (Gaussian(DATA, STD), lambda mean: stats.norm(mean, STD).logpdf(DATA)),
    "student-t": (StudentT(DATA, STD, 4), lambda mean: stats.t(4, mean, STD).logpdf(DATA)),
    "poisson": (Poisson(DATA), lambda mean: stats.poisson(mean).logpmf(DATA)),
    "unknown": (
        MarginalizedGaussian(DATA, 1e-9 * STD),
        lambda mean: -2 * np.log(np.sum((mean - DATA.numpy()) ** 2)),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOOD_CASES)
def test_the_misfit_is_the_negative_log_likelihood(name):
    likelihood, log_density = LIKELIHOOD_CASES[name]
    expected = np.sum(log_density(OUTPUTS[1].numpy())) - np.sum(log_density(OUTPUTS[0].numpy()))
    assert float(likelihood.compute_misfit_difference(OUTPUTS[:1], OUTPUTS[1:])) == pytest.approx(expected)


@pytest.mark.parametrize("name", LIKELIHOOD_CASES)
def test_whitener_times_residual_is_the_gradient(name):
    likelihood, outputs = LIKELIHOOD_CASES[name][0], OUTPUTS.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(likelihood.compute_misfit(outputs).sum(), outputs)
    torch.testing.assert_close(
        likelihood.compute_whitener(OUTPUTS[0]) * likelihood.compute_residual(OUTPUTS)[0], gradient[0]
    )


@pytest.mark.parametrize(
    "make_likelihood", [Gaussian, lambda data, std: StudentT(data, std, 4), lambda data, std: Poisson(data)]
)
def test_chi2_is_one_for_noise_drawn_from_likelihood(make_likelihood):
    clean, std = (
        torch.full((20_000,), 30.0, dtype=torch.float64),
        torch.full((20_000,), 2.0, dtype=torch.float64),
    )
    noisy = make_likelihood(clean, std).add_noise(clean, torch.Generator().manual_seed(0))
    assert float(make_likelihood(noisy, std).compute_chi2(clean[None])) == pytest.approx(1, abs=0.04)


def test_zero_padding_does_not_reduce_chi2():
    likelihood = Gaussian(torch.tensor([1.0, 0, 0, 0]), torch.ones(4))
    assert float(likelihood.compute_chi2(torch.tensor([[2.0, 0, 0, 0]]))) == 1
