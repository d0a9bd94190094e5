"""Quick estimates of the posterior under an affine model, for optimisers. They make no query."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.conditioning import condition_prior
from zoapmc.inference.guided_chains import run_guided_chains
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.inference.methods.linear_diffusion import run_svd_diffusion

SEARCH_CHAIN_COUNT = 4
SEARCH_LEVEL_COUNT = 30
EXPENSIVE_CHAIN_COUNT = 2
"""One antithetic pair, for an expensive denoiser in the singular basis."""
FINE_LEVEL_COUNT = 40
COARSE_LEVEL_COUNT = 14
MIN_COARSE_CHI2 = 300
"""The reduced χ² at the model's point above which `COARSE_LEVEL_COUNT` suffices."""


def estimate_posterior_mean(
    surrogate: SurrogateLikelihood, rng: torch.Generator, initial_scale: float = math.inf
) -> Tensor:
    """Return the approximate posterior mean, of shape (d,), clipped to the bounds."""
    problem = surrogate.problem
    if conditioning := condition_prior(surrogate):
        mean = conditioning.update(problem.prior.mean[None], surrogate.shared_residual)
        return problem.unknown.clip(mean[0])
    anneal = replace(_build_search_anneal(surrogate, rng, initial_scale), is_antithetic=True)
    if not (surrogate.is_quadratic and surrogate.svd):
        return anneal.clip(run_guided_chains(anneal, surrogate).x).mean(0)
    if problem.sampling_settings.is_expensive:
        is_coarse = (
            float(surrogate.likelihood.compute_chi2(surrogate.affine_stage.output[None])) > MIN_COARSE_CHI2
        )
        level_count = COARSE_LEVEL_COUNT if is_coarse else FINE_LEVEL_COUNT
        anneal = replace(anneal, count=EXPENSIVE_CHAIN_COUNT, level_count=level_count)
    return anneal.clip(run_svd_diffusion(anneal, surrogate.svd, surrogate.shared_residual)).mean(0)


def estimate_mode_cost(
    surrogate: SurrogateLikelihood, rng: torch.Generator, initial_scale: float = math.inf
) -> tuple[float, Tensor, float]:
    """Return minus the log evidence of the mode at the model's point, its mean, and its mean variance."""
    chains = run_guided_chains(_build_search_anneal(surrogate, rng, initial_scale), surrogate)
    return float(chains.costs.mean()), chains.x.mean(0), float(chains.x.var(0).mean())


def _build_search_anneal(
    surrogate: SurrogateLikelihood, rng: torch.Generator, initial_scale: float
) -> AnnealingSchedule:
    return AnnealingSchedule.from_request(
        SamplingRequest(surrogate, SEARCH_CHAIN_COUNT, rng, SEARCH_LEVEL_COUNT, initial_scale=initial_scale)
    )
