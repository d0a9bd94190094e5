"""HDF5, with scaling and fill values applied. `key` is a dataset's path."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from zoapmc.formats.array_utils import check_size, get_array_name, select_array_name
from zoapmc.formats.cf_packing import unpack_variable
from zoapmc.spec import ArraySource, Shape

KEYS = ("key",)
_COMPLEX_FIELDS = [("real", "imag"), ("re", "im"), ("r", "i")]


def find_dataset(file: h5py.File, key: str | None) -> h5py.Dataset:
    if key and isinstance(file.get(key), h5py.Dataset):
        return file[key]
    names: list[str] = []
    file.visit(names.append)
    # MATLAB keeps the contents of its cells and objects under "#refs#" and "#subsystem#".
    return file[
        select_array_name(key, [n for n in names if isinstance(file[n], h5py.Dataset) and n[0] != "#"])
    ]


def read_dataset(dataset: h5py.Dataset) -> np.ndarray:
    check_size(dataset.shape or (), dataset.dtype)
    array = np.asarray(dataset[()])
    fields = {name.lower(): name for name in array.dtype.names or ()}
    for real, imag in _COMPLEX_FIELDS:
        if fields.keys() == {real, imag}:
            return np.asarray(array[fields[real]] + 1j * array[fields[imag]])
    return array


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    with h5py.File(source.file) as file:
        dataset = find_dataset(file, source.key)
        return unpack_variable(read_dataset(dataset), dataset.attrs)


@contextmanager
def create_hdf5_file(path: Path) -> Iterator[h5py.File]:
    """Yield an in-memory HDF5 file, and write it to `path` on success.

    After a direct write to a full disk, HDF5 cannot close its file, and may crash at exit.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        yield file
    path.write_bytes(buffer.getbuffer())


def write(target: ArraySource, array: np.ndarray) -> None:
    with create_hdf5_file(target.file) as file:
        file[get_array_name(target)] = array
