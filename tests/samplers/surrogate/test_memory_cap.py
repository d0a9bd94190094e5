import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.transform import radon

import zoapmc
from tests.problems import (
    FIELD_PRIOR,
    RecordingFunction,
    assert_gaussian,
    make_job,
    make_linear_problem,
    make_smooth_field,
)
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.errors import JobError


def compute_quarter_memory_gb(size, output_size):
    """Return a quarter of the memory of a dense float64 Jacobian, in GB."""
    return 2 * size * output_size / 2**30


@pytest.mark.parametrize("noise", [0.01, 0.3])
def test_a_dense_simulator_gives_the_closed_form_at_a_quarter_of_its_memory(noise, device):
    matrix, data, mean, std = make_linear_problem(400, 300, noise)
    simulator = RecordingFunction(lambda x: matrix @ x)
    result = zoapmc.run(
        make_job(simulator, data, [400], noise, max_memory_gb=compute_quarter_memory_gb(400, 300)),
        device=str(device),
    )
    assert result.diagnostics["modes"] == 100 and result.diagnostics["passes"] >= 1
    assert result.queries == len(simulator.inputs) and not result.warnings
    assert_gaussian(result.samples, mean, std)


def test_a_capped_run_with_failing_queries_matches_the_uncapped_run():
    matrix = make_linear_problem(400, 150)[0]
    data = np.random.default_rng(0).normal(matrix @ make_smooth_field(20).ravel(), 0.003)

    def forward(x):
        return matrix @ x.ravel() if hash(x.sum()) % 13 else np.nan

    uncapped, capped = (
        zoapmc.run(make_job(forward, data, [20, 20], 0.003, FIELD_PRIOR, max_memory_gb=cap))
        for cap in (1, compute_quarter_memory_gb(400, 150))
    )
    assert capped.diagnostics["passes"] and capped.failed_queries
    assert_gaussian(capped.samples, uncapped.mean, uncapped.std)


def test_a_capped_run_with_a_network_prior_fits_to_the_noise_level():
    matrix, truth = make_linear_problem(256, 128)[0], 0.4 + 0.1 * make_smooth_field(16)
    data = np.random.default_rng(0).normal(matrix @ truth.ravel(), 0.002)
    brain = {"type": "diffusers", "model": "brain"}
    keys = {"max_memory_gb": compute_quarter_memory_gb(256, 128), "samples": 4, "steps": 20}
    result = zoapmc.run(make_job(lambda x: matrix @ x.ravel(), data, [16, 16], 0.002, brain, **keys))
    assert result.diagnostics["passes"] and 0.6 < result.chi2 < 1.5


def test_a_jacobian_sparse_in_the_identity_basis_fits_under_the_cap():
    def forward(x):
        return radon(x, [0, 50, 100], circle=False)

    data = forward(make_smooth_field(64))
    cap = data.size * 64**2 / 2**30
    result = zoapmc.run(
        make_job(forward, data, [64, 64], 0.5, FIELD_PRIOR, max_memory_gb=cap, samples=4, max_queries=4300)
    )
    assert result.diagnostics["sparse_in"] == "cells" and result.diagnostics["modes"] == 64**2
    assert result.chi2 < 1.5


def test_a_sparse_model_that_exceeds_the_cap_continues_by_block_cg(monkeypatch):
    def select_identity_basis(self, estimate):
        yield from ()
        return self._build_empty_operator("cells")

    monkeypatch.setattr(JacobianEstimator, "_select_basis", select_identity_basis)
    matrix, data, mean, std = make_linear_problem(300, 100)
    result = zoapmc.run(
        make_job(lambda x: matrix @ x, data, [300], max_memory_gb=compute_quarter_memory_gb(300, 100))
    )
    assert result.diagnostics["passes"]
    assert_gaussian(result.samples, mean, std)


@settings(max_examples=12, deadline=None)
@given(st.integers(60, 900))
def test_a_budget_that_truncates_block_cg_is_respected_with_a_warning(budget):
    matrix, data, _, _ = make_linear_problem(200, 150, 0.01)
    keys = {"max_memory_gb": compute_quarter_memory_gb(200, 150), "max_queries": budget, "samples": 8}
    result = zoapmc.run(make_job(lambda x: matrix @ x, data, [200], 0.01, **keys))
    assert result.queries <= budget
    assert any("not fit in" in w or "directions were probed" in w for w in result.warnings)


@pytest.mark.parametrize(
    ("shape", "prior", "samples"),
    [
        ([8000, 8000], FIELD_PRIOR, 1000),
        ([40], FIELD_PRIOR, 10**11),
        ([8000, 8000], {"type": "diffusers", "model": "brain"}, 500),
    ],
)
def test_a_job_that_exceeds_available_memory_is_rejected_before_any_query(shape, prior, samples):
    simulator = RecordingFunction(np.sum)
    with pytest.raises(JobError, match=r"needs about [\d,]+ GB of memory"):
        zoapmc.run(make_job(simulator, [1.0], shape, prior=prior, samples=samples))
    assert not simulator.inputs


def test_a_batch_that_runs_out_of_memory_is_halved(monkeypatch):
    from zoapmc.blackbox.python import PythonSimulator

    evaluate = PythonSimulator.evaluate

    def evaluate_small_batches(self, batch):
        if len(batch) > 5:
            raise torch.OutOfMemoryError
        return evaluate(self, batch)

    matrix, data, _, _ = make_linear_problem()
    baseline = zoapmc.run(make_job(lambda x: matrix @ x, data, [40]))
    monkeypatch.setattr(PythonSimulator, "evaluate", evaluate_small_batches)
    halved = zoapmc.run(make_job(lambda x: matrix @ x, data, [40]))
    assert halved.queries == baseline.queries
    np.testing.assert_array_equal(halved.samples, baseline.samples)
