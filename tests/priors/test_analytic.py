"""The priors that need no training, against closed forms."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial.distance import cdist

from zoapmc.errors import JobError
from zoapmc.prior import GaussianPrior, PriorSpec
from zoapmc.spec import validate_spec
from zoapmc_priors.gaussian_field import DenseField, MatrixFreeField
from zoapmc_priors.kernels import GridKernel

CPU = torch.device("cpu")


@pytest.fixture
def build(tmp_path):
    def build(shape, value_range=None, device=CPU, **section):
        spec = validate_spec(PriorSpec.lookup(section["type"]), section, tmp_path, "job")
        return spec.build(shape, value_range, device)

    return build


def make_rng(device=CPU):
    return torch.Generator(device).manual_seed(0)


def compute_reference_correlations(kernel, shape, lengths):
    """Return the correlation matrix by the general Matérn formula, with the Bessel function."""
    points = np.indices(shape).reshape(len(shape), -1).T / lengths
    r = cdist(points, points)
    if kernel == "gaussian":
        return torch.from_numpy(np.exp(-(r**2) / 2))
    order = {"matern": 1.5, "exponential": 0.5}[kernel]
    z = math.sqrt(2 * order) * np.maximum(r, 1e-20)
    return torch.from_numpy(2 ** (1 - order) / special.gamma(order) * z**order * special.kv(order, z))


def build_grid_field(field, zeros, kernel):
    return field(zeros, zeros + 1, kernel.eigenbasis if field is DenseField else kernel)


def write_mixture(path, size, **changes):
    random = np.random.default_rng(0)
    factors = random.normal(size=(3, size, size)) * np.array([0.1, 0.5, 1])[:, None, None]
    arrays = {
        "weights": np.array([2.0, 5.0, 3.0]),
        "means": 1000 + 2 * random.normal(size=(3, size)),
        "covariances": factors @ factors.transpose(0, 2, 1) + 0.05 * np.eye(size),
    } | changes
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return arrays


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_normal_and_uniform_have_their_distributions(build, device, shape):
    for section, distribution in [
        ({"type": "normal", "mean": 1e-4, "std": 3e-5}, stats.norm(1e-4, 3e-5)),
        ({"type": "uniform", "min": -2, "high": 5}, stats.uniform(-2, 7)),
    ]:
        prior = build(shape, device=device, **section)
        latent = prior.draw(2000, make_rng(device))
        values = prior.decode(latent)
        assert values.shape == (2000, *shape)
        assert stats.kstest(values.cpu().flatten(), distribution.cdf).pvalue > 0.001
        torch.testing.assert_close(prior.encode(values), latent)
        torch.testing.assert_close(prior.denoise(latent, 2.0), latent / 5)


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e6))
def test_uniform_stays_within_its_limits(low, width):
    prior = PriorSpec.lookup("uniform")(type="uniform").build((), (low, low + width), CPU)
    values = prior.decode(torch.linspace(-40, 40, 201, dtype=torch.float64))
    assert (values.diff() >= 0).all()
    assert (values[0], values[-1]) == (low, low + width)
    out_of_range = torch.tensor([-math.inf, low - 1, low + width + 1, math.inf], dtype=torch.float64)
    assert prior.encode(out_of_range).tolist() == [-math.inf, -math.inf, math.inf, math.inf]


def test_mean_and_std_may_be_files_or_lists(build, tmp_path):
    mean = np.arange(6.0).reshape(2, 3)
    np.save(tmp_path / "mean.npy", mean)
    std = [[1, 2, 3], [4, 5, 6]]
    prior = build((2, 3), type="gaussian-field", mean="mean.npy", std=std, correlation_length=2)
    np.testing.assert_allclose(prior.decode(torch.ones(1, 2, 3))[0], mean + std)


@pytest.mark.parametrize(
    ("shape", "section", "message"),
    [
        ((2,), {"type": "normal", "std": 0}, "std must be positive"),
        ((2,), {"type": "normal", "std": math.nan}, "std: .*finite"),
        ((2, 2), {"type": "normal", "mean": [1, 2]}, r"mean has shape \[2\]"),
        ((2,), {"type": "normal", "mean": [1, "a"]}, "real numbers"),
        ((2,), {"type": "normal", "mean": "absent.npy"}, "absent.npy"),
        ((), {"type": "uniform", "low": 0}, "needs 'high', or finite bounds"),
        ((), {"type": "uniform", "low": 1, "high": 1}, "below"),
        ((), {"type": "uniform", "low": 0, "min": 0}, "not both"),
        ((4, 4), {"type": "gaussian-field"}, "correlation_length is missing"),
        ((4, 4), {"type": "gaussian-field", "correlation_length": [1, 2, 3]}, "each of the 2 axes"),
        ((), {"type": "gaussian-field", "correlation_length": 1}, "use 'normal'"),
    ],
)
def test_invalid_settings_raise_job_error(build, shape, section, message):
    with pytest.raises(JobError, match=message):
        build(shape, **section)


grids = st.lists(st.tuples(st.integers(1, 6), st.floats(-1, 3)), min_size=1, max_size=3)


@given(
    st.sampled_from(["matern", "exponential", "gaussian"]),
    grids,
    st.sampled_from([DenseField, MatrixFreeField]),
)
def test_field_products_denoiser_and_spectrum_are_exact(kernel, axes, field):
    shape, lengths = tuple(n for n, _ in axes), [10**power for _, power in axes]
    zeros, expected = (
        torch.zeros(shape, dtype=torch.float64),
        compute_reference_correlations(kernel, shape, lengths),
    )
    prior, eye = (
        build_grid_field(field, zeros, GridKernel(kernel, shape, lengths, CPU)),
        torch.eye(len(expected)).double(),
    )
    torch.testing.assert_close(prior.apply_covariance(eye.reshape(-1, *shape)).flatten(1), expected)

    vectors = prior.get_spectrum().basis.synthesize(eye)
    torch.testing.assert_close(prior.get_spectrum().variance, (vectors @ expected @ vectors.T).diagonal())

    sigma = torch.tensor([0.01, 0.3, 10.0], dtype=torch.float64)
    x = prior.draw(3, make_rng()).flatten(1) + sigma[:, None] * torch.randn(3, len(eye), generator=make_rng())
    exact = torch.linalg.solve(expected + sigma[:, None, None] ** 2 * eye, x) @ expected
    error = prior.denoise(x.reshape(3, *shape), sigma).flatten(1) - exact
    assert (error.abs().amax(1) < 0.01 * sigma.clamp(max=1)).all()


@pytest.mark.parametrize("kernel", ["matern", "exponential", "gaussian"])
@pytest.mark.parametrize(("shape", "lengths"), [((4, 3, 2), [2, 300, 0.5]), ((200,), [1.2])])
@pytest.mark.parametrize("field", [DenseField, MatrixFreeField])
def test_field_draws_have_the_covariance(device, kernel, shape, lengths, field):
    zeros = torch.zeros(shape, dtype=torch.float64, device=device)
    draws = build_grid_field(field, zeros, GridKernel(kernel, shape, lengths, device)).draw(
        4000, make_rng(device)
    )
    expected = compute_reference_correlations(kernel, shape, lengths)
    errors = (draws.flatten(1).T.cov().cpu() - expected) / ((1 + expected**2) / 4000).sqrt()
    assert errors.abs().max() < 5


@pytest.mark.parametrize("length", [5, 1000])
def test_a_matrix_free_field_has_the_expected_increment_variance(build, device, length):
    prior = build(
        (60, 60, 20), device=device, type="gaussian-field", correlation_length=length, kernel="exponential"
    )
    steps = prior.draw(2, make_rng(device)).diff(dim=1)
    assert float(steps.square().mean()) == pytest.approx(2 * -math.expm1(-1 / length), rel=0.03)


def test_mixture_denoiser_is_the_posterior_mean(build, tmp_path, device):
    weights, means, covariances = write_mixture(tmp_path / "prior.npz", 6).values()
    prior = build((2, 3), device=device, type="gaussian-mixture", file="prior.npz")
    assert not isinstance(prior, GaussianPrior)
    sigma = torch.tensor([0.01, 0.3, 1.0, 30.0], dtype=torch.float64, device=device)
    x = torch.randn(4, 2, 3, generator=make_rng(device), device=device).double()
    denoised = prior.denoise(x, sigma)
    torch.testing.assert_close(prior.denoise(x, 0.3)[1], denoised[1])

    scale, densities = prior.scale.flatten().cpu().numpy(), []
    for y, level, estimate in zip(
        prior.decode(x).flatten(1).cpu().numpy(), sigma.tolist(), denoised, strict=True
    ):
        totals = covariances + np.diag((level * scale) ** 2)
        responsibilities = special.softmax(
            np.log(weights)
            + [stats.multivariate_normal(*pair).logpdf(y) for pair in zip(means, totals, strict=True)]
        )
        component_means = means + (covariances @ np.linalg.solve(totals, (y - means)[..., None]))[..., 0]
        np.testing.assert_allclose(
            prior.decode(estimate[None]).flatten().cpu(),
            responsibilities @ component_means,
            atol=1e-8,
            rtol=0,
        )
        densities.append(
            weights @ [stats.multivariate_normal(*p).pdf(y) for p in zip(means, covariances, strict=True)]
        )
    assert np.ptp(prior.compute_log_density(x).cpu().numpy() - np.log(densities)) < 0.05

    assert float(prior.get_spectrum().variance.mean()) == pytest.approx(1)
    assert prior.sigma_min < 0.1 * math.sqrt(0.05) / scale.min()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": np.array([1, -1, 1])}, "negative"),
        ({"means": np.zeros((3, 5))}, "means"),
        ({"covariances": None}, "covariances"),
        ({"covariances": np.tile([[1.0, 2], [2, 1]], (3, 1, 1))}, "semidefinite"),
        ({"covariances": np.tile([[1.0, 0], [0.5, 1]], (3, 1, 1))}, "symmetric"),
    ],
)
def test_an_invalid_mixture_raises_job_error(build, tmp_path, changes, message):
    write_mixture(tmp_path / "prior.npz", 2, **changes)
    with pytest.raises(JobError, match=message):
        build((2,), type="gaussian-mixture", file="prior.npz")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "section"),
    [
        ((), {"type": "normal"}),
        ((2,), {"type": "uniform", "low": 0, "high": 1}),
        ((5,), {"type": "gaussian-field", "correlation_length": 2}),
        ((50, 50), {"type": "gaussian-field", "correlation_length": 2}),
        ((2,), {"type": "gaussian-mixture", "file": "prior.npz"}),
        ((9, 12), {"type": "diffusers", "model": "vorticity"}),
    ],
)
def test_every_prior_preserves_dtype_and_device(build, tmp_path, device, shape, section, dtype):
    write_mixture(tmp_path / "prior.npz", 2)
    x = torch.ones(2, *shape, dtype=dtype, device=device)
    with torch.device("meta"):  # A tensor created without a device argument goes to "meta", and fails.
        prior = build(shape, device=device, **section)
        results = [prior.denoise(x, 0.5), prior.encode(prior.decode(x))]
        results += [prior.get_spectrum().basis.analyze(x.reshape(2, -1)).reshape(x.shape)]
        if isinstance(prior, GaussianPrior):
            results += [prior.apply_covariance(x), prior.draw(2, make_rng(device)).to(dtype)]
        assert prior.get_spectrum().variance.device == prior.mean.device == x.device
    assert {(result.shape, result.dtype, result.device) for result in results} == {(x.shape, dtype, x.device)}
    assert prior.denoise(x[:0], 0.5).shape == (0, *shape)
