"""Reference samplers for `known_problems`. They use gradients and structure that zoapmc never sees."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import log_ndtr, logsumexp, ndtri_exp, softmax

SAMPLE_COUNT = 3000
MAX_RHAT = 1.05


class ConvergenceError(Exception):
    pass


def sample_by_quadrature(misfit, weights, means, std, lower_bound, rng):
    """Sample under a mixture of isotropic Gaussians, where datum i depends only on coordinate i.

    `misfit` takes (points, 1) and gives each datum's, of (points, data).
    """
    grid = np.linspace(max(lower_bound, means.min() - 8 * std), means.max() + 8 * std, 40_001)
    misfit_terms = misfit(grid[:, None]).T
    log_likelihood = -np.pad(misfit_terms, ((0, means.shape[1] - len(misfit_terms)), (0, 0)))
    tables = [log_likelihood - ((grid - mean[:, None]) / std) ** 2 / 2 for mean in means]
    mode_weights = softmax(np.log(weights) + [logsumexp(table, 1).sum() for table in tables])
    pieces = [
        np.stack([rng.choice(grid, count, p=row) for row in softmax(table, 1)], 1)
        for table, count in zip(tables, rng.multinomial(SAMPLE_COUNT, mode_weights), strict=True)
    ]
    return rng.permutation(np.concatenate(pieces))


def sample_by_gibbs(precision, linear_term, rng, chains=500, sweeps=1000):
    """Sample exp(linear_term·x − x·precision·x/2) on x > 0, one coordinate at a time."""
    x, draws = abs(rng.normal(size=(chains, len(linear_term)))), []
    for _ in range(1 + SAMPLE_COUNT // chains):
        for _ in range(sweeps):
            for i, row in enumerate(precision):
                mean, std = x[:, i] + (linear_term[i] - x @ row) / row[i], row[i] ** -0.5
                x[:, i] = mean - std * ndtri_exp(log_ndtr(mean / std) - rng.exponential(size=chains))
        draws.append(x.copy())
    return _check_convergence(np.array(draws[1:]))


def sample_by_hmc(misfit, start, rng, chains=12, leapfrog_steps=24, thinning=2):
    """Sample under a standard normal prior. `misfit` returns values and gradients for rows.

    Chains start about the mode nearest `start`, and the warm-up learns their covariance and step.
    """

    def compute_energy(x):
        value, gradient = misfit(x)
        return value + (x**2).sum(1) / 2, gradient + x

    mode = minimize(
        lambda x: [part[0] for part in compute_energy(x[None])], start, jac=True, method="L-BFGS-B"
    ).x
    offsets = 1e-5 * np.eye(len(mode))
    hessian = (compute_energy(mode + offsets)[1] - compute_energy(mode - offsets)[1]) / 2e-5
    eigenvalues, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    covariance_factor, step = (axes / np.sqrt(eigenvalues.clip(min=1))).T, 0.1
    x = mode + 0.3 * rng.normal(size=(chains, len(mode))) @ covariance_factor

    def run_trajectory(x):
        steps, momentum = step * rng.uniform(0.3, 1.3, (chains, 1)), rng.normal(size=x.shape)
        value, gradient = compute_energy(x)
        initial_energy, proposal = value + (momentum**2).sum(1) / 2, x
        for _ in range(leapfrog_steps):
            momentum = momentum - steps / 2 * gradient @ covariance_factor.T
            proposal = (proposal + steps * momentum @ covariance_factor).clip(
                -50, 50
            )  # such a point is rejected
            value, gradient = compute_energy(proposal)
            momentum = momentum - steps / 2 * gradient @ covariance_factor.T
        is_accepted = initial_energy - value - (momentum**2).sum(1) / 2 > -rng.exponential(size=chains)
        return np.where(is_accepted[:, None], proposal, x), is_accepted.mean()

    for length in (20, 40, 80, 160, 40):
        history = []
        for _ in range(length):
            x, accepted = run_trajectory(x)
            step *= np.exp(0.5 * (accepted - 0.8))
            history.append(x)
        visited = np.concatenate(history)
        sample_weight = len(visited) / (len(visited) + 5 * len(mode))
        covariance_factor = (
            np.linalg.cholesky(
                sample_weight * np.cov(visited.T)
                + (1 - sample_weight) * covariance_factor.T @ covariance_factor
            ).T
            if length > 40
            else covariance_factor
        )
    draws = []
    for _ in range(SAMPLE_COUNT // chains):
        for _ in range(thinning):
            x = run_trajectory(x)[0]
        draws.append(x)
    return _check_convergence(np.array(draws))


def sample_by_smc(log_prior, misfit, x, rng, moves=30):
    """Sequential Monte Carlo from the prior draws x, with differential evolution for its moves."""
    prior, value, beta, size = log_prior(x), misfit(x), 0.0, 0.5
    while beta < 1:
        excess = value - value.min()

        def compute_ess_excess(increment, excess=excess):
            return 1 / (softmax(-increment * excess) ** 2).sum() - 0.6 * len(excess)

        increment = (
            1 - beta
            if compute_ess_excess(1 - beta) > 0
            else brentq(compute_ess_excess, 1e-300, 1 - beta, xtol=1e-300)
        )
        rows = rng.choice(len(x), len(x), p=softmax(-increment * excess))
        x, prior, value, beta = x[rows], prior[rows], value[rows], min(1.0, beta + increment + 1e-15)
        for _ in range(moves if beta < 1 else 15 * moves):
            scale = np.where(rng.random(len(x)) < 0.1, 1, size * rng.lognormal(size=len(x)))
            proposal = x + scale[:, None] * (rng.permutation(x) - rng.permutation(x))
            new_prior, new_value = log_prior(proposal), np.full(len(x), np.inf)
            new_value[new_prior > -np.inf] = misfit(proposal[new_prior > -np.inf])
            is_accepted = new_prior - prior - beta * (new_value - value) > -rng.exponential(size=len(x))
            x[is_accepted], prior[is_accepted], value[is_accepted] = (
                proposal[is_accepted],
                new_prior[is_accepted],
                new_value[is_accepted],
            )
            size *= np.exp(is_accepted.mean() - 0.25)
    return x[:SAMPLE_COUNT]


def _check_convergence(draws):
    """Return `draws` (time, chains, d) as rows. Raise ConvergenceError if the split R-hat is too high."""
    halves = np.concatenate(np.split(draws[len(draws) % 2 :], 2), 1)
    rhat = np.sqrt(halves.var((0, 1)) / halves.var(0, ddof=1).mean(0)).max()
    if not rhat < MAX_RHAT:
        raise ConvergenceError(f"the reference's chains have not converged: R-hat is {rhat:.3f}")
    return draws.reshape(-1, draws.shape[2])
