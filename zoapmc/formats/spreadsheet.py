"""CSV output that is safe to open in a spreadsheet."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from zoapmc.formats.atomic import replace_atomically


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` with one column per key. Text is escaped so that it is never run as a formula."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    with replace_atomically(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, names))
        writer.writerows([_escape_cell(row.get(name)) for name in names] for row in rows)


def _escape_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return None if isinstance(value, float) and math.isnan(value) else value
