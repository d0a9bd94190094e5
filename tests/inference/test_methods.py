"""Every sampling method against a posterior that is known by quadrature, and the table's dispatch."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from scipy import stats

from tests.inference.exact_models import (
    GAIN_SENSITIVITY,
    FunctionStage,
    build_affine_stage,
    build_gain_request,
    build_problem,
    build_request,
    build_separable_request,
    to_physical,
)
from tests.problems import FIELD_PRIOR, assert_gaussian, make_job
from tests.samplers.separable import NOISE_STD, SeparableProblem
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.inference import table
from zoapmc.inference.guided_chains import GuidedChains
from zoapmc.inference.methods import guided_diffusion, parametric_bootstrap, randomized_maximum_likelihood
from zoapmc.models.stages.ensemble import EnsembleStage
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.linear_spline import PerOutputSplineStage
from zoapmc.operators.gather import GatherOperator

METHODS = {method.name: method for method in table.SAMPLING_METHODS}
INEXACT_METHODS = {"parametric bootstrap", "ensemble smoother"}


@dataclass
class Case:
    method: str
    problem: dict = field(default_factory=dict)
    """Keyword arguments of `SeparableProblem`."""
    as_network: bool = False

    def __str__(self):
        return "-".join(map(str, [self.method, *self.problem.values(), *["network"] * self.as_network]))


CASES = [
    Case("closed form"),
    Case("closed form", {"is_bounded": True}),
    Case("ensemble smoother"),
    Case("monte carlo", {"likelihood": "student-t", "response": "nonlinear"}),
    Case("randomised fit", {"likelihood": "poisson"}),
    Case("randomised fit", {"response": "nonlinear"}),
    Case("soft walls", {"is_bounded": True}),
    Case("linear diffusion", {"prior": "mixture"}),
    Case("linear diffusion", {"prior": "mixture"}, as_network=True),
    Case("parametric bootstrap", as_network=True),
    Case("guided diffusion", {"likelihood": "poisson", "is_bounded": True}),
    Case("guided diffusion", {"prior": "mixture", "response": "nonlinear"}),
    Case("guided diffusion", {"prior": "mixture"}, as_network=True),
    Case("guided diffusion", {"prior": "mixture", "response": "nonlinear"}, as_network=True),
]


@pytest.fixture
def sample_by(monkeypatch):
    def sample(method_name, request):
        monkeypatch.setattr(table, "SAMPLING_METHODS", (METHODS[method_name],))
        return table.sample_posterior(request)

    return sample


def get_failed_checks(posterior):
    return {check.name for check in posterior.checks if not check.passed}


def test_every_method_has_a_case():
    assert {case.method for case in CASES} == set(METHODS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_method_matches_quadrature(case, sample_by, tmp_path, device):
    if case.method == "parametric bootstrap":
        request, reference = build_gain_request(tmp_path, device)
    else:
        reference = SeparableProblem(8, **case.problem)
        request = build_separable_request(reference, tmp_path, device, case.as_network)
    if case.method == "ensemble smoother":
        members = draw_prior_points(request.problem, 2000, request.rng)
        request = build_request(
            request.problem, [EnsembleStage(members, request.surrogate.model.predict(members))]
        )
    assert request.problem.sampling_settings.is_expensive == case.as_network
    posterior = sample_by(case.method, request)
    assert posterior.method == case.method
    assert posterior.samples.shape[0] == 500 and posterior.samples.dtype == torch.float64
    reference.assert_matches_marginals(to_physical(request, posterior))
    # Guided diffusion reports that it weights a mixture's modes only approximately.
    has_rough_weights = case.method == "guided diffusion" and reference.prior == "mixture"
    failed_checks = get_failed_checks(posterior) - ({"mode_shares"} if has_rough_weights else set())
    assert failed_checks == ({"inexact_route"} if case.method in INEXACT_METHODS else set())


@pytest.mark.parametrize(
    ("size", "problem", "expected"),
    [
        (8, {}, "closed form"),
        (8, {"prior": "mixture"}, "monte carlo"),
        (800, {"response": "nonlinear"}, "randomised fit"),
        (800, {"prior": "mixture", "response": "nonlinear"}, "guided diffusion"),
    ],
)
def test_the_first_supporting_method_is_selected(size, problem, expected, tmp_path):
    assert (
        next(
            table.find_supporting_methods(
                build_separable_request(SeparableProblem(size, **problem), tmp_path)
            )
        ).name
        == expected
    )


def test_a_method_that_returns_none_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "SAMPLING_METHODS", (METHODS["closed form"], METHODS["soft walls"]))
    request = build_separable_request(SeparableProblem(60, is_bounded=True), tmp_path, count=20)
    assert next(table.find_supporting_methods(request)).name == "closed form"
    assert table.sample_posterior(request).method == "soft walls"


def test_a_draft_runs_a_third_of_the_levels_once_and_no_bootstrap(tmp_path, monkeypatch):
    monkeypatch.setattr(
        table, "SAMPLING_METHODS", (METHODS["parametric bootstrap"], METHODS["guided diffusion"])
    )
    request, _ = build_gain_request(tmp_path, count=70, level_count=30, is_draft=True)
    posterior = table.sample_posterior(request)
    assert posterior.method == "guided diffusion" and get_failed_checks(posterior) == {"inexact_route"}
    assert request.problem.prior.evaluations == 70 * (10 + 1)


def test_a_step_function_is_sampled_by_guided_diffusion_under_a_gaussian_prior(tmp_path, device):
    signs = np.array([1.0, -1, 1])
    problem = build_problem(make_job(np.sign, signs, [3], 0.1), tmp_path, device)
    knots = problem.data.new_tensor([[-6, -1e-6, 1e-6, 6]] * 3)
    selection = LinearStage(GatherOperator(torch.arange(3, device=device), 3))
    request = build_request(problem, [selection, PerOutputSplineStage(knots, knots.sign(), has_steps=True)])
    posterior = table.sample_posterior(request)
    assert posterior.method == "guided diffusion"
    magnitudes = to_physical(request, posterior) * signs
    assert magnitudes.min() > 0
    assert stats.kstest(magnitudes.ravel(), stats.halfnorm.cdf).statistic < 0.06


def test_the_preconditioned_fit_matches_the_closed_form_for_a_correlated_field(
    sample_by, tmp_path, monkeypatch
):
    monkeypatch.setattr(randomized_maximum_likelihood, "MAX_PRECONDITIONER_RANK", 40)
    data = np.sin(np.arange(144) / 20)[::2]
    problem = build_problem(make_job(np.ravel, data, [12, 12], 0.02, FIELD_PRIOR), tmp_path)
    stage = build_affine_stage(problem, lambda x: x.flatten(1)[:, ::2])
    exact = sample_by("closed form", build_request(problem, [stage], 4000)).samples.numpy()
    fitted = sample_by("randomised fit", build_request(problem, [stage, FunctionStage(torch.clone)]))
    assert_gaussian(fitted.samples.numpy(), exact.mean(0), exact.std(0), tolerance=0.08)


def test_fits_that_end_in_local_minima_fall_back_to_the_next_method(tmp_path):
    problem = build_problem(make_job(np.ravel, np.ones(64), [8, 8], 0.02, FIELD_PRIOR), tmp_path)
    # The square of a local mean: each pattern of signs is a local minimum, and most are improbable.
    local_mean = build_affine_stage(problem, lambda x: ((x + x.roll(1, 1) + x.roll(1, 2)) / 3).flatten(1))
    request = build_request(problem, [local_mean, FunctionStage(torch.square)], count=40)
    assert METHODS["randomised fit"].supports(request)
    assert METHODS["randomised fit"].sample(request) is None


@pytest.mark.parametrize(("function", "is_exact"), [(torch.square, False), (torch.sinh, True)])
def test_a_fit_is_exact_unless_an_independent_start_finds_another_mode(
    function, is_exact, sample_by, tmp_path
):
    prior = {"type": "normal", "mean": 0.3, "std": 1}
    problem = build_problem(make_job(np.ravel, np.ones(1), [4], 0.02, prior), tmp_path)
    stages = [build_affine_stage(problem, lambda x: x[:, :1]), FunctionStage(function)]
    posterior = sample_by("randomised fit", build_request(problem, stages, count=100))
    assert get_failed_checks(posterior) == (set() if is_exact else {"inexact_route"})


def test_a_best_mode_that_one_chain_reached_fails_a_check(sample_by, tmp_path, monkeypatch):
    def run_chains(anneal, surrogate, parents=None, is_informed=False):
        x, costs = torch.zeros(anneal.count, 8).double(), 1000 * torch.ones(anneal.count).double()
        if parents:
            return parents._replace(x=x + 0.25)
        costs[0] = next(lowest_costs)
        return GuidedChains(x, costs, torch.arange(anneal.count), x, x, costs)

    lowest_costs = iter([10, 1000, 1000, 1000])
    monkeypatch.setattr(guided_diffusion, "run_guided_chains", run_chains)
    posterior = sample_by("guided diffusion", build_separable_request(SeparableProblem(8), tmp_path, count=4))
    assert [check.name for check in posterior.checks if check.value == 3] == ["unconfirmed_modes"]
    assert "unconfirmed_modes" in get_failed_checks(posterior)
    assert int((posterior.samples[:, 0] == 0.25).sum()) == 3


def test_the_bootstrap_covers_the_posterior_of_a_measured_gain(sample_by, tmp_path):
    request, _ = build_gain_request(tmp_path, count=40, level_count=30)
    gains, std = (
        to_physical(request, sample_by("parametric bootstrap", request), 1),
        NOISE_STD / GAIN_SENSITIVITY,
    )
    assert gains.mean() == pytest.approx(1, abs=2 * std)
    # A chain's error has twice the posterior's variance, and the estimate's own variance is added to it.
    assert std < gains.std() < 3 * std


def test_the_bootstraps_draws_are_truncated_at_a_parameters_bound(sample_by, tmp_path, monkeypatch):
    request, _ = build_gain_request(tmp_path, count=40, level_count=4)
    lower, upper = request.surrogate.model.stages[0].nodes
    half_normal = upper, (upper - lower)[None] / 10
    monkeypatch.setattr(parametric_bootstrap, "_estimate_distribution", lambda *_: half_normal)
    gaps = 1.5 - to_physical(request, sample_by("parametric bootstrap", request), 1)
    np.testing.assert_allclose(np.quantile(gaps, [0.25, 0.5, 0.75]), [0.032, 0.067, 0.115], atol=0.008)
