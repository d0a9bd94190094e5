"""The tables of a control file, from its own lines or from external files."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoapmc.blackbox.pest_files.lines import (
    Line,
    abbreviate_names,
    parse_number,
    read_lines,
    reject_misspelling,
)
from zoapmc.errors import JobError

MISSING_MARKERS = ("", "nan", "na", "n/a", "#n/a", "none", "null")
"""The cells of an optional column that mean no value."""


class Row(NamedTuple):
    line: Line
    cells: dict[str, str]


@dataclass(frozen=True)
class Schema:
    columns: tuple[str, ...]
    """In the order of the fields of a line in the control file. The first names the row."""
    optional_columns: tuple[str, ...] = ()
    """Those of `columns` that may be absent or blank, since the posterior does not need them."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The other name that an external file may give a column."""
    extra_columns: tuple[str, ...] = ()
    """The columns that only an external file has, and that change the posterior."""

    @property
    def required_columns(self) -> list[str]:
        return [column for column in self.columns if column not in self.optional_columns]

    def parse_line(self, line: Line) -> Row:
        """Return the row on a `line` of the control file."""
        fields = line.split_fields()
        cells = dict(zip(self.columns, fields, strict=False))
        if any(column not in cells for column in self.required_columns):
            raise line.make_error(
                f"it has {len(fields)} fields, but should have: {' '.join(self.columns).upper()}"
            )
        if extra_fields := fields[len(self.columns) :]:
            cells[f"after {self.columns[-1]}"] = " ".join(extra_fields)
        return Row(line, cells)

    def read_file(self, path: Path, reference: Line) -> Iterator[Row]:
        """Yield the rows of the external file at `path`, with the options that follow it on `reference`."""
        separator, missing_value = _parse_file_options(reference)
        (header_line, header), rows = read_delimited(path, separator)
        header = [re.sub(r"[\s-]+", "_", name.lower()) for name in header]
        reject_duplicates((header_line, name) for name in header if name)
        for name in header:
            reject_misspelling(header_line, name, set(self.extra_columns).difference(header))
        formal_names = {alias: name for name, alias in self.aliases.items() if name not in header}
        header, required_columns = [formal_names.get(name, name) for name in header], self.required_columns
        for column in required_columns:
            if column not in header:
                advice = f". Is its separator {separator!r}? 'sep' sets another" * (len(header) == 1)
                raise header_line.make_error(f"the required column '{column}' is missing{advice}")
        for line, values in rows:
            cells = {
                column: value
                for column, value in zip(header, values, strict=True)
                if value and value.lower() != missing_value
            }
            for column in required_columns:
                if column not in cells:
                    raise line.make_error(f"the required column '{column}' has no value")
            yield Row(line, cells)


def _parse_file_options(line: Line) -> tuple[str, str]:
    """Return the separator and the missing-value marker, from a `line` such as `a.dat sep w`."""
    fields = [part for text in line.split_fields()[1:] for part in text.lower().split("=", 1) if part]
    options = {
        key.replace("values", "value"): value for key, value in zip(fields[::2], fields[1::2], strict=False)
    }
    separator, missing_value = options.pop("sep", ","), options.pop("missing_value", "")
    if options or len(fields) % 2 or len(separator) != 1:
        raise line.make_error(
            "only 'sep CHARACTER' (w for whitespace) and 'missing_value TEXT' may follow the file's name"
        )
    return separator, missing_value


def split_cells(line: Line, separator: str = ",") -> list[str]:
    """Return the stripped cells of `line`. The `separator` 'w' means whitespace."""
    if separator == "w":
        return line.split_fields()
    try:
        cells = next(csv.reader([line.text], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise line.make_error(str(error)) from None
    return [cell.strip() for cell in cells]


def read_delimited(
    path: Path, separator: str = ","
) -> tuple[tuple[Line, list[str]], Iterator[tuple[Line, list[str]]]]:
    """Return the header of the table at `path`, and its rows, each with one cell per column."""
    lines = ((line, split_cells(line, separator)) for line in read_lines(path, has_trailing_comments=False))
    rows = ((line, cells) for line, cells in lines if any(cells))
    if not (first_row := next(rows, None)):
        raise JobError(f"{path} is empty")
    header_line, header = first_row
    reject_duplicates((header_line, name.lower()) for name in header if name)

    def check_rows() -> Iterator[tuple[Line, list[str]]]:
        for line, cells in rows:
            if separator == "w" and len(cells) < len(header):
                cells = re.split("[ \t]", line.text)  # In PEST++, two adjacent blanks enclose an empty cell.
                cells = cells if len(cells) == len(header) else line.split_fields()
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise line.make_error(f"it has {len(cells):,} cells, but the header has {len(header):,}")
            yield line, cells[: len(header)]

    return first_row, check_rows()


def reject_duplicates(names: Iterable[tuple[Line, str]]) -> None:
    """Raise `JobError` at the second line that has one of `names`."""
    seen_names = set()
    for line, name in names:
        if name in seen_names:
            raise line.make_error(f"'{name}' is listed twice")
        seen_names.add(name)


@dataclass(frozen=True)
class Table:
    """Rows of text. `used_columns` records the columns that were read, from this table or a selection."""

    schema: Schema
    rows: list[Row] = field(default_factory=list)
    used_columns: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def names(self) -> list[str]:
        return self.get_labels(self.schema.columns[0])

    def select(self, mask: Iterable[bool]) -> "Table":
        return replace(self, rows=list(compress(self.rows, mask)))

    def get_texts(self, column: str) -> list[str]:
        """Return the cells of `column`, with an empty string for an absent one."""
        self.used_columns.add(column)
        return [line.check_encoding(cells.get(column, "")) for line, cells in self.rows]

    def get_labels(self, column: str) -> list[str]:
        return [text.lower() for text in self.get_texts(column)]

    def get_numbers(self, column: str, allow_infinite: bool = False) -> np.ndarray:
        """Return the values of `column`. A missing value is NaN, unless the column is required."""
        texts = self.get_labels(column)
        values = np.array([parse_number(text) if text else np.nan for text in texts], dtype=float)
        markers = () if column in self.schema.required_columns else MISSING_MARKERS
        for index in np.flatnonzero(np.isnan(values) if allow_infinite else ~np.isfinite(values)):
            if texts[index] not in markers:
                self.rows[index].line.read_number(texts[index], f"{column} of '{self.names[index]}'")
        return values

    def reject_rows(self, mask: Iterable[bool], reason: str) -> None:
        """Raise `JobError` with the line of the first row in `mask` and with `reason`, if there is one."""
        if rejected := self.select(mask):
            raise rejected.rows[0].line.make_error(f"{abbreviate_names(rejected.names)} {reason}")

    def list_unused_columns(self) -> list[str]:
        columns = dict.fromkeys(column for row in self.rows for column in row.cells)
        return [column or "(unnamed)" for column in columns if column not in self.used_columns]
