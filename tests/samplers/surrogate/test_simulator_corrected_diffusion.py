"""Diffusion chains corrected by simulator queries, where one Jacobian is insufficient."""

import numpy as np

import zoapmc
from tests.designs import run_design
from tests.problems import make_job
from tests.samplers.surrogate.requests import build_correction_request, open_inverse_problem
from zoapmc.designs.optimization import multi_start, reduced_rank_search
from zoapmc.inference.corrections import table
from zoapmc.inference.corrections.simulator_corrected_diffusion import SIMULATOR_CORRECTED_DIFFUSION
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.operators.matrix import IdentityOperator
from zoapmc.samplers.surrogate.strategies import chain, global_regression


def test_a_model_with_a_wrong_offset_and_jacobian_is_corrected(device):
    gains, noise = np.linspace(0.7, 1.3, 48), 0.5
    data = np.random.default_rng(0).normal(0, np.hypot(gains, noise))
    with open_inverse_problem(make_job(lambda x: gains * x, data, [48], noise), device) as (
        problem,
        simulator,
    ):
        zeros = 0 * problem.data
        model = Model((AffineStage(IdentityOperator(), zeros, zeros + 2),), error_variance=zeros)
        request = build_correction_request(problem, model, sample_count=200, query_count=200 * 40)
        x = (
            run_design(SIMULATOR_CORRECTED_DIFFUSION.apply(request), simulator)
            .posterior.samples.cpu()
            .numpy()
        )
    std = (1 + (gains / noise) ** 2) ** -0.5
    errors = (x - std**2 * gains * data / noise**2) / std
    assert np.sqrt(np.mean(errors.mean(0) ** 2)) < 0.25
    assert 0.8 < errors.std(0).mean() < 1.1


def test_samples_that_do_not_fit_are_corrected_within_the_training_range(monkeypatch):
    monkeypatch.setattr(chain, "DETECTORS", ())
    monkeypatch.setattr(global_regression, "MAX_OUTPUT_SIZE", 0)
    monkeypatch.setattr(table, "CORRECTIONS", (SIMULATOR_CORRECTED_DIFFUSION,))
    monkeypatch.setattr(reduced_rank_search, "MAX_ITERATION_COUNT", 3)
    monkeypatch.setattr(multi_start, "MAX_CANDIDATE_COUNT", 2)
    monkeypatch.setattr(multi_start, "MAX_POOR_VISIT_COUNT", 1)
    truth = 0.5 * (np.hypot(*np.mgrid[-8:8, -8:8]) < 5)

    def forward(x):
        return np.exp(2 * x).reshape(4, 4, 4, 4).mean((1, 3))

    prior = {"type": "diffusers", "model": "brain"}
    result = zoapmc.run(
        make_job(forward, forward(truth), [16, 16], 0.015, prior, samples=3, steps=10, max_queries=1000)
    )
    assert result.diagnostics["route"] == "tracked diffusion" and result.queries <= 1000
    assert result.chi2 < 1.5 and result.verdict != "verified"
    assert result.samples.min() >= 0 and result.samples.max() <= 1
