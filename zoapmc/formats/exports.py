"""Export of a result's samples to other programs' formats."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from zoapmc.errors import JobError
from zoapmc.formats.arrays import EXTENSIONS, ArrayFile, detect_format, wrap_file_errors, write_array
from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.forecasts import iter_forecasts
from zoapmc.formats.geometry import WRITERS
from zoapmc.formats.spreadsheet import write_csv
from zoapmc.result import Result
from zoapmc.spec import Shape, format_suggestion, squeeze_shape


def write_ensemble(result: Result, names: dict[str, list[str]], path: Path) -> None:
    """Write a PEST++ ensemble CSV with one row per sample.

    The columns of a part that is not in `names` are named by the part and each element's index.
    """
    result = result.as_real()
    columns: list[str] = []
    for part, values in result.parts.items():
        element_names = ("_".join([part, *map(str, index)]) for index in np.ndindex(values.shape[1:]))
        columns += names.get(part) or element_names
    if len(set(map(str.lower, columns))) < len(columns):
        raise JobError("Two parameters would have one name in PEST, which ignores case. Rename a part.")
    table = np.hstack([values.reshape(len(values), -1) for values in result.parts.values()])
    rows = [{"real_name": i, **dict(zip(columns, row.tolist(), strict=True))} for i, row in enumerate(table)]
    write_csv(path, rows)


def write_arviz(result: Result, names: dict[str, list[str]], path: Path) -> None:
    """Write ArviZ netCDF: the samples as one chain, and the forecasts of those that were simulated."""
    import xarray as xr

    result = result.as_real()

    def build_dataset(arrays: dict[str, xr.DataArray], draws: np.ndarray) -> xr.Dataset:
        attributes = {
            "inference_library": "zoapmc",
            "verdict": result.verdict or "none",
            "reason": result.reason,
        }
        return xr.Dataset(arrays, {"draw": draws}, attributes).expand_dims(chain=[0])

    posterior = {}
    for part, values in result.parts.items():
        axes = [f"{part}_dim_{axis}" for axis in range(values.ndim - 1)]
        labels = {axes[0]: names[part]} if part in names and len(axes) == 1 else {}
        posterior[part] = xr.DataArray(values, labels, ["draw", *axes])
    if reserved_names := posterior.keys() & {"chain", "draw"}:
        raise JobError(f"ArviZ reserves the name '{reserved_names.pop()}', so no part can have it")
    groups = {"posterior": build_dataset(posterior, np.arange(len(values)))}
    if (outputs := result.outputs) and len(outputs.forecasts):
        forecast_values = outputs.values.reshape(len(outputs.rows), -1)[:, outputs.forecasts]
        forecast_values = np.ascontiguousarray(forecast_values).view(forecast_values.real.dtype)
        array = xr.DataArray(
            forecast_values, {"name": [f.name for f in iter_forecasts(result)]}, ["draw", "name"]
        )
        groups["predictions"] = build_dataset({"forecast": array}, outputs.rows)
    if result.fit:
        groups["observed_data"] = xr.Dataset({"y": ("observation", result.fit.data)})
    with replace_atomically(path) as temporary:
        for group_index, (name, group) in enumerate(groups.items()):
            group.to_netcdf(temporary, mode="a" if group_index else "w", group=name, engine="h5netcdf")


def resolve_array_path(format: str, path: Path) -> Path:
    """Return `path`, with the format's extension if it has none. `format` is a name or an extension."""
    extension = f".{format.lstrip('.')}"
    name = next(
        (name for name, extensions in EXTENSIONS.items() if format == name or extension in extensions), None
    )
    if name is None:
        raise JobError(
            f"There is no format '{format}'; "
            f"{format_suggestion(format, ['decks', 'pest', 'arviz', *EXTENSIONS])}"
        )
    if not path.suffix:
        return path.with_name(
            path.name + (extension if extension in EXTENSIONS[name] else EXTENSIONS[name][0])
        )
    if detect_format(ArrayFile(file=path)) != name:
        raise JobError(
            f"{path} does not have the extension of a {name} file: end it with {EXTENSIONS[name][0]}"
        )
    return path


