"""Distances between two sets of points, as Carter et al. (arXiv 2602.05961) define them."""

from collections.abc import Iterator

import torch
from torch import Tensor

EPSILON = 1e-3
SINKHORN_ITERATIONS = 100
PRUNING_MARGIN = 0.4
"""The change in the potentials at which the pairs with non-negligible weight are selected again."""


def _iterate_distance_blocks(a: Tensor, b: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield row slices of `a` and their squared distances to `b`."""
    squared_norms, size = b.square().sum(1), max(1, (1 << 20) // len(b))
    for start in range(0, len(a), size):
        rows = slice(start, start + size)
        yield (
            rows,
            torch.addmm(squared_norms, a[rows], b.T, alpha=-2).add_(a[rows].square().sum(1, keepdim=True)),
        )


def _compute_soft_minimum(values: Tensor, groups: Tensor, count: int) -> Tensor:
    minimum = values.new_full((count,), torch.inf).scatter_reduce(0, groups, values, "amin")
    terms = ((minimum[groups] - values) / EPSILON).clamp_min(-100).exp()
    return minimum - EPSILON * values.new_zeros(count).index_add(0, groups, terms).log()


def _select_near_pairs(a: Tensor, b: Tensor, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, columns and costs of pairs whose weight can reach e⁻⁵⁰ within `PRUNING_MARGIN`."""
    pairs = []
    for rows, cost in _iterate_distance_blocks(a, b):
        i, j = (cost - g.to(a) < f[rows, None].to(a) + PRUNING_MARGIN + 50 * EPSILON).nonzero().T
        pairs.append((i + rows.start, j, (a[rows][i].double() - b[j]).square().sum(1)))
    i, j, cost = (torch.cat(part) for part in zip(*pairs, strict=True))
    return i, j, cost


def compute_sinkhorn(samples: Tensor, reference: Tensor) -> float:
    """Return the plan's squared-distance cost after 100 iterations from zero potentials, `samples` first.

    At this ε nearly every pair has no weight. Leaving those out, and merging equal points, gives the
    dense iteration's result in a small fraction of its time and memory.
    """
    (a, a_counts), (b, b_counts) = (x.unique(dim=0, return_counts=True) for x in (samples, reference))
    a_mass, b_mass = (EPSILON * (n.double() / n.sum()).log() for n in (a_counts, b_counts))
    f = torch.cat([cost.amin(1) for _, cost in _iterate_distance_blocks(a, b)])
    g = torch.cat([(cost - f).amin(1) for _, cost in _iterate_distance_blocks(b, a)])
    pruned_potentials = f.double(), g.double()
    i, j, cost = _select_near_pairs(a, b, f, g)
    g = EPSILON * b_counts.double().log()
    for _ in range(SINKHORN_ITERATIONS):
        f = a_mass + _compute_soft_minimum(cost - g[j], i, len(a))
        g = b_mass + _compute_soft_minimum(cost - f[i], j, len(b))
        if (f - pruned_potentials[0]).max() + (g - pruned_potentials[1]).max() > PRUNING_MARGIN:
            pruned_potentials = f, g
            i, j, cost = _select_near_pairs(a, b, f, g)
    return float((cost * ((f[i] + g[j] - cost) / EPSILON).exp()).sum())


def compute_mmd(samples: Tensor, reference: Tensor) -> float:
    """Return the maximum mean discrepancy, with a Gaussian kernel of median-distance bandwidth.

    Two sets of n points from one distribution give about √(2/n).
    """
    bandwidth = torch.pdist(torch.cat([samples[:1000], reference[:1000]])).median().clamp_min(1e-3)

    def sum_kernel(a: Tensor, b: Tensor) -> float:
        return sum(
            float(cost.div_(-2 * bandwidth**2).clamp_(-50, 0).exp_().sum())
            for _, cost in _iterate_distance_blocks(a, b)
        )

    within = sum(sum_kernel(x, x) / (len(x) * (len(x) - 1)) for x in (samples, reference))
    return float(max(within - 2 * sum_kernel(samples, reference) / (len(samples) * len(reference)), 0) ** 0.5)
