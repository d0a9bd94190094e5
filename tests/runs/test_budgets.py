"""Stopping and continuing a run, with every sampler."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import zoapmc
from tests.problems import make_job
from zoapmc.commands import main
from zoapmc.formats.state import load_state, save_state
from zoapmc.jobs.job import parse_job
from zoapmc.prior.joint import JointPrior
from zoapmc.runs.budget import can_extend
from zoapmc.runs.layout import CHECKPOINT_FILE, PREVIEW_DIRECTORY
from zoapmc.runs.loop import run_job
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.zo_apmc import ZoApmcSpec

SAMPLERS = {
    "default": {"samples": 20},
    "page": {"estimator": "page", "samples": 4, "max_queries": 1500},
    "fors": {"type": "fors", "samples": 16, "max_queries": 400},
    "discrete": {"surrogate": False, "updates": 24, "batch": 8, "chains": 8, "width": 16, "max_queries": 700},
}


class Simulator:
    """The identity. It records its inputs, and raises KeyboardInterrupt once, at call `interrupt_at`."""

    def __init__(self, interrupt_at=None):
        self.inputs, self.interrupt_at = [], interrupt_at

    def __call__(self, x):
        self.inputs.append(x.copy())
        if len(self.inputs) == self.interrupt_at:
            raise KeyboardInterrupt
        return x


class RandomSearch(Sampler):
    """Queries one random point per step, for 10 steps by default. Its state is the step count."""

    def __init__(self, problem):
        self.simulator, self.default_steps = problem.simulator, 10

    def init(self, rng):
        return self.step(0, rng)

    def step(self, state, rng):
        self.simulator(torch.randn(1, 2, generator=rng, dtype=torch.float64, device=rng.device))
        return state + 1

    def get_status(self, state):
        is_done = (
            self.simulator.remaining_queries < 1
            if self.simulator.max_queries
            else state >= self.default_steps
        )
        return Status("searching", float(is_done))

    def get_draws(self, state, rng):
        return Draws(torch.tensor([[0.0, 1.0]]), diagnostics={"steps": state})


def build_job(simulator, name, **sampler):
    size = {"default": 40, "discrete": 10}.get(name, 2)
    keys = make_job(simulator, np.arange(size) % 2, [size], 0.7, **SAMPLERS[name] | sampler)
    return (
        keys | {"unknown": {"shape": [size], "categories": 2}, "prior": None} if name == "discrete" else keys
    )


def run_until_step(keys, directory, step_count):
    def interrupt(status, simulator):
        statuses.append(status)
        if len(statuses) > step_count:
            raise KeyboardInterrupt

    statuses = []
    with pytest.raises(KeyboardInterrupt):
        run_job(parse_job(keys, directory), directory, on_progress=interrupt)


def run_report(directory):
    return CliRunner().invoke(main, ["report", str(directory)], catch_exceptions=False)


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])


@pytest.mark.parametrize(
    ("old", "new", "is_verified", "expected"),
    [
        ((None, None), (500, None), False, True),
        ((None, None), (None, 60), False, True),
        ((None, None), (500, None), True, False),
        ((None, None), (None, None), False, False),
        ((None, None), (100, None), False, False),
        ((None, None), (500, 10), False, False),
        ((200, None), (200, None), False, False),
        ((200, None), (150, None), False, False),
        ((200, None), (500, None), True, True),
        ((200, None), (None, None), False, True),
    ],
)
def test_which_budgets_extend_a_run_of_100_queries_and_10_seconds(old, new, is_verified, expected):
    assert can_extend(old, new, (100, 10.0), is_verified) == expected


@pytest.mark.parametrize("is_state_discarded", [False, True])
def test_an_unverified_default_budget_run_continues(tmp_path, skip_report, monkeypatch, is_state_discarded):
    monkeypatch.setattr(ZoApmcSpec, "build", lambda spec, problem: RandomSearch(problem))
    simulator = Simulator()
    keys = make_job(simulator, [0.0, 1.0], [2], verify=0)
    first = zoapmc.run(keys, tmp_path)
    checkpoint = load_state(tmp_path / CHECKPOINT_FILE, torch.device("cpu"))
    assert first.verdict == "approximate" and checkpoint.state is not None
    if is_state_discarded:  # as format 1 did
        save_state(replace(checkpoint, state=None), tmp_path / CHECKPOINT_FILE)
    keys["sampler"]["max_queries"] = 25
    second = zoapmc.run(keys, tmp_path, resume=True)
    assert (first.queries, second.queries, len(simulator.inputs)) == (10, 26, 26)  # with the recheck
    assert second.diagnostics["steps"] == (15 if is_state_discarded else 25)
    assert not np.array_equal(simulator.inputs[0], simulator.inputs[first.queries + 1])
    assert zoapmc.run(keys, tmp_path, resume=True).queries == second.queries == len(simulator.inputs) - 1


def test_a_verified_default_budget_run_stays_finished(tmp_path, skip_report):
    simulator = Simulator()
    first = zoapmc.run(build_job(simulator, "default"), tmp_path)
    second = zoapmc.run(build_job(simulator, "default", max_queries=5000), tmp_path, resume=True)
    assert first.verdict == "verified" and second.queries == first.queries == len(simulator.inputs) - 1


@pytest.mark.parametrize("limit", [{"max_queries": 3}, {"max_time": 1e-6}], ids=["queries", "time"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_an_exhausted_budget_on_resuming_gives_samples_and_a_verdict(tmp_path, skip_report, name, limit):
    simulator = Simulator()
    run_until_step(build_job(simulator, name, verify=4), tmp_path, 2)
    call_count = len(simulator.inputs)
    result = zoapmc.run(build_job(simulator, name, verify=4, **limit), tmp_path, resume=True)
    assert result.verdict != "verified" and f"sampler.{next(iter(limit))}" in result.reason
    assert len(result.samples) and np.isfinite(result.samples).all()
    assert len(simulator.inputs) <= max(3, call_count + ("max_time" in limit) * 4)


def test_a_budget_too_small_for_an_interrupted_first_step_gives_prior_draws(tmp_path, skip_report):
    simulator = Simulator(interrupt_at=10)
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(build_job(simulator, "fors"), tmp_path)
    outcome = run_report(tmp_path)
    assert outcome.exit_code == 2 and "no samples yet" in outcome.stderr
    result = zoapmc.run(build_job(simulator, "fors", max_queries=5), tmp_path, resume=True)
    assert result.verdict != "verified" and "draws of the prior" in " ".join(result.warnings)
    assert zoapmc.run(build_job(simulator, "fors"), tmp_path, resume=True).queries > 100


def test_max_time_interrupts_a_step_that_only_evaluates_the_prior(tmp_path, monkeypatch):
    def denoise_slowly(prior, x, sigma):
        clock[0] += 1
        return denoise(prior, x, sigma)

    clock, denoise = [0.0], JointPrior.denoise
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(JointPrior, "denoise", denoise_slowly)
    keys = make_job(np.copy, [0.0, 1.0], [2], estimator="page", samples=4, max_time=12)
    assert zoapmc.run(keys).seconds <= 13


@pytest.mark.parametrize("name", SAMPLERS)
def test_previews_change_neither_samples_nor_counts(tmp_path, skip_report, monkeypatch, name):
    def read_preview(status, simulator):
        if (tmp_path / PREVIEW_DIRECTORY).exists():
            verdicts.add(zoapmc.read_result(tmp_path / PREVIEW_DIRECTORY).verdict)

    verdicts, expected = set(), zoapmc.run(build_job(Simulator(), name))
    monkeypatch.setattr("zoapmc.runs.loop.CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr("zoapmc.runs.loop.MAX_SAVING_FRACTION", np.inf)
    result = run_job(parse_job(build_job(Simulator(), name), tmp_path), tmp_path, on_progress=read_preview)
    np.testing.assert_array_equal(result.samples, expected.samples)
    assert (result.queries, result.prior_evaluations) == (expected.queries, expected.prior_evaluations)
    assert verdicts == {"approximate"} and not (tmp_path / PREVIEW_DIRECTORY).exists()


def test_report_draws_an_interrupted_and_a_running_job(tmp_path):
    def report_once(status, simulator):
        if not outcomes:
            outcomes.append(run_report(tmp_path))

    keys, outcomes = build_job(Simulator(), "fors"), []
    run_until_step(keys, tmp_path, 2)
    outcome = run_report(tmp_path)
    assert outcome.exit_code == 0 and "Verdict: approximate" in outcome.stdout
    assert "run is unfinished" in (tmp_path / "report.html").read_text()
    with pytest.raises(zoapmc.JobError, match="unfinished run"):
        zoapmc.run(keys, tmp_path)
    result = run_job(parse_job(keys, tmp_path), tmp_path, resume=True, on_progress=report_once)
    assert outcomes[0].exit_code == 0 and "unfinished" in outcomes[0].stdout
    assert "run is unfinished" not in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["reason"] == result.reason
