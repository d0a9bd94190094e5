"""True queries of a round's samples: a correction where one applies, and otherwise a test of the model."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.failures import confirm_failures
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.validation import propose_validation_points
from zoapmc.inference.checks import check_dispersion, check_failures, check_model_error, compute_dispersion
from zoapmc.inference.corrections.correction import CorrectionRequest
from zoapmc.inference.corrections.rejection import PROPOSALS_PER_SAMPLE
from zoapmc.inference.corrections.table import select_correction
from zoapmc.inference.method import Posterior, SamplingRequest
from zoapmc.inference.penalties import compute_penalized_misfit
from zoapmc.inference.populations import (
    check_mode_weights,
    draw_from_populations,
    reweight_populations,
    select_significant,
)
from zoapmc.models.dataset import Dataset
from zoapmc.models.selection import compute_errors
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import Probes, QueryDesign
from zoapmc.result import Check
from zoapmc.samplers.surrogate.fitting import build_request, compute_output_weights
from zoapmc.samplers.surrogate.round_size import RoundSize
from zoapmc.samplers.surrogate.state import RoundSummary, SurrogateState

MIN_TESTED_COUNT = 4
OUTLIER_LOG_WEIGHT = 4.0
"""How far beyond the typical deviation a log weight falls if its sample lies past a discontinuity."""
SUMMARY_SAMPLE_COUNT = 1024


def validate_samples(
    context: DesignContext, state: SurrogateState, size: RoundSize
) -> QueryDesign[SurrogateState]:
    """Make `proposal` the posterior, with its checks, unless its correction needs another step."""
    assert state.proposal
    sampling = build_request(context, state, size.sample_count)
    request = _build_correction_request(context, state, sampling, size)
    validated = replace(state, proposal=None, surrogate=None, correction_progress=None)
    validated = replace(validated, diagnostics=state.diagnostics | describe_model(state))
    if not (correction := select_correction(request)):
        return (yield from _test_model(context, validated, sampling, state.proposal, size.validation_count))
    corrected = yield from correction.apply(request)
    if corrected.progress:
        return replace(state, proposal=corrected.posterior, correction_progress=corrected.progress)
    chi2 = (
        state.chi2 if corrected.outputs is None else _compute_median_fit(context.problem, corrected.outputs)
    )
    if state.has_poor_fit and not (chi2 or math.inf) < (state.chi2 or math.inf):
        return replace(state, proposal=None, surrogate=None)
    diagnostics, checks = validated.diagnostics | corrected.diagnostics, corrected.checks
    if corrected.outputs is not None:
        has_failed = corrected.outputs[:, 0].isnan()
        if (yield from confirm_failures(context, corrected.posterior.samples, has_failed)):
            checks = (*checks, check_failures(float(has_failed.double().mean())))
    return replace(
        validated, posterior=corrected.posterior, checks=checks, chi2=chi2, diagnostics=diagnostics
    )


def _build_correction_request(
    context: DesignContext, state: SurrogateState, sampling: SamplingRequest, size: RoundSize
) -> CorrectionRequest:
    """Return the request to correct `state.proposal`.

    A correction may exceed a default budget, but not `max_queries`.
    """
    assert state.proposal
    count = size.sample_count // (PROPOSALS_PER_SAMPLE if state.has_discontinuities else 1)
    budget = context.budget if state.has_poor_fit else replace(context.budget, total=math.inf)
    jacobian = state.jacobian if state.anchor else None
    return CorrectionRequest(
        sampling,
        state.proposal,
        count,
        int(min(size.queries_per_sample, budget.remaining / count)),
        budget,
        jacobian,
        JacobianEstimator(context).build_differences(jacobian).estimate_derivatives if jacobian else None,
        state.has_poor_fit,
        state.has_discontinuities,
        state.correction_progress,
    )


def describe_model(state: SurrogateState) -> dict[str, float | int | str | bool]:
    if not (jacobian := state.jacobian):
        return {"surrogate": state.model.name if state.model else "none"}
    return {
        "surrogate": "linear" if jacobian.properties.is_linear else "jacobian",
        "probe_size": jacobian.properties.basis_step_size,
        "modes": jacobian.rank,
        "sparse_in": jacobian.operator.structure,
    }


def _test_model(
    context: DesignContext, state: SurrogateState, sampling: SamplingRequest, posterior: Posterior, count: int
) -> QueryDesign[SurrogateState]:
    problem, model, rng = context.problem, sampling.surrogate.model, context.rng
    if not (count := int(min(count, context.budget.counter.available))):
        return replace(
            state, posterior=posterior, checks=(check_model_error(math.nan, problem.max_model_error),)
        )
    explores = count < context.budget.remaining
    design = propose_validation_points(
        sampling.surrogate, posterior, state.dataset.points, count, explores, rng
    )
    outputs, has_failures = yield from _query_points(context, state, torch.cat(design))
    failure_checks = (check_failures(float(outputs[:, 0].isnan().double().mean())),) * has_failures
    state = replace(state, has_failing_region=state.has_failing_region or has_failures)
    state = state.mark_validation_rows(
        context.get_dataset(), len(outputs), not (model.is_trainable or model.normalization)
    )

    points, outputs = torch.cat(design[1:]), outputs[len(design.exploratory) :]
    log_weights = compute_penalized_misfit(sampling, points) - problem.likelihood.compute_misfit(outputs)
    deficits = log_weights.nanmedian() - log_weights
    has_outliers = bool((deficits > OUTLIER_LOG_WEIGHT + 5 * deficits.abs().nanmedian()).any())
    tested = Dataset(design.samples, outputs[len(design.outliers) :])
    log_weights = log_weights[len(design.outliers) :].nan_to_num(math.nan, math.nan, math.nan)
    weights = compute_output_weights(problem, tested)
    squares = compute_errors(model, tested, weights).square().mean(1)
    is_scored = tested.has_succeeded | (not has_failures)  # rejection will remove the others
    dispersion = check_dispersion(compute_dispersion(log_weights[is_scored]), problem.input_size)
    if posterior.populations and model.normalization and dispersion.passed:
        posterior = _reweight_modes(posterior, tested.points, log_weights, rng)

    x = (
        draw_from_populations(posterior.populations, SUMMARY_SAMPLE_COUNT, rng)
        if posterior.populations
        else posterior.samples
    )
    error, std = float(squares.nanmedian().nan_to_num(1e30)), x.std(0, correction=int(len(x) > 1))
    summary = RoundSummary(
        context.budget.spent, error, dispersion.value, has_outliers, x.mean(0), std, has_failures
    )
    uses_weights = not (model.affine_stage or problem.sampling_settings.max_model_error)
    check = (
        dispersion if uses_weights else _check_error(problem, state, squares, weights, len(posterior.samples))
    )
    chi2 = _compute_median_fit(problem, tested.outputs)
    checks = (check, *failure_checks)
    return replace(state, posterior=posterior, checks=checks, chi2=chi2, history=(*state.history, summary))


def _query_points(
    context: DesignContext, state: SurrogateState, points: Tensor
) -> QueryDesign[tuple[Tensor, bool]]:
    """Return the outputs at `points`, and whether some of them lie in a region that fails."""
    outputs = yield points
    has_failed = outputs[:, 0].isnan()
    if bool(has_failed.all()) and state.jacobian and context.budget.counter.available:
        yield Probes(state.jacobian.point[None])  # tells an outage from points at which the simulator fails
    if state.has_failing_region:
        return outputs, bool(has_failed.any())
    return outputs, (yield from confirm_failures(context, points, has_failed))


def _check_error(
    problem: InverseProblem, state: SurrogateState, squares: Tensor, weights: Tensor, sample_count: int
) -> Check:
    """Check the mean of `squares`, less the simulator's noise variance, against `max_model_error`.

    An affine model passes through one output of the simulator, so its noise counts twice.
    """
    noise_std = state.get_properties().rescale(weights).relative_noise_std
    noise_variance = noise_std**2 * (2 if state.anchor else 1)
    is_tested = int(squares.isfinite().sum()) >= min(MIN_TESTED_COUNT, sample_count)
    excess = float((squares.nanmean() - noise_variance).clamp(min=0))
    return check_model_error(excess if is_tested else math.nan, problem.max_model_error)


def _reweight_modes(
    posterior: Posterior, points: Tensor, log_weights: Tensor, rng: torch.Generator
) -> Posterior:
    """Correct the weights of separate modes by the importance weights of their samples."""
    populations = reweight_populations(posterior.populations, points, log_weights)
    if len(select_significant(populations)) == 1:
        return replace(posterior, populations=populations)
    weights_check = check_mode_weights(populations)
    checks = tuple(weights_check if check.name == weights_check.name else check for check in posterior.checks)
    samples = draw_from_populations(populations, len(posterior.samples), rng)
    return replace(posterior, samples=samples, checks=checks, populations=populations)


def _compute_median_fit(problem: InverseProblem, outputs: Tensor) -> float | None:
    """Return the median reduced χ², or the median of a bare misfit."""
    values = (
        problem.likelihood.compute_chi2(outputs)
        if problem.has_residuals
        else problem.likelihood.compute_misfit(outputs)
    )
    median = float(values.nanmedian())
    return median if math.isfinite(median) else None
