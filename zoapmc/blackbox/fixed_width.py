"""Formatting of a number for a fixed-width field, as Fortran programs read it."""

import re


class FieldFormatError(Exception):
    """A value cannot be represented in its field. The query fails before its program starts."""


def format_fixed_width(value: float, width: int) -> str | None:
    """Return the most precise representation of `value` in `width` characters, or None if none fits.

    It always has a decimal point: without one, Fortran's F and E formats scale the value that they read.
    """
    text = repr(value)
    if len(text) <= width and "." in text:
        return text
    return max(
        _format_with_max_digits(value, width, "g"),
        _format_with_max_digits(value, width, "e"),
        key=lambda pair: pair[0],
    )[1]


def format_without_exponent(value: float, width: int) -> str | None:
    """Return `value` in `width` characters with no exponent, or None if no significant digit fits."""
    decimal_count = width - len(f"{value:#.0f}")
    text = f"{value:#.{max(decimal_count, 0)}f}"
    return text if len(text) <= width and (float(text) or not value) else None


def _format_with_max_digits(value: float, width: int, format_type: str) -> tuple[int, str | None]:
    """Return the most significant digits of `value` that fit `width` in `format_type`, and the text."""
    digit_count = min(17, width - 1)
    while digit_count > 0:
        text = f"{value:#.{digit_count - (format_type == 'e')}{format_type}}"
        if len(text) <= width or len(text := _strip_redundant_characters(text)) <= width:
            return digit_count, text
        digit_count -= len(text) - width
    return 0, None


def _strip_redundant_characters(text: str) -> str:
    """Return `text` without a lone zero before the point, or the exponent's plus sign and leading zeros."""
    return re.sub(r"^(-?)0(?=\.\d)", r"\1", re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", text))
