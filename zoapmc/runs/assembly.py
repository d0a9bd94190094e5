"""Building the problem that a sampler sees (simulator, likelihood and prior) from a validated job."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.blackbox.problem import Problem
from zoapmc.blackbox.simulator import Simulator, SimulatorContext
from zoapmc.errors import JobError
from zoapmc.formats.state import load_state
from zoapmc.jobs.fingerprint import compute_fingerprint
from zoapmc.jobs.job import Job
from zoapmc.prior import Prior
from zoapmc.prior.discrete import DiscretePriorSpec
from zoapmc.prior.joint import JointPrior
from zoapmc.prior.paired import build_paired_prior
from zoapmc.problem.complex import ComplexPart
from zoapmc.problem.integers import IntegerPart
from zoapmc.problem.measurement import Measurement, MeasurementSpec, build_measurement, read_observation
from zoapmc.problem.parameters import ParameterPart
from zoapmc.problem.unknown import DEFAULT_PART_NAME, Part, PartSpec, Unknown, transform_interval
from zoapmc.runs.footprint import check_memory_requirement
from zoapmc.runs.layout import MODEL_FILE
from zoapmc.runs.time_limit import InterruptiblePrior

VERIFICATION_SAMPLE_COUNT = 8
FORECAST_RUN_COUNT = 100
"""The number of samples evaluated, within the budget, if the job names forecasts."""


def get_declared_shapes(job: Job) -> dict[str, tuple[int, ...]]:
    if job.unknown.parts or job.unknown.shape is not None:
        return {name: part.shape or () for name, part in job.parts.items()}
    return {}


@contextmanager
def open_problem(job: Job, device: torch.device, work_directory: Path | None = None) -> Iterator[Problem]:
    """Read the job's files, load its prior and start its simulator. Makes no query."""
    check_memory_requirement(job, get_declared_shapes(job), 0, device)
    if not (job.simulator or job.target):
        unknown, prior = build_unknown(job, None, device)
        yield Problem(
            unknown, prior, device, None, _load_reused(job, device), lambda: compute_fingerprint(job)
        )
        return
    simulator, measurement = _build_simulator_and_measurement(job, device, work_directory)
    with closing(simulator):
        shapes = get_declared_shapes(job) or {DEFAULT_PART_NAME: simulator.shape or ()}
        check_memory_requirement(job, shapes, len(measurement.fitted.data), device)
        unknown, prior = build_unknown(job, simulator, device)
        counted_simulator = CountedSimulator(simulator, unknown, measurement, job.sampler.max_queries)
        counted_simulator.reserved_queries = _count_verification_samples(
            job, bool(measurement.labels.forecasts)
        )
        yield Problem(
            unknown,
            prior,
            device,
            counted_simulator,
            _load_reused(job, device),
            lambda: compute_fingerprint(job),
        )


def _build_simulator_and_measurement(
    job: Job, device: torch.device, work_directory: Path | None
) -> tuple[Simulator, Measurement]:
    spec, section = job.simulator or job.target, job.measurement
    assert spec
    if not (section or spec.needs_measurement):
        section = MeasurementSpec()
    if job.simulator and not section:
        raise JobError("The job has a simulator but no 'measurement'")
    if section and section.likelihood == "misfit":
        section = None
    observation = read_observation(section) if section and not spec.reads_measurement else None
    context = SimulatorContext(
        get_declared_shapes(job),
        device,
        job.directory,
        work_directory,
        section.file if section else [],
        observation.data.shape if observation else None if section else (),
        job.seed,
        job.sampler.needs_gradients or (bool(job.target) and job.sampler.differentiates_targets),
        job.unknown.categories,
        measurement_spec=section,
        complex_parts=job.complex_parts,
    )
    simulator = spec.build(context)
    if not section:
        return simulator, Measurement.from_scalar_output(-1 if job.target else 1, device)
    try:
        observation = observation or simulator.observation or read_observation(section)
        return simulator, build_measurement(section, observation, job.seed, device)
    except BaseException:
        simulator.close()
        raise


