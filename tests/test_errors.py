"""Correlated errors and unknown noise levels, against posteriors that are known."""

import numpy as np
import pytest
import torch
from scipy.linalg import toeplitz

import zoapmc
from tests.problems import assert_gaussian, make_job
from zoapmc.jobs.job import parse_job
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.simulation import simulate

RNG = np.random.default_rng(0)
STD = RNG.uniform(0.1, 0.3, 12)
COVARIANCE = toeplitz(0.9 ** np.arange(12)) * np.outer(STD, STD)
MATRIX = RNG.normal(size=(12, 3)) / 2
DATA = RNG.multivariate_normal(MATRIX @ [0.5, -1, 0.3], COVARIANCE)


def build_correlated_job(function=lambda x: MATRIX @ x, data=DATA, covariance=COVARIANCE, **keys):
    measurement = {"file": data, "covariance": covariance} | keys
    return make_job(function, data, [3], samples=1000) | {"measurement": measurement}


def compute_exact_posterior(matrix, data, covariance):
    weighted = np.linalg.solve(covariance, matrix).conj().T
    posterior = np.linalg.inv(np.eye(3) + (weighted @ matrix).real)
    return posterior @ (weighted @ data).real, np.sqrt(posterior.diagonal())


def test_a_linear_simulator_matches_the_closed_form():
    result = zoapmc.run(build_correlated_job())
    assert result.verdict == "verified"
    assert_gaussian(result.samples, *compute_exact_posterior(MATRIX, DATA, COVARIANCE))
    errors = result.fit.outputs - DATA
    np.testing.assert_allclose(result.fit.outputs, result.samples[result.outputs.rows] @ MATRIX.T)
    np.testing.assert_allclose([result.fit.data], [DATA])
    np.testing.assert_allclose(result.fit.residuals, errors / STD)
    assert result.chi2 == pytest.approx(np.mean(errors * np.linalg.solve(COVARIANCE, errors.T).T))


def test_a_nonlinear_simulator_matches_the_closed_form():
    """The simulator is linear in the logarithm, whose posterior is Gaussian but for the prior's Jacobian."""
    keys = build_correlated_job(lambda x: MATRIX @ np.log(x))
    keys |= {"prior": {"type": "uniform", "low": 0.01, "high": 6}}
    result = zoapmc.run(keys)
    assert result.verdict == "verified" and not result.diagnostics["linear"]
    weighted = np.linalg.solve(COVARIANCE, MATRIX).T
    posterior = np.linalg.inv(weighted @ MATRIX)
    assert_gaussian(np.log(result.samples), posterior @ (weighted @ DATA + 1), np.sqrt(posterior.diagonal()))


@pytest.mark.parametrize("is_full_matrix", [True, False])
def test_unobserved_entries_are_excluded(is_full_matrix):
    observed = np.arange(12) % 4 > 0
    submatrix = COVARIANCE[np.ix_(observed, observed)]
    full_matrix = np.where(np.outer(observed, observed), COVARIANCE, np.nan)
    result = zoapmc.run(
        build_correlated_job(
            data=np.where(observed, DATA, np.nan), covariance=full_matrix if is_full_matrix else submatrix
        )
    )
    assert_gaussian(result.samples, *compute_exact_posterior(MATRIX[observed], DATA[observed], submatrix))
    np.testing.assert_allclose(result.outputs.values, result.samples[result.outputs.rows] @ MATRIX.T)


def test_each_component_of_complex_data_has_the_covariance():
    matrix, data = MATRIX + 1j * MATRIX[::-1], DATA + 1j * DATA[::-1]
    result = zoapmc.run(build_correlated_job(lambda x: matrix @ x, data))
    assert_gaussian(result.samples, *compute_exact_posterior(matrix, data, COVARIANCE))


def test_held_out_entries_have_their_own_covariance():
    result = zoapmc.run(build_correlated_job(holdout=0.25))
    fitted = np.isin(DATA, result.fit.data)
    assert_gaussian(
        result.samples, *compute_exact_posterior(MATRIX[fitted], DATA[fitted], COVARIANCE[fitted][:, fitted])
    )
    error = (result.outputs.values.mean(0) - DATA)[~fitted]
    chi2 = error @ np.linalg.solve(COVARIANCE[~fitted][:, ~fitted], error) / 3
    assert result.metrics["holdout_chi2"] == pytest.approx(chi2)
    assert result.metrics["holdout_nrmse"] == pytest.approx(
        np.linalg.norm(error) / np.linalg.norm(DATA[~fitted])
    )


