"""The cost estimates of `check`, and the warnings about a prior in the wrong units."""

from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import diags_array, kronsum
from scipy.sparse.linalg import cg

import zoapmc
from tests.problems import FIELD_PRIOR, WHITE_NOISE_PRIOR, make_job, make_linear_problem, make_smooth_field
from zoapmc.jobs.job import parse_job
from zoapmc.runs.preflight import run_preflight

BRAIN = {"type": "diffusers", "model": "brain"}
IMAGE = (0.4 + 0.2 * make_smooth_field(16)).clip(0, 1)


def collect_preflight_lines(keys):
    return dict(run_preflight(parse_job(keys, Path.cwd()), "cpu"))


def estimate_queries(keys):
    return int(collect_preflight_lines(keys)["forecast queries"].split()[1].replace(",", ""))


@pytest.mark.parametrize(
    "sampler",
    [{}, {"estimator": "page", "samples": 4, "max_queries": 3000}, {"type": "fors", "samples": 8}],
    ids=["secant", "page", "fors"],
)
def test_the_query_estimate_is_within_a_factor_of_two(sampler):
    matrix, data, _, _ = make_linear_problem(3 if sampler else 100, 25, 0.5)
    keys = make_job(lambda x: x @ matrix.T, data, [matrix.shape[1]], 0.5, **sampler)
    keys["simulator"]["batched"] = True
    assert 0.5 < estimate_queries(keys) / zoapmc.run(keys).queries < 2


@pytest.mark.parametrize(
    ("shape", "prior"), [([4], WHITE_NOISE_PRIOR), ([10], WHITE_NOISE_PRIOR), ([20, 20], FIELD_PRIOR)]
)
def test_a_nonlinear_estimate_gives_the_typical_and_the_maximum_cost(shape, prior):
    rng, size = np.random.default_rng(0), np.prod(shape)
    first, second = rng.normal(size=(2, 24, size)) / np.sqrt(size)

    def forward(x):
        return (first @ x.ravel()) * (1 + 0.2 * np.tanh(second @ x.ravel()))

    keys = make_job(forward, rng.normal(forward(rng.normal(size=shape) / 2), 0.2), shape, 0.2, prior)
    assert 0.5 < estimate_queries(keys) / zoapmc.run(keys).queries < 2
    assert "hard problem up to" in collect_preflight_lines(keys)["forecast queries"]


def test_start_up_is_excluded_from_the_time_per_query(monkeypatch):
    now = [0.0]

    def forward(x):
        now[0] += 2 if now[0] else 60
        return x

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    assert collect_preflight_lines(make_job(forward, [0, 0], [2], estimator="page"))[
        "time per query"
    ].startswith("2 s")


@pytest.mark.parametrize("prior", [BRAIN, {"type": "uniform", "low": 0, "high": 1}], ids=["brain", "uniform"])
def test_data_of_0_to_255_with_a_prior_of_0_to_1_warn(prior):
    def keys(scale):
        sampler = {"samples": 2, "steps": 10, "max_queries": 100}
        return make_job(np.copy, scale * IMAGE, [16, 16], 0.02 * scale, prior, **sampler)

    assert "data reach" not in collect_preflight_lines(keys(1)).get("warning", "")
    assert "data reach 2" in collect_preflight_lines(keys(255))["warning"]
    assert any("range" in warning for warning in zoapmc.run(keys(255)).warnings)


def test_data_of_0_to_1_with_a_prior_of_0_to_255_warn():
    keys = make_job(np.copy, IMAGE, [16, 16], 0.02, BRAIN, samples=2, steps=10)
    warnings = " ".join(zoapmc.run(keys).warnings)
    assert "'range'" not in warnings and "trained at 64²" in warnings
    keys["unknown"]["range"] = [0, 255]
    assert any("prior is for values from 0 to 255" in warning for warning in zoapmc.run(keys).warnings)


@pytest.mark.parametrize(("side", "is_far"), [(16, True), (48, False), (512, True)])
def test_a_prior_far_from_its_trained_size_warns(side, is_far):
    findings = collect_preflight_lines({"unknown": {"shape": [side, side]}, "prior": BRAIN}).get(
        "warning", ""
    )
    assert (f"trained at 64² to 256², and may be poor at {side} × {side}" in findings) == is_far


@pytest.mark.parametrize("tolerance", [1e-10, 1e-3, 1e-1])
def test_an_inexact_solver_is_not_reported_sparse_and_its_tolerance_is_reported(tolerance):
    line = diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(32, 32))

    def solve(x, start=None, tolerance=1e-12):
        matrix = kronsum(line, line) + diags_array(0.1 * np.exp(x.ravel()))
        return cg(matrix, np.ones(x.size), start, rtol=tolerance)[0]

    start, data = solve(np.zeros((32, 32))), solve(make_smooth_field(32))[::13]
    findings = collect_preflight_lines(
        make_job(lambda x: solve(x, start, tolerance)[::13], data, [32, 32], 0.05, FIELD_PRIOR)
    )
    assert "sparse" not in findings
    assert ("tolerance" in findings["precision"]) == (tolerance > 1e-10)
