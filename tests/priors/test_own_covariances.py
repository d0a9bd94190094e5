"""Priors from a covariance, an ensemble or scattered points, against closed forms."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.utils._python_dispatch import TorchDispatchMode

import zoapmc
from zoapmc.errors import JobError
from zoapmc.prior import GaussianPrior, PriorSpec
from zoapmc.spec import validate_spec
from zoapmc_priors import covariance as covariance_module
from zoapmc_priors import gaussian_field, scattered

CPU = torch.device("cpu")
RANDOM = np.random.default_rng(0)
UNITS = 10.0 ** np.arange(-6, 6)
COVARIANCE_FACTOR = RANDOM.normal(size=(12, 12)) * UNITS[:, None]
POINTS = RANDOM.random((12, 2)) * [900, 40] + [5e5, 4e6]


@pytest.fixture
def build(tmp_path):
    def build(shape, device=CPU, **section):
        return validate_spec(PriorSpec.lookup(section["type"]), section, tmp_path, "job").build(
            shape, None, device
        )

    return build


def make_rng(device=CPU):
    return torch.Generator(device).manual_seed(0)


def compute_matern(first, second):
    r = np.sqrt(3) * cdist(first, second)
    return (1 + r) * np.exp(-r)


def generate_cases():
    """Yield each prior's section, mean and covariance, for 12 elements."""
    layers = (
        COVARIANCE_FACTOR
        @ COVARIANCE_FACTOR.T
        * np.equal.outer(*[np.array([0, 1, 0, 1, 2, 0, 1, 3, 0, 1, 1, 0])] * 2)
    )
    fixed = COVARIANCE_FACTOR[:, :5] * (np.arange(12) != 4)[:, None]
    for name, matrix in {
        "full": COVARIANCE_FACTOR @ COVARIANCE_FACTOR.T,
        "layers": layers,
        "singular": fixed @ fixed.T,
    }.items():
        section = {"type": "gaussian", "mean": UNITS.reshape(3, 4), "covariance": matrix}
        yield pytest.param(section, UNITS, matrix, id=name)
    for count in (5, 40):
        members = RANDOM.normal(size=(count, 12)) @ COVARIANCE_FACTOR.T + UNITS
        section = {"type": "ensemble", "file": members.reshape(-1, 3, 4)}
        yield pytest.param(section, members.mean(0), np.cov(members.T), id=f"{count} members")
    section = {"type": "gaussian-field", "coordinates": POINTS, "correlation_length": [300, 10], "std": 2}
    yield pytest.param(section, np.zeros(12), 4 * compute_matern(*[POINTS / [300, 10]] * 2), id="points")


CASES = list(generate_cases())


@pytest.mark.parametrize(("section", "mean", "covariance"), CASES)
def test_the_prior_interface_matches_the_closed_form(build, device, section, mean, covariance):
    prior = build((3, 4), device, **section)
    assert isinstance(prior, GaussianPrior)
    np.testing.assert_allclose(prior.decode(prior.mean[None]).cpu().flatten(), mean)
    scale, eye = prior.scale.flatten(), torch.eye(12, dtype=torch.float64, device=device)
    latent = torch.tensor(covariance, device=device) / scale / scale[:, None]
    torch.testing.assert_close(prior.apply_covariance(eye.reshape(-1, 3, 4)).flatten(1), latent)

    vectors = prior.get_spectrum().basis.synthesize(eye)
    torch.testing.assert_close(prior.get_spectrum().basis.analyze(vectors), eye)
    torch.testing.assert_close(vectors @ latent @ vectors.T, prior.get_spectrum().variance.diag())

    draws = prior.draw(4000, make_rng(device))
    assert (draws.flatten(1).T.cov() - latent).abs().max() < 0.1
    exact = draws.flatten(1)[:3] + 1
    exact = torch.linalg.solve(latent + 0.25 * eye, exact.T).T @ latent
    torch.testing.assert_close(
        prior.denoise(draws[:3].float() + 1, 0.5).flatten(1), exact.float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("section", "mean", "covariance"), CASES)
