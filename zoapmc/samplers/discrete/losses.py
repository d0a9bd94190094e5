"""Off-policy losses on trajectories' log weights: they are valid for any distribution of trajectories."""

import torch
from torch import Tensor
from torch.nn import functional

HUBER_DELTA = 5.0
"""Errors beyond this many nats count linearly, so that outliers cannot dominate the loss."""


def compute_log_weights(log_r: Tensor, log_ratio: Tensor) -> Tensor:
    """Return log R − `log_ratio`. A state of zero density gets the lowest, so that it becomes less likely."""
    is_feasible = log_r.isfinite()
    lowest = (log_r - log_ratio.detach()).where(is_feasible, torch.inf).min().nan_to_num(posinf=0)
    return log_r.where(is_feasible, lowest - HUBER_DELTA + log_ratio.detach()) - log_ratio


def compute_trajectory_balance_loss(log_weights: Tensor, log_z: Tensor) -> Tensor:
    """Return the mean squared (Huber) distance of `log_weights` from `log_z`."""
    return 2 * functional.huber_loss(log_weights, log_z.expand_as(log_weights), delta=HUBER_DELTA)


def estimate_log_z(log_weights: Tensor) -> Tensor:
    """Return the `log_z` that minimises the trajectory balance loss, for each row: nearly the mean."""
    values = log_weights.detach()
    log_z = values.median(-1, keepdim=True).values
    for _ in range(4):
        weights = HUBER_DELTA / (values - log_z).abs().clamp_min(HUBER_DELTA)
        log_z = (weights * values).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
    return log_z


def compute_log_variance_loss(log_weights: Tensor) -> Tensor:
    """Return the robust variance of `log_weights` along the last axis."""
    return compute_trajectory_balance_loss(log_weights, estimate_log_z(log_weights))


def compute_weighted_cross_entropy(log_weights: Tensor, cross_entropy: Tensor) -> Tensor:
    """WDCE: the denoising loss of the network's own draws, reweighted towards the target."""
    return (log_weights.softmax(0).nan_to_num() * cross_entropy).sum()
