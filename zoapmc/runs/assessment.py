"""Turning a sampler's draws into a result: verification by true queries, scores, checks and the verdict."""

import platform
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.blackbox.problem import Problem
from zoapmc.errors import RunError
from zoapmc.formats.forecasts import MIN_FORECAST_RUNS
from zoapmc.inference.annealing import draw_prior
from zoapmc.jobs.job import Job
from zoapmc.prior.joint import JointPrior
from zoapmc.problem.unknown import Unknown
from zoapmc.result import Check, Outputs, Parts, Result
from zoapmc.runs.assembly import FORECAST_RUN_COUNT
from zoapmc.runs.conflict import find_conflicting_unknowns
from zoapmc.runs.outputs import MAX_UNNAMED_FORECASTS, build_outputs, mask_invalid_outputs
from zoapmc.runs.plausibility import check_analytic_prior, check_network_prior
from zoapmc.runs.scale_warnings import iter_prior_warnings
from zoapmc.runs.truth import score_samples
from zoapmc.runs.verdict import UNROUNDED, collect_checks, decide_verdict
from zoapmc.runs.verification import Verification
from zoapmc.samplers.sampler import Draws

PRIOR_DRAW_COUNT = 4000


def summarize_draws(job: Job, problem: Problem, draws: Draws, truth: Parts) -> Result:
    """Return `draws` as a result in physical units, without a query, a check or a verdict."""
    unknown, simulator = problem.unknown, problem.optional_simulator
    latent = _get_latent(draws)
    parts = {name: values.cpu().numpy() for name, values in unknown.to_physical(latent).items()}
    diagnostics = {"sampler": job.sampler.type, "device": str(problem.device)}
    details = {}
    if simulator and not unknown.has_parts:
        ((name, samples),) = parts.items()
        parts = {name: simulator.backend.align_samples(samples)}
        details = simulator.backend.compute_details(parts[name])
    if simulator and simulator.backend.notes:
        diagnostics["simulator"] = " ".join(simulator.backend.notes)
    return Result(
        parts=parts,
        has_parts=unknown.has_parts,
        job=job.to_resolved_dict(),
        seed=job.seed,
        versions={"python": platform.python_version()}
        | {name: version(name) for name in ("zoapmc", "torch", "diffusers", "numpy")},
        queries=simulator.queries if simulator else 0,
        failed_queries=simulator.counters.failed_count if simulator else 0,
        prior_evaluations=problem.prior.evaluations if problem.prior else 0,
        seconds=0.0,
        metrics=dict(draws.metrics),
        diagnostics=diagnostics | draws.diagnostics,
        warnings=[*iter_prior_warnings(unknown, parts), *draws.warnings],
        truth=truth,
        details=details,
        job_folder=str(job.directory),
    )


def assess_draws(
    job: Job, problem: Problem, draws: Draws, truth: Parts, rng: torch.Generator, exhausted_key: str | None
) -> Result:
    """Return the result of `draws`, with its checks and verdict.

    `exhausted_key` is "max_time" or "max_queries" if that limit stopped the sampler before it finished.
    """
    unknown, simulator, latent = problem.unknown, problem.optional_simulator, _get_latent(draws)
    is_overdue = simulator is not None and exhausted_key == "max_time"
    if job.sampler.max_time and len(latent) < (job.sampler.samples or 0):
        exhausted_key = exhausted_key or "max_time"
    verification = _verify_samples(job, simulator, latent, draws.simulator_noise_std) if simulator else None
    result = summarize_draws(job, problem, draws, truth)
    prior_samples = _draw_scalar_priors(unknown, rng) if simulator else {}
    checks: list[Check] = []
    if verification and (job.simulator or len(verification.outputs)):  # a target has no data to fit
        checks.append(verification.check)
    checks += check_analytic_prior(unknown, latent, rng)
    if simulator:
        checks += check_network_prior(unknown, latent[:1] if is_overdue else latent, rng)
    if simulator and unknown.has_integers and not draws.handles_integers:
        checks.append(UNROUNDED)
    checks = collect_checks(checks, draws.checks, exhausted_key)
    verdict, reason = decide_verdict(checks)
    result = replace(
        result,
        metrics=result.metrics | _compute_scores(job, problem, result, verification),
        prior_samples=prior_samples,
        prior_evaluations=problem.prior.evaluations if problem.prior else 0,
        verdict=verdict,
        reason=reason,
        checks=checks,
        conflicts=find_conflicting_unknowns(unknown, latent, rng) if job.simulator else [],
    )
    if not (simulator and verification):
        return result
    outputs = _collect_outputs(job, simulator, verification) if verification.fit else None
    return replace(
        result,
        chi2=verification.chi2,
        metrics=result.metrics | verification.metrics,
        warnings=verification.warnings + result.warnings,
        fit=verification.fit,
        outputs=outputs,
    )


def _get_latent(draws: Draws) -> Tensor:
    latent = draws.samples.double() if draws.samples.is_floating_point() else draws.samples
    if not bool(latent.isfinite().all()):
        raise RunError("The sampler diverged, and its samples are not finite")
    return latent


def _verify_samples(job: Job, simulator: CountedSimulator, latent: Tensor, noise_std: float) -> Verification:
    """Evaluate `simulator.reserved_queries` samples, or more for named forecasts if the budget allows."""
    if simulator.measurement.labels.forecasts and job.sampler.verify is None:
        available = simulator.reserved_queries + simulator.remaining_queries
        simulator.reserved_queries = int(max(simulator.reserved_queries, min(FORECAST_RUN_COUNT, available)))
    return Verification(simulator, latent, 1 + noise_std**2)


def _compute_scores(
    job: Job, problem: Problem, result: Result, verification: Verification | None
) -> dict[str, float]:
    """Return the simulator's own metrics of the samples, and their scores against `result.truth`."""
    metrics: dict[str, float] = {}
    parts, truth = result.parts, result.truth
    if verification and not result.has_parts:
        backend = problem.simulator.backend
        ((name, samples),) = parts.items()
        if len(verification.outputs) or job.target:
            metrics |= backend.compute_metrics(samples, verification.outputs)
        if truth:
            parts = {name: backend.align_samples(samples, truth[name])}
    return metrics | (score_samples(problem.unknown, parts, truth) if truth else {})


def _collect_outputs(job: Job, counted_simulator: CountedSimulator, verification: Verification) -> Outputs:
    simulator, labels, observed = (
        counted_simulator.backend,
        counted_simulator.measurement.labels,
        counted_simulator.measurement.observed,
    )
    values = mask_invalid_outputs(verification.outputs, job.simulator, simulator, labels)
    is_forecast = np.zeros(values[0].size, bool) if observed is None else ~observed
    if labels.forecasts and len(values) < MIN_FORECAST_RUNS:
        verification.warnings.append(
            f"The forecasts are based on only {len(values)} runs. For all the samples, use zoapmc predict."
        )
    return build_outputs(values, verification.rows, is_forecast, simulator, labels, MAX_UNNAMED_FORECASTS)


def _draw_scalar_priors(unknown: Unknown, rng: torch.Generator) -> Parts:
    return {
        part.name: part.to_physical(draw_prior(JointPrior([part.prior]), PRIOR_DRAW_COUNT, rng)).cpu().numpy()
        for part in unknown.parts
        if part.size == 1 and part.prior and not unknown.categories
    }
