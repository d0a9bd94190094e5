"""Checks of a trained network's samples, from its importance weights and from the Markov chains."""

import math

import torch
from scipy.special import ndtri
from torch import Tensor

from zoapmc.result import Check
from zoapmc.samplers.discrete.buffers import EvaluatedStates

TRAINING_ADVICE = "Raise sampler.max_queries or sampler.updates."
NO_CHAINS_REASON = "No Markov chain searched for modes that the network may miss. Remove sampler.mcmc: none."
MIN_EXPECTED_DRAWS = 10
"""A state is uncovered if its weight exceeds 1/this of the total weight of the network's draws."""


def compute_check_values(
    proposals: EvaluatedStates, target_draws: EvaluatedStates | None, metrics: dict[str, float]
) -> dict[str, float]:
    """Return the checks' values, from the network's draws, scored draws of the target, and `metrics`."""
    if "log_z" not in metrics:
        return {}
    success_count = int((~proposals.log_r.isnan()).sum())
    check_values = {
        "weight_error": metrics["effective_samples"] ** -0.5,
        "divergence": metrics["log_z"] - metrics["elbo"] + math.log(success_count / len(proposals.feasible)),
    }
    if target_draws:
        max_log_weight = metrics["log_z"] + math.log(success_count / MIN_EXPECTED_DRAWS)
        check_values["missed"] = float((target_draws.compute_log_weights() > max_log_weight).double().mean())
    return check_values


def check_network(check_values: dict[str, float], is_corrected: bool) -> list[Check]:
    """Return the checks of a network. A value that is absent from `check_values` was not measured."""
    if not check_values:
        reason = f"The network's training was not finished and checked. {TRAINING_ADVICE}"
        return [Check("training", math.nan, 0, reason)]
    uncovered_reason = (
        f"The network seldom draws states that the Markov chains visit, so may miss modes. {TRAINING_ADVICE}"
    )
    checks = [
        Check(
            "weight_error",
            check_values["weight_error"],
            0.1,
            f"The effective sample size of the network's weighted draws is below 100. {TRAINING_ADVICE}",
        ),
        Check(
            "missed",
            check_values.get("missed", math.nan),
            0.02,
            uncovered_reason if "missed" in check_values else NO_CHAINS_REASON,
        ),
    ]
    if not is_corrected:
        reason = (
            "These draws are uncorrected, and the network is not close to the target. "
            "Rerun with sampler.correct: true."
        )
        checks.append(Check("divergence", check_values["divergence"], 0.1, reason))
    if "unconfirmed" in check_values:
        reason = "No query was left to confirm the pairwise model at the samples. Raise sampler.max_queries."
        checks.append(Check("unconfirmed", check_values["unconfirmed"], 0, reason))
    return checks


def check_bridge(ends: Tensor, log_r: Tensor | None, chains: EvaluatedStates, categories: int) -> list[Check]:
    """Compare the bridge's terminal states, and `log_r` at other such states, with the Markov chains."""
    reason = "The bridge's terminal distribution differs from the target's. Raise sampler.rounds or updates."
    if not chains or log_r is None:
        return [
            Check(
                "marginals",
                math.nan,
                0,
                f"No Markov chains checked the bridge's terminal states. {TRAINING_ADVICE}",
            )
        ]
    gap = max(
        float(((ends == label).double().mean(0) - (chains.x == label).double().mean(0)).abs().max())
        for label in range(categories)
    )
    sampling_error = -float(ndtri(1e-3 / ends.shape[1] / categories)) / 2
    bridge_log_r, chain_log_r = log_r[~log_r.isnan()].sort().values, chains.log_r.sort().values
    thresholds = torch.cat([bridge_log_r, chain_log_r])
    cdfs = [
        torch.searchsorted(values, thresholds, right=True) / max(len(values), 1)
        for values in (bridge_log_r, chain_log_r)
    ]
    return [
        Check("marginals", gap, 0.03 + sampling_error * math.sqrt(1 / len(ends) + 1 / len(chains)), reason),
        Check(  # the Kolmogorov-Smirnov statistic
            "log_density",
            float((cdfs[0] - cdfs[1]).abs().max()),
            0.03 + 1.95 * math.sqrt(1 / max(len(bridge_log_r), 1) + 1 / len(chain_log_r)),
            reason,
        ),
    ]
