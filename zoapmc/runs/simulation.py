"""One query with given physical values, to generate a synthetic measurement."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from zoapmc.blackbox.precision import disable_tf32
from zoapmc.blackbox.simulator import Batch, Simulator, SimulatorContext
from zoapmc.errors import JobError, RunError
from zoapmc.formats.arrays import ArrayFile, write_array
from zoapmc.jobs.job import Job
from zoapmc.numerics.devices import choose_device
from zoapmc.problem.correlated import read_covariance
from zoapmc.problem.measurement import MeasurementSpec, build_likelihood, compute_noise_std, view_as_real_rows
from zoapmc.problem.unknown import DEFAULT_PART_NAME, Part, Unknown
from zoapmc.result import Parts
from zoapmc.runs.assembly import get_declared_shapes
from zoapmc.runs.truth import read_parts
from zoapmc.spec import Shape


def simulate(job: Job, values: Path, output: Path, noisy: bool, device_name: str | None) -> None:
    spec = job.simulator or job.target
    if not spec:
        raise JobError("The job has no 'simulator'")
    device, source = choose_device(device_name), ArrayFile(file=values)
    shapes = get_declared_shapes(job) or {DEFAULT_PART_NAME: source.read().shape}
    section = job.measurement or MeasurementSpec()
    files = [file for file in section.file if file.file.exists()]
    context = SimulatorContext(
        shapes,
        device,
        job.directory,
        measurement=files,
        output_shape=section.shape,
        seed=job.seed,
        measurement_spec=section,
        complex_parts=job.complex_parts,
    )
    with closing(spec.build(context)) as simulator, torch.no_grad(), disable_tf32():
        inputs = _read_inputs(job, source, shapes, simulator, device)
        rng = np.random.default_rng(job.seed) if noisy else None
        if DEFAULT_PART_NAME in inputs and simulator.write_observation(
            inputs[DEFAULT_PART_NAME], output, rng
        ):
            return
        batch_result = simulator.evaluate(
            Batch({k: torch.as_tensor(v, device=device)[None] for k, v in inputs.items()})
        )
    if batch_result.outputs is None or bool(batch_result.outputs.isnan().all()):
        raise RunError(f"The query failed. {batch_result.failure_message or 'The simulator returned NaN.'}")
    simulated = batch_result.outputs[0].cpu().numpy()
    write_array(output, _add_noise(simulated, section, simulator, job.seed) if noisy else simulated)


def _read_inputs(
    job: Job, source: ArrayFile, shapes: dict[str, Shape], simulator: Simulator, device: torch.device
) -> Parts:
    specs = {name: part.model_copy(update={"shape": shapes[name]}) for name, part in job.parts.items()}
    parts = [Part(name, part, None, device) for name, part in specs.items()]
    inputs = read_parts(source, Unknown(parts, bool(job.unknown.parts), job.unknown.categories), simulator)
    for name, array in inputs.items():
        low, high = specs[name].bounds or (-np.inf, np.inf)
        if not (np.isfinite(array) & (array.real >= low) & (array.real <= high)).all():
            raise JobError(f"{source.file} holds values that are not finite, or not within [{low}, {high}]")
    return inputs


def _add_noise(simulated: np.ndarray, spec: MeasurementSpec, simulator: Simulator, seed: int) -> np.ndarray:
    if spec.estimates_noise or spec.likelihood == "misfit":
        raise JobError("--noise needs measurement.noise_std as a number or a file")
    noisy = simulated.astype(np.result_type(simulated, np.float64))
    measured = np.isfinite(simulated) & (True if simulator.measured_mask is None else simulator.measured_mask)
    if spec.covariance:
        errors = read_covariance(spec.covariance, measured.ravel()).select_errors(
            measured.ravel(), torch.device("cpu")
        )
        noisy[measured] += errors.draw(np.iscomplexobj(noisy), torch.Generator().manual_seed(seed)).numpy()
        return noisy
    simulator_noise_std = (
        simulator.observation.noise_std if simulator.observation and simulator.parameters else None
    )
    std = compute_noise_std(spec, noisy, measured.ravel(), simulator_noise_std)[measured].repeat(
        1 + np.iscomplexobj(noisy)
    )
    clean = view_as_real_rows(torch.from_numpy(noisy[measured])[None])[0]
    values = build_likelihood(spec, clean, std).add_noise(clean, torch.Generator().manual_seed(seed))
    noisy[measured] = values.numpy().view(noisy.dtype)
    return noisy
