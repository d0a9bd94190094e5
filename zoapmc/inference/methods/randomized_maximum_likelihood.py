"""Randomised maximum likelihood under a Gaussian prior (Kitanidis 1995; Oliver, He and Reynolds 1996).

Each prior draw is fitted to its own perturbed data. That is exact only where the whitened residual is nearly
affine across the posterior, which a check tests. Correcting weights would need a determinant for each sample.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.inference.checks import check_dispersion, compute_dispersion
from zoapmc.inference.conditioning import GaussianConditioning, condition_prior
from zoapmc.inference.gauss_newton import GaussNewton, Iterate
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.mode_weights import TOO_LARGE_REASON, estimate_cost_std
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.numerics.linalg import draw_normal
from zoapmc.operators.linear_operator import Svd
from zoapmc.operators.matrix import DenseOperator
from zoapmc.result import Check

MAX_STEP_COUNT = 30
WHITENER_TOLERANCE = 0.02
"""The relative change of the shared whitener at which the steps under an affine model stop."""
ENERGY_TOLERANCE = 0.002
"""The decrease of the energy per unknown at which steps stop. It is a step of 0.06 standard deviations."""
MAX_CG_ITERATIONS = 200
MAX_LINE_SEARCH_STEPS = 10
MAX_PRECONDITIONER_RANK = 512
MAX_PRECONDITIONER_ENTRIES = 1 << 24
MAX_ENERGY_STD_RATIO = 3
"""The standard deviation of the fits' energies, relative to that under an affine model, above which they have
ended in separate local minima."""
MAX_REFLECTION_ERROR = 0.05
"""The mean squared change of the outputs, in noise units, above which the bounds need another method."""
TESTED_SAMPLE_COUNT = 32
INDEPENDENT_START_COUNT = 8
"""The extra fits that start at their own prior draw, and not at the mode, to reveal other modes."""


def _supports(request: SamplingRequest) -> bool:
    prior, surrogate = request.problem.optional_prior, request.surrogate
    if not (prior and prior.is_gaussian) or surrogate.is_quadratic:
        return False
    return not surrogate.model.affine_stage or surrogate.svd is not None


def _sample(request: SamplingRequest) -> Posterior | None:
    surrogate, chunk_rows = request.surrogate, _compute_chunk_rows(request)
    if not (fits := _fit_affine(request) if surrogate.model.affine_stage else _fit_nonlinear(request)):
        return None
    x, independent_fits = fits
    reflected = request.problem.unknown.reflect(x)
    if request.problem.unknown.bounds:
        pairs = zip(x.split(chunk_rows), reflected.split(chunk_rows), strict=True)
        errors = [surrogate.linearize(old).apply(new - old).square().mean(1) for old, new in pairs]
        if float(torch.cat(errors).mean()) > MAX_REFLECTION_ERROR:
            return None
    tested = torch.cat([x[:TESTED_SAMPLE_COUNT], independent_fits])
    return Posterior(reflected, (_check_linearity(request, x.mean(0), tested),))


def _check_linearity(request: SamplingRequest, center: Tensor, x: Tensor) -> Check:
    """Compare the misfit of the rows of `x` that lie within the bounds with its linearisation at `center`."""
    surrogate, problem = request.surrogate, request.problem
    linearized = surrogate.linearize(center.repeat(len(x), 1))
    log_weights = linearized.evaluate(x).square().sum(1) / 2
    log_weights -= surrogate.compute_damped_misfit(x, linearized.damping)
    log_weights[(problem.unknown.clip(x) != x).any(1)] = math.nan
    check = check_dispersion(compute_dispersion(log_weights), problem.input_size)
    return replace(check, name="inexact_route", reason=TOO_LARGE_REASON)


def _fit_affine(request: SamplingRequest) -> tuple[Tensor, Tensor]:
    """Iterate Kalman updates, with one whitener for all samples, taken at the sample of median misfit."""
    surrogate, stage = request.surrogate, request.surrogate.affine_stage
    draws = request.problem.prior.draw(request.count, request.rng)
    noise = draw_normal(surrogate.shared_residual.residual.expand(request.count, -1), request.rng)
    residual = surrogate.linearize_shared(stage.point[None], stage.output[None], noise)
    x = draws
    for _ in range(MAX_STEP_COUNT):
        if not (conditioning := condition_prior(surrogate)):
            break
        x, whitener = conditioning.update(draws, residual), residual.whitener
        outputs = surrogate.model.predict(x)
        median_index = surrogate.likelihood.compute_misfit(outputs).median(0).indices
        surrogate = replace(surrogate, reference_output=outputs[median_index])
        residual = surrogate.linearize_shared(x, outputs, noise)
        if (residual.whitener - whitener).norm() < WHITENER_TOLERANCE * whitener.norm():
            break
    return x, x[:0]


def _fit_nonlinear(request: SamplingRequest) -> tuple[Tensor, Tensor] | None:
    """Fit each sample with its own Jacobian, preconditioned by the Jacobian at the posterior's mode.

    Return the samples and the fits from independent starts, or None if the samples end in separate local
    minima, which this method cannot weight.
    """
    surrogate, prior, rng = request.surrogate, request.problem.prior, request.rng
    optimizer = GaussNewton(surrogate, prior.mean[None])
    gaussian = GaussianConditioning(prior.apply_covariance)
    mode, _ = _minimize(optimizer, optimizer.initialize_iterate(), gaussian)
    gaussian = GaussianConditioning(prior.apply_covariance, _estimate_truncated_svd(request, mode))
    samples = []
    for draws in prior.draw(request.count, rng).split(_compute_chunk_rows(request)):
        x, energies = _fit_draws(surrogate, draws, mode, gaussian, rng)
        if not energies.std(correction=0) <= MAX_ENERGY_STD_RATIO * estimate_cost_std(
            float(energies.median())
        ):
            return None
        samples.append(x)
    draws = prior.draw(INDEPENDENT_START_COUNT, rng)
    optimizer = GaussNewton(surrogate, draws, draw_normal(surrogate.linearize(draws).residual, rng))
    return torch.cat(samples), _minimize(optimizer, optimizer.initialize_iterate(), gaussian)[0]


def _fit_draws(
    surrogate: SurrogateLikelihood,
    draws: Tensor,
    mode: Tensor,
    gaussian: GaussianConditioning,
    rng: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Refine the samples of the model linearised at `mode`. Return them and their energies."""
    linearized = surrogate.linearize(mode.repeat(len(draws), 1))
    linearized = replace(linearized, point=draws, residual=linearized.evaluate(draws))
    noise = draw_normal(linearized.residual, rng)
    optimizer = GaussNewton(surrogate, draws, noise)
    step = optimizer.compute_step(optimizer.initialize_iterate(), linearized, gaussian, MAX_CG_ITERATIONS)
    x, energies = _minimize(optimizer, Iterate(draws + step.x, step.dual), gaussian)
    return x, energies + noise.square().sum(1) / 2  # the misfit omits this term of the perturbed residual


