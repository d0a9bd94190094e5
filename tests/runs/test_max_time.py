"""`max_time`, measured by a mock clock that only queries advance."""

import time

import numpy as np
import pytest

import zoapmc
from tests.problems import make_job

SAMPLERS = {
    "secant": {},
    "page": {"estimator": "page"},
    "fors": {"type": "fors"},
    "discrete": {"type": "discrete-diffusion", "surrogate": False, "width": 48, "updates": 64},
}


class ClockedSimulator:
    def __init__(self, seconds, monkeypatch):
        self.seconds, self.now, self.calls = seconds, 0.0, 0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def __call__(self, x):
        self.now += self.seconds(self.calls)
        self.calls += 1
        return np.tanh(x)


def build_job(function, sampler, size):
    baseline = make_job(function, np.linspace(0, 0.7, size), [size], max_time=3600, **SAMPLERS[sampler])
    discrete = {"unknown": {"shape": [size], "categories": 2}, "prior": None}
    return baseline | discrete if sampler == "discrete" else baseline


@pytest.mark.parametrize("seconds", [1, 20])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_run_ends_within_max_time(sampler, seconds, monkeypatch):
    function = ClockedSimulator(lambda calls: seconds, monkeypatch)
    result = zoapmc.run(build_job(function, sampler, 40))
    assert function.now <= 1.1 * 3600 and result.queries == function.calls
    assert np.isfinite(result.samples).all()


@pytest.mark.parametrize("sampler", ["page", "fors"])
def test_a_simulator_that_slows_down_does_not_overrun(sampler, monkeypatch):
    function = ClockedSimulator(lambda calls: 0.1 if calls < 8000 else 2, monkeypatch)
    zoapmc.run(build_job(function, sampler, 4))
    assert function.now <= 1.1 * 3600


def test_a_resumed_run_keeps_its_plan_and_query_timing(tmp_path, monkeypatch):
    def get_query_seconds(calls):
        if calls == 1500:
            function.calls += 1
            raise KeyboardInterrupt
        return 1

    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    baseline = zoapmc.run(build_job(ClockedSimulator(lambda calls: 1, monkeypatch), "fors", 4))
    function = ClockedSimulator(get_query_seconds, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(build_job(function, "fors", 4), tmp_path)
    resumed = zoapmc.run(build_job(function, "fors", 4), tmp_path, resume=True)
    assert function.now <= 1.1 * 3600 and resumed.samples.shape == baseline.samples.shape
