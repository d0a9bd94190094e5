"""Stored outputs are rechecked by a query before a run is resumed or its samples are used for forecasts."""

import itertools

import numpy as np
import pytest
import torch

import zoapmc
from tests.blackbox.programs import build_simulator, make_shell_section
from tests.problems import make_job
from zoapmc.blackbox.reproducibility import reproduces_output
from zoapmc.blackbox.simulator import Batch
from zoapmc.jobs.job import parse_job
from zoapmc.runs.prediction import predict

DATA = [1.0, 0.5, np.nan]


class Model:
    """A simulator whose state can change without any change to the job."""

    def __init__(self, interrupt_at=None):
        self.gains, self.call_count, self.interrupt_at = np.ones(3), 0, interrupt_at

    def __call__(self, x):
        self.call_count += 1
        if self.call_count == self.interrupt_at:
            raise KeyboardInterrupt
        return self.gains * np.append(x, x.sum())


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])


def test_a_finished_run_of_a_program_is_rechecked(tmp_path):
    script = tmp_path / "helper.sh"
    script.write_text("cp x.txt y.txt")
    job = make_job(None, [1.0], [1], samples=8) | {"simulator": make_shell_section(f"sh {script}")}
    result = zoapmc.run(job, tmp_path / "out")
    assert zoapmc.run(job, tmp_path / "out", resume=True).queries == result.queries
    script.write_text("awk '{print 2 * $1}' x.txt > y.txt")
    with pytest.raises(zoapmc.JobError, match="another output"):
        zoapmc.run(job, tmp_path / "out", resume=True)


@pytest.mark.parametrize("interrupt_at", [2, 9])
def test_an_interrupted_run_is_rechecked(tmp_path, interrupt_at):
    job = make_job(model := Model(interrupt_at), DATA, [2], prior={"type": "normal", "mean": 1}, samples=8)
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(job, tmp_path / "out")
    model.gains[0] = 1.01
    with pytest.raises(zoapmc.JobError, match="another output"):
        zoapmc.run(job, tmp_path / "out", resume=True)


def test_predict_accepts_changed_forecasts_but_not_a_changed_fit(tmp_path):
    job = make_job(model := Model(), DATA, [2], samples=20)
    arguments = (result := zoapmc.run(job), parse_job(job, tmp_path), tmp_path / "ahead")
    model.gains[2] = 3
    np.testing.assert_allclose(predict(*arguments).outputs.values[:, 2], 3 * result.samples.sum(1))
    model.gains[2] = 4
    with pytest.raises(zoapmc.JobError, match="changed since this prediction"):
        predict(*arguments, resume=True)
    model.interrupt_at = model.call_count + 12
    with pytest.raises(KeyboardInterrupt):
        predict(*arguments, overwrite=True)
    model.gains[2] = 5
    with pytest.raises(zoapmc.JobError, match="changed since the interruption"):
        predict(*arguments)
    model.gains[0] = 10
    with pytest.raises(zoapmc.JobError, match="changed since the result was solved"):
        predict(*arguments, overwrite=True)


def test_too_many_prior_draws_are_refused_before_any_work(tmp_path):
    job = make_job(Model(), DATA, [2], samples=8)
    with pytest.raises(zoapmc.JobError, match="--prior is 1,000,000,000, but at most"):
        predict(zoapmc.run(job), parse_job(job, tmp_path), tmp_path / "ahead", prior=10**9)
    assert not (tmp_path / "ahead").exists()


def repeat_query(directory, function):
    with build_simulator(directory, {"type": "python", "function": function}) as simulator:
        query = Batch({"x": torch.tensor([[0.1, 0.7]], dtype=torch.float64)})
        return reproduces_output(simulator, query, query.inputs["x"][0])


@pytest.mark.parametrize(
    ("shift", "noise_std", "expected"), [(1e-7, 0, True), (0, 0.1, True), (5, 0.1, False)]
)
def test_rounding_and_unseeded_noise_are_not_changes(tmp_path, shift, noise_std, expected):
    rng = np.random.default_rng(0)
    assert repeat_query(tmp_path, lambda x: rng.normal(x + shift, noise_std)) == expected


def test_a_failed_query_is_retried_and_an_outage_is_reported(tmp_path):
    calls = itertools.count()
    assert repeat_query(tmp_path, lambda x: x if next(calls) > 1 else None)
    with pytest.raises(zoapmc.RunError, match=r"was repeated.*ZeroDivisionError"):
        repeat_query(tmp_path, lambda x: 1 / 0)
