"""Problems whose posteriors can be computed independently. All data are simulated, except `membrane`'s."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from references import sample_by_gibbs, sample_by_hmc, sample_by_quadrature, sample_by_smc
from scipy import stats
from scipy.linalg import cho_solve_banded, cholesky_banded

from zoapmc.jobs.examples import get_example_directory

DEGREES_OF_FREEDOM = 4


@dataclass
class KnownProblem:
    """A problem whose functions take flat rows. Without `data`, `forward` returns the misfit."""

    shape: list[int]
    forward: Callable
    data: np.ndarray | None
    noise: float | str | None
    """A standard deviation, or "poisson"."""
    prior: dict
    """The job's section. A mixture has its arrays in place of a file."""
    budget: int
    reference: Callable | None = None
    """A function that draws reference samples from a random generator."""
    bounds: tuple[float, float] | None = None
    is_student: bool = False

    @property
    def size(self):
        return int(np.prod(self.shape))

    def compute_misfit_terms(self, outputs):
        if self.noise == "poisson":
            return outputs - self.data * np.log(outputs)
        squares = ((outputs - self.data) / self.noise) ** 2
        return (
            (DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(squares / DEGREES_OF_FREEDOM)
            if self.is_student
            else squares / 2
        )

    def compute_misfit(self, x):
        with np.errstate(all="ignore"):
            values = (
                self.forward(x) if self.data is None else self.compute_misfit_terms(self.forward(x)).sum(1)
            )
        return np.nan_to_num(values, nan=1e30, posinf=1e30)

    @property
    def marginals(self):
        """The prior of each coordinate, if they are independent."""
        if self.prior["type"] == "uniform":
            return stats.uniform(
                np.full(self.size, self.prior["low"]), self.prior["high"] - self.prior["low"]
            )
        mean, std = (np.broadcast_to(self.prior[key], self.size) for key in ("mean", "std"))
        return stats.truncnorm(*((end - mean) / std for end in self.bounds or (-np.inf, np.inf)), mean, std)

    def get_gaussian_prior(self):
        """Return a Gaussian prior's mean, and a covariance factor R such that mean + noise·R is a sample."""
        correlation = np.eye(self.size)
        if length := self.prior.get("correlation_length"):
            cells = np.indices(self.shape).reshape(len(self.shape), -1).T
            distance = 3**0.5 * np.linalg.norm(cells[:, None] - cells, axis=2) / length
            correlation = (1 + distance) * np.exp(-distance)
        return np.broadcast_to(self.prior["mean"], self.size), np.linalg.cholesky(correlation).T * self.prior[
            "std"
        ]

    def make_job(self, directory, forward):
        prior, measurement = self.prior, {"file": self.data, "noise_std": self.noise}
        if prior["type"] == "gaussian-mixture":
            np.savez(
                directory / "prior.npz", **{key: prior[key] for key in ("weights", "means", "covariances")}
            )
            prior = {"type": "gaussian-mixture", "file": str(directory / "prior.npz")}
        if self.data is None:
            measurement = {"likelihood": "misfit"}
        elif self.noise == "poisson":
            measurement = {"file": self.data, "likelihood": "poisson"}
        elif self.is_student:
            measurement |= {"likelihood": "student-t", "degrees_of_freedom": DEGREES_OF_FREEDOM}
        return {
            "unknown": {"shape": self.shape, "bounds": self.bounds},
            "simulator": {
                "type": "python",
                "function": lambda x: forward(x.reshape(len(x), -1)),
                "batched": True,
            },
            "measurement": measurement,
            "prior": prior,
        }


def make_normal_prior(mean=0.0, std=1.0):
    return {"type": "normal", "mean": mean, "std": std}


def make_field_prior(std, length):
    return {"type": "gaussian-field", "mean": 0.0, "std": std, "correlation_length": length}


def make_pointwise_problem(
    response, size, observed_count, noise, budget, *, is_rotated=True, modes=None, first=None, **keys
):
    """Return a problem in which each datum is `response` of one, possibly rotated, coordinate.

    `first` fixes the true value of the first coordinate.
    """
    rng = np.random.default_rng([size, observed_count])
    rotation = stats.ortho_group.rvs(size, random_state=rng) if is_rotated else np.eye(size)
    weights, means, std, prior = np.ones(1), np.zeros((1, size)), 1.0, make_normal_prior()
    if modes:
        # The modes are separated mostly in unobserved directions, so that each keeps some weight.
        weights, std = np.array(modes), 0.8
        means = rng.normal(size=(len(modes), size)) * np.where(np.arange(size) < observed_count, 0.15, 1.2)
        covariances = np.stack([std**2 * np.eye(size)] * len(modes))
        prior = {
            "type": "gaussian-mixture",
            "weights": weights,
            "means": means @ rotation,
            "covariances": covariances,
        }
    truth = rng.normal(means[0], std)[:observed_count]
    truth = abs(truth) if keys.get("bounds") else truth
    truth[0] = first or truth[0]
    if noise == "poisson":
        data = rng.poisson(response(truth)).astype(float)
    else:
        errors = (
            rng.standard_t(DEGREES_OF_FREEDOM, observed_count)
            if keys.get("is_student")
            else rng.normal(size=observed_count)
        )
        data = response(truth) + noise * errors
        data[:2] += keys.get("is_student", False) * 15 * noise
    known = KnownProblem(
        [size], lambda x: response(x @ rotation[:observed_count].T), data, noise, prior, budget, **keys
    )
    lower_bound = known.bounds[0] if known.bounds else -np.inf
    known.reference = lambda rng: (
        sample_by_quadrature(
            lambda t: known.compute_misfit_terms(response(t)), weights, means, std, lower_bound, rng
        )
        @ rotation
    )
    return known


def attach_hmc_reference(known, misfit, start):
    """Set an HMC reference, run in whitened coordinates. `misfit` returns values and gradients for rows."""
    mean, covariance_factor = known.get_gaussian_prior()

    def whitened(u):
        with np.errstate(all="ignore"):
            value, gradient = misfit(mean + u @ covariance_factor)
        return value, np.nan_to_num(gradient) @ covariance_factor.T

    known.reference = lambda rng: (
        mean
        + sample_by_hmc(whitened, np.linalg.solve(covariance_factor.T, start - mean), rng) @ covariance_factor
    )
    return known


def simulate_data(known, rng):
    """Set `known.data` from a sample of its Gaussian prior, and return that sample."""
    mean, covariance_factor = known.get_gaussian_prior()
    truth = mean + rng.normal(size=known.size) @ covariance_factor
    known.data = rng.normal(known.forward(truth[None])[0], known.noise)
    return truth


def make_sensor_problem():
    blur = stats.norm.pdf(np.arange(32), np.arange(0, 32, 2)[:, None], 2**0.5) / 2**0.5
    known = KnownProblem([32], lambda x: np.tanh(x @ blur.T), None, 0.005, make_field_prior(1.0, 4), 400)

    def misfit(x):
        y = known.forward(x)
        return known.compute_misfit_terms(y).sum(1), ((y - known.data) / known.noise**2 * (1 - y**2)) @ blur

    return attach_hmc_reference(known, misfit, simulate_data(known, np.random.default_rng(0)))


def make_intensities_problem():
    """x and −x fit equally well, and the prior's mean prefers one by 69 to 31."""
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(240, 40)) / 40**0.5
    centered = KnownProblem([40], lambda x: (x @ matrix.T) ** 2, None, 0.1, make_normal_prior(), 3000)
    truth = simulate_data(centered, rng)
    mean = np.log(69 / 31) / 2 * truth / (truth @ truth)

    def misfit(x):
        t = x @ matrix.T
        return centered.compute_misfit_terms(t**2).sum(1), (
            2 * t * (t**2 - centered.data) / centered.noise**2
        ) @ matrix

    def reference(rng):
        """One mode under the centred prior, and its mirror image, thinned by the ratio of the priors."""
        x = attach_hmc_reference(centered, misfit, truth).reference(rng)
        tilt = x @ mean
        x = x * np.where(rng.logistic(size=len(x)) < 2 * tilt, 1, -1)[:, None]
        return x[rng.random(len(x)) < np.cosh(tilt) / np.cosh(tilt).max()]

    return KnownProblem(
        [40], centered.forward, centered.data, 0.1, make_normal_prior(mean.tolist()), 3000, reference
    )


