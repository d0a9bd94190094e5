"""Small jobs that many tests share."""

import numpy as np
from scipy.ndimage import gaussian_filter

FIELD_PRIOR = {"type": "gaussian-field", "mean": 0.0, "std": 1.0, "correlation_length": 3}
WHITE_NOISE_PRIOR = {"type": "normal", "mean": 0.0, "std": 1.0}


class RecordingFunction:
    """Wraps `function`, and records a copy of each input."""

    def __init__(self, function):
        self.function, self.inputs = function, []

    def __call__(self, x):
        self.inputs.append(x.copy())
        return self.function(x)


def make_job(function, data, shape, noise=0.1, prior=WHITE_NOISE_PRIOR, **sampler):
    return {
        "unknown": {"shape": shape},
        "simulator": {"type": "python", "function": function},
        "measurement": {"file": np.asarray(data), "noise_std": noise},
        "prior": prior,
        "sampler": sampler,
    }


def make_linear_problem(size=40, outputs=25, noise=0.1, seed=0):
    """Return a dense matrix, its data, and the posterior mean and std under a white noise prior."""
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(outputs, size)) / np.sqrt(size)
    data = rng.normal(matrix @ rng.normal(size=size), noise)
    covariance = np.linalg.inv(np.eye(size) + matrix.T @ matrix / noise**2)
    return matrix, data, covariance @ matrix.T @ data / noise**2, np.sqrt(covariance.diagonal())


def make_smooth_field(side, seed=0):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), 2)
    return field / field.std()


def assert_gaussian(samples, mean, std, tolerance=0.15):
    assert np.sqrt(np.mean(((samples.mean(0) - mean) / std) ** 2)) < tolerance
    assert abs(np.mean(samples.std(0) / std) - 1) < tolerance / 2
