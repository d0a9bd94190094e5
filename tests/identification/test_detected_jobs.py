"""Whole jobs whose simulators the detectors identify."""

import numpy as np
import pytest
from scipy import stats

import zoapmc
from tests.identification.harness import BRAIN, blur, jpeg
from tests.problems import FIELD_PRIOR, make_job, make_linear_problem, make_smooth_field
from zoapmc.identification import local_network
from zoapmc.inference.methods import guided_diffusion
from zoapmc.models.residuals import conv_net
from zoapmc.prior.joint import JointPrior
from zoapmc.problem.simulator_properties import SimulatorProperties

THRESHOLDS = np.random.default_rng(0).normal(size=(3, 24, 24))


@pytest.mark.parametrize("noise", [{"noise_std": 0.1}, {"likelihood": "bernoulli"}])
def test_one_bit_data_give_truncated_normals(noise, monkeypatch):
    monkeypatch.setattr(JointPrior, "has_density", False)
    monkeypatch.setattr(guided_diffusion, "WEIGHTING_CHAIN_COUNT", 400)
    thresholds, truth = THRESHOLDS[:, 0, :12], THRESHOLDS[0, 1, :12]
    problem = make_job(lambda x: 1.0 * (x > thresholds), [], [12], samples=400)
    result = zoapmc.run(problem | {"measurement": {"file": 1.0 * (truth > thresholds), **noise}})
    exact = stats.truncnorm(
        np.where(thresholds < truth, thresholds, -np.inf).max(0),
        np.where(thresholds > truth, thresholds, np.inf).min(0),
    )
    assert (result.diagnostics["surrogate"], result.verdict) == ("selection → spline", "verified"), (
        result.reason
    )
    assert np.sqrt(np.mean(((result.mean - exact.mean()) / exact.std()) ** 2)) < 0.15
    assert np.mean(result.std / exact.std()) == pytest.approx(1, abs=0.1)


def test_a_rough_simulator_that_no_model_predicts_is_not_verified(monkeypatch):
    monkeypatch.setattr(JointPrior, "has_density", False)
    monkeypatch.setattr(local_network, "INITIAL_STEP_COUNT", 150)
    monkeypatch.setattr(conv_net, "REFIT_STEP_COUNT", 10)

    def simulate(x):
        return np.round(10 * np.tanh(blur(3 * x))) / 10

    problem = make_job(
        simulate,
        simulate(make_smooth_field(16)),
        [16, 16],
        0.02,
        FIELD_PRIOR,
        samples=4,
        steps=4,
        max_queries=200,
    )
    result = zoapmc.run(problem)
    assert result.diagnostics["surrogate"] == "local network"
    assert result.verdict != "verified"


def test_a_codec_that_appears_linear_with_rounding_is_detected(monkeypatch):
    initialize = SimulatorProperties.__init__

    def initialize_as_linear(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        self.__dict__.update(is_linear=True, relative_noise_std=1.7)

    monkeypatch.setattr(SimulatorProperties, "__init__", initialize_as_linear)
    data = jpeg((0.3 + 0.3 * make_smooth_field(32)).clip(0, 1), 15)
    result = zoapmc.run(make_job(lambda x: jpeg(x, 15), data, [32, 32], 0.01, BRAIN, samples=2, steps=16))
    assert "quantiser" in result.diagnostics["surrogate"]


@pytest.mark.parametrize(("step", "is_passed"), [(0.1, True), (1.0, False)])
def test_rounding_far_above_the_noise_is_not_verified(step, is_passed):
    matrix, data, _, _ = make_linear_problem(40, 60)
    result = zoapmc.run(make_job(lambda x: step * np.round(30 * matrix @ x / step), 30 * data, [40], 0.1))
    assert [check.passed for check in result.checks if check.name == "rounding"] == [is_passed]