def build_unknown(
    job: Job, simulator: Simulator | None, device: torch.device
) -> tuple[Unknown, JointPrior | None]:
    parts: list[Part] = []
    for name, spec in job.parts.items():
        if not job.unknown.parts:
            spec = _apply_simulator_defaults(spec, simulator)
            if job.unknown.categories or isinstance(spec.prior, DiscretePriorSpec):
                return _build_discrete_unknown(name, spec, job.unknown.categories, device), None
            if simulator and (parameters := simulator.parameters) and not spec.transform:
                if spec.complex:
                    raise JobError("A control file's parameters are real, so the unknown cannot be complex")
                if spec.integer:
                    raise JobError("For integers among a control file's parameters, use unknown.parts")
                spec = spec.model_copy(update={"prior": parameters.prior(spec.prior, spec.shape or ())})
                prior = _build_prior(spec, device)
                assert prior
                return Unknown([ParameterPart(name, spec, prior, device, parameters)]), InterruptiblePrior(
                    [prior]
                )
        if not spec.prior and not job.target:
            raise JobError(
                f"The part '{name}' has no prior" if job.unknown.parts else "The job has no 'prior'"
            )
        if job.target and (spec.transform or spec.mask or spec.integer):
            raise JobError(
                "A 'target' is a density of the untransformed unknown: give no transform, mask or integer"
            )
        prior = _build_prior(spec, device)
        if spec.integer and prior:
            parts.append(IntegerPart(name, spec, prior, device))
        else:
            parts.append((ComplexPart if spec.complex else Part)(name, spec, prior, device))
    priors = [part.prior for part in parts if part.prior]
    return Unknown(parts, bool(job.unknown.parts)), InterruptiblePrior(priors) if priors else None


def _build_discrete_unknown(
    name: str, spec: PartSpec, categories: int | None, device: torch.device
) -> Unknown:
    if spec.bounds or spec.transform or spec.mask or spec.integer or spec.complex:
        raise JobError("A discrete unknown takes no bounds, transform or mask, nor 'integer' or 'complex'")
    prior = None
    if isinstance(spec.prior, DiscretePriorSpec):
        prior = spec.prior.build_discrete(spec.shape or (), categories, spec.range, device)
    elif spec.prior:
        raise JobError(f"A {spec.prior.type} prior is continuous. For categories, use potts or no prior")
    return Unknown([Part(name, spec, None, device, prior)], categories=categories)


def _apply_simulator_defaults(spec: PartSpec, simulator: Simulator | None) -> PartSpec:
    if simulator:
        defaults = {"shape": simulator.shape, "range": simulator.value_range, "bounds": simulator.bounds}
        spec = spec.model_copy(
            update={key: value for key, value in defaults.items() if getattr(spec, key) is None}
        )
    if spec.shape is None:
        raise JobError("unknown.shape is missing")
    return spec


def _build_prior(spec: PartSpec, device: torch.device) -> Prior | None:
    if not spec.prior:
        return None
    interval = spec.range or (spec.bounds if spec.prior.uses_unknown_bounds else None)
    value_range = transform_interval(spec, interval) if interval else None
    if value_range and not all(map(math.isfinite, value_range)):
        if spec.range:
            raise JobError(
                f"The range {list(spec.range)} is outside the domain of the {spec.transform} transform"
            )
        value_range = None
    arguments = (spec.shape or (), value_range, device)
    if spec.complex:
        return spec.prior.build_complex(*arguments) or build_paired_prior(spec.prior.build(*arguments))
    return spec.prior.build(*arguments)


def _count_verification_samples(job: Job, has_forecasts: bool) -> int:
    sampler = job.sampler
    if sampler.verify is None:
        count = min(VERIFICATION_SAMPLE_COUNT, max(1, (sampler.max_queries or 1000) // 25))
        # With max_time, the time per query is not known yet, and this many runs might exceed it.
        if has_forecasts and sampler.max_queries and not sampler.max_time:
            count = max(count, min(FORECAST_RUN_COUNT, sampler.max_queries // 5))
        return 0 if job.target else min(count, sampler.samples or count)
    return min(sampler.verify, sampler.samples or sampler.verify)


def _load_reused(job: Job, device: torch.device) -> object | None:
    directory = job.sampler.reuse
    if directory is None:
        return None
    if not directory.is_dir():
        raise JobError(f"sampler.reuse: {directory} is not an output directory")
    return load_state(directory / MODEL_FILE, device) if (directory / MODEL_FILE).exists() else None
