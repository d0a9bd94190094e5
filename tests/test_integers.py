"""Integer parts, alone and with real parts."""

import json

import numpy as np
import pytest
from scipy import stats

import zoapmc
from tests.problems import RecordingFunction, make_job
from zoapmc.jobs.job import parse_job
from zoapmc.runs.simulation import simulate

TIMES = np.arange(1, 7)
DATA = np.array([2.43, 3.54, 4.82, 6.05, 7.16, 8.40])
PARTS = {
    "k": {"prior": {"type": "normal", "mean": 1, "std": 0.5}},
    "n": {"integer": True, "prior": {"type": "uniform", "low": 1, "high": 10}},
}


def simulate_line(x):
    return x["k"] * TIMES + 0.3 * x["n"]


def make_integer_job(function=simulate_line, noise=0.1, **sampler):
    return make_job(function, DATA, [], noise, None, **sampler) | {"unknown": {"parts": PARTS}}


def test_integer_and_real_parts_in_deck(tmp_path):
    """In closed form, P(n = 4) is 0.989 and k is 1.1994 ± 0.0128."""
    (tmp_path / "deck.in").write_text("{{k}}\n{{n:d}}\n{{n}}\n")
    program = r'{v[NR] = $1} END {if (v[3] ~ /\./) exit 1; for (t = 1; t <= 6; t++) printf "%.17g\n", '
    (tmp_path / "model.awk").write_text(program + 'v[1] * t + 0.3 * v[2] > "y.txt"}')
    np.savetxt(tmp_path / "y.txt", DATA)
    command = ["awk", "-f", "{job_dir}/model.awk", "deck.in"]
    keys = {
        "unknown": {"parts": PARTS},
        "simulator": {"type": "command", "command": command, "output": "y.txt", "render": ["deck.in"]},
        "measurement": {"file": "y.txt", "noise_std": 0.1},
        "truth": {"k": 1.2, "n": 4},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(keys))
    zoapmc.run(tmp_path / "job.yaml", tmp_path / "out")
    result = zoapmc.read_result(tmp_path / "out")
    k, n = result.parts["k"], result.parts["n"]
    assert n.dtype == np.int64 and not result.failed_queries and result.verdict == "verified"
    assert np.mean(n == 4) == pytest.approx(0.989, abs=0.02)
    assert k.mean() == pytest.approx(1.1994, abs=0.003) and k.std() == pytest.approx(0.0128, abs=0.003)


def test_competing_integers_have_correct_posterior_mass():
    function, values = RecordingFunction(simulate_line), np.arange(1, 11)
    result = zoapmc.run(make_integer_job(function, 0.4, samples=1000))
    covariance = 0.25 * np.outer(TIMES, TIMES) + 0.4**2 * np.eye(6)
    weights = np.array([stats.multivariate_normal(TIMES + 0.3 * n, covariance).pdf(DATA) for n in values])
    fractions = (result.parts["n"][:, None] == values).mean(0)
    np.testing.assert_allclose(fractions, weights / weights.sum(), atol=0.05)
    assert result.verdict == "verified"
    assert all(len(range(x["n"])) in values for x in function.inputs)


@pytest.mark.parametrize(("upper_bound", "noise"), [(6, 0.002), (6, 0.15), (60, 0.15)])
def test_two_integers_correlated_with_real_part(upper_bound, noise):
    def offset(m, n):
        return np.multiply.outer(m, np.sqrt(TIMES) + TIMES) * 0.3 + np.multiply.outer(n, 0.2 - 0.3 * TIMES)

    integer_part = {"integer": True, "prior": {"type": "uniform", "low": 1, "high": upper_bound}}
    data = 1.1 * TIMES + offset(3, 4)
    keys = make_job(lambda x: x["k"] * TIMES + offset(x["m"], x["n"]), data, [], noise, None, samples=1000)
    result = zoapmc.run(
        keys | {"unknown": {"parts": {"m": integer_part, "k": PARTS["k"], "n": integer_part}}}
    )
    grid = np.indices((upper_bound, upper_bound)) + 1
    covariance = 0.25 * np.outer(TIMES, TIMES) + noise**2 * np.eye(6)
    weights = stats.multivariate_normal(data - TIMES, covariance).pdf(offset(*grid))
    fractions = (
        np.histogram2d(result.parts["m"], result.parts["n"], np.arange(upper_bound + 1) + 0.5)[0] / 1000
    )
    np.testing.assert_allclose(fractions, weights / weights.sum(), atol=0.05)
    assert result.verdict == "verified"


def test_single_integer_part():
    keys = make_job(lambda n: np.sqrt([n, 2 * n]), [3.1, 4.2], [], 0.3, PARTS["n"]["prior"], samples=1000)
    result = zoapmc.run(keys | {"unknown": {"shape": [], "integer": True}})
    values = np.arange(1, 11)
    weights = stats.norm.pdf(np.sqrt(np.outer(values, [1, 2])), [3.1, 4.2], 0.3).prod(1)
    fractions = (result.samples.reshape(-1, 1) == values).mean(0)
    np.testing.assert_allclose(fractions, weights / weights.sum(), atol=0.05)
    assert result.verdict == "verified"


def test_sampler_that_ignores_rounding_is_not_verified():
    result = zoapmc.run(make_integer_job(estimator="page", max_queries=600, samples=4))
    assert "whole_numbers" in [check.name for check in result.checks if not check.passed]


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({"prior": {"type": "uniform", "low": 1, "high": 4}}, np.ones(4)),
        ({"prior": {"type": "uniform", "low": 0.5, "high": 4.5}}, np.ones(4)),
        ({"prior": {"type": "uniform"}, "bounds": [1, 4], "shape": [2]}, np.ones(4)),
        ({"prior": {"type": "uniform", "low": -3, "high": 9}, "bounds": [0.9, 4.2]}, np.ones(4)),
        (
            {"prior": {"type": "uniform"}, "bounds": [1, 4], "transform": "log"},
            np.diff(np.log(np.arange(5) + 0.5)),
        ),
        (
            {"prior": {"type": "normal", "mean": 1, "std": 2}, "bounds": [1, 4]},
            np.diff(stats.norm(1, 2).cdf(np.arange(5) + 0.5)),
        ),
    ],
)
def test_outermost_integers_have_full_prior_mass(keys, weights):
    part = {"integer": True} | keys
    samples = zoapmc.run({"unknown": {"parts": {"n": part}}, "sampler": {"samples": 4000}}).parts["n"]
    np.testing.assert_allclose(
        np.bincount(samples.ravel()) / samples.size, [0, *weights / weights.sum()], atol=0.025
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prior": {"type": "uniform", "low": 1.2, "high": 1.8}}, "no integer"),
        ({"prior": {"type": "normal"}, "transform": "logit"}, "no integer"),
        ({"shape": [3], "categories": 3}, "nor 'integer'"),
    ],
)
def test_invalid_integer_keys_are_rejected(keys, message):
    with pytest.raises(zoapmc.JobError, match=message):
        zoapmc.run({"unknown": {"shape": [1], "integer": True} | keys})


def test_input_values_must_be_integers(tmp_path):
    np.savez(tmp_path / "x.npz", k=1, n=2.5)
    with pytest.raises(zoapmc.JobError, match="'n' should be integers"):
        simulate(
            parse_job(make_integer_job(), tmp_path), tmp_path / "x.npz", tmp_path / "y.npy", False, "cpu"
        )
