"""BART's pair of files: sizes in NAME.hdr, and complex64 values in NAME.cfl, first axis fastest."""

import math
import re

import numpy as np

from zoapmc.formats.array_utils import check_size
from zoapmc.spec import ArraySource, Shape

KEYS = ()
_DTYPE = np.dtype("<c8")


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    header, data = source.file.with_suffix(".hdr"), source.file.with_suffix(".cfl")
    for path in (header, data):
        if not path.exists():
            raise ValueError(f"{path.name} is missing from its directory")
    with header.open(encoding="utf-8-sig", errors="replace") as file:
        match = re.search(r"^[ \t]*(\d+(?:[ \t]+\d+)*)[ \t]*$", file.read(1 << 16), re.MULTILINE)
    if not match:
        raise ValueError(f"{header.name} has no line of dimensions")
    sizes = [int(size) for size in match[1].split()]
    while len(sizes) > 1 and sizes[-1] == 1:
        sizes.pop()
    file_size = data.stat().st_size
    check_size(sizes, _DTYPE, file_size)
    if file_size > math.prod(sizes) * _DTYPE.itemsize:
        raise ValueError(f"it holds more values than the shape {tuple(sizes)} in {header.name}")
    return np.fromfile(data, _DTYPE).reshape(sizes, order="F")


def write(target: ArraySource, array: np.ndarray) -> None:
    sizes = " ".join(map(str, array.shape or (1,)))
    target.file.with_suffix(".hdr").write_text(f"# Dimensions\n{sizes}\n")
    target.file.with_suffix(".cfl").write_bytes(array.astype(_DTYPE).tobytes("F"))
