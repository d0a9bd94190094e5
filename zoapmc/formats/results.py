"""Result storage: result.h5 holds the complete result; summary.json and the CSV tables summarize it."""

import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np

from zoapmc.errors import JobError
from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.forecasts import build_forecast_row, iter_forecasts
from zoapmc.formats.hdf5 import create_hdf5_file, read_dataset
from zoapmc.formats.parameters import build_parameter_rows
from zoapmc.formats.spreadsheet import write_csv
from zoapmc.result import Check, Fit, Outputs, Parts, Result

FORMAT_VERSION = 1
RESULT_FILE = "result.h5"
SUMMARY_FILE = "summary.json"
PARAMETERS_FILE = "parameters.csv"
FORECASTS_FILE = "forecasts.csv"

_SUMMARY_KEYS = (
    *("verdict", "reason", "queries", "failed_queries", "prior_evaluations", "seconds", "chi2"),
    *("metrics", "warnings", "conflicts", "diagnostics", "seed", "versions"),
)
_CHECK_KEYS = ("name", "figure", "limit", "reason", "is_fatal", "passed")
_HDF5_GROUPS = ("truth", "prior_samples", "details")


def write_result(result: Result, output_directory: Path) -> None:
    """Write `result`, replacing each file atomically. summary.json is last, so it marks a complete result."""
    output_directory.mkdir(parents=True, exist_ok=True)
    summary = {key: getattr(result, key) for key in _SUMMARY_KEYS}
    summary["checks"] = [{key: getattr(check, key) for key in _CHECK_KEYS} for check in result.checks]
    with replace_atomically(output_directory / RESULT_FILE) as path, create_hdf5_file(path) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["seed"] = result.seed if result.seed < 1 << 63 else str(result.seed)
        if result.verdict:
            file.attrs["verdict"], file.attrs["reason"] = result.verdict, _sanitize_text(result.reason)
        for name, value in {"job": result.job, "versions": result.versions, "summary": summary}.items():
            file.attrs[name] = json.dumps(value, default=_convert_to_builtin)
        for name in ("samples", "mean", "std", *_HDF5_GROUPS):
            _store_arrays(file, name, getattr(result, name))
        if not result.has_parts:
            file["samples"].attrs["part"] = next(iter(result.parts))
        file["history"] = result.history
        file.attrs["job_folder"] = json.dumps(result.job_folder)
        for name, record in {"fit": result.fit, "outputs": result.outputs}.items():
            if record is not None:
                _store_arrays(file, name, _encode_record(record))
    tables = {
        PARAMETERS_FILE: build_parameter_rows(result),
        FORECASTS_FILE: list(map(build_forecast_row, iter_forecasts(result))),
    }
    for name, rows in tables.items():
        if rows:
            write_csv(output_directory / name, rows)
        else:
            (output_directory / name).unlink(missing_ok=True)
    summary["samples"] = len(next(iter(result.parts.values())))
    with replace_atomically(output_directory / SUMMARY_FILE) as path:
        path.write_text(json.dumps(_replace_non_finite(summary), indent=2, allow_nan=False) + "\n")


def read_result(folder: Path) -> Result:
    """Return the result in the output directory `folder`; raise `JobError` if it is missing or unreadable."""
    path = Path(folder) / RESULT_FILE
    if not path.is_file():
        raise JobError(f"{folder} holds no result: {RESULT_FILE} is missing")
    try:
        with h5py.File(path) as file:
            if (version := file.attrs["format_version"]) > FORMAT_VERSION:
                raise JobError(
                    f"{path} has format {version}, newer than the {FORMAT_VERSION} read here; upgrade zoapmc"
                )
            return _read_result_file(file)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise JobError(f"{path} is damaged, or is not a zoapmc result: {error}") from error


def _read_result_file(file: h5py.File) -> Result:
    samples, summary = file["samples"], json.loads(file.attrs["summary"])
    has_parts = isinstance(samples, h5py.Group)
    summary["checks"] = [
        Check(check["name"], check["figure"], check["limit"], check["reason"], check["is_fatal"])
        for check in summary.get("checks", [])
    ]
    return Result(
        parts=_load_arrays(samples) if has_parts else {samples.attrs["part"]: read_dataset(samples)},
        has_parts=has_parts,
        job=json.loads(file.attrs["job"]),
        history=read_dataset(file["history"]),
        fit=Fit(**_load_record_fields(file["fit"])) if "fit" in file else None,
        outputs=Outputs(**_load_record_fields(file["outputs"])) if "outputs" in file else None,
        job_folder=json.loads(file.attrs.get("job_folder", "null")),
        **{field.name: summary[field.name] for field in fields(Result) if field.name in summary},
        **{name: _load_arrays(file[name]) for name in _HDF5_GROUPS},  # type: ignore[arg-type]
    )


def _store_arrays(file: h5py.File, name: str, value: np.ndarray | Parts) -> None:
    if not isinstance(value, dict):
        file[name] = value
        return
    group = file.create_group(name, track_order=True)
    for key, array in value.items():
        group["%2E" if key == "." else key.replace("%", "%25").replace("/", "%2F")] = array


def _load_arrays(group: h5py.Group) -> Parts:
    return {unquote(name): read_dataset(dataset) for name, dataset in group.items()}


def _encode_record(record: Fit | Outputs) -> Parts:
    """Return the arrays of `record` by field name, with text encoded as bytes for HDF5."""
    arrays = {name: array for name, array in vars(record).items() if array is not None}
    return {name: np.char.encode(a, "utf-8") if a.dtype.kind == "U" else a for name, a in arrays.items()}


def _load_record_fields(group: h5py.Group) -> Parts:
    return {
        name: np.char.decode(a, "utf-8") if a.dtype.kind == "S" else a
        for name, a in _load_arrays(group).items()
    }


def _sanitize_text(text: str) -> str:
    return text.replace("\0", "").encode(errors="replace").decode()


def _convert_to_builtin(value: np.generic | np.ndarray) -> Any:
    return value.tolist()


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with NaN and infinity, which JSON lacks, replaced by None, recursively."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
