"""A linear simulator: identify its structure or probe it, until the rest of it is negligible."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from zoapmc.designs.characterization import SINGLE_PRECISION_ERROR
from zoapmc.designs.context import DesignContext
from zoapmc.designs.jacobian import INITIAL_RANK, MAX_REPEAT_COUNT, RANK_GROWTH, JacobianEstimator
from zoapmc.designs.prior_draws import TAIL_RADIUS
from zoapmc.inference.checks import check_model_error, check_rounding
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.inference.table import sample_posterior
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.queries import Probes, QueryDesign
from zoapmc.result import Check
from zoapmc.samplers.surrogate.allocation import (
    ERROR_DRAW_COUNT,
    count_reserved_queries,
)
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

MAX_NEGLIGIBLE_NOISE = 0.1
"""The simulator's noise, relative to the measurement's, up to which one output can anchor the model."""
LOCALIZATION_COUNT = 2
LOCALIZATION_SAMPLE_COUNT = 6
MAX_AVERAGED_ERROR = 0.1
"""The model's error variance, as a fraction of all noise, above which noisy probes are repeated."""
KNOWN_ERROR_FACTOR = 8
"""A squared error up to this many times its expected value is no sign of a nonlinearity."""
MAX_PROBED_ERROR = 1e-3
"""Any larger error of a directly probed model is a nonlinearity, which may hide a plateau."""


