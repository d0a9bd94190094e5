"""Helpers of the array formats: size limits, array and column selection, colour axes and scaling."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from zoapmc.spec import ArraySource, Shape, format_suggestion

MAX_BYTES = 4 << 30
"""The size limit of one array in memory."""
MAX_DEFLATE_RATIO = 1032
"""The largest expansion ratio of a deflate stream."""


def check_size(shape: Sequence[int], dtype: DTypeLike, stored_bytes: int | None = None) -> None:
    """Raise ValueError if an array of `shape` and `dtype` would exceed `stored_bytes` or `MAX_BYTES`.

    Call it before allocating the array.
    """
    shape = tuple(map(int, shape))
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if stored_bytes is not None and size > stored_bytes:
        raise ValueError(f"it is truncated or corrupt: its header declares shape {shape}, or {size:,} bytes")
    if size > MAX_BYTES:
        raise ValueError(f"shape {shape} takes {size / 2**30:,.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")


def get_max_content_bytes(source: ArraySource) -> int:
    """Return an upper bound on the size of the file's content in bytes, after any gzip decompression."""
    return source.file.stat().st_size * (MAX_DEFLATE_RATIO if source.file.suffix.lower() == ".gz" else 1)


def select_array_name(key: str | None, names: list[str]) -> str:
    """Return `key` if it is in `names`, or the only name if `key` is None; otherwise raise ValueError."""
    if not names:
        raise ValueError("it holds no arrays")
    if key is None and len(names) > 1:
        raise ValueError(f"it holds several arrays; choose one with 'key': {', '.join(names[:30])}")
    if key is not None and key not in names:
        raise ValueError(f"it has no array '{key}'; {format_suggestion(key, names)}")
    return key or names[0]


def get_array_name(target: ArraySource) -> str:
    """Return the name to store an array under: `target.key`, else the file's stem if valid, else "data"."""
    stem = target.file.stem
    return target.key or (stem if stem.isidentifier() and stem.isascii() and stem[0] != "_" else "data")


def get_columns(source: ArraySource) -> list[int | str]:
    """Return `source.columns` as a list, which is empty if the key is unset."""
    if source.columns is None:
        return []
    return source.columns if isinstance(source.columns, list) else [source.columns]


def find_column_index(column: int | str, names: list[str]) -> int:
    """Return the index in `names` of `column`, a number or a name. An exact-case match takes precedence."""
    if isinstance(column, int):
        if not -len(names) <= column < len(names):
            raise ValueError(f"there is no column {column}: it has {len(names)}, counted from 0")
        return column % len(names)
    matches = [i for i, name in enumerate(names) if name == column]
    matches = matches or [i for i, name in enumerate(names) if name.casefold() == column.casefold()]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are named '{column}'; choose one by its number, from 0")
    if not matches:
        raise ValueError(f"it has no column '{column}'; {format_suggestion(column, names)}")
    return matches[0]


def move_channel_axis(pixels: np.ndarray, shape: Shape | None) -> np.ndarray:
    """Return `pixels` of (..., height, width, channels) with channels first, unless `shape` has them last."""
    if pixels.shape[-1] in (2, 4) and pixels.shape[-1] not in (shape or ()) and _is_opaque(pixels):
        pixels = pixels[..., :-1]
    if pixels.shape == shape:
        return pixels
    if pixels.shape[-1] == 1 or (pixels.shape[:-1] == shape and (pixels == pixels[..., :1]).all()):
        return pixels[..., 0]
    return np.moveaxis(pixels, -1, -3)


def _is_opaque(pixels: np.ndarray) -> bool:
    return pixels.dtype.kind == "u" and bool((pixels[..., -1] == np.iinfo(pixels.dtype).max).all())


def unpack_values(
    packed: np.ndarray, fill_values: Sequence[float], scale: float = 1, offset: float = 0
) -> np.ndarray:
    """Return `packed` × `scale` + `offset`, with NaN for `fill_values`; `packed` itself if none applies."""
    with np.errstate(over="ignore"):
        fill_array = np.array(fill_values, packed.dtype if packed.dtype.kind == "f" else None)
    missing = np.isin(packed, fill_array) if fill_values else np.False_
    if scale == 1 and offset == 0 and not missing.any():
        return packed
    return np.where(missing, np.nan, packed * np.float64(scale) + offset)
