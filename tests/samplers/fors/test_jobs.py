import numpy as np
import pytest
import torch
from scipy import stats

import zoapmc
from benchmarks.fors_error import Mixture, compute_fors_error
from benchmarks.posteriors import NONLINEAR, make_linear_mixture
from zoapmc.errors import JobError, RunError
from zoapmc.jobs.job import parse_job
from zoapmc.prior.joint import JointPrior
from zoapmc.runs.loop import run_job
from zoapmc.samplers.fors.core import BernoulliFactory
from zoapmc.samplers.fors.diffusion import Diffusion
from zoapmc_priors.diffusion import DiffusersSpec


def get_samples(result):
    (samples,) = result.parts.values()
    return samples


def build_prior_job(directory, **sampler):
    job = make_linear_mixture(2).make_job(directory, type="fors", **sampler)
    return {key: job[key] for key in ("unknown", "prior", "sampler")}


def build_target_job(log_density, size=1, bounds=None, **sampler):
    return {
        "unknown": {"shape": [size], "bounds": bounds},
        "target": {"type": "python", "function": log_density, "batched": True},
        "sampler": {"type": "fors", "samples": 1000, **sampler},
    }


def solve(forward, data, noise_std, size=2, **keys):
    keys = {"prior": {"type": "normal"}, "samples": 1000} | keys
    return zoapmc.solve(
        forward, np.array(data), noise_std=noise_std, shape=[size], batched=True, type="fors", **keys
    )


def compute_distance_from_prior(result):
    weights, means, covariances = make_linear_mixture(2).prior
    distribution = stats.norm(means[:, 0], covariances[:, 0, 0] ** 0.5)
    return stats.kstest(get_samples(result)[:, 0], lambda x: distribution.cdf(x[:, None]) @ weights).statistic


@pytest.mark.parametrize("keys", [{}, {"path": "straight"}, {"method": "ddpm"}, {"method": "multistep"}])
def test_a_mixture_prior_is_sampled(tmp_path, keys):
    result = zoapmc.run(build_prior_job(tmp_path, **keys))
    assert compute_distance_from_prior(result) < 0.03
    assert "method" in keys or result.diagnostics["clip_rate"] < 0.01


def test_ddpm_is_less_accurate_than_multistep(tmp_path):
    ddpm, multistep = (
        compute_distance_from_prior(
            zoapmc.run(build_prior_job(tmp_path, method=method, steps=16, samples=20_000))
        )
        for method in ("ddpm", "multistep")
    )
    assert ddpm > 1.5 * multistep


def test_too_few_steps_are_reported(tmp_path):
    result = zoapmc.run(build_prior_job(tmp_path, steps=3))
    assert result.diagnostics["steps"] == 3
    assert "clipped" in result.warnings[0]


def test_the_error_falls_faster_than_any_low_order_method():
    mixture = Mixture()
    assert (
        compute_fors_error(mixture, mixture.get_sigmas(30))
        < compute_fors_error(mixture, mixture.get_sigmas(15)) / 5
    )


def test_a_network_runs_in_full_precision():
    prior = DiffusersSpec(type="diffusers", model="brain").build((8, 8), None, torch.device("cpu"))
    prior.bfloat16_from = 0.03
    x = torch.ones(1, 8, 8, dtype=torch.float64)
    Diffusion(JointPrior([prior]), BernoulliFactory())
    assert torch.equal(prior.denoise(x, 1.0), prior.denoiser(x[None], x.new_ones(1))[0])


def test_a_far_and_badly_scaled_gaussian_target(device):
    mean, scale = torch.tensor([1000.0, -3, 0.5]), torch.tensor([0.01, 100, 1])
    correlation = torch.tensor([[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1]]).double()
    covariance = correlation * scale * scale[:, None]
    distribution = torch.distributions.MultivariateNormal(mean.double().to(device), covariance.to(device))
    result = zoapmc.run(build_target_job(distribution.log_prob, 3), device=str(device))
    standard = (get_samples(result) - mean.numpy()) / scale.numpy()
    assert np.abs(standard.mean(0)).max() < 0.12
    assert np.cov(standard.T) == pytest.approx(correlation.numpy(), abs=0.15)
    assert not result.warnings


@pytest.mark.parametrize(
    ("log_density", "bounds", "distribution"),
    [
        (lambda x: -(x - 50).cosh().log().sum(1), None, stats.hypsecant(50)),
        (lambda x: -((x / 0.01) ** 4).sum(1), None, stats.gennorm(4, scale=0.01)),
        (lambda x: (2 * x.log() - x).sum(1), [0, np.inf], stats.gamma(3)),
        (lambda x: (x.log() + 4 * (1 - x).log()).sum(1), [0, 1], stats.beta(2, 5)),
    ],
)
def test_log_concave_targets(log_density, bounds, distribution):
    result = zoapmc.run(build_target_job(log_density, 2, bounds))
    assert stats.kstest(get_samples(result).ravel(), distribution.cdf).pvalue > 0.005
    assert result.diagnostics["clip_rate"] < 0.01
    assert not result.warnings


