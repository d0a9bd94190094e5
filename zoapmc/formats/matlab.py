"""MATLAB's .mat, with MATLAB's own axes in every version. `key` is a variable, or `struct.field`."""

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from zoapmc.formats.array_utils import check_size, get_array_name, select_array_name
from zoapmc.formats.hdf5 import find_dataset, read_dataset
from zoapmc.spec import ArraySource, Shape, squeeze_shape

KEYS = ("key",)


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    array = _read_hdf5(source) if h5py.is_hdf5(source.file) else _read_v5(source)
    # MATLAB has no rank below two, so a row or a column is how it saves a vector.
    return array.ravel() if array.ndim == 2 and len(squeeze_shape(array.shape)) < 2 else array


def _read_v5(source: ArraySource) -> np.ndarray:
    variables = {name: (shape, matlab_class) for name, shape, matlab_class in scipy.io.whosmat(source.file)}
    key, *fields = source.key.split(".") if source.key else [select_array_name(None, list(variables))]
    shape, matlab_class = variables[select_array_name(key, list(variables))]
    check_size(shape, "float64")
    value = scipy.io.loadmat(source.file, variable_names=[key])[key]
    while fields or value.dtype.names:
        if not value.dtype.names or value.size != 1:
            raise ValueError(f"'{key}' is not a single struct")
        names = [f"{key}.{name}" for name in value.dtype.names]
        key = select_array_name(f"{key}.{fields.pop(0)}" if fields else None, names)
        value = value.flat[0][key.rpartition(".")[2]]
    if scipy.sparse.issparse(value):
        check_size(value.shape, value.dtype)
        value = value.toarray()
    return _cast_to_class(value, matlab_class)


def _read_hdf5(source: ArraySource) -> np.ndarray:
    with h5py.File(source.file) as file:
        dataset = find_dataset(file, source.key and source.key.replace(".", "/"))
        matlab_class = np.asarray(dataset.attrs.get("MATLAB_class", "")).astype(str).item()
        if "MATLAB_sparse" in dataset.parent.attrs:
            raise ValueError("sparse v7.3 matrices are not read; save full(matrix), or use -v7")
        if dataset.attrs.get("MATLAB_empty"):
            return np.empty(0)
        return _cast_to_class(read_dataset(dataset).T, matlab_class)


def _cast_to_class(array: np.ndarray, matlab_class: str) -> np.ndarray:
    """Return `array` as `matlab_class`. MATLAB stores logicals, text and integral doubles as integers."""
    if matlab_class in ("char", "cell", "string", "table"):
        raise ValueError(f"the variable is a {matlab_class} array, not numbers")
    if array.dtype.kind in "iu":
        return array.astype(
            {"logical": bool, "double": float, "single": np.float32}.get(matlab_class, array.dtype)
        )
    return array


def write(target: ArraySource, array: np.ndarray) -> None:
    with target.file.open("wb") as file:
        scipy.io.savemat(file, {get_array_name(target): array}, oned_as="column")
