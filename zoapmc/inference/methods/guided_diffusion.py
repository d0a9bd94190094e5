"""Guided diffusion for any model, by its Jacobian products alone, after ΠGDM (Song et al. 2023).

Chains that end in inferior modes are replaced, and the remaining modes are weighted by their evidence.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.guided_chains import GuidedChains, run_guided_chains
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.mode_weights import (
    MAX_WEIGHTED_SIZE,
    compute_mode_weights,
    compute_separated_fraction,
    estimate_cost_std,
    find_unweighted_modes_reason,
)
from zoapmc.numerics.linalg import resample
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.result import Check

MIN_CONFIRMING_CHAIN_COUNT = 3
"""The independent chains that must reach the lowest cost."""
MAX_START_COUNT = 4
MAX_FORK_COUNT = 2
WEIGHTING_CHAIN_COUNT = 1024
MIN_WEIGHTING_CHAIN_COUNT = 64
MAX_MINOR_MODE_WEIGHT = 0.02
UNCONFIRMED_REASON = (
    "Too few independent chains reached the best mode, so a better one may have been missed. "
    "Raise sampler.samples."
)
TOO_FEW_SAMPLES_REASON = (
    "The samples lie in separate modes that all fit, and are too few to give their weights. "
    "Look at the samples, not at their mean."
)
APPROXIMATE_WEIGHTS_REASON = (
    "The posterior has separate modes, and a denoiser alone gives their weights only to about 0.1."
)
BLIND_REASON = (
    "Parameters of the forward operator, such as a blur's width, are sampled only approximately, "
    "so their intervals may be too narrow. Fix them if they are known."
)


def _sample(request: SamplingRequest) -> Posterior:
    problem, surrogate, count = request.problem, request.surrogate, request.count
    anneal = AnnealingSchedule.from_request(request)
    is_informed = anneal.settings.uses_informed_estimate and surrogate.is_quadratic
    run_chains = partial(run_guided_chains, surrogate=surrogate, is_informed=is_informed)
    if request.is_draft:
        return Posterior(problem.project_to_bounds(run_chains(anneal).x))
    is_unimodal = problem.prior.is_gaussian and surrogate.is_quadratic
    can_weight = problem.input_size <= MAX_WEIGHTED_SIZE and not is_unimodal
    if can_weight and anneal.settings.weights_modes and count >= MIN_WEIGHTING_CHAIN_COUNT:
        anneal = replace(anneal, count=max(count, WEIGHTING_CHAIN_COUNT))
    pool, confirmation_check = _run_until_confirmed(
        run_chains, anneal, min(MIN_CONFIRMING_CHAIN_COUNT, count)
    )
    x, weights_check = _resample_modes(request, _fork_best(run_chains, anneal, pool, count), can_weight)
    return Posterior(problem.project_to_bounds(x), (confirmation_check, weights_check))


def _select_best(pool: GuidedChains) -> GuidedChains:
    """Return the chains whose cost could be the best mode's. The range of n costs grows as √log n."""
    lowest = float(pool.costs.quantile(0.01, interpolation="lower"))
    cost_range = math.sqrt(2 * math.log(len(pool.x))) * estimate_cost_std(lowest)
    return pool.select_rows(pool.costs <= lowest + cost_range)


def _run_until_confirmed(
    run_chains: Callable[..., GuidedChains], anneal: AnnealingSchedule, required_count: int
) -> tuple[GuidedChains, Check]:
    """Run independent chains until `required_count` are in the best mode, or `MAX_START_COUNT` times."""
    pool = run_chains(anneal)
    for _ in range(MAX_START_COUNT - 1):
        if len(_select_best(pool).x) >= required_count:
            break
        pool = pool.concatenate(run_chains(anneal))
    return pool, Check("unconfirmed_modes", required_count / len(_select_best(pool).x), 1, UNCONFIRMED_REASON)


def _fork_best(
    run_chains: Callable[..., GuidedChains], anneal: AnnealingSchedule, pool: GuidedChains, count: int
) -> GuidedChains:
    """Fork the chains in the best mode, and return at least `count` chains in order of cost."""
    for _ in range(MAX_FORK_COUNT):
        best = _select_best(pool)
        if (missing_count := count - len(best.x)) <= 0:
            break
        ranks = torch.arange(missing_count, device=best.x.device) % len(best.x)
        parents = best.select_rows(best.costs.argsort()[ranks])
        pool = pool.concatenate(run_chains(replace(anneal, count=missing_count), parents=parents))
    return pool.select_rows(pool.costs.argsort(stable=True)[: max(count, len(_select_best(pool).x))])


def _resample_modes(request: SamplingRequest, chains: GuidedChains, can_weight: bool) -> tuple[Tensor, Check]:
    if can_weight and len(chains.x) >= MIN_WEIGHTING_CHAIN_COUNT:
        log_weights, minor_weight = compute_mode_weights(chains)
        x = chains.x[resample(log_weights, request.rng, request.count)]
        return x, Check("mode_shares", minor_weight, MAX_MINOR_MODE_WEIGHT, APPROXIMATE_WEIGHTS_REASON)
    x = chains.x[resample(torch.zeros_like(chains.costs), request.rng, request.count)]
    separated_fraction = compute_separated_fraction(request.surrogate, _align_latents(request.problem, x))
    return x, Check("mode_shares", separated_fraction, MAX_MINOR_MODE_WEIGHT, TOO_FEW_SAMPLES_REASON)


def _align_latents(problem: InverseProblem, x: Tensor) -> Tensor:
    """Remove a known symmetry of the simulator from `x`."""
    part = problem.unknown.parts[0]
    if problem.unknown.has_parts or not part.prior or part.spec.transform:
        return x
    aligned = problem.align_samples(samples := part.to_physical(x).cpu().numpy())
    return x if aligned is samples else part.prior.encode(x.new_tensor(aligned)).flatten(1)


def _find_inexact_reason(request: SamplingRequest) -> str | None:
    is_learned = request.problem.prior.is_learned
    is_blind = is_learned.any() and not is_learned.all() and not request.surrogate.model.affine_stage
    return BLIND_REASON if is_blind else find_unweighted_modes_reason(request)


def _supports(request: SamplingRequest) -> bool:
    return request.problem.optional_prior is not None


GUIDED_DIFFUSION = SamplingMethod(
    "guided diffusion", _supports, _sample, _find_inexact_reason, supports_steps=True
)