def make_positive_problem():
    rng = np.random.default_rng(2)
    matrix, noise = rng.exponential(size=(16, 48)) ** 2 / 48, 0.03
    data = rng.normal(matrix @ abs(rng.normal(size=48)), noise)
    reference = partial(sample_by_gibbs, np.eye(48) + matrix.T @ matrix / noise**2, data @ matrix / noise**2)
    return KnownProblem(
        [48], lambda x: x @ matrix.T, data, noise, make_normal_prior(), 200, reference, (0, np.inf)
    )


def attach_elliptic_solver(known, bands, loads, observation_matrix, sensitivity):
    """Set `forward` to observation_matrix·K(x)⁻¹·loads; return the misfit with its adjoint gradient.

    `bands` gives K, and `sensitivity(x, u, v)` the gradient of the sum over the loads of v·K(x)·u.
    """

    def solver(x):
        return partial(cho_solve_banded, (cholesky_banded(bands(x), lower=True), True))

    def evaluate_row(x):
        try:
            solve = solver(x)
            residual = observation_matrix @ (u := solve(loads)) - known.data.reshape(
                len(observation_matrix), -1
            )
            return (residual**2).sum() / 2, -sensitivity(x, u, solve(observation_matrix.T @ residual))
        except (np.linalg.LinAlgError, ValueError):
            return np.inf, np.zeros_like(x)

    known.forward = lambda rows: np.array([(observation_matrix @ solver(x)(loads)).ravel() for x in rows])
    return lambda rows: [
        np.array(part) / known.noise**2 for part in zip(*map(evaluate_row, rows), strict=True)
    ]


