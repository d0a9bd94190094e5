"""SMC and HMC under any model, likelihood and bounds, for a prior with a density. It is exact."""

import math

import torch

from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.population_sampler import CHAIN_COUNT, MAX_BLOCK_COUNT, PopulationSampler
from zoapmc.inference.populations import (
    LaplaceApproximation,
    ModePopulation,
    Populations,
    check_populations,
    select_significant,
)
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.models.likelihood_table import tabulate_likelihood
from zoapmc.numerics.hmc import Energy, Hmc
from zoapmc.numerics.linalg import draw_normal
from zoapmc.problem.noise import ScalarMisfit

MAX_DENSE_WORK = 1 << 19
"""The multiplications that one step of one chain may take."""
CHAIN_WORK_FACTOR = 16
"""A gradient through a chain of stages costs about this many dense products."""
EXPLORATION_RUN_COUNT = 3
"""The independent SMC runs that search for modes."""
DRAFT_BLOCK_COUNT = 2
SAMPLES_PER_REPLICATE = 1024
"""One replicate fixes the weights of modes that mix slowly, however many samples are drawn from it."""
MAX_REPLICATE_COUNT = 4
QUERY_EVENNESS = 0.5
"""The evenness at which queries are drawn, so that minor modes get more of them than their weight."""
INITIAL_TRUST_RADIUS = 0.3
"""In prior standard deviations, how far a mode's linearisation is trusted before a query has tested it."""


def supports_monte_carlo(request: SamplingRequest) -> bool:
    problem, surrogate = request.problem, request.surrogate
    if not problem.has_prior_density:
        return False
    is_small = surrogate.model.normalization is not None or _is_dense_work_affordable(surrogate)
    # A tabulated likelihood has steps, which stall Hamiltonian dynamics.
    return is_small and tabulate_likelihood(surrogate.model, problem) is None


def _is_dense_work_affordable(surrogate: SurrogateLikelihood) -> bool:
    problem, size = surrogate.problem, surrogate.problem.input_size
    if size**2 > MAX_DENSE_WORK:  # decided without the SVD, which is expensive at this size
        return False
    svd = surrogate.svd if surrogate.is_quadratic else None
    work = size * (size + (len(svd.values) if svd else problem.output_size))
    return work * (1 if surrogate.model.affine_stage else CHAIN_WORK_FACTOR) <= MAX_DENSE_WORK


def sample_monte_carlo(request: SamplingRequest) -> Posterior:
    """Return samples from one or more replicates, the worst of their checks, and the first's populations."""
    sampler, count = build_population_sampler(request), request.count
    block_count = DRAFT_BLOCK_COUNT if request.is_draft else MAX_BLOCK_COUNT
    replicates = [
        sampler.sample_modes(_initialize_populations(request, sampler), block_count)
        for _ in range(_count_replicates(request))
    ]
    checks = zip(*map(check_populations, replicates), strict=True)
    worst_checks = tuple(max(alternatives, key=lambda check: check.value) for alternatives in checks)
    draw_count = math.ceil(count / len(replicates))
    replicates[0] = sampler.enlarge(sampler.enlarge(replicates[0], draw_count), draw_count, QUERY_EVENNESS)
    draws = [sampler.draw(populations, draw_count) for populations in replicates]
    return Posterior(
        torch.stack(draws, 1).flatten(0, 1)[:count], worst_checks, replicates[0], MONTE_CARLO.name
    )


def build_population_sampler(request: SamplingRequest) -> PopulationSampler:
    surrogate, penalty = request.surrogate, request.penalty
    is_dense = surrogate.model.affine_stage and surrogate.model.error_factor is None
    misfit = _build_dense_misfit(surrogate) if is_dense else surrogate.compute_misfit
    penalized_misfit: Energy = (lambda x: misfit(x) + penalty(x)) if penalty else misfit
    return PopulationSampler(PriorDensity(request.problem), penalized_misfit, request.rng)


def draw_laplace_populations(
    modes: tuple[LaplaceApproximation, ...], prior: PriorDensity, rng: torch.Generator
) -> Populations:
    """Return chains drawn from each of `modes`, reflected at the bounds.

    Unless the simulator returns a scalar misfit, the covariance comes from a linearisation, so it is shrunk
    to INITIAL_TRUST_RADIUS.
    """
    populations = []
    for mode in modes:
        factor = mode.covariance_factor
        if not isinstance(prior.problem.likelihood, ScalarMisfit):
            relative_variances = torch.linalg.solve(prior.covariance_factor, factor).square().sum(0)
            factor = factor * (1 + relative_variances / INITIAL_TRUST_RADIUS**2).rsqrt()
        x = mode.mean + draw_normal(mode.mean.expand(CHAIN_COUNT, -1), rng) @ factor.T
        populations.append(ModePopulation(prior.problem.unknown.reflect(x), factor, Hmc.step_size))
    return tuple(populations)


def _initialize_populations(request: SamplingRequest, sampler: PopulationSampler) -> Populations:
    """Return the initial populations of chains for `request`.

    The previous chains continue beside new ones, in case an inaccurate model has lost a mode.
    """
    previous = select_significant(request.populations)
    if len(request.modes) == 1 and previous:
        return previous
    if request.modes:
        return previous + draw_laplace_populations(request.modes, sampler.prior, request.rng)
    if _is_log_concave(request):
        return (sampler.temper_from_prior(),)
    return sampler.explore_modes(1 if request.is_draft else EXPLORATION_RUN_COUNT, previous)


def _is_log_concave(request: SamplingRequest) -> bool:
    prior = request.problem.optional_prior
    return bool(prior and prior.is_gaussian) and request.surrogate.is_quadratic and not request.penalty


def _count_replicates(request: SamplingRequest) -> int:
    """Return the number of independent SMC replicates for `request`.

    Only an affine model is cheap enough to replicate. A log-concave posterior has no modes to weight.
    """
    if request.is_draft or not request.surrogate.model.affine_stage or _is_log_concave(request):
        return 1
    return min(MAX_REPLICATE_COUNT, math.ceil(max(request.count, 1) / SAMPLES_PER_REPLICATE))


def _build_dense_misfit(surrogate: SurrogateLikelihood) -> Energy:
    """Return an affine model's misfit through one dense matrix, which is much quicker than its operator."""
    stage, residual = surrogate.affine_stage, surrogate.shared_residual
    identity = torch.ones_like(stage.point).diag()
    if surrogate.is_quadratic and (svd := surrogate.svd):
        matrix, data = svd.to_coordinates(identity) * svd.values, residual.project_data(svd) * svd.values
        return lambda x: (x @ matrix - data).square().sum(1) / 2
    jacobian, scale = stage.operator.apply(identity), float(residual.damping.square().mean())
    return lambda x: (
        scale * surrogate.likelihood.compute_misfit(torch.addmm(stage.output, x - stage.point, jacobian))
    )


MONTE_CARLO = SamplingMethod("monte carlo", supports_monte_carlo, sample_monte_carlo)
