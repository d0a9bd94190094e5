"""Matrices with named rows and columns: PEST's ASCII format, three binary formats, and CSV."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from zoapmc.blackbox.pest_files.lines import Line, parse_number, read_lines
from zoapmc.blackbox.pest_files.tables import read_delimited
from zoapmc.errors import JobError
from zoapmc.formats.fortran import separate_fields

BINARY_SUFFIXES = (".jcb", ".jco", ".bin")
_HEADER = struct.Struct("<3i")
_ORIGINAL_ENTRY = np.dtype([("index", "<u4"), ("value", "<f8")])
_EXTENDED_ENTRY = np.dtype([("row", "<i4"), ("column", "<i4"), ("value", "<f8")])
_ORIGINAL_NAME_WIDTHS = (12, 20)
_EXTENDED_NAME_WIDTHS = (200, 200)
"""The bytes of a column's name and of a row's name."""


@dataclass(frozen=True)
class Matrix:
    path: Path
    values: Any
    """A two-dimensional array, dense or sparse."""
    row_names: list[str]
    column_names: list[str]
    """The names are in lower case. An ASCII file in PLPROC's format has none."""

    def transpose(self) -> "Matrix":
        return Matrix(self.path, self.values.T, self.column_names, self.row_names)


def read_matrix(path: Path, parameter_names: list[str]) -> Matrix:
    """Read the matrix at `path`, in the format that its extension implies.

    The first column of a CSV file names its rows, unless its header is one of `parameter_names`.
    """
    if (suffix := path.suffix.lower()) == ".csv":
        return _read_csv(path, parameter_names)
    if suffix not in BINARY_SUFFIXES:
        return _read_ascii(path)
    try:
        data = path.read_bytes()
        return _parse_dense(path, data) if _HEADER.unpack_from(data)[0] == 0 else _parse_sparse(path, data)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, struct.error) as error:
        raise JobError(f"{path} is not a complete PEST binary matrix: {error}") from None


def _read_csv(path: Path, parameter_names: list[str]) -> Matrix:
    """Read a CSV file whose header names its columns. Unnamed rows take the names of the columns.

    If some columns are named after parameters, the others may hold text, which is NaN.
    """
    (header_line, header), rows = read_delimited(path)
    has_row_names, known_names = header[0].lower() not in parameter_names, set(parameter_names)
    column_count = max(index + 1 for index, name in enumerate(header) if name)
    column_names = [name.lower() for name in header[has_row_names:column_count]]
    if not column_names:
        raise header_line.make_error("it should be a header of comma-separated names")
    is_parameter = np.array([name in known_names for name in column_names], dtype=bool)
    is_required, row_names, values = is_parameter | ~is_parameter.any(), [], []
    for line, cells in rows:
        row_names.append(cells[0].lower())
        values.append(_parse_numbers(line, cells[has_row_names:column_count], is_required))
    if not values:
        raise JobError(f"{path} has a header, but no values")
    return Matrix(path, np.stack(values), row_names if has_row_names else column_names, column_names)


def _parse_numbers(line: Line, fields: list[str], is_required: np.ndarray | bool = True) -> np.ndarray:
    """Return the values of `fields`, or raise `JobError` if one that `is_required` is no finite number."""
    values = np.array([parse_number(field) for field in fields], dtype=float)
    for index in np.flatnonzero(~np.isfinite(values) & is_required):
        line.read_number(fields[index], f"value {index + 1}")
    return values