def make_aquifer_problem():
    """Heads at 16 wells in three pumping tests, from log conductivity. The west and east edges are at 0."""
    rng, cells = np.random.default_rng(3), np.arange(256).reshape(16, 16)
    first = np.r_[cells[:, :-1].ravel(), cells[:-1].ravel()]
    second = np.r_[cells[:, 1:].ravel(), cells[1:].ravel()]
    boundary_cells, loads = cells[:, [0, -1]].ravel(), np.full((256, 3), 4 / 256)
    loads[rng.choice(256, 3, replace=False), range(3)] -= 2

    def sum_over_cells(faces, edges):
        return np.bincount(np.r_[first, second, boundary_cells], np.r_[faces, faces, edges])

    def bands(x):
        faces, matrix = np.exp((x[first] + x[second]) / 2), np.zeros((17, 256))
        matrix[0], matrix[second - first, first] = (
            sum_over_cells(faces, 2 * np.exp(x[boundary_cells])),
            -faces,
        )
        return matrix

    def sensitivity(x, u, v):
        faces = np.exp((x[first] + x[second]) / 2) * ((u[first] - u[second]) * (v[first] - v[second])).sum(1)
        return sum_over_cells(faces / 2, 2 * np.exp(x[boundary_cells]) * (u * v)[boundary_cells].sum(1))

    known = KnownProblem([16, 16], None, None, 0.02, make_field_prior(1.5, 4), 1200)
    misfit = attach_elliptic_solver(
        known, bands, loads, np.eye(256)[rng.choice(256, 16, replace=False)], sensitivity
    )
    return attach_hmc_reference(known, misfit, simulate_data(known, rng))


def make_membrane_problem():
    """`example:membrane`, with its solver called in this process."""
    directory = get_example_directory("membrane")
    solver = runpy.run_path(str(directory / "serve.py"))
    observation_matrix = (
        np.kron(solver["INTERPOLATION_MATRIX"], solver["INTERPOLATION_MATRIX"])
        .reshape(13, 13, -1)
        .swapaxes(0, 1)
        .reshape(169, -1)
    )
    element = (5 * np.eye(4) - 1 - np.fliplr(np.eye(4))) / 6

    def corners(u):
        u = np.pad(u.reshape(31, 31), 1)
        return np.stack([u[:-1, :-1], u[:-1, 1:], u[1:, :-1], u[1:, 1:]], -1)

    def sensitivity(x, u, v):
        return np.exp(x) * (corners(u) @ element * corners(v)).reshape(8, 4, 8, 16).sum((1, 3)).ravel()

    known = KnownProblem(
        [8, 8], None, np.loadtxt(directory / "deflection.txt"), 0.05, make_normal_prior(4.0, 2.0), 10_000
    )
    misfit = attach_elliptic_solver(
        known, solver["assemble_stiffness_bands"], solver["LOAD"][:, None], observation_matrix, sensitivity
    )
    return attach_hmc_reference(known, misfit, np.zeros(64))


def attach_smc_reference(known, particles=6000):
    marginals = known.marginals

    def reference(rng):
        start = marginals.rvs((particles, known.size), random_state=rng)
        return sample_by_smc(lambda x: marginals.logpdf(x).sum(1), known.compute_misfit, start, rng)

    known.reference = reference
    return known


def integrate_log_populations(log_rates, log_start, interval, count, steps):
    """Prey and predators under Lotka and Volterra's equations, by Ralston's method, of (n, 2·count)."""
    growth, predation, death, feeding = np.exp(log_rates).T
    z, path, h = np.broadcast_to(log_start, (len(log_rates), 2)).T, [], interval / steps

    def compute_rhs(z):
        prey, predators = np.exp(z.clip(-30, 30))
        return np.array([growth - predation * predators, feeding * prey - death])

    for _ in range(count):
        path.append(z)
        for _ in range(steps):
            early = compute_rhs(z)
            middle = compute_rhs(z + h / 2 * early)
            z = z + h * (2 * early + 3 * middle + 4 * compute_rhs(z + 3 * h / 4 * middle)) / 9
    return np.concatenate(path).T.clip(-23, 9)


