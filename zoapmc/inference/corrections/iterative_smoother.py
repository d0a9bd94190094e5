"""Move each sample until the simulator gives it the output that the model gave it before the move.

A sample x̂ becomes the x that solves x = x̂ − K·e(x), where e is the model's error by a true query and K is the
gain. Under a Gaussian prior, that is the sample of the iterative ensemble smoother (Chen and Oliver 2013).
"""

from dataclasses import replace

from torch import Tensor

from zoapmc.inference.checks import check_corrected_dispersion, compute_dispersion
from zoapmc.inference.conditioning import GaussianConditioning, condition_prior
from zoapmc.inference.corrections.anderson import FixedPointProblem, solve_fixed_points
from zoapmc.inference.corrections.correction import Corrected, Correction, CorrectionRequest
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.methods.ensemble_smoother import LeaveOneOutGain, get_ensemble
from zoapmc.queries import QueryDesign

MAX_SIMULATOR_NOISE = 0.1
"""Relative to the measurement's noise. Above it, one output says too little about a sample's error."""


def _supports_jacobian(request: CorrectionRequest) -> bool:
    problem, jacobian = request.problem, request.jacobian
    if not jacobian or not request.queries_per_sample:
        return False
    error = jacobian.compute_relative_error(problem.likelihood, problem.data)
    is_exact = jacobian.properties.is_linear and error <= 2 * problem.negligible_model_error
    is_noisy = jacobian.properties.relative_noise_std > MAX_SIMULATOR_NOISE and not problem.prior.is_gaussian
    svd = request.sampling.surrogate.svd
    return not is_exact and not is_noisy and svd is not None and len(svd.values) > 0


def _iterate_with_jacobian(request: CorrectionRequest) -> QueryDesign[Corrected]:
    """Correct the samples iteratively, from their simulator outputs.

    All samples share one Jacobian. A non-Gaussian prior counts as isotropic, as wide as the samples.
    """
    problem, surrogate, x = request.problem, request.sampling.surrogate, request.posterior.samples
    residual, svd = surrogate.shared_residual, surrogate.svd
    assert svd
    variance = (x.var(0) if len(x) > 1 else (x - residual.point).square()).mean()
    conditioning = condition_prior(surrogate) or GaussianConditioning(lambda rows: variance * rows, svd)

    def compute_shift(points: Tensor, outputs: Tensor) -> Tensor:
        predicted = surrogate.model.predict(points)
        if residual.whitener.ndim == 2:
            error = (outputs - predicted) * residual.whitener
        else:
            error = (
                problem.likelihood.compute_residual(outputs) - problem.likelihood.compute_residual(predicted)
            ) * residual.damping
        return conditioning.apply_gain(svd.solve_coordinates(error))

    def project(rows: Tensor) -> tuple[Tensor, Tensor]:
        return (inside := problem.project_to_bounds(rows)), inside

    equations = FixedPointProblem(
        lambda points, outputs: x - compute_shift(points, outputs), residual.apply, project
    )
    samples, points, outputs = yield from solve_fixed_points(
        equations, x, problem.data, request.queries_per_sample, request.budget
    )
    log_weights = _compute_log_weights(surrogate, points + compute_shift(points, outputs), points, outputs)
    check = check_corrected_dispersion(compute_dispersion(log_weights), problem.input_size)
    return Corrected(
        replace(request.posterior, samples=problem.project_to_bounds(samples)), (check,), outputs
    )


def _compute_log_weights(
    surrogate: SurrogateLikelihood, origins: Tensor, points: Tensor, outputs: Tensor
) -> Tensor:
    """Return the model's energy at `origins` less the true energy at the `points` to which they are moved.

    The move's Jacobian determinant is omitted, and the prior is approximated by its spectrum.
    """
    prior, likelihood = surrogate.problem.prior, surrogate.likelihood
    before, after = (prior.spectrum.basis.analyze(x - prior.mean) for x in (origins, points))
    prior_change = ((before - after) * (before + after) / prior.spectrum.variance).sum(1) / 2
    misfit = (
        likelihood.compute_misfit(surrogate.model.predict(origins))
        * surrogate.shared_residual.damping.square().mean()
    )
    return prior_change + misfit - likelihood.compute_misfit(outputs)


def _iterate_with_ensemble(request: CorrectionRequest) -> QueryDesign[Corrected]:
    """Correct the samples iteratively, by updating the weights of the ensemble's members."""
    problem, ensemble = request.problem, get_ensemble(request.sampling.surrogate.model)
    assert ensemble
    gain = LeaveOneOutGain(problem, ensemble)
    noise, initial = gain.draw_first_update(request.sample_count, request.sampling.rng)
    equations = FixedPointProblem(
        lambda weights, outputs: gain.solve(
            noise - problem.likelihood.compute_residual(outputs) + weights @ gain.anomalies
        ),
        lambda weights: weights @ gain.anomalies,
        lambda weights: (weights, gain.move_members(weights)),
    )
    weights, _, outputs = yield from solve_fixed_points(
        equations, initial, problem.data, request.queries_per_sample, request.budget
    )
    return Corrected(replace(request.posterior, samples=gain.move_members(weights)), (), outputs)


JACOBIAN_ITERATION = Correction(_supports_jacobian, _iterate_with_jacobian)
ENSEMBLE_ITERATION = Correction(
    lambda request: (
        request.queries_per_sample > 0 and get_ensemble(request.sampling.surrogate.model) is not None
    ),
    _iterate_with_ensemble,
)
