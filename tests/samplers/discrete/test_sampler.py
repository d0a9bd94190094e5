import itertools
import json
import math
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import logsumexp

import zoapmc
from zoapmc.blackbox.python import load_function
from zoapmc.commands import main
from zoapmc.errors import JobError, RunError
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.job import parse_job
from zoapmc.runs.loop import run_job

RNG = np.random.default_rng(0)
TRIPLES, FIELDS = RNG.normal(0, 0.3, (6, 6, 6)), RNG.normal(0, 0.7, 6)
QUICK = {"updates": 160, "batch": 64, "chains": 128, "samples": 4000}


def compute_cubic_log_density(x):
    s = 2.0 * x - 1
    return 0.2 * np.einsum("ijk,ni,nj,nk->n", TRIPLES, s, s, s) + s @ FIELDS


def make_discrete_job(function=compute_cubic_log_density, sites=6, categories=2, **sampler):
    return {
        "unknown": {"shape": [sites], "categories": categories},
        "target": {"type": "python", "function": function, "batched": True},
        "sampler": QUICK | sampler,
    }


def assert_matches(result, function, categories=2, tolerance=0.04):
    samples = result.samples.reshape(len(result.samples), -1)
    states = np.array(list(itertools.product(range(categories), repeat=samples.shape[1])))
    log_z = logsumexp(values := function(states))
    for label in range(1, categories):
        assert (
            np.abs((samples == label).mean(0) - np.exp(values - log_z) @ (states == label)).max() < tolerance
        )
    assert result.metrics["log_z"] == pytest.approx(log_z, abs=tolerance)
    return log_z


def test_a_twenty_spin_glass_by_default(tmp_path):
    invocation = CliRunner().invoke(main, ["sample", "example:spin-glass", "-o", str(tmp_path)])
    assert invocation.exit_code == 0, invocation.output
    summary = json.loads((tmp_path / "summary.json").read_text())
    states = (np.arange(1 << 20)[:, None] >> np.arange(20) & 1).astype(np.int8)
    function = load_function(f"{get_example_directory('spin-glass')}/model.py:log_density", tmp_path)
    log_z = logsumexp(values := function(states))
    with h5py.File(tmp_path / "result.h5") as file:
        assert np.abs(file["mean"][:] - np.exp(values - log_z) @ states).max() < 0.03
    assert summary["metrics"]["log_z"] == pytest.approx(log_z, abs=0.02)
    assert summary["queries"] < 300
    assert summary["verdict"] == "verified" and "Verdict: verified" in invocation.output


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"loss": "trajectory-balance", "mcmc": "none"},
        {"mcmc": "none", "buffer": False, "anneal": 0},
        {"network": "masked", "reveal": [1, 3], "width": 32, "depth": 1, "mcmc": "categorical", "rate": 0.02},
        {"network": "masked", "loss": "wdce", "width": 32, "depth": 1, "mcmc": "none", "rate": 0.02},
    ],
)
def test_each_method_learns_the_target(keys, device):
    result = zoapmc.run(make_discrete_job(surrogate=False, correct=False, **keys), device=str(device))
    log_z = assert_matches(result, compute_cubic_log_density, tolerance=0.08)
    assert log_z - 0.3 < result.metrics["elbo"] < result.metrics["log_z"]
    assert result.queries <= 64  # no state is queried twice
    assert keys.get("mcmc") != "none" or "No Markov chain searched for modes" in result.reason


def test_the_uniform_kernel_learns_the_target():
    result = zoapmc.run(
        make_discrete_job(network="uniform", steps=4, stickiness=1, width=32, rate=0.02, correct=False)
    )
    assert result.metrics["elbo"] > assert_matches(result, compute_cubic_log_density, tolerance=0.08) - 0.5


def test_forbidden_states_are_never_returned():
    def balanced(x):
        return np.where(x.sum(1) == 5, x @ FIELDS[:5] / 2, -np.inf)

    result = zoapmc.run(make_discrete_job(balanced, 5, 3))
    assert_matches(result, balanced, 3)
    assert (result.samples.sum(1) == 5).all()
    assert result.failed_queries == 0 and result.verdict == "verified"
    assert result.metrics["elbo"] > -math.inf


