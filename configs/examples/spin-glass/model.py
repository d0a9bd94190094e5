import numpy as np

rng = np.random.default_rng(0)
COUPLINGS = np.triu(rng.normal(0, 0.4, (20, 20)), 1)
FIELDS = rng.normal(0, 0.5, 20)


def log_density(x):
    """Return the unnormalised log-density of binary `x` of shape (n, 20). A value of -inf forbids a state."""
    spins = 2.0 * x - 1
    return ((spins @ COUPLINGS) * spins).sum(1) + spins @ FIELDS