def test_the_posterior_matches_the_closed_form(section, mean, covariance):
    random = np.random.default_rng(1)
    std = np.sqrt(covariance.diagonal())
    matrix = random.normal(size=(4, 12)) * np.divide(1, std, out=np.zeros(12), where=std > 0)
    data = matrix @ mean + random.normal(size=4)
    gain = covariance @ matrix.T @ np.linalg.inv(matrix @ covariance @ matrix.T + 0.09 * np.eye(4))
    posterior_mean = mean + gain @ (data - matrix @ mean)
    posterior_std = np.sqrt((covariance - gain @ matrix @ covariance).diagonal())

    result = zoapmc.solve(
        lambda x: matrix @ x.ravel(), data, noise_std=0.3, shape=(3, 4), prior=section, samples=1000
    )
    samples = result.samples.reshape(-1, 12)[:, std > 0]
    assert np.abs((samples.mean(0) - posterior_mean[std > 0]) / posterior_std[std > 0]).max() < 0.15
    np.testing.assert_allclose(samples.std(0), posterior_std[std > 0], rtol=0.1)


def test_csv_files_with_headers_and_blanks_are_read(build, tmp_path):
    (tmp_path / "c.csv").write_text("a;b;\n4;1,5;\n1,5;9;\n;;\n")
    (tmp_path / "e.csv").write_text("real_name,a,b\n0,1,7\n1,3,7\nbase,2,7\n")
    (tmp_path / "t.csv").write_text("day\n0\n\n3\n")
    for section, scale, correlation in [
        ({"type": "gaussian", "covariance": "c.csv"}, [2, 3], 0.25),
        ({"type": "gaussian", "covariance": [[4, 1.5], [1.5, 9]]}, [2, 3], 0.25),
        ({"type": "ensemble", "file": {"file": "e.csv", "columns": ["a", "b"]}}, [1, 1], 0),
        (
            {
                "type": "gaussian-field",
                "coordinates": "t.csv",
                "correlation_length": 3,
                "kernel": "exponential",
            },
            [1, 1],
            np.exp(-1),
        ),
    ]:
        prior = build((2,), **section)
        np.testing.assert_allclose(prior.scale, scale)
        assert prior.apply_covariance(torch.eye(2).double())[0, 1] == pytest.approx(correlation, abs=1e-9)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "gaussian", "covariance": [1, 1]}, r"shape \[2\], but .* need \[2, 2\]"),
        ({"type": "gaussian", "covariance": [[1, 0], [0.5, 1]]}, "not symmetric: see row 0, column 1"),
        ({"type": "gaussian", "covariance": [[1, 2], [2, 1]]}, "not positive semidefinite"),
        ({"type": "gaussian", "covariance": [[1, 0], [0, -1]]}, "cell 1 a negative variance"),
        ({"type": "gaussian", "covariance": np.full((2, 2), np.nan)}, "NaN"),
        (
            {"type": "ensemble", "file": np.ones((2, 5))},
            r"shape \[2, 5\], but an ensemble needs \[count, 2\]",
        ),
        ({"type": "ensemble", "file": np.ones((1, 2))}, "two or more"),
        ({"type": "ensemble", "file": np.full((7, 2), 0.1)}, "no variance"),
        (
            {"type": "gaussian-field", "coordinates": np.ones((3, 2)), "correlation_length": 1},
            "a row for each",
        ),
        ({"type": "gaussian-field", "coordinates": np.eye(2), "correlation_length": [1] * 3}, "the 2 axes"),
    ],
)
def test_invalid_settings_raise_job_error(build, section, message):
    with pytest.raises(JobError, match=message):
        build((2,), **section)


