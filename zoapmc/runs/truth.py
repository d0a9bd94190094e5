"""Reading known values of the unknown, and scoring samples against them."""

import math

import numpy as np

from zoapmc.blackbox.problem import Problem
from zoapmc.blackbox.simulator import Simulator
from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.jobs.job import Job
from zoapmc.problem.unknown import Unknown
from zoapmc.result import Parts


def read_parts(
    source: ArrayFile | dict[str, float | ArrayFile], unknown: Unknown, simulator: Simulator | None
) -> Parts:
    """Read values of the unknown from one file, keyed by part name if there are several, or from a value per
    part.
    """
    shapes = {part.name: part.value_shape for part in unknown.parts}
    integers = {part.name for part in unknown.parts if part.spec.integer}
    if isinstance(source, ArrayFile):
        is_keyed = unknown.has_parts and len(shapes) > 1
        source = {name: source.model_copy(update={"key": name}) if is_keyed else source for name in shapes}
    parts = {}
    for name, value in source.items():
        if name not in shapes:
            raise JobError(f"There is no part named '{name}'; the parts are {', '.join(shapes)}")
        if not isinstance(value, ArrayFile) and math.prod(shapes[name]) > 1:
            raise JobError(f"The part '{name}' has the shape {shapes[name]}: give a file, not one number")
        if isinstance(value, ArrayFile):
            array = simulator.read_field(value, shapes[name]) if simulator else value.read(shapes[name])
        else:
            array = np.full(shapes[name], value)
        if any(part.spec.complex for part in unknown.parts if part.name == name):
            parts[name] = array.astype(np.complex128)
            continue
        if np.any(array.imag):
            key = f"unknown.parts.{name}" if unknown.has_parts else "unknown"
            raise JobError(
                f"The values given for '{name}' are complex, but the unknown is real. "
                f"Add 'complex: true' to {key}."
            )
        if name in integers and np.any(array.real % 1):
            raise JobError(f"The values given for '{name}' should be integers")
        parts[name] = array.real.astype(np.int64 if unknown.categories or name in integers else np.float64)
    return parts


def read_truth(job: Job, problem: Problem) -> Parts:
    simulator = problem.simulator.backend if problem.optional_simulator else None
    return read_parts(job.truth, problem.unknown, simulator) if job.truth else {}


def score_samples(unknown: Unknown, parts: Parts, truth: Parts) -> dict[str, float]:
    from zoapmc.report.metrics import compute_metrics

    samples, peaks = {}, {}
    for part in unknown.parts:
        if part.name in truth:
            values = parts[part.name]
            samples[part.name] = (
                values if part.active_mask is None else np.where(part.active_mask.cpu(), values, np.nan)
            )
            peaks[part.name] = part.data_range
    return compute_metrics(samples, truth, peaks)
