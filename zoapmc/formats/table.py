"""Parsing of the data rows of a text table."""

import io
import math
from contextlib import suppress
from itertools import product

import numpy as np

from zoapmc.formats import fortran
from zoapmc.formats.array_utils import find_column_index
from zoapmc.formats.cells import (
    build_parse_error,
    has_decimal_commas,
    is_numeric,
    is_text,
    normalize_decimal,
    parse_number,
)
from zoapmc.formats.table_layout import (
    COMMENT_PREFIXES,
    QUOTED_TEXT,
    TableLayout,
    is_comment,
    split_line,
    strip_inline_comment,
)
from zoapmc.spec import ArraySource

SPREADSHEET_EXTENSIONS = {".csv", ".tsv"}


def read_table(
    lines: list[str],
    layout: TableLayout,
    source: ArraySource,
    expected_count: int | None,
    overflow_as_nan: bool,
) -> np.ndarray:
    """Return the values as (rows, columns), or flat if the rows differ in length.

    `expected_count`, if known, decides whether blank rows and columns are kept.
    """
    _reject_ambiguous_comments(lines, layout, source)
    has_index_header = (
        _is_spreadsheet(layout, source) and source.skip_rows is None and _has_index_header(lines, layout)
    )
    fast_values = (
        None
        if has_index_header or source.decimal == ","
        else _parse_with_numpy(lines[layout.start :], layout)
    )
    if fast_values is not None and (expected_count in (None, fast_values.size) or len(layout.first_row) > 1):
        return fast_values

    line_indices, body = _remove_comments(lines, layout.start, source.comment)
    cells, lengths = _split_cells(body, layout.separator)
    width, is_filled = len(layout.first_row), cells != ""
    is_blank = ~is_filled.any(1)
    ragged_rows = np.flatnonzero(~is_blank & ((lengths < width) | is_filled[:, width:].any(1)))
    if len(ragged_rows):
        is_in_row = np.arange(cells.shape[1]) < lengths[:, None]
        # Programs wrap long rows, but in a spreadsheet's file a short row has lost cells.
        is_wrapped = layout.separator == " " or source.widths or is_in_row.sum() == expected_count
        if layout.column_indices or not is_wrapped:
            raise ValueError(
                f"line {line_indices[ragged_rows[0]] + 1} has {lengths[ragged_rows[0]]} cells, "
                f"but the first row has {width}; 'skip_footer' skips footer lines"
            )
        return _parse_numbers(cells[is_in_row], line_indices.repeat(lengths), source, overflow_as_nan)
    selected = cells[:, layout.column_indices or slice(width)]
    values = _parse_numbers(selected.ravel(), line_indices.repeat(selected.shape[1]), source, overflow_as_nan)

    rows = _list_row_masks(is_blank, lengths == 0, layout, source)
    columns = _list_column_masks(is_filled[:, :width].any(0), layout, source.skip_blanks)
    if has_index_header:
        first_line = int(is_blank.argmin())
        if expected_count is None:
            raise ValueError(
                f"line {line_indices[first_line] + 1} could be a row, or pandas' heading of column numbers; "
                f"give 'skip_rows: 0' for a row, or 'skip_rows: {line_indices[first_line] + 1}' for a heading"
            )
        rows += [keep_mask & (np.arange(len(keep_mask)) > first_line) for keep_mask in rows]
    matching = (pair for pair in product(rows, columns) if pair[0].sum() * pair[1].sum() == expected_count)
    keep_mask = next(matching, (rows[0], columns[0]))
    return values.reshape(selected.shape).compress(keep_mask[0], 0).compress(keep_mask[1], 1)


def read_column(lines: list[str], layout: TableLayout, source: ArraySource, column: int | str) -> list[str]:
    """Return the text in `column`, for each row that `read_table` returns without `expected_count`."""
    index = find_column_index(column, layout.header if isinstance(column, str) else layout.first_row)
    cells, lengths = _split_cells(_remove_comments(lines, layout.start, source.comment)[1], layout.separator)
    rows = _list_row_masks((cells == "").all(1), lengths == 0, layout, source)[0]
    return [cell.strip() for cell in cells[rows, index]]


