"""The EHT's csv and txt tables of Stokes I."""

import csv
import unicodedata
from pathlib import Path

import numpy as np

from zoapmc.formats import cells, table_layout
from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.text import read_decoded_text
from zoapmc.spec import ArraySource

from .visibilities import Visibilities

SEPARATORS = {".csv": ",", ".txt": " "}
HEADINGS = ("time(UTC)", "T1", "T2", "U(lambda)", "V(lambda)", "Iamp(Jy)", "Iphase(d)", "Isigma(Jy)")


def read_table(source: ArraySource) -> Visibilities:
    """Read `source`. A header row, after any titles, overrides the column order of `HEADINGS`."""
    columns, width = list(range(len(HEADINGS))), len(HEADINGS)
    stations, numbers = [], []
    spellings: dict[str, str] = {}
    lines = read_decoded_text(source).splitlines()
    has_titles = any(_is_heading(_split_line(line)) for line in lines[: table_layout.MAX_HEADER_LINES])
    for line_number, line in enumerate(lines, 1):
        row = _split_line(line)
        if _is_heading(row):
            names, has_titles = [cell.lower() for cell in row], False
            if missing := [name for name in HEADINGS if name.lower() not in names]:
                raise ValueError(f"line {line_number} has no column '{missing[0]}'")
            columns, width = [names.index(name.lower()) for name in HEADINGS], len(row)
        elif has_titles and sum(map(cells.is_numeric, row)) < 4:
            continue
        elif any(row) and not table_layout.is_comment(line.lstrip('"')):
            if len(row) < width or any(row[width:]):
                raise ValueError(f"line {line_number} should have the columns {', '.join(HEADINGS)}")
            time, first, second, *rest = (row[column] for column in columns)
            values = [cells.parse_number(cell) for cell in (time, *rest)]
            if None in values:
                raise ValueError(
                    f"line {line_number}: '{(time, *rest)[values.index(None)]:.40}' is not a number"
                )
            stations.append([spellings.setdefault(name.casefold(), name) for name in (first, second)])
            numbers.append(values)
    hours, u, v, amplitude, phase, sigma = np.array(numbers, complex).real.reshape(-1, 6).T
    with np.errstate(invalid="ignore"):
        value = amplitude * np.exp(1j * np.radians(phase))
    pairs = np.array(stations, str).reshape(-1, 2)
    return Visibilities(np.zeros(len(u), int), hours * 3600, pairs, np.column_stack([u, v]), value, sigma)


def _split_line(line: str) -> list[str]:
    text = unicodedata.normalize("NFKC", line).strip().replace('"', "").lstrip("# ")
    return [
        cell.removeprefix("#") for cell in table_layout.split_line(text, table_layout.detect_separator(text))
    ]


def _is_heading(row: list[str]) -> bool:
    return {"t1", "t2"} <= {cell.lower() for cell in row}


def write_table(path: Path, table: Visibilities) -> None:
    polar = np.abs(table.value), np.angle(table.value, deg=True)
    numbers = np.column_stack([table.time / 3600, table.uv, *polar, table.sigma])
    with replace_atomically(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=SEPARATORS[path.suffix.lower()], lineterminator="\n")
        writer.writerow(["#" + HEADINGS[0], *HEADINGS[1:]])
        for pair, row in zip(np.strings.replace(table.stations, " ", "_"), numbers, strict=True):
            time, *rest = (f"{number:.10g}" for number in row)
            writer.writerow([time, *pair, *rest])
