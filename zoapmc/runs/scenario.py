"""Configuring a job's simulator to evaluate the samples of a stored result."""

from collections.abc import Iterable
from pathlib import Path

import torch

from zoapmc.blackbox.simulator import Simulator, SimulatorContext
from zoapmc.errors import JobError
from zoapmc.formats.parameters import get_parameter_names
from zoapmc.formats.yamlfile import parse_yaml
from zoapmc.jobs.job import Job, copy_with_key, load_job, parse_job
from zoapmc.problem.measurement import MeasurementSpec, Observation, read_observation
from zoapmc.result import Parts, Result
from zoapmc.runs.assembly import get_declared_shapes


def load_scenario_job(result: Result, source: str | None, overrides: Iterable[str] = ()) -> Job:
    """Load the job at `source`, or else the one that produced `result`, and apply `overrides`."""
    if source:
        job = load_job(source, overrides)
    elif result.job_folder is None:
        raise JobError("This result does not record its job's directory. Name the job with --job.")
    else:
        try:
            job = parse_job(result.job, Path(result.job_folder), "The result's job")
        except JobError as error:
            raise JobError(f"{error}\nName a job file with --job.") from None
        keys = result.job
        for key, _, text in (override.partition("=") for override in overrides):
            keys = copy_with_key(keys, key.strip(), parse_yaml(text, f"The value of --set {key}"))
        job = parse_job(keys, job.directory, "The result's job")
    if not job.simulator:
        raise JobError(f"{source or 'The result'} has no 'simulator'. Name a job that has one with --job.")
    return job


def build_simulator_context(
    job: Job, result: Result, device: torch.device, work_directory: Path | None = None
) -> tuple[SimulatorContext, Observation | None]:
    """Return the simulator's setting, and the observation unless the simulator reads it itself."""
    assert job.simulator
    sampled = {name: values.shape[1:] for name, values in result.parts.items()}
    shapes = get_declared_shapes(job) or sampled
    for name in shapes.keys() | sampled.keys():
        if shapes.get(name) != sampled.get(name):
            sample_shape, job_shape = (
                f"the shape {list(s[name])}" if name in s else "none" for s in (sampled, shapes)
            )
            raise JobError(
                f"For the part '{name}', the samples have {sample_shape} and the job has {job_shape}"
            )
    section = job.measurement or MeasurementSpec()
    observation = read_observation(section) if section.file and not job.simulator.reads_measurement else None
    output_shape = observation.data.shape if observation else section.shape
    context = SimulatorContext(
        shapes,
        device,
        job.directory,
        work_directory,
        section.file,
        output_shape,
        job.seed,
        categories=job.unknown.categories,
        measurement_spec=section,
        complex_parts=job.complex_parts,
    )
    return context, observation


def select_inputs(result: Result, context: SimulatorContext, simulator: Simulator | None = None) -> Parts:
    """Return the samples, with parts in the job's order and named parameters in the simulator's order."""
    parts = {name: result.parts[name] for name in context.shapes}
    stored_names = get_parameter_names(result)
    if not (stored_names and simulator and simulator.parameters):
        return parts
    expected_names, indices = (
        simulator.parameters.names,
        {name: index for index, name in enumerate(stored_names)},
    )
    if unmatched := sorted(indices.keys() ^ set(expected_names)):
        raise JobError(f"The parameter '{unmatched[0]}' is adjustable in only one of the result and the job")
    ((part, values),) = parts.items()
    return {
        part: values.reshape(len(values), -1)[:, [indices[name] for name in expected_names]].reshape(
            values.shape
        )
    }
