"""Posteriors that are known in closed form or by quadrature, and one way to compare samples with them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal


@dataclass
class Errors:
    weight: float
    """The largest error in a mode's weight."""
    narrowest: float
    widest: float
    """The extreme ratios of a coordinate's standard deviation to the true one."""
    mean: float
    """The largest error in a coordinate's mean, in standard deviations."""

    def __str__(self):
        return (
            f"weights off by {self.weight:.3f}, deviations {self.narrowest:.2f} to {self.widest:.2f}, "
            f"means off by {self.mean:.2f}"
        )


@dataclass
class Posterior:
    """A job with a known posterior. `compute_responsibilities` assigns samples to modes."""

    forward: Callable
    data: np.ndarray
    noise: float
    prior: tuple
    weights: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    compute_responsibilities: Callable
    log_density: Callable

    def make_job(self, directory, seed=0, **sampler):
        np.savez(
            directory / "prior.npz", **dict(zip(("weights", "means", "covariances"), self.prior, strict=True))
        )
        return {
            "unknown": {"shape": [len(self.mean)]},
            "simulator": {"type": "python", "function": self.forward, "batched": True},
            "measurement": {"file": self.data, "noise_std": self.noise},
            "prior": {"type": "gaussian-mixture", "file": str(directory / "prior.npz")},
            "sampler": {"samples": 4000, **sampler},
            "seed": seed,
        }

    def compute_errors(self, samples):
        ratios = samples.std(0) / self.std
        return Errors(
            np.abs(self.compute_responsibilities(samples).mean(0) - self.weights).max(),
            ratios.min(),
            ratios.max(),
            np.abs((samples.mean(0) - self.mean) / self.std).max(),
        )


def _compute_log_terms(x, weights, means, covariances):
    terms = [multivariate_normal(m, c).logpdf(x) for m, c in zip(means, covariances, strict=True)]
    return np.log(weights) + np.stack(terms, -1)


