"""Parameter uncertainty files (.unc): blocks of standard deviations and of covariance matrices."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.lines import Line, read_lines, read_names
from zoapmc.blackbox.pest_files.matrices import Matrix, read_matrix
from zoapmc.blackbox.pest_files.tables import reject_duplicates
from zoapmc.errors import JobError

BLOCK_TYPES = ("standard_deviation", "covariance_matrix")
FILE_KEYWORDS = ("file", "parameter_list_file")
MATRIX_KEYWORDS = (*FILE_KEYWORDS, "variance_multiplier", "first_parameter", "last_parameter")

Entries = dict[str, tuple[Line, str]]
"""The line and the value of each lower-case keyword or parameter name in a block."""


def read_uncertainty_file(path: Path, control: PestControlFile, adjustable_names: list[str]) -> Matrix:
    """Return the block-diagonal covariance at `path`. A range of parameters indexes `adjustable_names`."""
    blocks = [
        (start, _read_matrix_block(start, entries, control, adjustable_names))
        if block_type == "covariance_matrix"
        else (start, _read_std_block(path, entries))
        for start, block_type, entries in _split_blocks(path, control.unused)
    ]
    if not blocks:
        raise JobError(f"{path} has no STANDARD_DEVIATION or COVARIANCE_MATRIX block")
    reject_duplicates((start, name) for start, block in blocks for name in block.row_names)
    return Matrix(
        path,
        sparse.block_diag([sparse.coo_array(block.values) for _, block in blocks], "csr"),
        [name for _, block in blocks for name in block.row_names],
        [name for _, block in blocks for name in block.column_names],
    )


def list_matrix_files(path: Path, control: PestControlFile) -> Iterator[Path]:
    """Yield the files that the uncertainty file at `path` names."""
    for _, block_type, entries in _split_blocks(path, []):
        if block_type == "covariance_matrix":
            yield from (_find_file(entries[key], control) for key in FILE_KEYWORDS if key in entries)


def _find_file(entry: tuple[Line, str], control: PestControlFile) -> Path:
    """Return the file that `entry` names: beside the control file, as in PEST++, or else as in pyEMU."""
    line, name = entry
    return line.find_file(name, control.directory, line.path.parent)


def _split_blocks(path: Path, unused: list[str]) -> Iterator[tuple[Line, str, Entries]]:
    """Yield the START line, the type and the entries of each block. Other lines are added to `unused`."""
    lines = read_lines(path)
    for start in lines:
        keyword, *arguments = start.text.lower().split()
        if keyword != "start":
            unused.append(f"line {start.number} of {path.name}")
            continue
        if (block_type := " ".join(arguments)) not in BLOCK_TYPES:
            raise start.make_error("a block should be STANDARD_DEVIATION or COVARIANCE_MATRIX")
        entries: Entries = {}
        for line in lines:
            if line.check_encoding(line.text).lower().split() == ["end", block_type]:
                break
            if len(fields := line.split_fields()) != 2:
                raise line.make_error(f"it should be a name and a value, or END {block_type.upper()}")
            if fields[0].lower() in entries:
                raise line.make_error(f"'{fields[0].lower()}' is listed twice")
            entries[fields[0].lower()] = line, fields[1]
        else:
            raise start.make_error(f"this block has no END {block_type.upper()}")
        yield start, block_type, entries


def _read_factor(entries: Entries, key: str) -> float:
    """Return the non-negative number of `key`, or 1 if `entries` lacks it."""
    if key not in entries:
        return 1.0
    line, text = entries[key]
    if (value := line.read_number(text, f"the value of '{key}'")) < 0:
        raise line.make_error(f"the value of '{key}' should not be negative")
    return value


def _read_std_block(path: Path, entries: Entries) -> Matrix:
    if "std_multiplier" in list(entries)[1:]:
        raise entries["std_multiplier"][0].make_error("std_multiplier should be the first item of its block")
    names = [name for name in entries if name != "std_multiplier"]
    std = _read_factor(entries, "std_multiplier") * np.array([_read_factor(entries, name) for name in names])
    return Matrix(path, sparse.diags_array(std**2), names, names)


def _read_matrix_block(
    start: Line, entries: Entries, control: PestControlFile, adjustable_names: list[str]
) -> Matrix:
    for key, (line, _) in entries.items():
        if key not in MATRIX_KEYWORDS:
            raise line.make_error(f"'{key}' should be one of {', '.join(MATRIX_KEYWORDS)}")
    if "file" not in entries:
        raise start.make_error("this block names no 'file'")
    matrix = read_matrix(_find_file(entries["file"], control), adjustable_names)
    if (names := _read_block_names(start, entries, control, adjustable_names)) is not None:
        matrix = replace(matrix, row_names=names, column_names=names)
    if matrix.values.shape != (len(matrix.row_names),) * 2 or set(matrix.row_names) != set(
        matrix.column_names
    ):
        raise start.make_error(
            f"{matrix.path.name} has the shape {matrix.values.shape} and {len(matrix.row_names):,} parameter "
            "names, but needs the same names for its rows and columns. They come from the file, from "
            "first_parameter and last_parameter, or from parameter_list_file."
        )
    return replace(matrix, values=matrix.values * _read_factor(entries, "variance_multiplier"))


def _read_block_names(
    start: Line, entries: Entries, control: PestControlFile, adjustable_names: list[str]
) -> list[str] | None:
    """Return the names that the block gives its matrix, or None if it leaves them to the matrix file."""
    endpoints = [entries[key] for key in ("first_parameter", "last_parameter") if key in entries]
    if not endpoints:
        list_entry = entries.get("parameter_list_file")
        return read_names(_find_file(list_entry, control)) if list_entry else None
    if len(endpoints) < 2 or "parameter_list_file" in entries:
        raise start.make_error("give both first_parameter and last_parameter, or only parameter_list_file")
    for line, name in endpoints:
        if name.lower() not in adjustable_names:
            raise line.make_error(f"'{name}' is not an adjustable parameter")
    first, last = (adjustable_names.index(name.lower()) for _, name in endpoints)
    return adjustable_names[first : last + 1]