def test_a_density_that_is_zero_everywhere_is_reported():
    with pytest.raises(RunError, match="no state of positive density"):
        zoapmc.run(make_discrete_job(lambda x: np.full(len(x), -np.inf), updates=16))


def test_random_query_failures_do_not_bias_the_samples():
    rng = np.random.default_rng(1)
    result = zoapmc.run(
        make_discrete_job(lambda x: np.where(rng.random(len(x)) < 0.1, np.nan, compute_cubic_log_density(x)))
    )
    assert result.failed_queries
    assert_matches(result, compute_cubic_log_density)


def test_a_pairwise_model_that_fails_at_the_mode_is_dropped():
    def capped(x):
        return 2.0 * np.minimum(x.sum(1), 14)

    result = zoapmc.run(make_discrete_job(capped, 16))
    assert not result.diagnostics["pairwise"]
    assert_matches(result, capped)


def test_a_linear_simulator_costs_one_query_for_each_label():
    matrix, levels = RNG.normal(size=(4, 6)), np.array([0.0, 1.0, 0.3])

    def forward(x):
        return levels[x.reshape(-1, 6)] @ matrix.T

    data = forward(np.array([0, 0, 1, 1, 2, 2]))[0]

    def posterior(x):
        grid = x.reshape(-1, 2, 3)
        prior = sum(c * (np.diff(grid, axis=a) == 0).sum((1, 2)) for a, c in ((1, 0.2), (2, 0.9)))
        return prior + np.log([0.5, 0.25, 0.25])[x].sum(1) - 0.5 * (((forward(x) - data) / 0.5) ** 2).sum(1)

    result = zoapmc.run(
        {
            "unknown": {"shape": [2, 3], "categories": 3},
            "simulator": {"type": "python", "function": forward, "batched": True},
            "measurement": {"file": data, "noise_std": 0.5},
            "prior": {"type": "potts", "coupling": [0.2, 0.9], "weights": [2, 1, 1]},
            "sampler": QUICK | {"max_queries": 100},
        }
    )
    assert result.diagnostics["pairwise"]
    assert_matches(result, posterior, 3)


@pytest.mark.parametrize("budget", [50, 700])
def test_the_budget_is_a_hard_cap(budget):
    calls = []

    def counted(x):
        calls.append(len(x))
        return np.sin(x @ np.arange(40.0))

    result = zoapmc.run(make_discrete_job(counted, 40, max_queries=budget, chains=None, samples=100))
    assert 0.6 * budget < sum(calls) == result.queries <= budget
    assert result.samples.shape == (100, 40)
    assert budget > 100 or result.verdict == "approximate"


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    parsed = parse_job(make_discrete_job(updates=64), tmp_path)

    def interrupt(status, simulator):
        if status.fraction > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(parsed, tmp_path / "out", on_progress=interrupt)
    resumed, uninterrupted = run_job(parsed, tmp_path / "out", resume=True), run_job(parsed)
    assert np.array_equal(resumed.samples, uninterrupted.samples)
    assert (resumed.queries, resumed.metrics) == (uninterrupted.queries + 1, uninterrupted.metrics)


def test_a_larger_budget_continues_training(tmp_path):
    def compute_sinusoidal_log_density(x):
        return np.sin(x @ np.arange(12.0)) + x.sum(1)

    first = zoapmc.run(make_discrete_job(compute_sinusoidal_log_density, 12, max_queries=100), tmp_path)
    second = zoapmc.run(
        make_discrete_job(compute_sinusoidal_log_density, 12, max_queries=20_000), tmp_path, resume=True
    )
    assert second.diagnostics["updates"] > first.diagnostics["updates"]
    assert_matches(second, compute_sinusoidal_log_density)


def test_check_estimates_the_queries_of_a_pairwise_model():
    invocation = CliRunner().invoke(main, ["check", "example:spin-glass"])
    assert "about 277" in invocation.output


def test_a_run_that_stops_early_warns():
    result = zoapmc.run(make_discrete_job(max_time=1e-6, samples=10))
    assert result.samples.shape == (10, 6)
    assert any("stopped early" in warning for warning in result.warnings)
    assert result.verdict == "approximate"