class LinearStrategy(Strategy):
    name = "probing"

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        return bool(state.properties and state.properties.is_linear)

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        problem, jacobian = context.problem, state.jacobian
        estimator = JacobianEstimator(context.reserve(count_reserved_queries(context, is_linear=True)))
        if not jacobian:
            first = JacobianEstimator(context)
            jacobian = yield from first.start(
                problem.unknown.clip(problem.prior.mean), state.get_properties()
            )
            jacobian = yield from JacobianEstimator(context.reserve(2)).identify(
                jacobian, 0.8 * context.budget.remaining
            )
            context.budget.announce(problem.input_size - jacobian.probed_count)
        elif (
            estimator.can_extend(jacobian)
            and _compute_error(context, jacobian) > problem.negligible_model_error
        ):
            count = (
                int((RANK_GROWTH - 1) * jacobian.probed_count) + 1 if jacobian.probed_count else INITIAL_RANK
            )
            jacobian = yield from estimator.measure_error((yield from estimator.extend(jacobian, count)), 2)
        else:
            return replace(state, phase="sampling")
        chi2 = problem.compute_chi2(jacobian.output) if state.chi2 is None else state.chi2
        return replace(state, jacobian=jacobian, anchor=(jacobian.point, jacobian.output), chi2=chi2)

    def refine(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Measure the model's error, and average noisy probes until that error is small."""
        estimator = JacobianEstimator(context.reserve(count_reserved_queries(context, is_linear=True)))
        jacobian, properties = state.jacobian, state.get_properties()
        assert jacobian
        while True:
            jacobian = yield from estimator.measure_error(
                jacobian, min(ERROR_DRAW_COUNT, context.budget.remaining / 2)
            )
            state = yield from _localize(context, replace(state, jacobian=jacobian))
            assert state.jacobian
            max_error = MAX_AVERAGED_ERROR * properties.compute_expected_chi2(context.problem.likelihood)
            if _compute_error(context, state.jacobian) <= max_error or not estimator.can_average(
                state.jacobian
            ):
                break
            jacobian = yield from estimator.average(state.jacobian)
        rounding = (
            properties.relative_noise_std
            * properties.is_deterministic
            * context.problem.likelihood.is_quadratic
        )
        return replace(
            state, design_checks=(check_rounding(rounding),) if rounding > MAX_NEGLIGIBLE_NOISE else ()
        )

    def escalate(self, context: DesignContext, state: SurrogateState) -> SurrogateState | None:
        """Follow the plan again if the known errors of the model do not explain those of true queries."""
        posterior = state.posterior
        assert posterior
        checks = (*_check_validation(context, state), *_check_tails(context, state))
        if not (failed := tuple(check for check in checks if check.value > check.threshold)):
            return None
        state = replace(state, phase="rejected", checks=failed[:1], exhausted_strategies=(), detector_index=0)
        return replace(state, properties=None, nonlinear_point=posterior.samples.mean(0))


def _check_validation(context: DesignContext, state: SurrogateState) -> Iterator[Check]:
    """Yield the round's `model_error` check, with the threshold up to which the model counts as linear."""
    problem, jacobian = context.problem, state.jacobian
    assert jacobian
    is_direct = jacobian.is_in_prior_basis and not problem.sampling_settings.max_model_error
    noise_variance = jacobian.properties.compute_expected_chi2(problem.likelihood) - 1
    known_error = KNOWN_ERROR_FACTOR * (_compute_error(context, jacobian) + noise_variance)
    for check in (check for check in state.checks if check.name == "model_error"):
        yield replace(check, threshold=(MAX_PROBED_ERROR if is_direct else check.threshold) + known_error)


def _check_tails(context: DesignContext, state: SurrogateState) -> Iterator[Check]:
    """Yield a `model_error` check for each query that was made across the prior."""
    dataset, jacobian = context.get_dataset(), state.jacobian
    assert jacobian
    is_tested = dataset.has_succeeded
    is_tested[list(state.validation_rows)] = False
    offsets, weights = dataset.points[is_tested] - jacobian.point, jacobian.properties.inverse_noise_std
    if not len(offsets):
        return
    changes = jacobian.operator.apply(offsets) * weights
    errors = ((dataset.outputs[is_tested] - jacobian.output) * weights - changes).square().mean(1)
    noise_variances = jacobian.properties.derivative_noise_std**2 * (1 + offsets.square().sum(1))
    known_errors = noise_variances + SINGLE_PRECISION_ERROR**2 * changes.square().mean(1)
    known_errors += TAIL_RADIUS**2 * _compute_error(context, jacobian)
    thresholds = MAX_PROBED_ERROR + KNOWN_ERROR_FACTOR * known_errors
    yield from map(check_model_error, errors.tolist(), thresholds.tolist())


def _compute_error(context: DesignContext, jacobian: JacobianEstimate) -> float:
    """Return the relative error of `jacobian`.

    The point of a linear model is far from the solution, so the noise is evaluated at the data.
    """
    return jacobian.compute_relative_error(context.problem.likelihood, context.problem.data)


def _localize(context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
    """Anchor the model at the mean of draft samples, and measure its error among them.

    An approximate or noisy Jacobian errs far less across the posterior than across the prior.
    """
    problem, properties = context.problem, state.get_properties()
    is_noisy, weights = properties.relative_noise_std > MAX_NEGLIGIBLE_NOISE, properties.inverse_noise_std
    for _ in range(LOCALIZATION_COUNT):
        jacobian, model = state.jacobian, state.get_model()
        assert jacobian and model
        is_inaccurate = (
            jacobian.is_approximate and _compute_error(context, jacobian) > problem.negligible_model_error
        )
        if not (is_noisy or is_inaccurate) or context.budget.remaining < 2 * LOCALIZATION_SAMPLE_COUNT:
            break
        request = SamplingRequest(
            SurrogateLikelihood(problem, model), LOCALIZATION_SAMPLE_COUNT, context.rng, is_draft=True
        )
        points = sample_posterior(request).samples
        if properties.is_noisy_linear and context.budget.remaining >= 2 * MAX_REPEAT_COUNT * len(points):
            points = points.repeat(MAX_REPEAT_COUNT, 1)
        outputs = yield Probes(points)
        points, outputs = (rows[~outputs[:, 0].isnan()] for rows in (points, outputs))
        if len(points) < 3:
            continue
        variance = ((outputs - jacobian.operator.apply(points)) * weights).var(0)
        variance = (
            variance + variance.mean()
        ) / 2 - properties.is_noisy_linear * properties.relative_noise_std**2
        variance = (1 + 1 / len(points)) * torch.relu(variance) / weights.square()
        jacobian = replace(jacobian, error_variance=variance) if jacobian.is_approximate else jacobian
        state = replace(state, jacobian=jacobian, anchor=(points.mean(0), outputs.mean(0)))
    return state
