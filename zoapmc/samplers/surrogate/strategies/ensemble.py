"""Few data, and more unknowns than the budget can probe: an ensemble of prior draws.

Draws reach every direction in proportion to its variance, and are too wide for a loose solver to spoil.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.prior_draws import draw_ensemble_members, get_prior_members
from zoapmc.identification.linear.detection import detect_structure
from zoapmc.inference.methods.ensemble_smoother import LeaveOneOutGain, get_ensemble
from zoapmc.models.model import Model
from zoapmc.models.stages.ensemble import EnsembleStage
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import Probes, QueryDesign
from zoapmc.samplers.surrogate.allocation import allocate_corrections, compute_jacobian_budget, has_few_data
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

MIN_JACOBIAN_COUNT = 3
"""The Jacobians that an optimiser needs."""
MAX_MISSED_VARIANCE = 0.1
"""The fraction of the outputs' variance that an affordable Jacobian may miss."""
TRIAL_COUNT = 3
MIN_SIGNAL_TO_NOISE = 100
"""Below this ratio of a response to the simulator's noise, a constant output is no sign of sparsity."""
SETUP_QUERY_COUNT = 32
"""About the most queries that are spent before the first draw."""
PLANNED_CORRECTION_COUNT = 6
MEMBERS_PER_DIRECTION = 100
"""For each direction that the data inform. They put the mean within a tenth of a standard deviation."""


class EnsembleStrategy(Strategy):
    name = "drawing an ensemble"

    def get_default_budget(self, problem: InverseProblem) -> float:
        return compute_jacobian_budget(problem)

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        options, properties = context.options, state.properties
        if (
            not properties
            or properties.is_linear
            or options.uses_autograd
            or options.step_size
            or not has_few_data(context)
        ):
            return False
        min_total = _count_samples(context) + SETUP_QUERY_COUNT
        return min_total <= context.budget.total < MIN_JACOBIAN_COUNT * context.problem.input_size

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Test whether an ensemble is needed, then double it until it is large enough."""
        problem, rng, ensemble = context.problem, context.rng, state.model and get_ensemble(state.model)
        if state.posterior and ensemble:  # a finished run has been given a larger budget
            if context.budget.remaining < 2 * _count_samples(context):  # too few to correct new samples
                return replace(state, phase="done")
            if not self.is_applicable(context, state):
                return replace(state, phase="rejected", model=None)
        if state.member_indices is None:
            if not (yield from _is_jacobian_insufficient(context, state)):
                return replace(state, phase="rejected")
            context.budget.announce(
                min(context.budget.total / 2, MEMBERS_PER_DIRECTION * problem.output_size)
            )
            member_count = max(
                len(members) if members is not None else 0 for members in get_prior_members(problem)
            )
            return replace(
                state, member_indices=torch.randperm(member_count, generator=rng, device=rng.device)
            )
        ensemble = ensemble or EnsembleStage(problem.prior.mean.expand(0, -1), problem.data.expand(0, -1))
        if (count := _count_further_members(context, state.member_indices, ensemble)) <= 0:
            return (
                replace(state, phase="sampling")
                if len(ensemble.members) > 1
                else replace(state, phase="rejected", model=None)
            )
        points = draw_ensemble_members(problem, state.member_indices, count, rng)
        outputs = yield Probes(points)
        points, outputs = (rows[~outputs[:, 0].isnan()] for rows in (points, outputs))
        ensemble = EnsembleStage(
            torch.cat([ensemble.members, points]), torch.cat([ensemble.outputs, outputs])
        )
        diagnostics = state.diagnostics | {"prior_draws": len(ensemble.members)}
        if len(ensemble.members) > 1:
            diagnostics["informed_directions"] = round(
                LeaveOneOutGain(problem, ensemble).informed_direction_count, 1
            )
        return replace(
            state,
            model=Model((ensemble,)),
            member_indices=state.member_indices[count:],
            diagnostics=diagnostics,
        )


def _count_samples(context: DesignContext) -> int:
    return allocate_corrections(context, is_linear=False)[0]


def _count_further_members(context: DesignContext, member_indices: Tensor, ensemble: EnsembleStage) -> int:
    """Up to half of the budget is left for corrections. An ensemble prior limits the count."""
    problem, budget, size, sample_count = (
        context.problem,
        context.budget,
        len(ensemble.members),
        _count_samples(context),
    )
    limits = [
        size,
        budget.remaining
        - sample_count * min(PLANNED_CORRECTION_COUNT, int(budget.total / 2.2 / sample_count)),
    ]
    limits.append(problem.max_memory_bytes / 32 / (problem.input_size + problem.output_size) - size)
    if size > 1:
        limits.append(
            MEMBERS_PER_DIRECTION * LeaveOneOutGain(problem, ensemble).informed_direction_count - size
        )
    if all(members is not None for members in get_prior_members(problem)):
        limits.append(len(member_indices))
    return int(min(budget.remaining, max(min(limits), sample_count - size)))


def _is_jacobian_insufficient(context: DesignContext, state: SurrogateState) -> QueryDesign[bool]:
    """Return True if the affordable basis vectors miss much of the Jacobian, and it has no structure."""
    problem, properties, estimator = context.problem, state.get_properties(), JacobianEstimator(context)
    rank = int(context.budget.total / MIN_JACOBIAN_COUNT)
    estimate = yield from estimator.start(problem.unknown.clip(problem.prior.mean), properties)
    coefficients = problem.draw_spectral_coefficients(TRIAL_COUNT, context.rng)
    missed = coefficients.index_fill(1, estimator.basis_order[:rank], 0)
    directions = problem.prior.spectrum.basis.synthesize(torch.cat([missed, coefficients - missed]))
    for (_, elements), members in zip(
        problem.unknown.split(directions), get_prior_members(problem), strict=True
    ):
        if members is not None and 2 * TRIAL_COUNT < len(members) < elements.shape[1]:
            elements[:TRIAL_COUNT] += _estimate_unspanned_components(members)
    derivatives = yield from estimator.build_differences(estimate).estimate_derivatives(directions)
    squares = (derivatives * properties.inverse_noise_std).square().mean(1)
    if not squares[:TRIAL_COUNT].nansum() > MAX_MISSED_VARIANCE * squares.nansum():
        return False
    signal = float((squares.sqrt() / directions.abs().amax(1)).nanmean())
    if (
        not context.options.detects_structure
        or signal < MIN_SIGNAL_TO_NOISE * properties.derivative_noise_std
    ):
        return True
    structure = yield from detect_structure(estimator.build_linear_map(estimate, math.inf), context.rng)
    return not structure or structure.query_count > rank / 2


def _estimate_unspanned_components(members: Tensor) -> Tensor:
    """Return what new realisations would have outside the span of `members`, from some that are held out."""
    new = (members[:TRIAL_COUNT] - members[TRIAL_COUNT : 2 * TRIAL_COUNT]) / math.sqrt(2)
    known = members[2 * TRIAL_COUNT :] - members[-1]
    return new - new @ known.T @ torch.linalg.pinv(known @ known.T, hermitian=True) @ known  # type: ignore[no-any-return]
