"""Headerless binary values of one `dtype`, after `offset` bytes."""

import math

import numpy as np

from zoapmc.formats.array_utils import check_size, get_max_content_bytes
from zoapmc.spec import ArraySource, Shape

KEYS = ("dtype", "offset", "order")
_RECORD_MARKER_BYTES = 4
"""Fortran's sequential files put a record's length, in this many bytes, before and after it."""


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    if source.dtype is None and shape is None:
        raise ValueError("raw binary stores no data type; give its 'dtype', such as float32 or '>f8'")
    dtype = np.dtype(source.dtype or "float64")
    if dtype.kind not in "biufc":
        raise ValueError(f"dtype '{source.dtype}' is not a numeric type")
    size = _get_payload_bytes(source)
    count, remainder = divmod(size, dtype.itemsize)
    if remainder or (shape is not None and count != math.prod(shape)):
        expected = "an integer number of values" if shape is None else f"shape {shape}"
        raise ValueError(
            f"its {size:,} bytes make shape ({size / dtype.itemsize:.12g},) of {dtype}, not {expected}; "
            "check 'dtype' and 'offset'"
        )
    check_size([count], dtype)
    values = np.fromfile(source.file, dtype, count, offset=source.offset)
    return values if shape is None else values.reshape(shape, order=source.order)


def _get_payload_bytes(source: ArraySource) -> int:
    """Return the number of bytes after the offset, excluding the marker that ends a Fortran record."""
    size = get_max_content_bytes(source) - source.offset
    if size <= 0:
        raise ValueError(f"it ends before the offset of {source.offset:,} bytes")
    if source.offset >= _RECORD_MARKER_BYTES and _RECORD_MARKER_BYTES < size < 1 << 31:
        with source.file.open("rb") as file:
            file.seek(source.offset - _RECORD_MARKER_BYTES)
            leading_marker = file.read(_RECORD_MARKER_BYTES)
            file.seek(-_RECORD_MARKER_BYTES, 2)
            lengths = int.from_bytes(leading_marker, "little"), int.from_bytes(leading_marker, "big")
            if file.read() == leading_marker and size - _RECORD_MARKER_BYTES in lengths:
                return size - _RECORD_MARKER_BYTES
    return size


def write(target: ArraySource, array: np.ndarray) -> None:
    if target.offset:
        raise ValueError("'offset' applies only to reading")
    if target.dtype is None:
        array = array.astype(complex if np.iscomplexobj(array) else float)
    target.file.write_bytes(array.tobytes(target.order))
