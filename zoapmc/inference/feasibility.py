"""A penalty on the region in which the simulator fails, by logistic regression with a quadratic kernel."""

import torch
from torch import Tensor

from zoapmc.inference.penalties import Penalty
from zoapmc.models.dataset import Dataset
from zoapmc.models.normalization import Normalization

MAX_POINT_COUNT = 600
NEWTON_STEP_COUNT = 30
LINEAR_VARIANCE = 1e4
QUADRATIC_VARIANCE = 100.0
"""The prior variances of the log odds' coefficients, for inputs of unit variance."""
FREE_LOG_ODDS = 1.0
"""The log odds of failure up to which there is no penalty, so that it leaves the true boundary to queries."""


def build_failure_penalty(normalization: Normalization, dataset: Dataset) -> Penalty:
    """Return a penalty that is zero unless the newest queries of `dataset` show that a point would fail."""
    inputs = normalization.to_inputs(dataset.points[-MAX_POINT_COUNT:])
    center = inputs.median(0).values
    scale = (inputs - center).abs().median(0).values.clamp(min=1e-12)
    known = (inputs - center) / scale
    weights = _fit_logistic(_apply_kernel(known, known), (~dataset.has_succeeded[-MAX_POINT_COUNT:]).double())

    def compute_penalty(x: Tensor) -> Tensor:
        log_odds = _apply_kernel((normalization.to_inputs(x) - center) / scale, known) @ weights
        return (log_odds - FREE_LOG_ODDS).clamp(min=0).square() / 8

    return compute_penalty


def _apply_kernel(a: Tensor, b: Tensor) -> Tensor:
    products = a @ b.T
    return LINEAR_VARIANCE * (1 + products) + QUADRATIC_VARIANCE * products.square() / a.shape[1]


def _fit_logistic(gram: Tensor, labels: Tensor) -> Tensor:
    """Return the kernel's weights, by Newton's method (Rasmussen and Williams 2006, algorithm 3.1)."""
    weights, identity = torch.zeros_like(labels), torch.ones_like(labels).diag()
    for _ in range(NEWTON_STEP_COUNT):
        log_odds = gram @ weights
        probabilities = log_odds.sigmoid()
        curvatures = probabilities * (1 - probabilities)
        targets = curvatures * log_odds + labels - probabilities
        weights = weights.lerp(torch.linalg.solve(identity + curvatures[:, None] * gram, targets), 0.7)
    return weights