def test_the_example_finds_its_coefficients():
    result = zoapmc.run("example:fors")
    samples = get_samples(result)
    assert np.all(np.abs(samples.mean(0) - [1, -2, 0.5, 0, 0.02]) < 3 * samples.std(0))
    assert np.all(samples.std(0) < [1, 1, 1, 1, 0.02])
    assert not result.warnings


def test_a_target_respects_max_queries():
    result = zoapmc.run(build_target_job(lambda x: -(x - 500).abs().sum(1), samples=40, max_queries=2500))
    assert result.queries <= 2500
    assert "not converged" in result.warnings[0]


@pytest.mark.parametrize(
    ("log_density", "error", "message"),
    [
        (lambda x: -np.square(x).sum(1), JobError, "written in torch"),
        (lambda x: -x.detach().square().sum(1), JobError, "written in torch"),
        (lambda x: (-x).where(x > 0, -np.inf).sum(1), RunError, "unknown.bounds"),
    ],
)
def test_a_target_without_a_gradient_is_rejected(log_density, error, message):
    with pytest.raises(error, match=message):
        zoapmc.run(build_target_job(log_density))


def test_noise_and_denoise_alone_give_the_posterior(tmp_path):
    posterior = NONLINEAR["product"]()
    result = zoapmc.run(posterior.make_job(tmp_path, type="fors", samples=2000, differences=False))
    errors = posterior.compute_errors(get_samples(result))
    assert errors.weight < 0.05
    assert 0.9 < errors.narrowest <= errors.widest < 1.1
    assert result.diagnostics["clip_rate"] < 0.01


@pytest.mark.parametrize("max_queries", [None, 150_000])
def test_a_narrow_likelihood_leaves_the_null_space_unconstrained(max_queries):
    result = solve(lambda x: x.sum(1, keepdims=True), [1.0], 1e-4, max_queries=max_queries)
    x = get_samples(result)
    assert x.sum(1).std() == pytest.approx(1e-4, rel=0.1)
    assert (x[:, 0] - x[:, 1]).std() == pytest.approx(2**0.5, rel=0.1)
    assert result.queries <= (max_queries or np.inf)
    assert not result.warnings


def test_a_small_budget_is_respected_and_reported():
    result = solve(lambda x: x, [1.0] * 8, 0.001, 8, samples=None, max_queries=500)
    assert 400 < result.queries <= 500
    assert result.warnings


def test_a_larger_budget_resumes_and_truncated_tempering_is_still_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    posterior = NONLINEAR["sharp"]()
    for budget in (1400, 40_000):
        job = posterior.make_job(tmp_path, type="fors", samples=200, max_queries=budget)
        result = zoapmc.run(job, tmp_path / "out", resume=budget > 1400)
    assert 1400 < result.queries <= 40_000
    assert result.chi2 < 2
    assert any("too few moves" in warning for warning in result.warnings)


@pytest.mark.parametrize("size", [2, 10])
def test_bounds_truncate_the_prior_and_are_never_crossed(size):
    def forward(x):
        assert isinstance(x, np.ndarray) and x.min() >= 0
        return x[:, :1]

    result = solve(forward, [0.0], 1.0, size, bounds=(0, np.inf))
    x = get_samples(result)
    assert not result.failed_queries
    assert stats.kstest(x[:, 0], "halfnorm", (0, 0.5**0.5)).statistic < 0.06
    assert stats.kstest(x[:, 1:].ravel(), "halfnorm").statistic < 0.06


def test_no_sample_lies_where_the_simulator_fails():
    result = solve(lambda x: np.where(x[:, 1:] < 1, x[:, :1], np.nan), [0.0], 0.5)
    assert result.failed_queries
    assert stats.kstest(get_samples(result)[:, 1], "truncnorm", (-np.inf, 1)).statistic < 0.06


@pytest.mark.parametrize("kind", ["prior", "posterior", "target"])
def test_an_interrupted_run_resumes_exactly(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    jobs = {
        "prior": build_prior_job(tmp_path, samples=50),
        "posterior": make_linear_mixture(2).make_job(tmp_path, type="fors", samples=50, max_queries=1000),
        "target": build_target_job(lambda x: -(x**4).sum(1), samples=50, max_queries=20_000),
    }
    job, allowed_steps = parse_job(jobs[kind], tmp_path), iter(range(3))

    def interrupt(status, simulator):
        if next(allowed_steps, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(job, tmp_path / "out", on_progress=interrupt)
    assert np.array_equal(get_samples(run_job(job, tmp_path / "out", resume=True)), get_samples(run_job(job)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unknown": {"shape": [2], "categories": 2}}, "discrete-diffusion"),
        ({"sampler": {"type": "fors", "method": "ddpm"}}, "prior alone"),
        ({"sampler": {"type": "fors", "max_queries": 30}}, "at least"),
    ],
)
def test_unsupported_jobs_are_rejected(change, message):
    with pytest.raises(JobError, match=message):
        zoapmc.run(build_target_job(lambda x: -x.square().sum(1)) | change)
