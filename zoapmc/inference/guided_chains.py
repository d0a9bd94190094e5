"""Reverse diffusion of the posterior with a Langevin step at each level (Song et al. 2021, section 4.2).

A chain's cost is the Kullback-Leibler divergence of its path from the prior's (Girsanov), plus its last
misfit. Averaged over a mode, that is minus the log of the mode's evidence.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.guided_denoiser import GuidedDenoiser
from zoapmc.inference.likelihood import SurrogateLikelihood

FORK_FRACTION = 0.45
"""The fraction of the levels after which a chain can be forked."""
MODE_SELECTION_SIGMA = 0.3
"""The level, in prior standard deviations of an element, by which a chain's mode is determined."""


class GuidedChains(NamedTuple):
    x: Tensor
    costs: Tensor
    ancestors: Tensor
    """Chains with the same number were forked from one chain."""
    early_estimates: Tensor
    """The denoised states at `MODE_SELECTION_SIGMA`."""
    fork_states: Tensor
    fork_divergences: Tensor

    def select_rows(self, index: Tensor) -> "GuidedChains":
        return GuidedChains(*(column[index] for column in self))

    def concatenate(self, others: "GuidedChains") -> "GuidedChains":
        return GuidedChains(*map(torch.cat, zip(self, others, strict=True)))


def run_guided_chains(
    anneal: AnnealingSchedule,
    surrogate: SurrogateLikelihood,
    parents: GuidedChains | None = None,
    is_informed: bool = False,
) -> GuidedChains:
    """Run independent chains, or one fork of each of the `parents`.

    With `is_informed` the samples are better, but their costs are comparable only under the same model.
    """
    sigmas, fork_level = anneal.compute_sigmas(), int(FORK_FRACTION * anneal.level_count)
    bounds, momentum = surrogate.problem.unknown.bounds, anneal.draw_noise(len(anneal.prior.mean))
    z, divergences, ancestors = _initialize_chains(anneal, parents)
    early_estimates, prior_std = z, math.sqrt(float(anneal.prior.spectrum.variance.mean()))
    for level, (sigma, next_sigma) in list(enumerate(pairwise(sigmas)))[fork_level if parents else 0 :]:
        estimate = GuidedDenoiser(anneal, surrogate, bounds, sigma).denoise(z, is_informed)
        if level == fork_level:
            fork = z, divergences
        if sigma > MODE_SELECTION_SIGMA * prior_std:
            early_estimates = estimate.posterior
        shift = estimate.posterior - estimate.prior
        divergences = divergences + shift.square().sum(1) / sigma**2 * math.log(sigma / next_sigma)
        z, momentum = anneal.advance_level(z, momentum, estimate.posterior, sigma, next_sigma)
    x, misfits = GuidedDenoiser(anneal, surrogate, bounds, sigmas[-1]).draw_samples(z)
    costs = (divergences + misfits).nan_to_num(math.inf, math.inf)
    return GuidedChains(x.double(), costs, ancestors, early_estimates.double(), *fork)


def _initialize_chains(
    anneal: AnnealingSchedule, parents: GuidedChains | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the states, the divergences and the ancestors."""
    if parents:
        return parents.fork_states, parents.fork_divergences, parents.ancestors
    z = anneal.origin + anneal.compute_sigmas()[0] * anneal.draw_noise(len(anneal.prior.mean))
    ancestors = torch.randint(1 << 62, (anneal.count,), generator=anneal.rng, device=z.device)
    return z, z.new_zeros(anneal.count).double(), ancestors
