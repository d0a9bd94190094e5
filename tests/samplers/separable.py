"""Problems whose posterior is a mixture of products over elements, so quadrature applies at any size."""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

NOISE_STD, DEGREES_OF_FREEDOM, COMPONENT_OFFSET, COMPONENT_STD = 0.3, 4, 0.9, 0.7
RESPONSES = {"linear": lambda x: x, "nonlinear": lambda x: x + 0.8 * np.tanh(2 * x)}


@dataclass
class SeparableProblem:
    """Half of the elements are observed through `response`. `mixes_outputs` rotates Gaussian outputs."""

    size: int
    prior: str = "normal"
    likelihood: str = "gaussian"
    response: str = "linear"
    is_bounded: bool = False
    mixes_outputs: bool = False

    def __post_init__(self):
        rng = np.random.default_rng(self.size)
        self.observed_count = self.size // 2
        self.lower_bound = -0.5 if self.is_bounded else -np.inf
        self.means = np.zeros((1, self.size))
        if self.prior == "mixture":
            self.means = np.array([[1.0], [-1.0]]) * np.where(
                np.arange(self.size) < self.observed_count, 0.3 / self.observed_count, COMPONENT_OFFSET
            )
            self.means[:, -1] *= 3 * (not self.is_bounded)
        self.std = COMPONENT_STD if self.prior == "mixture" else 1.0
        outputs = self._compute_outputs(np.abs(rng.normal(0, 0.7, self.observed_count) + 0.5) - 0.5)
        self.data = (
            rng.poisson(outputs).astype(float)
            if self.likelihood == "poisson"
            else rng.normal(outputs, NOISE_STD)
        )
        self.rotation = (
            np.linalg.qr(rng.normal(size=(self.observed_count,) * 2))[0]
            if self.mixes_outputs
            else np.eye(self.observed_count)
        )

    def _compute_outputs(self, x):
        values = RESPONSES[self.response](x)
        return 30 + 5 * values if self.likelihood == "poisson" else values

    def forward(self, x):
        return self._compute_outputs(x[:, : self.observed_count]) @ self.rotation

    def make_job(self, directory, **sampler):
        prior = {"type": "normal", "mean": 0, "std": 1}
        if self.prior == "mixture":
            covariances = np.stack([self.std**2 * np.eye(self.size)] * 2)
            np.savez(directory / "prior.npz", weights=[0.5, 0.5], means=self.means, covariances=covariances)
            prior = {"type": "gaussian-mixture", "file": str(directory / "prior.npz")}
        noise = {} if self.likelihood == "poisson" else {"noise_std": NOISE_STD}
        return {
            "unknown": {
                "shape": [self.size],
                "bounds": [self.lower_bound, np.inf] if self.is_bounded else None,
            },
            "simulator": {"type": "python", "function": self.forward, "batched": True},
            "measurement": {"file": self.data @ self.rotation, "likelihood": self.likelihood, **noise},
            "prior": prior,
            "sampler": {"samples": 500, **sampler},
        }

    def compute_wasserstein_distances(self, samples):
        """Return each element's Wasserstein distance from its true marginal, in units of its std."""
        grid = np.linspace(max(self.lower_bound, -5), 6, 4001)
        outputs, data = self._compute_outputs(grid), self.data[:, None]
        terms = stats.norm.logpdf(grid, self.means[..., None], self.std)
        if self.likelihood == "poisson":
            terms[:, : self.observed_count] += stats.poisson.logpmf(data, outputs.clip(1e-9))
        else:
            noise_distribution = stats.t(DEGREES_OF_FREEDOM) if self.likelihood == "student-t" else stats.norm
            terms[:, : self.observed_count] += noise_distribution.logpdf((outputs - data) / NOISE_STD)
        marginals = np.einsum("k,kcg->cg", softmax(logsumexp(terms, 2).sum(1)), softmax(terms, 2))
        std = np.sqrt(marginals @ grid**2 - (marginals @ grid) ** 2)
        levels = (np.arange(len(samples)) + 0.5) / len(samples)
        quantiles = np.stack([np.interp(levels, row.cumsum(), grid) for row in marginals], 1)
        return np.abs(np.sort(samples, 0) - quantiles).mean(0) / std

    def assert_matches_marginals(self, samples, max_mean_distance=0.12, max_distance=0.3):
        distances = self.compute_wasserstein_distances(samples)
        assert distances.mean() < max_mean_distance and distances.max() < max_distance, (
            distances.mean(),
            distances.max(),
        )
        assert samples.min() > self.lower_bound
