"""Running a result's samples through a simulator, for their outputs and forecasts."""

import json
import shutil
import time
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch

from zoapmc.blackbox.evaluation_log import JOURNAL_FILE, RUN_COUNT_FILE
from zoapmc.blackbox.precision import disable_tf32
from zoapmc.blackbox.problem import Problem, list_changed_keys
from zoapmc.blackbox.reproducibility import reproduces_output
from zoapmc.blackbox.simulator import Batch, Simulator
from zoapmc.errors import JobError, RunError
from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.results import SUMMARY_FILE, read_result, write_result
from zoapmc.jobs.fingerprint import compute_fingerprint
from zoapmc.jobs.job import Job
from zoapmc.numerics.devices import choose_device, get_total_memory
from zoapmc.problem.labels import Labels
from zoapmc.problem.measurement import Measurement, MeasurementSpec, build_measurement, view_as_real_rows
from zoapmc.result import Check, Parts, Result
from zoapmc.runs.assembly import build_unknown
from zoapmc.runs.conflict import find_conflicting_observations
from zoapmc.runs.evaluation import BatchEvaluator, Progress
from zoapmc.runs.layout import OUTPUT_FILES, STAGING_DIRECTORY
from zoapmc.runs.loop import create_generator
from zoapmc.runs.manifest import Manifest
from zoapmc.runs.output_directory import OutputDirectory
from zoapmc.runs.outputs import build_outputs, mask_invalid_outputs
from zoapmc.runs.scenario import build_simulator_context, select_inputs
from zoapmc.runs.verdict import decide_verdict
from zoapmc.samplers.cost_estimate import BYTES_PER_VALUE
from zoapmc.samplers.prior import PriorSampler
from zoapmc.samplers.zo_apmc import ZoApmcSpec

RECORD_FILE = "prediction.json"
MAX_PRIOR_DRAW_COUNT = 10**8
MAX_FAILED_FRACTION = 0.05
"""Failures are rarely random, so omitting more than this fraction of runs may bias the forecasts."""