def _is_spreadsheet(layout: TableLayout, source: ArraySource) -> bool:
    return layout.separator != " " or not SPREADSHEET_EXTENSIONS.isdisjoint(
        map(str.lower, source.file.suffixes)
    )


def _parse_with_numpy(body: list[str], layout: TableLayout) -> np.ndarray | None:
    """Return a complete table of ordinary numbers, as most simulators write, or None for any other.

    This fast path avoids pandas and its import.
    """
    with suppress(ValueError):
        if "d" in "".join(layout.first_row).lower():
            body = [line.replace("D", "e").replace("d", "e") for line in body]
        separator = None if layout.separator == " " else layout.separator
        values = np.loadtxt(body, delimiter=separator, comments=None, ndmin=2)
        # loadtxt skips empty lines, which in a table of one column may be blank cells.
        if values.shape[1] > 1 or not "".join(body[len(values) :]).strip():
            return values[:, layout.column_indices or slice(None)]
    return None


def _remove_comments(
    lines: list[str], start: int, comment_prefix: str | None
) -> tuple[np.ndarray, list[str]]:
    """Return the indices and the text of the non-comment lines from `start` on."""
    body = lines[start:]
    text = "".join(body)
    if not any(prefix in text for prefix in (*COMMENT_PREFIXES, comment_prefix) if prefix):
        return np.arange(start, len(lines)), body
    line_indices = [index for index, line in enumerate(body, start) if not is_comment(line, comment_prefix)]
    return np.array(line_indices), [strip_inline_comment(lines[index]) for index in line_indices]