def test_the_size_limit_applies_to_each_correlated_block(build, monkeypatch):
    monkeypatch.setattr(covariance_module, "MAX_BLOCK_SIZE", 2)
    matrix = np.kron(np.eye(2), [[1, 0.5], [0.5, 1]])
    assert build((4,), type="gaussian", covariance=matrix).get_spectrum().variance.max() == pytest.approx(1.5)
    with pytest.raises(JobError, match="links 4 cells"):
        build((4,), type="gaussian", covariance=matrix + 0.1)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_vecchia_approximation_is_consistent_and_matches_the_kernel(build, device, monkeypatch, axes):
    monkeypatch.setattr(gaussian_field, "MAX_DENSE_POINTS", 0)
    monkeypatch.setattr(scattered, "MAX_CLUSTERS", 100)
    random = np.random.default_rng(axes)
    points = random.normal(size=(603, axes)) * 10 ** random.uniform(-1, 0, (603, 1))
    points[:3] = points[3]
    prior = build((603,), device, type="gaussian-field", coordinates=points, correlation_length=0.5)
    eye = torch.eye(603, dtype=torch.float64, device=device)
    actual = prior.apply_covariance(eye)
    np.testing.assert_allclose(
        actual.cpu(), compute_matern(2 * points, 2 * points), atol=0.05 if axes == 3 else 0.02
    )

    draws = prior.draw(3000, make_rng(device))
    assert ((draws.T.cov() - actual) / ((1 + actual**2) / 3000).sqrt()).abs().max() < 5
    sigma = torch.tensor([0.01, 0.3, 10.0], dtype=torch.float64, device=device)
    x = draws[:3] + sigma[:, None] * torch.randn(3, 603, generator=make_rng(device), device=device)
    exact = torch.linalg.solve(actual + sigma[:, None, None] ** 2 * eye, x) @ actual
    assert ((prior.denoise(x, sigma) - exact).abs().amax(1) < 0.01 * sigma.clamp(max=1)).all()

    spectrum = prior.get_spectrum()
    vectors = spectrum.basis.synthesize(eye)
    torch.testing.assert_close(vectors @ vectors.T, eye)
    torch.testing.assert_close(spectrum.basis.analyze(vectors), eye)
    assert (spectrum.variance / (vectors @ actual @ vectors.T).diagonal()).log().abs().max() < 1
    assert spectrum.variance[:20].sum() > 0.85 * torch.linalg.eigvalsh(actual)[-20:].sum()


class TensorSizeRecorder(TorchDispatchMode):
    """Records the size of the largest tensor created."""

    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_field_on_50_000_points_forms_no_dense_matrix(build, monkeypatch):
    monkeypatch.setattr(scattered, "MAX_CLUSTERS", 128)
    points = np.random.default_rng(0).random((50_000, 2)) * 3000
    tracemalloc.start()
    with TensorSizeRecorder() as recorder:
        prior = build((50_000,), type="gaussian-field", coordinates=points, correlation_length=300)
        actual = prior.apply_covariance(torch.eye(5, 50_000, dtype=torch.float64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recorder.size < 100 * 50_000 and peak < 1000 * 8 * 50_000
    np.testing.assert_allclose(actual, compute_matern(points[:5] / 300, points / 300), atol=0.01)


def test_bounds_satisfied_by_all_members_preserve_the_ensemble_moments():
    make_rng = np.random.default_rng(0)
    members = (make_rng.normal(size=(60, 400)) + 0.5 * make_rng.normal(size=(60, 1))).clip(-2, 3)
    job = {"unknown": {"shape": [400], "bounds": [-2, 3]}, "prior": {"type": "ensemble", "file": members}}
    samples = zoapmc.run(job | {"sampler": {"samples": 4000}}).samples
    assert samples.min() > -2 and samples.max() < 3
    np.testing.assert_allclose(samples.mean(0), members.mean(0), atol=0.1)
    assert np.mean(samples.std(0) / members.std(0, ddof=1)) == pytest.approx(1, abs=0.02)
    assert np.abs(np.corrcoef(samples.T) - np.corrcoef(members.T)).mean() < 0.025
