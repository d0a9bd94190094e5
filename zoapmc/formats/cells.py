"""Parsing of table cells as numbers."""

import math
import re
import unicodedata

from zoapmc.formats import fortran

_MISSING_MARKERS = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "missing")
_KEYWORD_VALUES = {"true": 1.0, "false": 0.0} | dict.fromkeys(_MISSING_MARKERS, math.nan)
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_GROUPED_DIGITS = {
    ".": re.compile(r"\s*[-+]?[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+(\.\d*)?\s*"),
    ",": re.compile(r"\s*[-+]?[1-9]\d{0,2}([.' \xa0\u202f]\d{3})+(,\d*)?\s*"),
}


def parse_number(cell: str) -> complex | None:
    """Return the value of `cell`, NaN if it is a missing-value marker, or None if it is not a number."""
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    try:
        if re.search(r"[\d.][ij]\)?$", text):
            return complex(re.sub(r"i(?=\)?$)| ", lambda match: match[0].strip() and "j", text))
        return float(text)
    except ValueError:
        return fortran.parse_number(text)


def is_numeric(cell: str) -> bool:
    """Return True if `cell` is non-blank and numeric, even if malformed, and so cannot be a header."""
    cell = cell.strip()
    is_digits = bool(re.fullmatch(r"[-+\N{MINUS SIGN}]?[.,]?\d[-+\d.,'eE\s]*", cell))
    return bool(cell) and (is_digits or fortran.is_overflow(cell) or parse_number(cell) is not None)


def is_text(cell: str) -> bool:
    """Return True if `cell` is neither blank nor numeric."""
    return bool(cell.strip()) and not is_numeric(cell)


def has_decimal_commas(cells: list[str]) -> bool:
    """Return True if a cell has a comma that cannot be a thousands separator, and none has a point."""
    text = "".join(cells)
    return (
        "," in text and "." not in text and any("," in c and not _THOUSANDS_COMMA.fullmatch(c) for c in cells)
    )


def normalize_decimal(cell: str, decimal: str) -> str:
    """Return `cell` without thousands separators and with its `decimal` mark replaced by a point."""
    if _GROUPED_DIGITS[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{decimal}]", "", cell)
    return cell.replace(decimal, ".")


def build_parse_error(line_index: int, cell: str, advice: str = "") -> ValueError:
    """Return the error for the unparsable `cell` on the zero-based line `line_index`."""
    if fortran.is_overflow(cell):
        advice = "the program that wrote it overflowed the field width"
    elif is_numeric(cell) and "," in cell:
        advice = "it could have a decimal comma or a thousands separator: give decimal: ',' or decimal: '.'"
    elif is_numeric(cell):
        advice = "'decimal' allows thousands separators, and 'widths' separates numbers that touch"
    advice = advice or "write NaN if it is missing; 'skip_rows' and 'columns' leave out headings and labels"
    return ValueError(f"line {line_index + 1}: {cell.strip()[:40]!r} is not a number; {advice}")
