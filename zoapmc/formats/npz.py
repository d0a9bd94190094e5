"""NumPy's .npz: a zip archive of .npy files."""

from zipfile import ZipFile

import numpy as np

from zoapmc.formats.array_utils import get_array_name, select_array_name
from zoapmc.formats.npy import read_stream
from zoapmc.spec import ArraySource, Shape

KEYS = ("key",)


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    with ZipFile(source.file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        member = archive.getinfo(select_array_name(source.key, names) + ".npy")
        with archive.open(member) as file:
            return read_stream(file, member.file_size)


def write(target: ArraySource, array: np.ndarray) -> None:
    name = get_array_name(target) + ".npy"
    with ZipFile(target.file, "w") as archive, archive.open(name, "w", force_zip64=True) as file:
        np.save(file, array, allow_pickle=False)
