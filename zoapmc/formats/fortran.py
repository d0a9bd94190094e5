"""Fortran number formats: `1.0D-03`, `1.234-105`, asterisks for an overflow, and adjacent fields."""

import re
from itertools import accumulate, pairwise

_NUMBER = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+))(?:[dq]([-+]?\d+)|(?<=[.\d])([-+]\d{3}))")
_ADJACENT_FIELDS = re.compile(r"(\.\d*(?:[eEdD][-+]\d+|[-+]\d{3})?(?=[-+]\d*\.\d|\*)|\*(?=-?\d*\.\d))")


def parse_number(text: str) -> float | None:
    """Return the value of lower-case `text` if it has a Fortran-specific exponent, else None."""
    match = _NUMBER.fullmatch(text)
    return float(f"{match[1]}e{match[2] or match[3]}") if match and (match[2] or "." in match[1]) else None


def is_overflow(cell: str) -> bool:
    return set(cell.strip()) == {"*"}


def separate_fields(text: str) -> str:
    """Return `text` with a space wherever a sign or asterisks show that two fields are adjacent."""
    return _ADJACENT_FIELDS.sub(r"\1 ", text)


def split_fixed_width(line: str, widths: int | list[int]) -> list[str]:
    """Split `line` into fields of `widths`. A single width is repeated to the end of the line."""
    widths = [widths] * -(-len(line.rstrip()) // widths) if isinstance(widths, int) else widths
    return [line[start:end] for start, end in pairwise(accumulate(widths, initial=0))]
