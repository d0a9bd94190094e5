"""Markov chains grouped by posterior mode, with the evidence of each mode."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.linalg import resample
from zoapmc.numerics.modes import MIN_CHAIN_COUNT
from zoapmc.result import Check

NEGLIGIBLE_LOG_WEIGHT = 12.0
"""A mode is negligible if its normalised log weight is below minus this."""
MIN_CHECKED_WEIGHT = 0.02
"""The autocorrelation of a mode with a smaller weight is not checked."""
MAX_AUTOCORRELATION = 0.5
MAX_WEIGHT_DIFFERENCE = 0.15
"""Between two independent estimates of a mode's weight."""


@stored
class LaplaceApproximation:
    mean: Tensor
    covariance_factor: Tensor


@stored
class ModePopulation:
    x: Tensor
    covariance_factor: Tensor
    step_size: float
    log_evidences: tuple[float, ...] = (0.0,)
    """Independent estimates of the mode's log evidence."""
    autocorrelation: float = math.nan
    is_initializer: bool = False
    """Whether the chains only mark where a mode may be, and are not samples of it."""


Populations = tuple[ModePopulation, ...]


def compute_log_weights(populations: Populations) -> Tensor:
    """Return the normalised log weight of each mode."""
    return _stack_log_evidences(populations).logsumexp(1).log_softmax(0)


def select_significant(populations: Populations) -> Populations:
    """Return the populations whose weight is not negligible. `populations` may be empty."""
    log_weights = compute_log_weights(populations).tolist() if populations else []
    pairs = zip(populations, log_weights, strict=True)
    return tuple(population for population, log_weight in pairs if log_weight > -NEGLIGIBLE_LOG_WEIGHT)


def draw_chains(population: ModePopulation, count: int, rng: torch.Generator) -> Tensor:
    """Return `count` chains in random order, with duplicates only if the population has fewer."""
    return population.x[resample(torch.zeros_like(population.x[:, 0]), rng, count)]


def draw_from_populations(
    populations: Populations, count: int, rng: torch.Generator, evenness: float = 0.0
) -> Tensor:
    """Return `count` chains in random order, drawn by the modes' weights to the power 1 − `evenness`."""
    mode_indices = resample((1 - evenness) * compute_log_weights(populations), rng, count)[:count]
    x = populations[0].x.new_empty(count, populations[0].x.shape[1])
    for index, population in enumerate(populations):
        if chain_count := int((mode_indices == index).sum()):
            x[mode_indices == index] = draw_chains(population, chain_count, rng)
    return x


def reweight_populations(populations: Populations, points: Tensor, log_weights: Tensor) -> Populations:
    """Multiply each mode's evidence by the mean importance weight of its chains among `points`.

    Non-finite `log_weights` are ignored. A mode with too few of the points gets the mean over all points.
    """
    is_finite = log_weights.isfinite()

    def reweight(population: ModePopulation) -> ModePopulation:
        selected = log_weights[is_finite & torch.isin(points[:, 0], population.x[:, 0])]
        selected = selected if len(selected) >= MIN_CHAIN_COUNT else log_weights[is_finite]
        shift = float(selected.logsumexp(0)) - math.log(len(selected)) if len(selected) else 0.0
        return replace(population, log_evidences=tuple(value + shift for value in population.log_evidences))

    return tuple(map(reweight, populations))


def compute_autocorrelation(before: Tensor, after: Tensor) -> float:
    """Return the largest correlation or standardised drift of any column between two states of the chains.

    The maximum that independent samples are expected to give is subtracted.
    """
    drift = (after.mean(0) - before.mean(0)).abs() / after.std(0).clamp(min=1e-300)
    correlation = 1 - (after - before).var(0) / (before.var(0) + after.var(0)).clamp(min=1e-300)
    expected_maximum = math.sqrt(2 * math.log(after.shape[1]) / len(after))
    return max(0.0, float(torch.maximum(correlation, drift).max()) - expected_maximum)


def check_autocorrelation(value: float) -> Check:
    reason = (
        f"The Markov chains mixed slowly (autocorrelation {value:.2g}), so the posterior standard deviations "
        "may be wrong. A transform that makes the posterior more nearly Gaussian would help."
    )
    return Check("chain_memory", value, MAX_AUTOCORRELATION, reason)


def check_mode_weights(populations: Populations) -> Check:
    weights = _stack_log_evidences(populations).softmax(0)
    difference = float((weights[:, 0] - weights[:, -1]).abs().max())
    reason = (
        f"Two independent estimates of a mode's weight differ by {difference:.2g}. The locations of the "
        "modes are reliable, but their weights are not."
    )
    return Check("mode_weights", difference, MAX_WEIGHT_DIFFERENCE, reason)


def check_populations(populations: Populations) -> tuple[Check, ...]:
    """Return the checks of the chains' autocorrelation and of the modes' weights."""
    pairs = zip(populations, compute_log_weights(populations).exp(), strict=True)
    values = [population.autocorrelation for population, weight in pairs if weight > MIN_CHECKED_WEIGHT]
    return check_autocorrelation(max(values, default=math.nan)), check_mode_weights(populations)


def _stack_log_evidences(populations: Populations) -> Tensor:
    return populations[0].x.new_tensor([population.log_evidences for population in populations])
