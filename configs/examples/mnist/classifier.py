"""Likelihoods from a small digit classifier, trained on MNIST (LeCun and Cortes; CC BY-SA 3.0)."""

from pathlib import Path

import numpy as np
from scipy.special import log_softmax, logsumexp

LIKELIHOOD_EXPONENT = 8  # at 1, one sample in ten is illegible, and classifiers disagree on it
WEIGHTS = {name: w.astype(float) for name, w in np.load(Path(__file__).with_name("classifier.npz")).items()}


def compute_misfit(images, digits):
    """Return the negative log-likelihood of `images`: P(`digits`) raised to `LIKELIHOOD_EXPONENT`."""
    hidden = np.maximum(images.reshape(-1, 784) @ WEIGHTS["w1"].T + WEIGHTS["b1"], 0)
    return -LIKELIHOOD_EXPONENT * logsumexp(
        log_softmax(hidden @ WEIGHTS["w2"].T + WEIGHTS["b2"], axis=1)[:, digits], axis=1
    )


def odd(images):
    return compute_misfit(images, [1, 3, 5, 7, 9])


def even(images):
    return compute_misfit(images, [0, 2, 4, 6, 8])


def seven(images):
    return compute_misfit(images, [7])