def _split_cells(body: list[str], separator: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the text of each cell, with short rows padded by blanks, and the cell count of each line."""
    if separator == " ":
        # Fields can be adjacent only in fixed-length records. Elsewhere, 1.5-2.5 may be a range.
        if len(set([len(line) for line in map(str.rstrip, body) if line][:-1])) < 2:
            body = fortran.separate_fields("\n".join(body)).split("\n")
        body = [" ".join(line.split()) for line in body]
    else:
        body = [line.strip(" " if separator == "\t" else None) for line in body]
    lengths = np.array([(QUOTED_TEXT.sub("", x) if '"' in x else x).count(separator) + bool(x) for x in body])
    if len(body) * lengths.max() > 16 * lengths.sum() + 10**6:
        raise ValueError(f"one of its rows has {lengths.max():,} cells, far more than the others")
    if separator == " " and '"' not in (text := " ".join(body)):
        # A program may put its whole output on one line, and pandas has a cost per column.
        cells = np.full((len(body), lengths.max()), "", object)
        cells[np.arange(lengths.max()) < lengths[:, None]] = np.array(text.split(), object)
        return cells, lengths
    import pandas as pd

    frame = pd.read_csv(
        io.StringIO("\n".join(body) + "\n"),
        sep=separator,
        names=range(lengths.max()),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
    )
    if len(frame) != len(body):
        raise ValueError("a quoted cell has no closing quotation mark")
    return frame.to_numpy(), lengths


def _parse_numbers(
    cells: np.ndarray, line_indices: np.ndarray, source: ArraySource, overflow_as_nan: bool
) -> np.ndarray:
    """Return the values of `cells`. `line_indices` holds each cell's line, for error messages."""
    texts = np.where(cells == "", "nan", cells).tolist()
    if source.decimal:
        texts = [normalize_decimal(text, source.decimal) for text in texts]
    elif has_decimal_commas(texts):
        texts = [text.replace(",", ".") for text in texts]
    with suppress(ValueError):
        return np.fromiter(map(float, texts), float, len(texts))
    values: list[complex] = []
    for position, text in enumerate(texts):
        try:
            values.append(float(text))
        except ValueError:
            value = math.nan if overflow_as_nan and fortran.is_overflow(text) else parse_number(text)
            if value is None:
                is_footer = not any(
                    map(is_numeric, cells[position:][line_indices[position:] > line_indices[position]])
                )
                advice = "write NaN if it is missing; 'skip_footer' skips footer lines" * is_footer
                raise build_parse_error(line_indices[position], cells[position], advice) from None
            values.append(value)
    return np.array(values)


def _list_row_masks(
    is_blank: np.ndarray, is_empty: np.ndarray, layout: TableLayout, source: ArraySource
) -> list[np.ndarray]:
    """Return masks of rows to keep: the default, then alternatives that may match an expected count.

    `is_blank` marks rows whose cells are all blank, and `is_empty` those that lack even separators.
    """
    index, filled = np.arange(len(is_blank)), np.flatnonzero(~is_blank)
    is_one_column = len(layout.first_row) == 1
    full_mask = ~is_empty | is_one_column
    if source.skip_blanks or 0 < len(layout.column_indices) < len(layout.first_row):
        default_mask = ~is_blank
    elif (
        is_one_column
        and _is_spreadsheet(layout, source)
        and not (len(filled) > 2 and (np.diff(filled) > 1).all())
    ):
        default_mask = index <= np.flatnonzero(~is_empty)[-1]
    elif len(layout.header) == len(layout.first_row) > sum(map(bool, layout.header)) == 1:
        default_mask = ~is_empty & (index >= filled[0])  # A sheet's title is set off by blank rows
    else:
        default_mask = ~is_empty
    return [default_mask, ~is_blank, full_mask & _fill_span(~is_blank), full_mask]


def _list_column_masks(is_filled: np.ndarray, layout: TableLayout, skip_blanks: bool) -> list[np.ndarray]:
    """Return masks of columns to keep, the default first.

    Under a header, the default drops blank outer columns that have no name.
    """
    if layout.column_indices:
        return [np.ones(len(layout.column_indices), bool)]
    full_mask = np.ones_like(is_filled)
    has_name = np.array([bool(name) for name in [*layout.header, *[""] * len(full_mask)][: len(full_mask)]])
    default_mask = _fill_span(has_name | is_filled) if len(layout.header) > 1 else full_mask
    has_border = layout.separator == "|" and not is_filled[[0, -1]].any()
    return [
        _fill_span(is_filled) if skip_blanks or has_border else default_mask,
        _fill_span(is_filled),
        full_mask,
    ]


def _fill_span(mask: np.ndarray) -> np.ndarray:
    """Return a mask that is True from the first True element of `mask` to the last."""
    return np.asarray(np.maximum.accumulate(mask) & np.maximum.accumulate(mask[::-1])[::-1])


def _has_index_header(lines: list[str], layout: TableLayout) -> bool:
    """Return True if only the first row is 0, 1, 2..., possibly after an index column."""
    names = layout.first_row[1:] if layout.first_row[0] == "" else layout.first_row
    if layout.header or names != [str(i) for i in range(len(names))]:
        return False
    first_line, *rest = filter(str.strip, lines[layout.start :])
    return bool(rest) and first_line not in rest


def _reject_ambiguous_comments(lines: list[str], layout: TableLayout, source: ArraySource) -> None:
    """Raise ValueError if, in a table with labels, a line such as `%O2,20.9` could be a row or a comment."""
    if (
        source.comment is not None
        or not all(layout.column_indices or [0])
        or parse_number(layout.first_row[0]) is not None
    ):
        return
    for index in range(source.skip_rows or 0, len(lines)):
        if is_comment(lines[index]) and (cells := split_line(lines[index], layout.separator))[0].strip(
            "#%!/"
        ):
            resembles_row = len(cells) == len(layout.first_row) and not cells[0].lstrip("#%!/").startswith(
                " "
            )
            if resembles_row and not all(is_text(cells[i]) for i in layout.column_indices):
                raise ValueError(
                    f"line {index + 1} could be a comment, or a row labelled {cells[0][:40]!r}; "
                    "give 'comment' the mark that starts this file's comments, or '' if it has none"
                )