def write_part(
    result: Result, part: str | None, quantity: str, path: Path, template_path: Path | None
) -> Path | None:
    """Write `quantity` ("samples", "mean" or "std") of `part` to `path`.

    Return the file whose geometry was copied, if any: `template_path`, or else a matching file of the job.
    """
    if part not in result.parts and (part or len(result.parts) > 1):
        raise JobError(
            f"Name one of the result's parts with --part: {format_suggestion(part or '', list(result.parts))}"
        )
    part = part or next(iter(result.parts))
    values, shape, target = getattr(result, quantity), result.parts[part].shape[1:], ArrayFile(file=path)
    values, format = values[part] if result.has_parts else values, detect_format(target)
    if template_path and (format not in WRITERS or detect_format(ArrayFile(file=template_path)) != format):
        raise JobError(f"--like takes a file of the format that is written, one of {', '.join(WRITERS)}")
    files = (
        [ArrayFile(file=template_path)]
        if template_path
        else _iter_array_files(result.job)
        if format in WRITERS
        else []
    )
    template = next(_find_templates(files, format, shape, is_required=template_path is not None), None)
    if format == "cfl":  # two files, which cannot be renamed as one
        write_array(target, values)
        return None
    with replace_atomically(path) as temporary, wrap_file_errors("write", target):
        if template:
            reshaped = values.reshape(values.shape[: quantity == "samples"] + template[1])
            WRITERS[format](temporary, reshaped, template[0], quantity == "samples", part)
        else:
            write_array(
                temporary,
                values.reshape(len(values), -1) if format == "text" and quantity == "samples" else values,
            )
    return template[0].file if template else None


def _iter_summary_files(
    job: dict[str, Any], parts: Iterable[str]
) -> Iterator[tuple[ArrayFile, str, str, str]]:
    """Yield (template file, part, quantity, output name) for each NIfTI or TIFF file of `job`."""
    has_parts = bool((job.get("unknown") or {}).get("parts"))
    for file in _iter_array_files({"measurement": job.get("measurement")} | job):
        if (format := detect_format(file)) in ("nifti", "tiff"):
            name, extensions = file.file.name.lower(), EXTENSIONS[format]
            extension = next(filter(name.endswith, extensions), extensions[0])
            for part, quantity in product(parts, ("mean", "std")):
                yield file, part, quantity, f"{part}." * has_parts + quantity + extension


def list_summary_names(job: dict[str, Any], parts: Iterable[str]) -> list[str]:
    """Return the file names that `write_summaries` may write for the resolved `job`."""
    return [name for *_, name in _iter_summary_files(job, list(parts))]


def write_summaries(result: Result, output_directory: Path) -> None:
    """Write each part's mean and std with the geometry of the job's first NIfTI or TIFF file of its shape."""
    written = set()
    for file, part, quantity, name in _iter_summary_files(result.job, result.parts):
        shape = result.parts[part].shape[1:]
        if (part, quantity) not in written and (
            template := next(_find_templates([file], detect_format(file), shape, False), None)
        ):
            values = getattr(result, quantity)[part] if result.has_parts else getattr(result, quantity)
            WRITERS[detect_format(file)](
                output_directory / name, values.reshape(template[1]), file, False, part
            )
            written.add((part, quantity))


def _find_templates(
    files: Any, format: str, shape: Shape, is_required: bool
) -> Iterator[tuple[ArrayFile, Shape]]:
    """Yield (file, stored shape) for each of `files` that has `format` and holds an array of `shape`.

    With `is_required`, an unreadable file or another shape raises `JobError` instead of being skipped.
    """
    for file in files:
        if is_required:
            file.read(shape)
        with suppress(JobError):
            if detect_format(file) == format and squeeze_shape(
                stored_shape := file.read().shape
            ) == squeeze_shape(shape):
                yield file, stored_shape


def _iter_array_files(section: Any) -> Iterator[ArrayFile]:
    """Yield the array files named in `section` of a resolved job, recursively."""
    if isinstance(section, dict) and isinstance(section.get("file"), str):
        yield ArrayFile(file=Path(section["file"]), key=section.get("key"))
    elif isinstance(section, dict | list):
        for entry in section.values() if isinstance(section, dict) else section:
            yield from _iter_array_files(entry)
