import numpy as np
import pytest
import torch

import zoapmc
from tests.problems import FIELD_PRIOR, RecordingFunction, make_job, make_linear_problem, make_smooth_field
from zoapmc.formats import state

MATRIX, DATA, _, _ = make_linear_problem(80)
JOBS = {
    "linear": lambda wrap: make_job(wrap(lambda x: MATRIX @ x), DATA, [80]),
    "nonlinear": lambda wrap: make_job(wrap(lambda x: np.tanh(MATRIX @ x)), np.tanh(DATA), [80], samples=16),
    "capped": lambda wrap: make_job(
        wrap(lambda x: MATRIX @ x), DATA, [80], samples=8, max_memory_gb=4000 / 2**30
    ),
    "emulated": lambda wrap: make_job(wrap(lambda x: x**2), [1.0, 2.0], [2]),
    "searched": lambda wrap: make_job(
        wrap(lambda x: MATRIX[:, :20] @ np.exp(0.4 * x)), MATRIX[:, :20].sum(1), [20], max_queries=400
    ),
    "misfit": lambda wrap: (
        make_job(wrap(lambda x: np.sum(np.cosh(3 * x - 1))), [0], [2])
        | {"measurement": {"likelihood": "misfit"}}
    ),
    "page": lambda wrap: make_job(
        wrap(lambda x: MATRIX @ x), DATA, [80], estimator="page", max_queries=900, samples=2
    ),
}


class Interrupting(RecordingFunction):
    interrupt_at = None

    def __call__(self, x):
        if len(self.inputs) == self.interrupt_at:
            raise KeyboardInterrupt
        return super().__call__(x)


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])


@pytest.mark.parametrize("name", JOBS)
def test_an_interrupted_run_resumes_to_the_same_samples(name, tmp_path):
    uninterrupted, problem = zoapmc.run(JOBS[name](RecordingFunction)), JOBS[name](Interrupting)
    simulator = problem["simulator"]["function"]
    simulator.interrupt_at = uninterrupted.queries - 12
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(problem, tmp_path)
    with pytest.raises(zoapmc.JobError, match="--resume"):
        zoapmc.run(problem, tmp_path)
    simulator.interrupt_at, simulator.inputs = None, []
    resumed = zoapmc.run(problem, tmp_path, resume=True)
    np.testing.assert_array_equal(resumed.samples, uninterrupted.samples)
    max_queries = problem["sampler"].get("max_queries", np.inf)
    assert (
        len(simulator.inputs) < resumed.queries == min(uninterrupted.queries + 2, max_queries)
    )  # the interrupted query and the recheck count


def test_a_result_is_replaced_only_with_overwrite(tmp_path):
    problem = JOBS["linear"](RecordingFunction)
    first = zoapmc.run(problem, tmp_path)
    with pytest.raises(zoapmc.JobError, match="already holds a result"):
        zoapmc.run(problem, tmp_path)
    with pytest.raises(zoapmc.JobError, match="different job: seed"):
        zoapmc.run(problem | {"seed": 1}, tmp_path, resume=True)
    np.testing.assert_array_equal(zoapmc.run(problem, tmp_path, resume=True).samples, first.samples)
    assert len(problem["simulator"]["function"].inputs) == first.queries + 1  # the recheck
    assert (
        zoapmc.run(problem | {"seed": 1}, tmp_path, overwrite=True).seed
        == zoapmc.read_result(tmp_path).seed
        == 1
    )


def test_a_finished_run_continues_with_a_larger_budget(tmp_path):
    problem = JOBS["linear"](RecordingFunction)
    short = zoapmc.run(problem | {"sampler": {"max_queries": 60}}, tmp_path)
    longer = zoapmc.run(problem | {"sampler": {"max_queries": 300}}, tmp_path, resume=True)
    assert short.diagnostics["modes"] < longer.diagnostics["modes"] == 80
    assert longer.queries == len(problem["simulator"]["function"].inputs)


def test_an_outage_costs_no_budget(tmp_path):
    calls, is_fixed = [], False

    def licensed(x):
        calls.append(x)
        if len(calls) > 45 and not is_fixed:
            raise ConnectionError("no licence")
        return MATRIX @ x

    problem = make_job(licensed, DATA, [80], max_queries=150)
    with pytest.raises(zoapmc.RunError, match="no licence"):
        zoapmc.run(problem, tmp_path)
    is_fixed = True
    np.testing.assert_array_equal(
        zoapmc.run(problem, tmp_path, resume=True).samples, zoapmc.run(problem).samples
    )


