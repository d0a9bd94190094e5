"""Detection of a text table's layout: its separator, its header and its first data row."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from zoapmc.formats import fortran
from zoapmc.formats.array_utils import find_column_index, get_columns
from zoapmc.formats.cells import DECIMAL_COMMA, build_parse_error, is_numeric, is_text
from zoapmc.spec import ArraySource

MAX_HEADER_LINES = 1000
MAX_LOOKAHEAD_LINES = 20
"""The number of following lines that decide between several separators in a line."""
COMMENT_PREFIXES = ("#", "%", "!", "//")
QUOTED_TEXT = re.compile(r'"[^"]*"')
_MALFORMED_NUMBER = re.compile(r"#[A-Z/0]+[!?]|[-+<>~(]?\d*\.\d")
_SPACE_SEPARATED_NUMBERS = re.compile(
    r"(?:^|\t) *[-+.\d][-+.\deEdD]* +[-+.\d][-+.\deEdD]* *(?:\t|$| [-+.\d ])"
)
_Preamble = list[tuple[int, list[str], list[str]]]
"""For each line above the first numeric row: its index, its cells, and its selected cells."""


@dataclass(frozen=True)
class TableLayout:
    start: int
    """The index of the first line below the headers."""
    separator: str
    """A space stands for any run of white space."""
    header: list[str]
    """The cells of the line that names the columns, or else of the last header. Empty if there is none."""
    first_row: list[str]
    """The cells of the first row of numbers."""
    column_indices: list[int]
    """The indices of the selected columns. Empty selects all."""
    ambiguity_message: str = ""
    """The error message to use if the last header could be a data row, else empty."""


def is_comment(line: str, prefix: str | None = None) -> bool:
    """Return True if `line` starts with `prefix`, by default any of `COMMENT_PREFIXES`.

    Spreadsheet errors such as `#N/A` and `#DIV/0!` are cells, not comments.
    """
    text = line.lstrip()
    return (
        prefix != ""
        and text.startswith(prefix or COMMENT_PREFIXES)
        and not re.match(r"#(N/A|[A-Z/0]+[!?])", text)
    )


def strip_inline_comment(line: str) -> str:
    return re.sub(r"(?<=[^\s,;|]) +#(\s.*|$)", "", line) if "#" in line and '"' not in line else line


def detect_separator(line: str, context_lines: Sequence[str] = ()) -> str:
    """Return the separator of `line`, or a space for any white space.

    Text cells may contain other separators, so among several it is the one that splits off a number in the
    most of `context_lines`.
    """
    line = QUOTED_TEXT.sub("x", strip_inline_comment(line[:4096]))
    if "\t" in line and not re.search(r"[,;]\t", line) and not _SPACE_SEPARATED_NUMBERS.search(line):
        return "\t"
    tokens = line.split()
    if len(tokens) > 1 and all(DECIMAL_COMMA.fullmatch(word) for word in tokens):
        return " "
    marks = [mark for mark in ";|," if mark in line] or [" "]
    if len(marks) == 1:
        return marks[0]
    rows = [QUOTED_TEXT.sub("0", row[:4096]) for row in context_lines if not is_comment(row)]
    return max(
        marks, key=lambda mark: sum(mark in row and any(map(is_numeric, row.split(mark))) for row in rows)
    )


def _detect_separator_at(lines: list[str], index: int) -> str:
    return detect_separator(lines[index], lines[index : index + MAX_LOOKAHEAD_LINES])


def split_line(line: str, separator: str) -> list[str]:
    line = strip_inline_comment(line)
    line = " ".join(fortran.separate_fields(line).split()) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def detect_layout(lines: list[str], source: ArraySource) -> TableLayout:
    """Return the layout of the first line with only numbers in its selected cells; text above is header."""
    columns, start = get_columns(source), source.skip_rows or 0
    names: list[str] = []
    if any(isinstance(column, str) for column in columns):
        index, names = _find_column_names(lines, source)
        start = max(start, index + 1)
    preamble: _Preamble = []
    initial_start = start
    for index, line in enumerate(lines[start : start + MAX_HEADER_LINES], start):
        separator = source.separator or (
            ";" if len(names) == 1 and "," in line else _detect_separator_at(lines, index)
        )
        if is_comment(line, source.comment) or (index == start > initial_start and not line.strip(" ")):
            start = start if preamble else index + 1
            continue
        if not any(cells := split_line(line, separator)):
            continue
        try:
            if names and not any(cells[len(names) :]) and len(cells) >= len(names) - names.count(""):
                column_indices = [
                    find_column_index(find_column_index(column, names), cells) for column in columns
                ]
            elif names:
                raise ValueError(
                    f"the heading names {len(names)} columns, but line {index + 1} has {len(cells)}; "
                    "choose 'columns' by number, from 0"
                )
            else:
                column_indices = [find_column_index(column, cells) for column in columns]
        except ValueError:
            if not any(map(is_text, cells)) or (names and any(map(is_numeric, cells[1:]))):
                raise
            preamble.append((index, cells, cells))
            continue
        selected = [cells[i] for i in column_indices] or cells[:64]
        if any(selected) and not any(map(is_text, selected)):
            last = _find_last_header(lines, preamble, separator, len(cells))
            start, header = (start, []) if last is None else (last + 1, split_line(lines[last], separator))
            return TableLayout(
                start,
                separator,
                names or header,
                cells,
                column_indices,
                _describe_header_ambiguity(start, header, cells),
            )
        preamble.append((index, cells, selected))
    rows = [row for row in preamble if any(map(is_numeric, row[2]))]
    for index, cells, selected in rows:
        if len(cells) == len(rows[-1][1]):
            raise build_parse_error(index, next(filter(is_text, selected), selected[0]))
    raise ValueError(
        f"it has no row of numbers in its first {MAX_HEADER_LINES:,} lines; "
        "see the keys 'skip_rows', 'separator' and 'comment'"
    )


def _find_column_names(lines: list[str], source: ArraySource) -> tuple[int, list[str]]:
    """Return the index and cells of the line that names the columns; it may be a comment or a skipped row."""
    columns, skip_count = get_columns(source), min(source.skip_rows or 0, len(lines))
    requested_names = {column.casefold() for column in columns if isinstance(column, str)}
    best_candidate: list[str] = []
    for index in (
        *range(skip_count, len(lines))[:MAX_HEADER_LINES],
        *range(skip_count)[::-1][:MAX_HEADER_LINES],
    ):
        for line in dict.fromkeys([lines[index].lstrip("#%! "), lines[index]]):
            names = split_line(
                line, source.separator or detect_separator(line, lines[index : index + MAX_LOOKAHEAD_LINES])
            )
            for candidate in (names, [line.strip()]):
                if requested_names <= {name.casefold() for name in candidate}:
                    return index, candidate
            if len(names) >= len(best_candidate) and not any(map(is_numeric, names[:64])):
                best_candidate = names
    for column in columns if any(best_candidate) else ():
        find_column_index(column, best_candidate)
    raise ValueError("no line names its columns; choose 'columns' by number, from 0")


def _find_last_header(lines: list[str], preamble: _Preamble, separator: str, width: int) -> int | None:
    """Return the line index of the last header, if any. A partly numeric line is never a header."""
    last = None
    for index, cells, selected in preamble:
        tokens = list(filter(is_text, selected))
        if separator != " " and separator not in lines[index] and is_text(cells[0]):
            may_be_row = False
        elif len(cells) == width:
            may_be_row = any(map(is_numeric, selected)) or bool(_MALFORMED_NUMBER.match(selected[0]))
        elif width == 1 and len(cells) == 2:
            may_be_row = any(is_numeric(cell) for cell in cells if "." in cell)
        else:
            may_be_row = len(cells) > 1 and all(map(is_numeric, cells[:2]))
        if tokens and may_be_row:
            raise build_parse_error(index, tokens[0])
        if tokens or len(cells) != width:
            last = index
    return last


def _describe_header_ambiguity(start: int, header: list[str], first_row: list[str]) -> str:
    """Return an error message if `header` could be a data row, else an empty string.

    Above `B,2.5`, the header `well,head` is indistinguishable from the row `A,dry`. Two distinct words above
    numeric columns are taken as column names.
    """
    if len(header) != len(first_row):
        return ""
    pairs = list(zip(header, first_row, strict=True))
    numeric_column_names = {name for name, cell in pairs if is_numeric(cell)}
    has_label = any(name[:1].isalnum() for name, cell in pairs if is_text(cell))
    if not any(map(is_numeric, numeric_column_names)) and not (has_label and len(numeric_column_names) < 2):
        return ""
    return (
        f"line {start} could be a heading, or a row with a word in place of its number. For a heading, give "
        f"'skip_rows: {start}' or choose 'columns' by name; in a row, write NaN for what is missing"
    )