def predict(
    result: Result,
    job: Job,
    output: Path,
    *,
    samples: int | None = None,
    prior: int = 0,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> Result:
    """Write to `output` the result with the outputs of its first `samples`, and of `prior` prior draws."""
    from zoapmc.report.page import write_report

    run_device = choose_device(device)
    _check_prior_draw_count(result, prior, run_device)
    directory, started = OutputDirectory(output.absolute()), time.monotonic()
    record = _fingerprint_prediction(result, job)
    request = {"asked": f"{samples} {prior}"}
    with directory.lock(), torch.no_grad(), disable_tf32():
        old = _load_record(directory, record, overwrite)
        if directory.has_result and not overwrite and not (old and "asked" not in old):
            if resume and old == record | request:
                finished = read_result(directory.path)
                _check_finished_prediction(finished, job, run_device)
                return finished
            raise JobError(f"{directory.path} already holds a result. Use another directory, or --overwrite.")
        _prepare_directory(directory, record, is_restart=overwrite or old is None)
        predicted = _evaluate_samples(
            result, job, directory.work_directory, run_device, samples, prior, progress
        )
        predicted = replace(predicted, seconds=time.monotonic() - started)
        staging = directory.path / STAGING_DIRECTORY
        shutil.rmtree(staging, ignore_errors=True)
        write_result(predicted, staging)
        write_report(predicted, staging)
        Manifest(directory.path).replace_files(staging, last=SUMMARY_FILE)
        staging.rmdir()
        _save_record(directory, record | request)
        (directory.work_directory / JOURNAL_FILE).unlink(missing_ok=True)
    return predicted


def _check_prior_draw_count(result: Result, count: int, device: torch.device) -> None:
    """Raise `JobError` if `count` prior draws exceed the limit, or the memory of `device`."""
    size = sum(values[0].size for values in result.parts.values())
    size += result.outputs.values[:1].size if result.outputs else 0
    max_count = min(MAX_PRIOR_DRAW_COUNT, get_total_memory(device) // (BYTES_PER_VALUE * size))
    if count > max_count:
        raise JobError(
            f"--prior is {count:,}, but at most {max_count:,} draws and their outputs fit in memory"
        )


def _fingerprint_prediction(result: Result, job: Job) -> dict[str, str]:
    """Return the job keys and sample digests that the journaled outputs depend on."""
    keys = {
        k: v
        for k, v in compute_fingerprint(job).items()
        if k.startswith(("simulator", "measurement", "seed"))
    }
    digests = (sha256(values.tobytes()).hexdigest() for values in result.parts.values())
    return keys | {"the samples": " ".join(digests)}


def _load_record(
    directory: OutputDirectory, record: dict[str, str], overwrite: bool
) -> dict[str, str] | None:
    """Return the record of the prediction in `directory`, if any. It has the key "asked" if it finished."""
    if directory.checkpoint_file.exists():
        raise JobError(
            f"{directory.path} holds a run of zoapmc solve. Give the prediction a separate directory."
        )
    directory.check_work_directory()
    Manifest(directory.path).check_replaceable(OUTPUT_FILES)
    if overwrite or not (path := directory.work_directory / RECORD_FILE).exists():
        return None
    old: dict[str, str] = json.loads(path.read_bytes())
    has_outputs = "asked" in old or (directory.work_directory / JOURNAL_FILE).exists()
    if changed := [key for key in list_changed_keys(old, record) if key != "asked"]:
        if not has_outputs:
            return None
        raise JobError(
            f"{directory.path} holds another prediction: {', '.join(changed[:5])} changed. "
            "Use another directory, or --overwrite."
        )
    return old


def _prepare_directory(directory: OutputDirectory, record: dict[str, str], is_restart: bool) -> None:
    directory.create_work_directory()
    for name in (JOURNAL_FILE, RUN_COUNT_FILE) if is_restart else ():
        (directory.work_directory / name).unlink(missing_ok=True)
    _save_record(directory, record)


def _save_record(directory: OutputDirectory, record: dict[str, str]) -> None:
    with replace_atomically(directory.work_directory / RECORD_FILE) as path:
        path.write_text(json.dumps(record, indent=1), encoding="utf-8")


def _evaluate_samples(
    result: Result,
    job: Job,
    work_directory: Path,
    device: torch.device,
    samples: int | None,
    prior: int,
    progress: Progress,
) -> Result:
    assert job.simulator
    context, observation = build_simulator_context(job, result, device, work_directory)
    with closing(job.simulator.build(context)) as simulator:
        observation = observation or simulator.observation
        labels, measurement = observation.labels if observation else Labels(), None
        if observation and _is_calibrated(result, job):
            measurement = build_measurement(
                job.measurement or MeasurementSpec(), observation, job.seed, device
            )
        inputs = select_inputs(result, context, simulator)
        if simulator.evaluation_log and _is_calibrated(result, job):
            _check_calibrated_simulator(result, simulator, inputs, measurement, device)
        inputs = {name: values[:samples] for name, values in inputs.items()}
        count, warnings = len(next(iter(inputs.values()))), list(result.warnings)
        if prior:
            draws, prior_warnings = _draw_prior_samples(job, simulator, prior, device)
            inputs = {name: np.concatenate([values, draws[name]]) for name, values in inputs.items()}
            warnings += prior_warnings
        evaluator = BatchEvaluator(
            simulator, measurement, observation.data.size if observation else None, device
        )
        try:
            values = mask_invalid_outputs(
                evaluator.evaluate_all(inputs, progress), job.simulator, simulator, labels
            )
        except RunError:
            if not evaluator.has_succeeded:  # so that the corrected job runs without --overwrite
                simulator.close()
                (work_directory / JOURNAL_FILE).unlink(missing_ok=True)
            raise
        queries = (
            simulator.evaluation_log.started_run_count
            if simulator.evaluation_log
            else len(values) + evaluator.retries
        )
    flat = values.reshape(len(values), -1)
    observed = None if measurement is None else measurement.observed
    succeeded = np.isfinite(flat).any(1) if measurement is None else evaluator.find_complete_rows(flat)
    if not succeeded[:count].any():
        raise RunError(f"All {count:,} runs failed. {evaluator.failure_message}".strip())
    is_forecast = np.ones(flat.shape[1], bool) if observed is None else ~observed
    rows = np.flatnonzero(succeeded[:count])
    outputs = build_outputs(values[rows], rows, is_forecast, simulator, labels)
    if failed := int((~succeeded).sum()):
        warnings.append(
            f"{failed:,} of {len(values):,} runs failed, and are left out. "
            f"{evaluator.failure_message}".strip()
        )
    reason = "So many runs failed that the forecasts may be biased. Fix the simulator, and predict again."
    checks = [check for check in result.checks if check.name != "failed_runs"]
    checks.append(Check("failed_runs", 1 - len(rows) / count, MAX_FAILED_FRACTION, reason))
    verdict, verdict_reason = decide_verdict(checks) if result.verdict else (None, result.reason)
    prior_outputs = values[count:][succeeded[count:]]
    conflicts = (
        find_conflicting_observations(measurement, prior_outputs) if measurement and result.fit else []
    )
    return replace(
        result,
        conflicts=list(dict.fromkeys(result.conflicts + conflicts)),
        job=result.job | {key: job.to_resolved_dict().get(key) for key in ("simulator", "measurement")},
        job_folder=str(job.directory),
        outputs=replace(outputs, prior=prior_outputs if prior else None),
        queries=queries,
        failed_queries=failed + evaluator.retries,
        diagnostics=result.diagnostics | {"calibrated_here": _is_calibrated(result, job)},
        warnings=warnings,
        history=np.empty((0, 2)),
        verdict=verdict,
        reason=verdict_reason,
        checks=checks,
    )


def _check_calibrated_simulator(
    result: Result, simulator: Simulator, inputs: Parts, measurement: Measurement | None, device: torch.device
) -> None:
    """Raise `JobError` unless `simulator` reproduces the fit of `result`. Its forecasts may have changed."""
    if not (result.outputs and len(result.outputs.rows)):
        return
    query, entries = _build_query(inputs, int(result.outputs.rows[0]), device), None
    stored = view_as_real_rows(torch.tensor(result.outputs.values[:1]).reshape(1, -1))[0]
    if measurement and result.fit:
        start_index = 0 if result.fit.query_indices is None else int(result.fit.query_indices[0])
        query = replace(
            query, start_index=start_index, observed=measurement.observed, layout=measurement.layout
        )
        stored = torch.tensor(result.fit.outputs[0])
        entries = None if measurement.fitted.index is None else measurement.fitted.index.cpu().numpy()
    if not reproduces_output(simulator, query, stored, entries):
        raise JobError(
            "The simulator, or which entries are observed, changed since the result was solved: a repeated "
            "query gave another output. Solve again or, if the change is a scenario, give it as a --job "
            "with no measurement."
        )


def _check_finished_prediction(prediction: Result, job: Job, device: torch.device) -> None:
    """Raise `JobError` unless the simulator of `job` reproduces the first output of `prediction`."""
    assert job.simulator and prediction.outputs
    context, _ = build_simulator_context(job, prediction, device)
    row, flat = int(prediction.outputs.rows[0]), prediction.outputs.values[:1].reshape(1, -1)
    entries = np.isfinite(flat[0]) & (flat[0] != 0)  # Stored markers became NaN, and padding zero.
    with closing(job.simulator.build(context)) as simulator:
        query = replace(
            _build_query(select_inputs(prediction, context, simulator), row, device), observed=entries
        )
        if not reproduces_output(
            simulator, query, view_as_real_rows(torch.tensor(flat[:, entries]))[0], entries
        ):
            raise JobError(
                "The simulator changed since this prediction: a repeated query gave another output. "
                "Use another directory, or --overwrite."
            )


def _build_query(inputs: Parts, row: int, device: torch.device) -> Batch:
    return Batch({name: torch.tensor(v[row : row + 1], device=device) for name, v in inputs.items()}, row)


def _is_calibrated(result: Result, job: Job) -> bool:
    """Return True if `job` has the simulator and measurement that `result` was fitted with."""
    assert job.simulator
    result_keys, job_keys = (
        {
            key: value
            for key, value in (keys.get("simulator") or {}).items()
            if key not in job.simulator.resumable_keys
        }
        for keys in (result.job, job.to_resolved_dict())
    )
    is_same = result_keys == job_keys and result.job.get("measurement") == job.to_resolved_dict().get(
        "measurement"
    )
    return is_same and result.diagnostics.get("calibrated_here") is not False


def _draw_prior_samples(
    job: Job, simulator: Simulator, count: int, device: torch.device
) -> tuple[Parts, list[str]]:
    """Return `count` prior samples in physical units, and a warning for each failed check."""
    unknown, prior = build_unknown(job, simulator, device)
    if prior is None:
        raise JobError("--prior is for continuous unknowns. Use zoapmc sample, and predict from its result.")
    sampler = PriorSampler(Problem(unknown, prior, device, None), ZoApmcSpec(type="zo-apmc", samples=count))
    state = sampler.init(rng := create_generator(job.seed, 0, device))
    while sampler.get_status(state).fraction < 1:
        state = sampler.step(state, rng)
    draws = sampler.get_draws(state, rng)
    parts = {name: values.cpu().numpy() for name, values in unknown.to_physical(draws.samples).items()}
    return parts, [f"Of the prior's forecasts: {check.reason}" for check in draws.checks if not check.passed]
