"""Monte Carlo sampling and its SMC step, against closed forms and quadrature."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.problems import assert_gaussian, make_job, make_linear_problem
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.inference.methods import monte_carlo
from zoapmc.inference.methods.monte_carlo import MONTE_CARLO, QUERY_EVENNESS
from zoapmc.inference.populations import (
    LaplaceApproximation,
    ModePopulation,
    compute_log_weights,
    draw_from_populations,
    reweight_populations,
)
from zoapmc.jobs.job import parse_job
from zoapmc.models.model import Model
from zoapmc.models.stage import Stage
from zoapmc.models.stages.affine import AffineStage
from zoapmc.numerics.smc import SmcState, TemperingSchedule, run_smc_step
from zoapmc.operators.matrix import DenseOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.runs.assembly import open_problem


class QuadraticStage(Stage):
    """The first output equals 2 at both x₀ = 1 and x₀ = −2."""

    name = "quadratic"

    def apply(self, inputs):
        return torch.stack([inputs[:, 0].square() + inputs[:, 0], inputs[:, 1]], 1)


def build_request(model, data, size, count):
    with open_problem(parse_job(make_job(lambda x: x, data, [size]), Path()), torch.device("cpu")) as opened:
        problem = InverseProblem(opened.unknown, opened.prior, opened.simulator.measurement, opened.device)
    return SamplingRequest(SurrogateLikelihood(problem, model), count, torch.Generator().manual_seed(0))


def build_affine_request(matrix, data, count):
    point = torch.ones(matrix.shape[1], dtype=torch.float64)
    stage = AffineStage(DenseOperator(torch.tensor(matrix.T)), point, torch.tensor(matrix) @ point)
    return build_request(Model((stage,)), data, len(point), count)


@pytest.mark.parametrize("has_modes", [False, True])
def test_two_modes_get_their_posterior_weights(has_modes):
    request = build_request(Model((QuadraticStage(),)), [2.0, 0.5], 2, count=1000)
    if has_modes:
        means, factor = (
            torch.tensor([[1, 0.5], [-2, 0.5]]).double(),
            torch.tensor([0.03, 0.1]).diag().double(),
        )
        request = replace(request, modes=tuple(LaplaceApproximation(mean, factor) for mean in means))
    grid = torch.linspace(-4, 4, 8001).double()
    masses = (-grid.square() / 2 - ((grid.square() + grid - 2) / 0.1).square() / 2).softmax(0)

    assert MONTE_CARLO.supports(request)
    posterior = MONTE_CARLO.sample(request)

    is_positive = posterior.samples[:, 0] > 0
    assert float(is_positive.double().mean()) == pytest.approx(float(masses[grid > 0].sum()), abs=0.03)
    assert float(posterior.samples[is_positive, 0].std()) == pytest.approx(0.1 / 3, rel=0.15)
    assert_gaussian(posterior.samples[:, 1:].numpy(), 0.5 / 1.01, 101**-0.5)
    assert len(posterior.populations) == 2 and all(check.passed for check in posterior.checks)
    queries = draw_from_populations(posterior.populations, request.count, request.rng, QUERY_EVENNESS)
    assert len(posterior.samples) == request.count
    # A chain is duplicated only if it rejects every move of a block.
    assert min(len(rows.unique(dim=0)) for rows in (posterior.samples, queries)) > 0.97 * request.count


def test_an_affine_model_gives_the_gaussian_posterior():
    matrix, data, mean, std = make_linear_problem(6, 4)
    assert_gaussian(MONTE_CARLO.sample(build_affine_request(matrix, data, 500)).samples.numpy(), mean, std)


def test_a_penalty_is_added_to_the_misfit():
    request = build_affine_request(torch.eye(2).double().numpy(), [1.0, 1.0], 500)
    posterior = MONTE_CARLO.sample(replace(request, penalty=lambda x: 99 * x.square().sum(1) / 2))
    assert_gaussian(posterior.samples.numpy(), 0.5, 200**-0.5)


@pytest.mark.parametrize(("max_work", "expected"), [(60, True), (59, False)])
def test_dense_work_is_limited(max_work, expected, monkeypatch):
    monkeypatch.setattr(monte_carlo, "MAX_DENSE_WORK", max_work)
    matrix, data, _, _ = make_linear_problem(6, 4)
    assert MONTE_CARLO.supports(build_affine_request(matrix, data, 1)) == expected


def test_reweighting_scales_each_mode_by_its_own_chains():
    x = torch.arange(16.0).double()[:, None]
    populations = tuple(ModePopulation(rows, torch.eye(1), 0.4) for rows in x.chunk(2))
    log_weights = (x[:, 0] >= 8) * x.new_tensor(math.log(3))
    log_weights[0] = math.nan
    weights = compute_log_weights(reweight_populations(populations, x, log_weights)).exp()
    assert weights.tolist() == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize(("step_budget", "is_truncated"), [(math.inf, False), (1, True)])
def test_smc_estimates_the_evidence_and_reports_a_forced_step(step_budget, is_truncated):
    rng, precision = torch.Generator().manual_seed(0), 1e4

    def draw_exactly(state):
        x = torch.randn(20_000, generator=rng).double() / math.sqrt(1 + state.beta * precision)
        return replace(state, x=x, misfit=3 + precision * x.square() / 2)

    state = draw_exactly(SmcState(torch.empty(0), torch.empty(0)))
    while state.beta < 1:
        state = run_smc_step(state, TemperingSchedule(0.5, step_budget), draw_exactly, rng)
    assert state.is_tempering_truncated == is_truncated
    assert state.log_evidence == pytest.approx(-3 - math.log1p(precision) / 2, abs=0.15)
