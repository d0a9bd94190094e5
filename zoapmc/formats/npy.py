"""NumPy's .npy."""

from typing import IO, Any

import numpy as np

from zoapmc.formats.array_utils import check_size, get_max_content_bytes
from zoapmc.spec import ArraySource, Shape

KEYS = ()
npy: Any = np.lib.format
"""Annotated only in some releases of NumPy."""


def read_stream(file: IO[bytes], stored_bytes: int) -> np.ndarray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded; save a numeric array")
    check_size(shape, dtype, stored_bytes - file.tell())
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    with source.file.open("rb") as file:
        return read_stream(file, get_max_content_bytes(source))


def write(target: ArraySource, array: np.ndarray) -> None:
    with target.file.open("wb") as file:
        np.save(file, array, allow_pickle=False)
