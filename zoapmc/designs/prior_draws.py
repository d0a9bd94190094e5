"""Space-filling designs from the prior."""

import torch
from torch import Tensor

from zoapmc.inference.annealing import draw_prior
from zoapmc.inference.methods.penalized_hmc import sample_truncated_gaussian
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.numerics.linalg import draw_normal, draw_uniform
from zoapmc.prior import GaussianPrior
from zoapmc.problem.inverse_problem import InverseProblem

EXPENSIVE_LEVEL_COUNT = 16
TAIL_RADIUS = 4.0
"""In prior standard deviations along each principal axis."""


def draw_prior_points(problem: InverseProblem, count: int, rng: torch.Generator) -> Tensor:
    """Return approximate draws of the prior, inside the bounds."""
    if not problem.sampling_settings.is_expensive:
        return PriorDensity(problem).draw(count, rng)
    return problem.project_to_bounds(draw_prior(problem.prior, count, rng, EXPENSIVE_LEVEL_COUNT))


def draw_tail_points(problem: InverseProblem, count: int, rng: torch.Generator) -> Tensor:
    """Return a Latin hypercube (McKay, Beckman and Conover 1979) that reaches far into the prior's tails."""
    density = PriorDensity(problem)
    ranks = draw_uniform(density.mean.expand(count, -1), rng).argsort(0)
    coordinates = TAIL_RADIUS * (2 * (ranks + draw_uniform(ranks.double(), rng)) / count - 1)
    return problem.unknown.reflect(density.mean + coordinates @ density.covariance_factor.T)


def draw_rescaled_points(problem: InverseProblem, count: int, rng: torch.Generator) -> Tensor:
    """Return further draws. A flat prior has no scale, so its draws get a random one."""
    density = PriorDensity(problem)
    scale = 1.0 if problem.optional_prior else 10 ** float(draw_normal(density.mean[0], rng))
    return problem.unknown.reflect(torch.lerp(density.mean, draw_prior_points(problem, count, rng), scale))


def get_prior_members(problem: InverseProblem) -> list[Tensor | None]:
    """Return, for each part, the realisations from which its prior's covariance was estimated, if any."""
    return [prior.members if isinstance(prior, GaussianPrior) else None for prior in problem.prior.priors]


def draw_ensemble_members(
    problem: InverseProblem, member_indices: Tensor, count: int, rng: torch.Generator
) -> Tensor:
    """Return draws of a truncated Gaussian prior.

    A prior's own realisations come first, in the order of `member_indices`. Unlike their combinations they
    are independent, so the spurious correlations of a small ensemble do not narrow the posterior.
    """
    prior, unknown = problem.prior, problem.unknown
    if unknown.bounds:
        x = sample_truncated_gaussian(
            prior.mean[None],
            lambda: prior.draw(count, rng) - prior.mean,
            prior.apply_covariance,
            unknown.bounds,
            rng,
        )[1]
    else:
        x = prior.draw(count, rng)
    for (_, elements), members in zip(unknown.split(x), get_prior_members(problem), strict=True):
        if members is not None:
            indices = member_indices[member_indices < len(members)][:count]
            elements[: len(indices)] = members[indices]
    return unknown.reflect(x)
