"""Determinism on every device, memory limits, and peak memory use."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import zoapmc
from tests.problems import (
    FIELD_PRIOR,
    RecordingFunction,
    assert_gaussian,
    make_job,
    make_linear_problem,
    make_smooth_field,
)
from zoapmc.inference.conditioning import GaussianConditioning
from zoapmc.jobs.job import parse_job
from zoapmc.numerics import devices
from zoapmc.numerics.linalg import resample, sum_by_index
from zoapmc.runs.assembly import open_problem
from zoapmc.samplers.surrogate.strategies import chain

MILLION = 1_000_000


@pytest.mark.parametrize("shape", [(200_000,), (3, 50_000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_sum_by_index_is_correct_and_deterministic(device, shape, dtype):
    rng = torch.Generator(device).manual_seed(0)
    index = torch.randint(5, shape[-1:], generator=rng, device=device)
    values = torch.randn(shape, generator=rng, device=device, dtype=dtype)
    first, *others = (sum_by_index(index, values, 6) for _ in range(5))
    expected = torch.stack([values[..., index == target_index].sum(-1) for target_index in range(6)], -1)
    torch.testing.assert_close(first, expected, atol=0.02, rtol=0)
    assert all(torch.equal(first, other) for other in others)


def test_resampling_is_deterministic(device):
    log_weights = torch.randn(300_000, generator=torch.Generator(device).manual_seed(0), device=device)
    first, *others = (resample(log_weights, torch.Generator(device).manual_seed(1)) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)


MATRIX = make_linear_problem(400, 150)[0]
JOBS = {
    "past the memory cap": (lambda x: MATRIX @ x.ravel(), {"max_memory_gb": 1e-4}),
    "nonlinear": (lambda x: np.tanh(x + np.roll(x, 1, 0) * np.roll(x, 1, 1)), {"max_queries": 400}),
    "fors": (lambda x: x[0, :2], {"type": "fors", "max_queries": 400}),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_same_seed_gives_the_same_samples(device, name, monkeypatch):
    bincount = torch.Tensor.bincount

    def count_unweighted(index, *, minlength=0):
        """Reject `weights`, with which `bincount` is nondeterministic on CUDA."""
        return bincount(index, minlength=minlength)

    monkeypatch.setattr(torch.Tensor, "bincount", count_unweighted)
    monkeypatch.setattr(chain, "DETECTORS", ())
    forward, sampler = JOBS[name]
    keys = make_job(
        forward, forward(make_smooth_field(20)), [20, 20], 0.05, FIELD_PRIOR, samples=8, **sampler
    )
    np.testing.assert_array_equal(*(zoapmc.run(keys, device=str(device)).samples for _ in range(2)))


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/slurm/job/step\n", "slurm/job/memory.max"),
        ("5:cpu:/\n4:memory:/docker/a\n", "memory/memory.limit_in_bytes"),
    ],
)
def test_outputs_that_exceed_the_cgroup_memory_limit_are_rejected_before_any_query(
    tmp_path, monkeypatch, membership, file
):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("2000000000\n")
    monkeypatch.setattr(devices, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "CGROUP_DIRECTORY", tmp_path)
    simulator = RecordingFunction(np.copy)
    with pytest.raises(zoapmc.JobError, match=r"1,000,000 outputs, and the cpu has 2 GB"):
        zoapmc.run(make_job(simulator, np.zeros(MILLION), [2], samples=100), device="cpu")
    assert not simulator.inputs


def test_misfits_hold_only_a_few_outputs_at_once(monkeypatch):
    keys = make_job(lambda x: np.full(MILLION // 10, x[0]), np.zeros(MILLION // 10), [2], 1.0, type="fors")
    references, live_row_counts = [], []
    with open_problem(parse_job(keys, Path.cwd()), torch.device("cpu")) as problem:
        evaluate_batch = problem.simulator._evaluate_batch

        def record_call(latent, pending_row_count):
            live_row_counts.append(
                sum(len(entries) for reference in references if (entries := reference()) is not None)
            )
            outputs, entries = evaluate_batch(latent, pending_row_count)
            references.append(weakref.ref(entries))
            return outputs, entries

        monkeypatch.setattr(problem.simulator, "_evaluate_batch", record_call)
        misfits = problem.compute_misfit(torch.ones(100, 2, dtype=torch.float64))
    np.testing.assert_allclose(misfits, MILLION / 20)
    assert max(live_row_counts) <= 8


def test_a_linear_posterior_is_drawn_a_few_samples_at_a_time(monkeypatch):
    matrix, data, mean, std = make_linear_problem(3, 20_000, 10.0)
    sizes, update = [], GaussianConditioning.update

    def record_call(self, draws, residual):
        sizes.append(residual.residual.numel())
        return update(self, draws, residual)

    monkeypatch.setattr(GaussianConditioning, "update", record_call)
    result = zoapmc.run(make_job(lambda x: matrix @ x, data, [3], 10.0, samples=1000), device="cpu")
    assert_gaussian(result.samples, mean, std)
    assert max(sizes) < 1000 * len(data) / 4
