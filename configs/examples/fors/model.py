import numpy as np
import torch

rng = np.random.default_rng(0)
COEFFICIENTS = np.array([1.0, -2.0, 0.5, 0.0, 0.02])
FEATURES = rng.normal(size=(100, 5)) * [1, 1, 1, 1, 50]
SIGNS = np.where(rng.logistic(size=100) < FEATURES @ COEFFICIENTS, 1.0, -1.0)


def log_density(x):
    """Return the log-posterior of a tensor `x` of shape (n, 5). Each coefficient's prior is N(0, 5²)."""
    margins = x @ x.new_tensor(FEATURES.T * SIGNS)
    return torch.nn.functional.logsigmoid(margins).sum(1) - (x / 5).square().sum(1) / 2