def _minimize(
    optimizer: GaussNewton, iterate: Iterate, gaussian: GaussianConditioning
) -> tuple[Tensor, Tensor]:
    """Return the minimum of each row, and its energy."""
    for _ in range(MAX_STEP_COUNT):
        linearized = optimizer.surrogate.linearize(iterate.x)
        misfit = optimizer.compute_misfit(iterate.x, linearized)
        previous_energy = misfit + optimizer.compute_prior_energy(iterate)
        step = optimizer.compute_step(iterate, linearized, gaussian, MAX_CG_ITERATIONS)
        iterate, misfit = optimizer.search_line(iterate, misfit, step, linearized, MAX_LINE_SEARCH_STEPS)
        energy = misfit + optimizer.compute_prior_energy(iterate)
        if float((previous_energy - energy).abs().mean()) < ENERGY_TOLERANCE * iterate.x.shape[1]:
            break
    return iterate.x, energy


def _estimate_truncated_svd(request: SamplingRequest, mode: Tensor) -> Svd:
    """Decompose the whitened Jacobian at `mode`, projected onto its responses to prior draws (Halko,
    Martinsson and Tropp 2011, algorithm 4.1)."""
    problem, chunk_rows = request.problem, _compute_chunk_rows(request)
    sizes = problem.input_size, problem.output_size
    rank = max(1, min(MAX_PRECONDITIONER_RANK, MAX_PRECONDITIONER_ENTRIES // max(sizes), *sizes))

    def multiply(rows: Tensor, is_adjoint: bool) -> Tensor:
        linearized = request.surrogate.linearize(mode.repeat(len(rows), 1))
        return linearized.apply_adjoint(rows) if is_adjoint else linearized.apply(rows)

    deviations = problem.prior.draw(rank, request.rng) - problem.prior.mean
    basis = torch.linalg.qr(torch.cat([multiply(rows, False) for rows in deviations.split(chunk_rows)]).T).Q
    projected = torch.cat([multiply(rows, True) for rows in basis.T.contiguous().split(chunk_rows)])
    right, values, left = torch.linalg.svd(projected.T, full_matrices=False)
    return Svd(DenseOperator(basis @ left.T), values, DenseOperator(right))


def _compute_chunk_rows(request: SamplingRequest) -> int:
    problem = request.problem
    return compute_chunk_rows(max(problem.input_size, problem.output_size), problem.device)


RANDOMIZED_MAXIMUM_LIKELIHOOD = SamplingMethod("randomised fit", _supports, _sample)