@pytest.mark.parametrize(("correct", "name"), [(True, "weight_error"), (False, "divergence")])
def test_an_untrained_network_is_not_verified(correct, name):
    result = zoapmc.run(
        make_discrete_job(lambda x: 4.0 * x.sum(1), 40, updates=2, correct=correct, samples=100)
    )
    assert {name, "missed"} <= {check.name for check in result.checks if not check.passed}


@pytest.mark.parametrize("network", ["autoregressive", "lattice", "masked", "uniform"])
def test_networks_saved_in_format_1_still_open(network):
    job = {"unknown": {"shape": [2, 2], "categories": 2}, "target": {"type": "ising", "beta": 0.6}}
    result = zoapmc.run(
        job | {"sampler": {"reuse": Path(__file__).parent / "format-1" / network, "samples": 500}}
    )
    assert result.queries == 0
    assert (result.samples.std((1, 2)) == 0).mean() > 0.75  # 0.95 for the target, 0.125 untrained
    assert result.verdict == "approximate"


def test_a_saved_network_is_reused_only_for_the_same_target(tmp_path):
    zoapmc.run(make_discrete_job(), tmp_path)
    reused = zoapmc.run(make_discrete_job(reuse=tmp_path) | {"seed": 5})
    assert reused.queries == 0 and reused.verdict == "verified"
    assert_matches(reused, compute_cubic_log_density, tolerance=0.05)

    def other(x):
        return -compute_cubic_log_density(x)

    retrained = zoapmc.run(make_discrete_job(other, reuse=tmp_path))
    assert "target.function" in retrained.warnings[0]
    assert_matches(retrained, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unknown": {"shape": [6]}, "sampler": {"type": "discrete-diffusion"}}, "needs unknown.categories"),
        ({"unknown": {"shape": [100, 100], "categories": 2}}, "too many"),
        ({"sampler": {"mcmc": "swendsen-wang"}}, "built-in ising"),
        ({"sampler": {"network": "lattice"}}, "2-D"),
        ({"sampler": {"reveal": 4}}, "masked"),
        ({"sampler": {"max_queries": 10}}, "too small"),
        (
            {"target": {"type": "ising", "beta": 1}, "unknown": {"shape": [4, 4], "categories": 3}},
            "categories: 2",
        ),
        ({"target": {"type": "gmm40"}}, "8 bits"),
        ({"sampler": {"type": "discrete-bridge", "source": np.full((3, 6), 2)}}, "from 0 to 1"),
        ({"sampler": {"type": "discrete-bridge", "source": np.zeros((3, 5))}}, "examples of"),
    ],
)
def test_invalid_jobs_are_rejected_with_a_reason(change, message):
    with pytest.raises(JobError, match=message):
        zoapmc.run(make_discrete_job() | change)


def test_the_bridge_is_the_entropic_transport_plan():
    states = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    start, end = np.array([0.5, 0.25, 0.25, 0.0]), np.array([0.1, 0.1, 0.3, 0.5])
    stay = 1 / (1 + math.exp(-2.0))
    one_site = np.linalg.matrix_power(np.array([[stay, 1 - stay], [1 - stay, stay]]), 3)
    plan = np.kron(one_site, one_site)
    for _ in range(100):
        plan *= (start / plan.sum(1).clip(1e-300))[:, None]
        plan *= end / plan.sum(0)
    rows = np.array([0, 0, 1, 2])
    sampler = {"type": "discrete-bridge", "source": states[rows], "samples": 8000, "steps": 3, "anneal": 0}
    sampler |= {"rounds": 5, "updates": 60, "width": 16, "chains": 128, "rate": 0.01}
    result = zoapmc.run(make_discrete_job(lambda x: np.log(end)[x @ [2, 1]], 2) | {"sampler": sampler})
    frequencies = (
        np.bincount(4 * np.tile(rows, 2000) + result.samples @ [2, 1], minlength=16).reshape(4, 4) / 8000
    )
    assert np.abs(frequencies - plan).max() < 0.04
    assert result.verdict == "verified"
    untrained = make_discrete_job(lambda x: np.log(end)[x @ [2, 1]], 2) | {
        "sampler": sampler | {"rounds": 1, "rate": 1e-6}
    }
    assert "terminal distribution differs" in zoapmc.run(untrained).reason
