"""CSV and other text, optionally compressed. `order` is the order of the values in the file."""

import bz2
import gzip
import io
import lzma
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from zoapmc.formats import fortran
from zoapmc.formats.cells import DECIMAL_COMMA, is_text
from zoapmc.formats.table import read_column, read_table
from zoapmc.formats.table_layout import TableLayout, detect_layout, is_comment
from zoapmc.spec import ArraySource, Shape, squeeze_shape

TABLE_KEYS = ("columns", "skip_rows", "skip_footer", "skip_blanks", "comment", "decimal", "time_format")
KEYS = (*TABLE_KEYS, "separator", "widths", "encoding", "order")
MAX_BYTES = 256 << 20
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_NODATA = re.compile(r"^\s{0,8}nodata_value\s+(\S+)", re.IGNORECASE | re.MULTILINE)
"""The header line of an Esri ASCII grid that defines the missing-value marker."""
_QUOTED_CELL = re.compile(r'(?<![^,;|\t\n])"(?:[^"]|"")*+"(?![^,;|\t\n])')


def read_decoded_text(source: ArraySource) -> str:
    """Return the decompressed and decoded text of `source`, with normalized line endings."""
    with _open_file(source.file, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"text is limited to {MAX_BYTES >> 20} MiB; save it as npy or HDF5")
    text = io.TextIOWrapper(io.BytesIO(data), source.encoding or "utf-8", "replace").read()
    if "\0" in text:
        raise ValueError(
            "it is not UTF-8 text. Give its 'encoding', such as utf-16; its format's extension, such as .npy "
            "or .h5; or a 'dtype' if it is raw binary"
        )
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def read(source: ArraySource, shape: Shape | None, overflow_as_nan: bool = False) -> np.ndarray:
    text = read_decoded_text(source)
    try:
        return parse_array(text, source, shape, overflow_as_nan)
    except ValueError as error:
        if "\N{REPLACEMENT CHARACTER}" not in text:
            raise
        raise ValueError(f"{error}. Some of it is not UTF-8: give its 'encoding', such as cp1252") from None


def read_labels(source: ArraySource, column: int | str) -> list[str]:
    return parse_labels(read_decoded_text(source), source, column)


def parse_labels(text: str, source: ArraySource, column: int | str) -> list[str]:
    lines, source = _split_lines(text, source)
    return read_column(lines, detect_layout(lines, source), source, column)


def parse_array(
    text: str, source: ArraySource, shape: Shape | None, overflow_as_nan: bool = False
) -> np.ndarray:
    lines, source = _split_lines(text, source)
    expected_count = None if shape is None else math.prod(shape)
    layout = detect_layout(lines, source)
    if not source.separator and not layout.column_indices:
        layout = _resolve_decimal_comma(lines, layout, source, expected_count)
    values = read_table(lines, layout, source, expected_count, overflow_as_nan)
    if layout.ambiguity_message and values.size != expected_count:
        raise ValueError(layout.ambiguity_message)
    if nodata := _NODATA.search("\n".join(lines[: layout.start])):
        values[values == float(nodata[1])] = math.nan
    return _reshape_values(values, shape, source)


def _split_lines(text: str, source: ArraySource) -> tuple[list[str], ArraySource]:
    """Return one line per row, without the footer, and the source to parse them with.

    Fixed-width fields are converted to tab-separated ones.
    """
    if '"' in text:
        text = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", " "), text)
    lines = text.removesuffix("\n").split("\n")
    if source.skip_footer:
        non_blank_indices = [index for index, line in enumerate(lines) if line.strip()]
        lines = lines[: min(non_blank_indices[-source.skip_footer :], default=0)]
    if not source.widths:
        return lines, source
    lines = ["\t".join(fortran.split_fixed_width(line, source.widths)) for line in lines]
    return lines, source.model_copy(update={"separator": "\t"})


def _open_file(path: Path, mode: str) -> IO[Any]:
    file: IO[Any] = _OPENERS.get(path.suffix.lower(), open)(path, mode)
    return file


def _resolve_decimal_comma(
    lines: list[str], layout: TableLayout, source: ArraySource, expected_count: int | None
) -> TableLayout:
    """Return `layout`, or a one-column layout if its commas are decimal marks.

    In a decimal-comma locale, a spreadsheet saves one column as what looks like two integer columns.
    """
    has_two_names = layout.start and "," in lines[layout.start - 1]
    if layout.separator != "," or len(layout.first_row) != 2 or has_two_names or source.decimal == ".":
        return layout
    one_column = replace(layout, separator=";", first_row=[",".join(layout.first_row)])
    if source.decimal:
        return one_column
    rows = [
        line.strip()
        for line in lines[layout.start :]
        if line.strip() and not is_comment(line, source.comment)
    ]
    pairs = [row for row in rows if "," in row or is_text(row.strip('"'))]
    if not all(map(DECIMAL_COMMA.fullmatch, pairs)) or (len(rows) == 1 and expected_count != 1):
        return layout
    if expected_count is None:
        raise ValueError(
            f"rows such as {pairs[0][:40]!r} could be one number with a decimal comma, or two integers; "
            "give decimal: ',' or separator: ','"
        )
    return layout if expected_count == 2 * len(rows) == 2 * len(pairs) else one_column


def _reshape_values(values: np.ndarray, shape: Shape | None, source: ArraySource) -> np.ndarray:
    values = np.atleast_1d(values.squeeze())
    values = values.T if source.order == "F" else values
    if shape is None:
        return values
    if values.size != math.prod(shape):
        raise ValueError(
            f"it has {values.size:,} numbers in shape {values.shape}, but shape {shape} is needed; "
            "'columns', 'skip_rows' and 'skip_footer' choose a part of a table"
        )
    if values.shape != squeeze_shape(shape) and values.shape == squeeze_shape(shape)[::-1]:
        other_order = "C" if source.order == "F" else "F"
        raise ValueError(
            f"it has shape {values.shape}, the transpose of {shape}; 'order: {other_order}' reads it so"
        )
    return values.reshape(shape, order=source.order)


def write(target: ArraySource, array: np.ndarray) -> None:
    """Write `array` at full precision: one line per row along the fastest axis, or per value of a vector."""
    for key in (*TABLE_KEYS, "widths", "encoding"):
        if getattr(target, key):
            raise ValueError(f"'{key}' applies only to reading")
    array = array.T if target.order == "F" else array
    array = array.astype(int) if array.dtype == bool else array
    format_value = (lambda value: repr(value).strip("()")) if np.iscomplexobj(array) else repr
    name = target.file.with_suffix("") if target.file.suffix.lower() in _OPENERS else target.file
    separator = target.separator or _SEPARATORS.get(name.suffix.lower(), " ")
    with _open_file(target.file, "wt") as file:
        if array.ndim < 2:
            file.write("\n".join(map(format_value, array.ravel().tolist())) + "\n")
        else:
            rows = array.reshape(-1, array.shape[-1])
            file.writelines(separator.join(map(format_value, row.tolist())) + "\n" for row in rows)