def make_linear_mixture(size, unequal=True, separation=6.0, noise=0.3, seed=0):
    """Return a posterior whose size/2 linear data change weights (0.5, 0.3, 0.2) to (0.2, 0.35, 0.45)."""
    rng = np.random.default_rng([size, seed])
    matrix = rng.normal(size=(size // 2, size)) / np.sqrt(size)
    null_space = np.linalg.svd(matrix)[2][size // 2 :]
    offsets = (
        np.array([[-1.0], [0], [1]]) if size == 2 else rng.normal(size=(3, len(null_space))) / np.sqrt(size)
    )
    means = 0.5 * separation * offsets @ null_space + rng.normal(size=(3, size)) / np.sqrt(size)
    if size == 2:
        means = 0.5 * separation * offsets @ null_space + 0.4 * offsets * matrix / np.linalg.norm(matrix)

    def covariance():
        axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
        return axes * rng.uniform(0.3, 0.7, size) ** 2 @ axes.T

    covariances = np.stack([covariance() for _ in range(3)] if unequal else [covariance()] * 3)
    weights, target_weights = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.35, 0.45])
    predictive = (weights, means @ matrix.T, matrix @ covariances @ matrix.T + noise**2 * np.eye(size // 2))
    distributions = [multivariate_normal(m, c) for m, c in zip(*predictive[1:], strict=True)]

    def compute_log_weights(y):
        terms = np.log(weights) + [distribution.logpdf(y) for distribution in distributions]
        return terms - logsumexp(terms)

    start = distributions[1].rvs(random_state=rng).reshape(-1)
    data = least_squares(
        lambda y: np.r_[compute_log_weights(y) - np.log(target_weights), 0.01 * (y - start)], start
    ).x
    gains = covariances @ matrix.T @ np.linalg.inv(predictive[2])
    posterior = (
        np.exp(compute_log_weights(data)),
        means + np.einsum("kdm,km->kd", gains, data - predictive[1]),
        covariances - gains @ matrix @ covariances,
    )
    mean = posterior[0] @ posterior[1]
    variance = posterior[0] @ ((posterior[1] - mean) ** 2 + np.diagonal(posterior[2], axis1=1, axis2=2))
    return Posterior(
        lambda x: x @ matrix.T,
        data,
        noise,
        (weights, means, covariances),
        posterior[0],
        mean,
        np.sqrt(variance),
        lambda x: softmax(_compute_log_terms(x, *posterior), -1),
        lambda x: logsumexp(_compute_log_terms(x, *posterior), -1),
    )


def build_by_quadrature(forward, data, noise, prior, side):
    """Return a two-dimensional posterior, whose two modes the predicate `side` separates."""

    def log_density(x):
        return logsumexp(_compute_log_terms(x, *prior), -1) - (((forward(x) - data) / noise) ** 2).sum(1) / 2

    def compute_responsibilities(x):
        return np.stack([side(x), ~side(x)], 1).astype(float)

    axis = np.linspace(-5, 5, 1201)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    mass = softmax(log_density(grid))
    mean = mass @ grid
    std = np.sqrt(mass @ (grid - mean) ** 2)
    return Posterior(
        forward,
        np.array(data),
        noise,
        prior,
        mass @ compute_responsibilities(grid),
        mean,
        std,
        compute_responsibilities,
        log_density,
    )


_BIMODAL_PRIOR = (
    np.array([0.6, 0.4]),
    np.array([[0.7, 0.3], [-0.5, -0.4]]),
    np.array([np.eye(2), 0.6 * np.eye(2)]),
)
NONLINEAR = {
    "square": lambda: build_by_quadrature(
        lambda x: np.stack([x[:, 0] ** 2, x[:, 1] + 0.3 * x[:, 0] ** 2], 1),
        [1.5, 0.4],
        0.15,
        _BIMODAL_PRIOR,
        lambda x: x[:, 0] > 0,
    ),
    "product": lambda: build_by_quadrature(
        lambda x: (x[:, 0] * x[:, 1])[:, None], [1.0], 0.1, _BIMODAL_PRIOR, lambda x: x[:, 0] > 0
    ),
    "kink": lambda: build_by_quadrature(
        lambda x: np.stack([np.abs(x[:, 0] - 0.3), np.tanh(x[:, 1])], 1),
        [1.0, 0.3],
        0.05,
        _BIMODAL_PRIOR,
        lambda x: x[:, 0] > 0.3,
    ),
    "sharp": lambda: build_by_quadrature(
        lambda x: np.stack([x[:, 0] ** 2 + x[:, 1] ** 2, x[:, 1] - np.sin(x[:, 0])], 1),
        [2.0, 0.2],
        0.03,
        _BIMODAL_PRIOR,
        lambda x: x[:, 0] > 0,
    ),
}


def make_bimodal_posterior():
    """Return the paper's first experiment: a wide bimodal 2-D prior with a linear simulator."""
    prior = (np.array([0.5, 0.5]), np.array([[-1.8, -1.2], [1.8, 1.2]]), np.array([np.eye(2)] * 2))
    return build_by_quadrature(lambda x: x @ [[0.3], [-0.8]], [0.3], 1.0, prior, lambda x: x[:, 0] > 0)


def compute_relative_fisher_information(samples, posterior):
    """E|∇log(fit) − ∇log(posterior)|² on a grid, under a mixture of two Gaussians fitted to the samples."""
    responsibilities = posterior.compute_responsibilities(samples)
    for _ in range(300):
        means = responsibilities.T @ samples / responsibilities.sum(0)[:, None]
        fit = (
            responsibilities.mean(0),
            means,
            [np.cov(samples.T, aweights=responsibility) for responsibility in responsibilities.T],
        )
        responsibilities = softmax(_compute_log_terms(samples, *fit), -1)
    axis = np.linspace(-7, 7, 281)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    fitted = logsumexp(_compute_log_terms(grid, *fit), -1)
    gradients = np.gradient((fitted - posterior.log_density(grid)).reshape(len(axis), -1), axis, axis)
    return float(softmax(fitted) @ np.square(gradients).sum(0).ravel())
