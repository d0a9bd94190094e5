"""A sheet of an Excel or OpenDocument workbook, read by the rules for text. `key` is the sheet's name."""

import re
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd

from zoapmc.formats import text
from zoapmc.formats.array_utils import select_array_name
from zoapmc.formats.cells import is_numeric
from zoapmc.spec import ArraySource, Shape

KEYS = ("key", *text.TABLE_KEYS, "order")
MAX_CELLS = 1 << 25
_LAST_CELL = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)"')


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    return text.parse_array(*_convert_to_text(source), shape)


def read_labels(source: ArraySource, column: int | str) -> list[str]:
    return text.parse_labels(*_convert_to_text(source), column)


def _convert_to_text(source: ArraySource) -> tuple[str, ArraySource]:
    """Return the sheet as CSV text, and a copy of `source` with the separator of that text."""
    _check_size(source.file)
    with pd.ExcelFile(source.file, engine="calamine") as workbook:
        names = [select_array_name(source.key, workbook.sheet_names)] if source.key else workbook.sheet_names
        sheets = pd.read_excel(workbook, names, header=None, dtype=object, na_filter=False)
    numeric_sheet_names = [
        name for name in names if any(is_numeric(str(cell)) for cell in sheets[name].values.flat)
    ]
    sheet = sheets[select_array_name(None, numeric_sheet_names or names)]
    if source.decimal == ",":  # in which a numeric cell's point would be a thousands separator
        sheet = sheet.map(lambda cell: str(cell).replace(".", ",") if isinstance(cell, float) else cell)
    # A cell of text, such as "1,5", must stay one cell.
    table = sheet.to_csv(sep=";", header=False, index=False, lineterminator="\n")
    return table, source.model_copy(update={"separator": ";"})


def _check_size(path: Path) -> None:
    """Raise ValueError if the workbook exceeds `text.MAX_BYTES` unpacked, or a sheet exceeds `MAX_CELLS`.

    A sheet is loaded as the bounding rectangle of its cells. Legacy .xls is not a zip archive, and is small.
    """
    with suppress(BadZipFile), ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > text.MAX_BYTES:
            raise ValueError(f"a workbook is limited to {text.MAX_BYTES >> 20} MiB unpacked; save it as CSV")
        for name in archive.namelist():
            with archive.open(name) as file:
                last_cell = _LAST_CELL.search(file.read(4096))
            width = (
                sum((letter - 64) * 26**i for i, letter in enumerate(last_cell[1][::-1])) if last_cell else 0
            )
            if last_cell and width * int(last_cell[2]) > MAX_CELLS:
                cell = (last_cell[1] + last_cell[2]).decode()
                raise ValueError(f"a sheet extends to {cell}; the limit is {MAX_CELLS:,} cells")