def test_a_full_disk_corrupts_no_earlier_result(tmp_path, monkeypatch):
    problem = JOBS["linear"](RecordingFunction)
    first = zoapmc.run(problem, tmp_path)

    def fail_with_full_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(state, "save_file", fail_with_full_disk)
    with pytest.raises((OSError, zoapmc.RunError), match="No space"):
        zoapmc.run(problem | {"seed": 1}, tmp_path, overwrite=True)
    np.testing.assert_array_equal(zoapmc.read_result(tmp_path).samples, first.samples)


def test_max_time_still_returns_samples():
    result = zoapmc.run(make_job(lambda x: MATRIX @ x, DATA, [80], max_time=1e-9))
    assert np.isfinite(result.samples).all() and "max_time" in result.warnings[-1]


def test_a_batch_that_raises_is_retried_row_by_row():
    def raise_on_isolated_inputs(x):
        if (np.sin(1e6 * x.sum(1)) > 0.9).any():
            raise ValueError("no convergence")
        return x @ MATRIX.T

    problem = make_job(raise_on_isolated_inputs, DATA, [80])
    problem["simulator"]["batched"] = True
    result = zoapmc.run(problem)
    assert result.failed_queries > 0 and result.diagnostics["modes"] == 80


FIELDS = make_smooth_field(20)
ON_DEVICE = {
    "sparse": make_job(lambda x: x[::2], FIELDS[::2], [20, 20], prior=FIELD_PRIOR),
    "nonlinear": make_job(
        lambda x: x.cumsum(0)[::5, ::5].tanh(), np.zeros((4, 4)), [20, 20], prior=FIELD_PRIOR, max_queries=300
    ),
    "exact": make_job(lambda x: x[::2], FIELDS[::2], [20, 20], prior=FIELD_PRIOR, estimator="exact"),
    "capped": make_job(
        lambda x: x.cumsum(0)[::2, ::2], FIELDS[::2, ::2], [20, 20], prior=FIELD_PRIOR, max_memory_gb=1e-4
    ),
    "windowed": make_job(
        lambda x: torch.fft.fft2(x * torch.as_tensor(FIELDS, device=x.device).exp())[::2],
        FIELDS[::2] + 0j,
        [20, 20],
        prior=FIELD_PRIOR,
        samples=8,
    ),
    "emphasised": make_job(
        lambda x: x.cumsum(0).tanh(), FIELDS / 4, [20, 20], prior=FIELD_PRIOR, max_queries=300
    ),
    "emulated": make_job(lambda x: x**2, [1.0, 2.0], [2], "estimate"),
    "searched": make_job(lambda x: x.exp().cumsum(0), np.arange(1.0, 21), [20], max_queries=300),
    "misfit": make_job(lambda x: x.cosh().sum(), [0], [2]) | {"measurement": {"likelihood": "misfit"}},
    "bounded": make_job(lambda x: x[:4], np.zeros(4), [20]) | {"unknown": {"shape": [20], "bounds": [0, 9]}},
    "page": make_job(lambda x: x, [1.0, 2.0], [2], estimator="page", steps=30, p=0.5, samples=8),
    "network": make_job(
        lambda x: x[::2], FIELDS[:8, :16], [16, 16], prior={"type": "diffusers", "model": "brain"}, steps=8
    ),
    "guided": make_job(
        lambda x: x[::2],
        FIELDS[:8, :16],
        [16, 16],
        "estimate",
        {"type": "diffusers", "model": "brain"},
        steps=8,
    ),
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_no_tensor_is_left_on_the_default_device(name, device):
    """Under a default device that holds no data, any tensor that ignores the run's device fails the run."""
    problem = ON_DEVICE[name] | {"simulator": ON_DEVICE[name]["simulator"] | {"tensors": True}}
    expected = zoapmc.run(problem, device=str(device))
    with torch.device("meta"):
        result = zoapmc.run(problem, device=str(device))
    assert result.diagnostics["device"] == str(device)
    assert result.samples.std() == pytest.approx(expected.samples.std(), rel=0.05)


def test_a_user_file_is_not_replaced(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(zoapmc.JobError, match="has the name of a result file"):
        zoapmc.run(JOBS["linear"](RecordingFunction), tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