def _read_ascii(path: Path) -> Matrix:
    """Read NROW NCOL ICODE, the values by rows (only the diagonal if ICODE is −1), and the names."""
    lines = read_lines(path)
    header = line = next(lines, Line(path, 1, ""))
    sizes = [parse_number(field) for field in header.text.replace(",", " ").split()]
    if not (len(sizes) == 3 and all(size.is_integer() for size in sizes) and min(sizes[:2]) > 0):
        raise header.make_error("a PEST matrix file should begin with three integers: NROW NCOL ICODE")
    row_count, column_count, code = map(int, sizes)
    if code != 2 and (abs(code) != 1 or row_count != column_count):
        raise header.make_error(f"ICODE should be 2, or 1 or -1 for a square matrix, not {code}")
    expected_count, chunks = row_count * (1 if code == -1 else column_count), [np.empty(0)]
    for line in lines:
        if line.text.startswith("*"):
            break
        chunks.append(_parse_numbers(line, separate_fields(line.text).replace(",", " ").split()))
    if len(values := np.concatenate(chunks)) != expected_count:
        raise line.make_error(f"the matrix ends after {len(values):,} values, but needs {expected_count:,}")
    matrix = sparse.diags_array(values) if code == -1 else values.reshape(row_count, column_count)
    if not line.text.startswith("*"):
        return Matrix(path, matrix, [], [])
    row_names = column_names = _read_name_list(line, lines, row_count, "row")
    if code == 2:
        column_names = _read_name_list(next(lines, line), lines, column_count, "column")
    if extra_line := next(lines, None):
        raise extra_line.make_error("the file should end after the matrix's names")
    return Matrix(path, matrix, row_names, column_names)


def _read_name_list(heading: Line, lines: Iterator[Line], count: int, axis: str) -> list[str]:
    """Return the `count` names of `axis` that follow `heading` in `lines`."""
    names = [line.check_encoding(line.text).lower() for line in islice(lines, count)]
    if not heading.text.startswith("*") or axis not in heading.text.lower():
        raise heading.make_error(f"it should be '* {axis} names'")
    if len(names) < count or any(name.startswith("*") for name in names):
        raise heading.make_error(f"it should be followed by {count:,} names, one per line")
    return names


def _decode_name(name: bytes) -> str:
    return name.strip(b" \0").decode(errors="replace").lower()


def _parse_sparse(path: Path, data: bytes) -> Matrix:
    """Parse the non-zero entries, then the names. The original format has negative sizes in its header.

    PEST appends other data to some Jacobian files.
    """
    signed_column_count, signed_row_count, entry_count = _HEADER.unpack_from(data)
    column_count, row_count, is_original = (
        abs(signed_column_count),
        abs(signed_row_count),
        signed_column_count < 0,
    )
    entry_type = _ORIGINAL_ENTRY if is_original else _EXTENDED_ENTRY
    column_width, row_width = _ORIGINAL_NAME_WIDTHS if is_original else _EXTENDED_NAME_WIDTHS
    column_start = _HEADER.size + entry_count * entry_type.itemsize
    row_start = column_start + column_count * column_width
    if entry_count < 0 or not row_count or len(data) < row_start + row_count * row_width:
        raise ValueError(f"its header needs more than its {len(data):,} bytes")
    entries = np.frombuffer(data, entry_type, entry_count, _HEADER.size)
    columns, rows = (
        np.divmod(entries["index"].astype(np.int64) - 1, row_count)
        if is_original
        else (entries["column"], entries["row"])
    )
    return Matrix(
        path,
        sparse.csr_array((entries["value"], (rows, columns)), shape=(row_count, column_count)),
        list(map(_decode_name, np.frombuffer(data, f"S{row_width}", row_count, row_start))),
        list(map(_decode_name, np.frombuffer(data, f"S{column_width}", column_count, column_start))),
    )


def _parse_dense(path: Path, data: bytes) -> Matrix:
    """Parse the lengths of the column names, those names, and for each row its name and its values."""
    _, negated_count, repeated_count = _HEADER.unpack_from(data)
    if negated_count >= 0 or negated_count != repeated_count:
        raise ValueError("its header has no valid size")
    name_lengths = np.frombuffer(data, "<u4", column_count := -negated_count, _HEADER.size)
    position, column_names, row_names, rows = _HEADER.size + name_lengths.nbytes, [], [], []
    for length in name_lengths.tolist():
        column_names.append(_decode_name(data[position : (position := position + length)]))
    while position < len(data):
        name_end = position + 4 + struct.unpack_from("<I", data, position)[0]
        row_names.append(_decode_name(data[position + 4 : name_end]))
        rows.append(np.frombuffer(data, "<f8", column_count, name_end))
        position = name_end + rows[-1].nbytes
    return Matrix(path, np.stack(rows), row_names, column_names)
