"""Other samplers on `known_problems`. Each returns samples, and its own convergence status.

pip install iterative_ensemble_smoother nautilus-sampler pyvbmc
"""

from dataclasses import replace

import numpy as np

MAX_MISFIT_ONLY_SIZE = 10
"""The maximum number of unknowns for the peers that use only the misfit."""


def run_esmda(known, forward, seed, *, steps, queries=5000):
    from iterative_ensemble_smoother import ESMDA

    mean, covariance_factor = known.get_gaussian_prior()
    x = mean + np.random.default_rng(seed).normal(size=(queries // steps, known.size)) @ covariance_factor
    smoother = ESMDA(np.full(len(known.data), known.noise**2), known.data, alpha=steps, seed=seed)
    for _ in range(steps):
        smoother.prepare_assimilation(Y=forward(x).T)
        x = smoother.assimilate_batch(X=x.T).T
    return x, "none"


def run_nautilus(known, forward, seed):
    from nautilus import Sampler

    misfit = replace(known, forward=forward).compute_misfit
    sampler = Sampler(known.marginals.ppf, lambda x: -misfit(x), known.size, 500, vectorized=True, seed=seed)
    is_done = sampler.run(n_eff=1000)
    x, log_weights, _ = sampler.posterior()
    weights = np.exp(log_weights - log_weights.max())
    rows = np.random.default_rng(seed).choice(len(x), 256, p=weights / weights.sum())
    return x[rows], "converged" if is_done else "not converged"


def run_pyvbmc(known, forward, seed):
    from pyvbmc import VBMC

    misfit, marginals = replace(known, forward=forward).compute_misfit, known.marginals

    def log_density(x):
        return float(marginals.logpdf(x.ravel()).sum() - misfit(x.reshape(1, -1))[0])

    start, *limits = (marginals.ppf(probability)[None] for probability in (0.55, 0, 1, 0.16, 0.84))
    posterior, outcome = VBMC(log_density, start, *limits, options={"display": "off"}, seed=seed).optimize()
    return posterior.sample(256)[0], "converged" if outcome["success_flag"] else "not converged"


def select_peers(known):
    """Return the peers that apply to `known`, by name, as (function, required package, keyword arguments)."""
    peers = {}
    is_gaussian = known.prior["type"] in ("normal", "gaussian-field") and not known.bounds
    if is_gaussian and isinstance(known.noise, float) and not known.is_student:
        peers |= {
            f"ES-MDA, {n} steps": (run_esmda, "iterative_ensemble_smoother", {"steps": n}) for n in (4, 8, 16)
        }
    if known.size <= MAX_MISFIT_ONLY_SIZE:
        peers |= {"nautilus": (run_nautilus, "nautilus", {}), "PyVBMC": (run_pyvbmc, "pyvbmc", {})}
    return peers