def make_lotka_volterra_problem():
    forward = partial(integrate_log_populations, log_start=np.log([30, 1]), interval=2.1, count=10, steps=30)
    known = KnownProblem([4], forward, None, 0.1, make_normal_prior([-0.125, -3, -0.125, -3], 0.5), 200)
    known.data = np.random.default_rng(4).normal(forward(np.log([[0.7, 0.1, 0.9, 0.1]]))[0], known.noise)
    return attach_smc_reference(known)


def make_predator_prey_problem():
    """The logarithms of four rates, two starting populations and two noise levels. Only a misfit."""
    truth = np.log([[0.55, 0.028, 0.8, 0.024, 34, 6, 0.25, 0.25]])

    def counts(x):
        return integrate_log_populations(x[:, :4], x[:, 4:6], 1.0, 21, 6).reshape(len(x), 21, 2)

    data = np.random.default_rng(5).normal(counts(truth), 0.25)

    def misfit(x):
        return -stats.norm.logpdf(data, counts(x), np.exp(x[:, None, 6:])).sum((1, 2))

    prior = make_normal_prior(
        np.log([0.8, 0.04, 0.8, 0.04, 10, 10, 0.37, 0.37]).tolist(), [0.5, 0.8, 0.5, 0.8, 1, 1, 1, 1]
    )
    return attach_smc_reference(KnownProblem([8], misfit, None, None, prior, 1000))


def make_slcp_problem():
    """Four draws of a plane Gaussian whose scales are squares, which makes four modes. Only a misfit."""

    def parameters(x):
        return x[:, None, :2], x[:, None, 2:4] ** 2 + 1e-6, np.tanh(x[:, 4:])

    mean, scale, rho = parameters(np.array([[0.7, -2.0, -1.6, -0.9, 0.6]]))
    noise = np.random.default_rng(6).multivariate_normal([0, 0], [[1, rho.item()], [rho.item(), 1]], 4)
    data = mean + scale * noise

    def misfit(x):
        mean, scale, rho = parameters(x)
        u, v = np.moveaxis((data - mean) / scale, 2, 0)
        squares = u**2 + (v - rho * u) ** 2 / (1 - rho**2)
        return (squares / 2 + np.log(scale.prod(2)) + np.log1p(-(rho**2)) / 2).sum(1)

    known = attach_smc_reference(
        KnownProblem([5], misfit, None, None, {"type": "uniform", "low": -3, "high": 3}, 5000)
    )
    tempered = known.reference

    def reference(rng):
        x = tempered(rng)
        x[:, 2:4] *= rng.choice([-1, 1], (len(x), 2))
        return x

    known.reference = reference
    return known


def _clip(t):
    return t.clip(-2, 2)


PROBLEMS = {
    "sensor": make_sensor_problem,
    "clipped-small": partial(make_pointwise_problem, _clip, 3, 3, 0.05, 200, is_rotated=False, first=2.5),
    "clipped": partial(make_pointwise_problem, _clip, 40, 40, 0.05, 1500, is_rotated=False, first=2.5),
    "saturating": partial(make_pointwise_problem, lambda t: np.tanh(1.5 * t), 100, 60, 0.05, 2500),
    "exponential": partial(make_pointwise_problem, np.exp, 200, 80, 0.2, 3000),
    "aquifer": make_aquifer_problem,
    "membrane": make_membrane_problem,
    "intensities": make_intensities_problem,
    "three-modes": partial(
        make_pointwise_problem, lambda t: t + 0.3 * t**3, 64, 24, 0.1, 2000, modes=[0.25, 0.45, 0.3]
    ),
    "weak-data": partial(
        make_pointwise_problem, lambda t: t + 0.15 * np.tanh(2 * t), 40, 40, 0.8, 600, modes=[1.0]
    ),
    "outliers": partial(
        make_pointwise_problem, np.positive, 48, 24, 0.3, 200, modes=[0.2, 0.35, 0.45], is_student=True
    ),
    "few-counts": partial(make_pointwise_problem, lambda t: np.exp(1.3 * t), 60, 40, "poisson", 2000),
    "positive": make_positive_problem,
    "half-seen": partial(
        make_pointwise_problem, np.positive, 40, 10, 0.1, 200, is_rotated=False, bounds=(0, np.inf)
    ),
    "lotka-volterra": make_lotka_volterra_problem,
    "slcp": make_slcp_problem,
    "predator-prey": make_predator_prey_problem,
}
