"""Estimates of log Z and of the network's quality, from its log weights."""

import math

from zoapmc.samplers.discrete.buffers import EvaluatedStates


def compute_metrics(proposals: EvaluatedStates, target_draws: EvaluatedStates | None) -> dict[str, float]:
    """Return the metrics of the network's draws `proposals`, and of scored draws of the target.

    Failed queries are ignored. The ELBO is that of the network's draws, conditional on a positive density.
    """
    success_count = int((~proposals.log_r.isnan()).sum())
    log_weights = proposals.feasible.compute_log_weights()
    if not len(log_weights):
        return {"effective_samples": 0.0}
    ess = 1 / float(log_weights.softmax(0).square().sum())
    metrics = {
        "elbo": float(log_weights.mean()) + math.log(len(log_weights) / success_count),
        "log_z": float(log_weights.logsumexp(0)) - math.log(success_count),
        "log_z_error": max(1 / ess - 1 / success_count, 0) ** 0.5,
        "effective_samples": ess,
    }
    return metrics | {"eubo": float(target_draws.compute_log_weights().mean())} if target_draws else metrics
