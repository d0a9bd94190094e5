"""Arrays in and out. The extension chooses the format; each format is a module, imported when first used.

A format's module has `read(source, shape)`, `write(target, array)` and `KEYS`, the keys of `ArrayFile` that
apply to it. It raises `ValueError` with a reason, and the file's name is added here.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from zoapmc.errors import JobError, ZoapmcError
from zoapmc.spec import ArraySource, Shape, squeeze_shape

EXTENSIONS = {
    "npy": (".npy",),
    "npz": (".npz",),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5"),
    "matlab": (".mat",),
    "cfl": (".cfl", ".hdr"),
    "raw": (".bin", ".raw"),
    "text": (".txt", ".csv", ".tsv"),
    "excel": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "netcdf": (".nc", ".nc4", ".cdf"),
    "nifti": (".nii", ".nii.gz"),
    "dicom": (".dcm", ".dicom", ".ima"),
    "tiff": (".tif", ".tiff"),
    "png": (".png",),
    "fits": (".fits", ".fit", ".fts", ".fits.gz"),
}
_MISWRITTEN_NUMBER = r"[-+]?[\d.,]+([eEdD][-+]?\d+)?\s*[^\d.]*"
_DEFAULTS = {name: field.default for name, field in ArraySource.model_fields.items() if name != "file"}


class ArrayFile(ArraySource):
    """An array file named in a job. A bare path is shorthand for `{file: path}`."""

    @model_validator(mode="wrap")
    @classmethod
    def _parse_path_or_array(cls, data: Any, handler: Any) -> Any:
        if isinstance(data, np.ndarray):
            return InMemoryArray.from_array(data)
        return handler({"file": data} if isinstance(data, str | Path) else data)

    def read(self, shape: Shape | None = None) -> np.ndarray:
        """Return the array, reshaped to `shape` if it is given. See `read_array`."""
        return read_array(self, shape)


class InMemoryArray(ArrayFile):
    """An array that a Python caller passed instead of a file. Its `key` is a digest of its values."""

    _array: np.ndarray

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        digest = hashlib.sha256(array.tobytes()).hexdigest()
        instance = cls.model_construct(file=Path("<array>"), key=f"{array.shape} {digest[:16]}")
        instance._array = array
        return instance

    def read(self, shape: Shape | None = None) -> np.ndarray:
        if shape is not None and squeeze_shape(shape) != squeeze_shape(self._array.shape):
            raise JobError(f"An array has the shape {self._array.shape} where {shape} is needed")
        return self._array if shape is None else self._array.reshape(shape)


def detect_format(source: ArrayFile) -> str:
    """Return the key of `EXTENSIONS` that matches the file name of `source`.

    Programs use arbitrary extensions, so any other file is raw binary if `dtype` is set, and text otherwise.
    """
    name = source.file.name.lower()
    if name.endswith((".hdr", ".img")) and not source.dtype and _is_analyze(source.file):
        return "nifti"
    matches = (format for format, extensions in EXTENSIONS.items() if name.endswith(extensions))
    return next(matches, "raw" if source.dtype else "text")


def _is_analyze(path: Path) -> bool:
    """Return True if `path` is part of an Analyze or two-file NIfTI pair; BART also uses .hdr."""
    extensions = (".HDR", ".IMG", ".CFL") if path.suffix.isupper() else (".hdr", ".img", ".cfl")
    return [path.with_suffix(extension).exists() for extension in extensions] == [True, True, False]


def read_array(
    source: ArrayFile | Path, shape: Shape | None = None, *, overflow_as_nan: bool = False
) -> np.ndarray:
    """Return the array in `source`, C-contiguous and in native byte order.

    With `shape`, axes of length one are added or dropped, and text and raw files are reshaped to it. Nothing
    is broadcast or transposed. `overflow_as_nan` reads Fortran's `*****` in text as NaN.
    """
    source = _as_array_file(source)
    shape = None if shape is None else tuple(shape)
    with wrap_file_errors("read", source):
        module = _import_format_module(source)
        if source.file.stat().st_size == 0:
            raise ValueError("the file is empty")
        options = {"overflow_as_nan": overflow_as_nan} if detect_format(source) == "text" else {}
        array = np.asarray(module.read(source, shape, **options))
        if array.dtype.kind not in "biufc":
            raise ValueError(f"it holds values of type {array.dtype}, not numbers")
        if array.size == 0:
            raise ValueError("it holds no numbers")
    if shape is not None:
        if squeeze_shape(array.shape) != squeeze_shape(shape):
            is_reversed = squeeze_shape(array.shape) == squeeze_shape(shape)[::-1]
            hint = "; its axes are in the opposite order" if is_reversed else ""
            raise JobError(f"{source.file} has shape {array.shape}, but {shape} is needed{hint}")
        array = array.reshape(shape)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


def read_labels(source: ArrayFile, column: int | str) -> list[str]:
    """Return the text in `column` of a table, for each row that `read_array(source)` returns."""
    with wrap_file_errors("read", source):
        module = _import_format_module(source)
        if not hasattr(module, "read_labels"):
            raise ValueError("labels are read from text or from a workbook")
        return list(module.read_labels(source, column))


def write_array(target: ArrayFile | Path, array: np.ndarray) -> None:
    """Write `array` so that `read_array` returns it. A `dtype` converts it first, in every format."""
    target = _as_array_file(target)
    with wrap_file_errors("write", target):
        module = _import_format_module(target, extra_keys=("dtype",))
        if not hasattr(module, "write"):
            raise ValueError(f"{detect_format(target)} files can only be read")
        array = np.asarray(array)
        module.write(target, _convert_dtype(array, np.dtype(target.dtype)) if target.dtype else array)


def _as_array_file(file: ArrayFile | Path) -> ArrayFile:
    return file if isinstance(file, ArrayFile) else ArrayFile(file=file)


def _import_format_module(source: ArrayFile, extra_keys: tuple[str, ...] = ()) -> ModuleType:
    """Return the module for the format of `source`; reject keys outside its `KEYS` and `extra_keys`."""
    format = detect_format(source)
    module = import_module(f"zoapmc.formats.{format}")
    for key, default in _DEFAULTS.items():
        if getattr(source, key) != default and key not in (*module.KEYS, *extra_keys):
            raise ValueError(f"'{key}' does not apply to {format} files")
    return module


def _convert_dtype(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `array` as `dtype`; raise ValueError if that drops imaginary parts or corrupts integers."""
    if np.iscomplexobj(array) and dtype.kind != "c":
        raise ValueError(f"dtype {dtype} cannot hold complex numbers")
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if dtype.kind not in "fc" and not np.array_equal(converted, array):
        raise ValueError(f"dtype {dtype} cannot hold these values")
    return converted


@contextmanager
def wrap_file_errors(verb: str, source: ArrayFile) -> Iterator[None]:
    """Convert any library exception into a `JobError` that names the file: "Cannot `verb` FILE: reason"."""
    try:
        yield
    except ZoapmcError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError) and re.fullmatch(_MISWRITTEN_NUMBER, source.file.name):
            reason += ". If a number is meant, write it with a decimal point and no unit or quotes, as in 1.5"
        raise JobError(f"Cannot {verb} {source.file}: {reason}") from error
