"""The steps under one Jacobian, for any prior: towards the posterior mean under a tempered likelihood.

The temperature is the damping times the excess χ², as in regularising Levenberg-Marquardt (Hanke 1997).
A step tries several fractions of the way to that mean.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.optimization.frequency_continuation import FrequencyContinuation
from zoapmc.designs.optimization.optimizer import LevenbergMarquardtState, evaluate_trials
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.posterior_mean import estimate_posterior_mean
from zoapmc.numerics.least_squares import LevenbergMarquardt, Trial
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryDesign

OPTIMIZER = LevenbergMarquardt(tuple(1 / fraction for fraction in (1.0, 0.6, 0.36, 0.15)))
"""Its damping divides the step."""
INITIAL_DAMPING = 4.0
MIN_DAMPING = 0.05
DAMPING_RATIO = 1.5
MAX_EARLY_DAMPING_DROP = 8
"""While steps make good progress, the damping falls by at most this factor."""
MAX_INDEPENDENT_OUTPUTS = 1024
"""The model's errors are correlated, so more outputs than this do not make it more reliable."""
SLOW_PROGRESS = 0.25
STALLED_PROGRESS = 0.05
"""Fractions of the reducible misfit that the steps under one Jacobian remove."""
MIN_EXPENSIVE_RANK = 64
MAX_STEP_COUNT = 3
"""The steps under a Jacobian of at least `MIN_EXPENSIVE_RANK` probes. A cheaper one serves one step."""
NONCONVEX_INITIAL_SCALE = 3.0
"""Under a likelihood that is not Gaussian, diffusions start this many prior stds from the current point."""


class Progress(NamedTuple):
    is_slow: bool
    is_stalled: bool


def compute_initial_damping(problem: InverseProblem) -> float:
    return INITIAL_DAMPING * max(1, problem.output_size / MAX_INDEPENDENT_OUTPUTS)


def get_initial_scale(problem: InverseProblem) -> float:
    return math.inf if problem.likelihood.is_quadratic else NONCONVEX_INITIAL_SCALE


def take_tempered_steps(
    context: DesignContext, state: LevenbergMarquardtState
) -> QueryDesign[tuple[LevenbergMarquardtState, Progress]]:
    """Return `state` after the steps under its Jacobian, with the damping for the next ones."""
    problem, jacobian, initial_output = context.problem, state.jacobian, state.output
    expected_chi2 = jacobian.properties.compute_expected_chi2(problem.likelihood)
    temperature = max(1.0, state.damping * (problem.compute_chi2(state.output) - expected_chi2))
    surrogate = SurrogateLikelihood(problem, jacobian.build_model(state.point, state.output), temperature)
    continuation = FrequencyContinuation.build(surrogate) if temperature > 1 else None
    surrogate = continuation.temper(surrogate, state.damping, expected_chi2) if continuation else surrogate
    transform = continuation.transform if continuation else torch.clone
    is_expensive = jacobian.is_in_prior_basis and jacobian.rank >= MIN_EXPENSIVE_RANK
    steps: list[tuple[float, float]] = []  # the fraction that was taken, and the predicted reduction
    for _ in range(MAX_STEP_COUNT if is_expensive and problem.likelihood.is_quadratic else 1):
        if not context.budget.remaining or (steps and steps[-1][0] < 0.5):
            break
        mean = estimate_posterior_mean(surrogate, context.rng, get_initial_scale(problem))
        predicted = _predict_reduction(surrogate, mean - state.point)
        start = Trial(state.point[None], mean.new_tensor([predicted]), state.output[None], mean.new_ones(1))
        dampings = OPTIMIZER.propose(start)
        points = torch.lerp(state.point, mean, 1 / dampings[:, None])
        outputs = yield from evaluate_trials(context, points)
        # The prior's density is unknown, but the model's cost is a parabola about its posterior mean.
        costs = predicted * (1 - 1 / dampings) ** 2 + _compute_excess(surrogate, points, transform(outputs))
        best, is_accepted = OPTIMIZER.select(start, Trial(points, costs, outputs, dampings))
        steps.append((float(is_accepted / best.damping), predicted))
        if is_accepted:
            state = replace(state, point=best.x[0], output=best.output[0])
            surrogate = surrogate.move_to(state.point, transform(best.output)[0])

    reducible = _compute_reducible_misfit(problem, initial_output)
    reduction = problem.likelihood.compute_misfit_difference(initial_output[None], state.output[None])
    progress, (fraction, predicted) = float(reduction) / reducible, (*steps, (0.0, 0.0))[0]
    damping, max_damping = state.damping, compute_initial_damping(problem)
    has_overshot = fraction < 0.5 and predicted * temperature > STALLED_PROGRESS * reducible
    if has_overshot and (fraction or damping != max_damping):
        damping = min(max_damping, damping * DAMPING_RATIO)
    elif progress < SLOW_PROGRESS:
        damping /= DAMPING_RATIO if progress > STALLED_PROGRESS else DAMPING_RATIO**2
    elif is_expensive and damping > max_damping / MAX_EARLY_DAMPING_DROP:
        damping /= DAMPING_RATIO ** (1 / MAX_STEP_COUNT)
    is_stalled = progress < STALLED_PROGRESS and (temperature < 1.5 or damping < MIN_DAMPING)
    return replace(state, damping=damping), Progress(progress < SLOW_PROGRESS, is_stalled)


def _predict_reduction(surrogate: SurrogateLikelihood, step: Tensor) -> float:
    """Return the reduction of the model's cost by `step`, which ends at its minimum."""
    spectrum = surrogate.problem.prior.spectrum
    known = surrogate.affine_stage.operator.project_to_known_subspace(step[None])
    prior_curvature = (spectrum.basis.analyze(known).square() / spectrum.variance).sum()
    return float(surrogate.shared_residual.apply(step[None]).square().sum() + prior_curvature) / 2


def _compute_excess(surrogate: SurrogateLikelihood, points: Tensor, outputs: Tensor) -> Tensor:
    """Return the tempered misfit of the true `outputs`, less that of the model at `points`."""
    likelihood, weights = surrogate.likelihood, surrogate.shared_residual.damping.square()
    predicted = surrogate.model.predict(points)
    if not likelihood.is_quadratic:
        return weights.mean() * (likelihood.compute_misfit(outputs) - likelihood.compute_misfit(predicted))
    squares = likelihood.compute_residual(outputs) ** 2 - likelihood.compute_residual(predicted) ** 2
    return (weights * squares).sum(1) / 2


def _compute_reducible_misfit(problem: InverseProblem, output: Tensor) -> float:
    """Return the misfit in excess of the noise, or its sampling error if that is larger."""
    squares = problem.likelihood.compute_residual(output[None]).square()
    excess = float(squares.sum()) * (1 - 1 / max(problem.compute_chi2(output), 1))
    return max(excess, 4 * math.sqrt(2 * squares.numel())) / 2