def test_simulated_noise_has_the_covariance(tmp_path):
    keys = build_correlated_job(lambda x: np.zeros(600), np.zeros(600), 4 * toeplitz(0.8 ** np.arange(600)))
    np.save(tmp_path / "x.npy", np.zeros(3))
    simulate(parse_job(keys, tmp_path), tmp_path / "x.npy", tmp_path / "y.npy", True, "cpu")
    noise = np.load(tmp_path / "y.npy")
    assert np.std(noise[1:] - 0.8 * noise[:-1]) == pytest.approx(2 * 0.6, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"covariance": np.eye(11)}, "should be 12 × 12"),
        ({"covariance": np.ones((12, 12))}, "before entry 2 leave it no error"),
        ({"covariance": np.tril(COVARIANCE)}, "not symmetric"),
        ({"covariance": np.diag(np.arange(12.0))}, "positive diagonal, unlike its row for entry 1"),
        ({"covariance": COVARIANCE + 0j}, "should be real"),
        ({"noise_std": 0.1}, "the whole noise"),
        ({"likelihood": "student-t"}, "for the gaussian likelihood"),
        ({"covariance": None, "noise_std": "estimate-by-group"}, "measurement.group"),
    ],
)
def test_an_invalid_covariance_is_rejected(keys, message):
    with pytest.raises(zoapmc.JobError, match=message):
        zoapmc.run(build_correlated_job(**keys))


def build_grouped_job(directory, function, groups, data, **keys):
    (directory / "y.csv").write_text("kind,y\n" + "".join(map("{},{}\n".format, groups, data)))
    table = {"file": directory / "y.csv", "columns": "y", "group": "kind", "noise_std": "estimate-by-group"}
    return make_job(function, data, [2], samples=1000) | {"measurement": table | keys}


@pytest.mark.parametrize("transform", [lambda x: x, np.sinh], ids=["linear", "nonlinear"])
def test_each_group_has_its_own_unknown_noise(tmp_path, transform):
    rng, is_head = np.random.default_rng(1), np.arange(40) % 2 == 0
    matrix = rng.normal(size=(40, 2)) * np.where(is_head[:, None], [1, 0.02], 30)
    data = rng.normal(matrix @ transform(np.array([0.6, -0.4])), np.where(is_head, 0.05, 20))
    groups = np.where(is_head, "head", "flow")
    result = zoapmc.run(build_grouped_job(tmp_path, lambda x: matrix @ transform(x), groups, data))

    grid = np.stack(np.meshgrid(np.linspace(0.5, 0.7, 200), np.linspace(-1.5, 0.7, 200)), -1).reshape(-1, 2)
    squares = (transform(grid) @ matrix.T - data) ** 2
    density = np.exp(-(grid**2).sum(1) / 2) / (squares[:, is_head].sum(1) * squares[:, ~is_head].sum(1)) ** 10
    mean = np.average(grid, 0, density)
    assert_gaussian(result.samples, mean, np.sqrt(np.average((grid - mean) ** 2, 0, density)))
    assert result.verdict == "verified"
    levels = [result.metrics[f"{group}.noise_std"] for group in ("head", "flow")]
    np.testing.assert_allclose(levels, [0.05, 20], rtol=0.35)


def test_held_out_entries_use_the_noise_std_of_their_group(tmp_path):
    data = np.random.default_rng(0).normal(0, [0.01, 10], (100, 2)).ravel()
    keys = build_grouped_job(tmp_path, lambda x: np.tile(x, 100), "ab" * 100, data, holdout=0.3)
    assert zoapmc.run(keys).metrics["holdout_chi2"] == pytest.approx(1, abs=0.45)


def test_a_group_of_one_is_rejected(tmp_path):
    keys = parse_job(build_grouped_job(tmp_path, np.negative, "aab", [1, 2, 3]), tmp_path)
    with (
        pytest.raises(zoapmc.JobError, match="'b' has fewer than two"),
        open_problem(keys, torch.device("cpu")),
    ):
        pass
