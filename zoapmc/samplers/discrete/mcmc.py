"""Symmetric proposals, Metropolis acceptance, and a cluster move, each on a population of chains."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from zoapmc.samplers.discrete.buffers import EvaluatedStates

MAX_HAMMING_RADIUS = 5
EXTRA_SITE_PROBABILITY = 0.3
SITE_CHANGE_PROBABILITY = 0.2


def draw_other_labels(x: Tensor, categories: int, rng: torch.Generator) -> Tensor:
    if categories == 2:
        return 1 - x
    shift = torch.randint(1, categories, x.shape, generator=rng, device=x.device)
    return ((x + shift) % categories).to(x.dtype)


def propose_hamming_ball(x: Tensor, categories: int, rng: torch.Generator) -> Tensor:
    """Change one site, then another with probability EXTRA_SITE_PROBABILITY, up to MAX_HAMMING_RADIUS."""
    x = x.clone()
    for _ in range(MAX_HAMMING_RADIUS):
        site = torch.randint(x.shape[1], (len(x), 1), generator=rng, device=x.device)
        x.scatter_(1, site, draw_other_labels(x.gather(1, site), categories, rng))
        if torch.rand((), generator=rng, device=x.device) > EXTRA_SITE_PROBABILITY:
            break
    return x


def propose_categorical(x: Tensor, categories: int, rng: torch.Generator) -> Tensor:
    """Change each site with probability SITE_CHANGE_PROBABILITY."""
    changed = torch.rand(x.shape, generator=rng, device=x.device) < SITE_CHANGE_PROBABILITY
    return draw_other_labels(x, categories, rng).where(changed, x)


def accept_proposals(
    chains: EvaluatedStates, proposed: EvaluatedStates, beta: float, rng: torch.Generator
) -> EvaluatedStates:
    """Apply Metropolis–Hastings to the ratio of weights. A chain at zero density accepts any proposal."""
    log_uniform = torch.rand(len(chains), generator=rng, device=rng.device).log()
    log_ratio = proposed.compute_log_weights(beta) - chains.compute_log_weights(beta)
    moved = chains.where(log_ratio <= log_uniform, proposed)
    return replace(moved, log_q=torch.zeros_like(moved.log_q))


def sweep_swendsen_wang(
    x: Tensor, shape: tuple[int, ...], categories: int, coupling: float, rng: torch.Generator
) -> Tensor:
    """Return `x` after one Swendsen-Wang sweep.

    On the periodic lattice of `shape`, each pair of equal neighbours adds `coupling` to log R.
    """
    grid = x.view(-1, *shape)
    site_indices = torch.arange(x.numel(), device=x.device).view_as(grid)
    axes = range(1, grid.ndim)
    equal = torch.stack([grid == grid.roll(1, axis) for axis in axes])
    bonds = equal & (torch.rand(equal.shape, generator=rng, device=x.device) > math.exp(-coupling))
    neighbor_indices = torch.stack([site_indices.roll(1, axis) for axis in axes])
    ends = site_indices.expand_as(bonds)[bonds].cpu().numpy(), neighbor_indices[bonds].cpu().numpy()
    graph = coo_array((np.ones(len(ends[0])), ends), shape=(x.numel(), x.numel()))
    count, clusters = connected_components(graph, directed=False)
    labels = torch.randint(categories, (count,), generator=rng, device=x.device).to(x.dtype)
    return labels[torch.from_numpy(clusters).to(x.device)].view_as(x)
