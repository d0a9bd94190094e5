"""The separate modes among the samples of a diffusion: whether there are any, and their weights."""

import math

import torch
from torch import Tensor

from zoapmc.inference.guided_chains import GuidedChains
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.numerics.modes import Region, separate_modes

MAX_WEIGHTED_SIZE = 2048
"""The largest unknown whose modes a diffusion can weight. Beyond it they lie too far apart."""
TOO_LARGE_REASON = (
    "At this size, this prior and likelihood have only an approximate sampler, so the spread and the "
    "weights of separate modes may be wrong. Compare runs with two seeds."
)


def find_unweighted_modes_reason(request: SamplingRequest) -> str | None:
    """Return why a diffusion is inexact, if the prior may have modes that it is too large to weight."""
    prior = request.problem.prior
    needs_weights = prior.sampling_settings.weights_modes and not prior.is_gaussian
    return TOO_LARGE_REASON if needs_weights and len(prior.mean) > MAX_WEIGHTED_SIZE else None


def estimate_cost_std(cost: float) -> float:
    """Return the standard deviation of `cost` between chains in one mode.

    A cost is half a sum of squares, so its standard deviation grows as its square root.
    """
    return math.sqrt(2 * abs(cost) + 10)


def compute_separated_fraction(surrogate: SurrogateLikelihood, x: Tensor) -> float:
    """Return the fraction of the samples that fit much better than the midpoint to their neighbour does."""
    misfits, midpoint_misfits = (
        surrogate.likelihood.compute_misfit(surrogate.model.predict(rows))
        for rows in (x, (x + x.roll(1, 0)) / 2)
    )
    worst = misfits.maximum(misfits.roll(1))
    return float((midpoint_misfits > worst + 2 * estimate_cost_std(float(worst.median()))).double().mean())


def compute_mode_weights(chains: GuidedChains) -> tuple[Tensor, float]:
    """Return each chain's log weight, and the total weight outside the dominant mode.

    A log weight is minus the mode's mean cost relative to the largest mode, shrunk by its standard error.
    """
    x, costs, log_weights = chains.x, chains.costs, torch.zeros_like(chains.costs)
    regions = separate_modes(chains.early_estimates, Region(x), torch.ones_like(x[0]).diag())
    masks = [region.confine_energy(lambda x: 0 * x[:, 0])(x).isfinite() for region in regions]
    largest = max(masks, key=lambda mask: int(mask.sum()))

    def compute_standard_error(mask: Tensor) -> float:
        return float(costs[mask].std()) / math.sqrt(len(chains.ancestors[mask].unique()))

    for mask in masks:
        if excess := float(costs[mask].mean() - costs[largest].mean()):
            margin = 2 * math.hypot(compute_standard_error(mask), compute_standard_error(largest))
            log_weights[mask] = -excess * max(0.0, 1 - (margin / excess) ** 2)
    return log_weights, 1 - max(float(log_weights.softmax(0)[mask].sum()) for mask in masks)
