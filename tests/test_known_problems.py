"""The benchmark's reference samplers agree with one another, and its problems are valid jobs."""

import known_problems
import numpy as np
import pytest
from known_posteriors import score_samples
from known_problems import PROBLEMS, attach_hmc_reference, attach_smc_reference
from references import sample_by_gibbs

from zoapmc.jobs.job import parse_job


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_problem_is_a_valid_job_with_a_correct_gradient(name, tmp_path, monkeypatch):
    hmc_arguments = []
    monkeypatch.setattr(
        known_problems, "attach_hmc_reference", lambda known, *rest: hmc_arguments.append(rest) or known
    )
    known = PROBLEMS[name]()
    assert parse_job(known.make_job(tmp_path, known.forward), tmp_path).unknown.shape == tuple(known.shape)
    for misfit, start in hmc_arguments:
        x, step = (
            start + np.random.default_rng(0).normal(0, 0.1, (2, known.size)),
            1e-6 * np.cos(range(known.size)),
        )
        value, gradient = misfit(x)
        np.testing.assert_allclose(value, known.compute_misfit(x))
        np.testing.assert_allclose(
            2 * gradient @ step, known.compute_misfit(x + step) - known.compute_misfit(x - step), rtol=1e-4
        )


def test_quadrature_hmc_and_smc_agree_and_the_score_rejects_a_wrong_std():
    known, rng = known_problems.make_pointwise_problem(np.exp, 3, 2, 0.3, 100), np.random.default_rng(0)
    exact = known.reference(rng)

    def misfit(x):
        gradients = [
            (known.compute_misfit(x + step) - known.compute_misfit(x - step)) / 2e-6
            for step in 1e-6 * np.eye(3)
        ]
        return known.compute_misfit(x), np.stack(gradients, 1)

    assert (
        score_samples(known, attach_hmc_reference(known, misfit, np.zeros(3)).reference(rng), exact)["worst"]
        < 0.1
    )
    assert score_samples(known, attach_smc_reference(known, 3000).reference(rng), exact)["worst"] < 0.1
    assert not score_samples(known, 2 * exact - exact.mean(0), exact)["right"]


def test_gibbs_agrees_with_quadrature():
    known = known_problems.make_pointwise_problem(
        np.positive, 3, 2, 0.5, 100, is_rotated=False, bounds=(0, np.inf)
    )
    rng = np.random.default_rng(0)
    samples = sample_by_gibbs(np.diag([5.0, 5, 1]), np.r_[4 * known.data, 0], rng, sweeps=2)
    assert score_samples(known, samples, known.reference(rng))["worst"] < 0.1
