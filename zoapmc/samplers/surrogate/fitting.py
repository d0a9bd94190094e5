"""The round's model: its selection, and the request to sample under it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.optimization.tempered_steps import get_initial_scale
from zoapmc.inference.checks import get_max_dispersion
from zoapmc.inference.feasibility import build_failure_penalty
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.inference.penalties import Penalty, build_extrapolation_penalty, build_trust_region_penalty
from zoapmc.models.dataset import Dataset
from zoapmc.models.families import FitContext
from zoapmc.models.model import Model
from zoapmc.models.normalization import Normalization
from zoapmc.models.selection import estimate_error, select_model
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.samplers.surrogate.state import SurrogateState

TOLERANCE_MARGIN = 16
"""No costlier model is fitted once the error's norm is this many times below the dispersion's threshold."""


def refit_and_select(context: DesignContext, state: SurrogateState, is_regression: bool) -> SurrogateState:
    """Return the state with the model that best predicts the held-out queries, and with its error there.

    A Jacobian's error is measured by its design, so its model is not refitted.
    """
    problem, live = context.problem, context.get_dataset()
    if not bool(live.has_succeeded.any()) or not (is_regression or (state.model and state.held_out_count)):
        return state
    dataset = replace(state.dataset, points=live.points, outputs=live.outputs)
    is_held_out = torch.zeros_like(dataset.has_succeeded)
    is_held_out[list(state.validation_rows[len(state.validation_rows) - state.held_out_count :])] = True
    held_out = dataset.select_rows(is_held_out & dataset.outputs[:, 0].isfinite())
    training, weights = (
        dataset.select_rows(~is_held_out).drop_failures(),
        compute_output_weights(problem, dataset),
    )
    if is_regression:
        if int(training.outputs[:, 0].isfinite().sum()) < 2:
            return state
        normalization = Normalization.fit(
            problem, dataset.drop_failures(), state.model.normalization if state.model else None
        )
        if state.model and normalization.basis is not None and normalization is not state.model.normalization:
            state = replace(state, candidates={})  # their targets were other components
        fit = FitContext(training, weights, None, normalization, context.rng)
    else:
        fit = FitContext(training, weights, state.model, None, context.rng)
    is_confirmed = not is_regression and not (state.history and state.is_draft)
    tolerance = math.inf if is_confirmed else _get_tolerance(problem)
    previous_error = state.history[-1].error if state.history else 0.0
    model, candidates = select_model(fit, held_out, state.candidates, tolerance, previous_error)
    if not model:
        return state
    noise_variance = state.properties.rescale(weights).relative_noise_std ** 2 if state.properties else 0.0
    return replace(
        state, model=estimate_error(model, held_out, weights, noise_variance), candidates=candidates
    )


def compute_output_weights(problem: InverseProblem, dataset: Dataset) -> Tensor:
    """Return the inverse noise standard deviations at the best-fitting output."""
    return (
        problem.compute_inverse_noise_std(_find_best_output(problem, dataset))
        if problem.has_residuals
        else problem.data**0
    )


def build_request(context: DesignContext, state: SurrogateState, count: int) -> SamplingRequest:
    problem, model, dataset = context.problem, state.get_model(), context.get_dataset()
    assert model
    reference = None if model.affine_stage or not len(dataset.points) else _find_best_output(problem, dataset)
    is_local = model.affine_stage is not None and state.is_nonlinear
    return SamplingRequest(
        state.surrogate or SurrogateLikelihood(problem, model, state.temperature, reference_output=reference),
        count,
        context.rng,
        context.options.level_count,
        state.is_draft,
        get_initial_scale(problem) if is_local else math.inf,
        state.get_laplace_approximations(),
        state.posterior.populations if state.posterior and model.normalization else (),
        _build_penalty(problem, state, model),
    )


def _get_tolerance(problem: InverseProblem) -> float:
    """Return the sum of a query's squared errors at which a model is accurate enough."""
    if max_error := problem.sampling_settings.max_model_error:
        return problem.output_size * max_error / 2
    return (get_max_dispersion(problem.input_size) / TOLERANCE_MARGIN) ** 2


def _find_best_output(problem: InverseProblem, dataset: Dataset) -> Tensor:
    return dataset.outputs[problem.likelihood.compute_misfit(dataset.outputs).nan_to_num(math.inf).argmin()]


def _build_penalty(problem: InverseProblem, state: SurrogateState, model: Model) -> Penalty | None:
    penalties, dataset = [], state.dataset
    if model.normalization and state.has_failing_region:
        penalties.append(build_failure_penalty(model.normalization, dataset))
    if model.normalization and not problem.has_residuals:
        penalties.append(build_extrapolation_penalty(model.normalization, dataset.drop_failures()))
    if state.is_draft and state.trust_radius < math.inf and dataset.modes is not None:
        penalties.append(build_trust_region_penalty(problem.prior, dataset.modes, state.trust_radius))
    return (lambda x: torch.stack([penalty(x) for penalty in penalties]).sum(0)) if penalties else None
