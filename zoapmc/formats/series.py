"""Time series in tables. Times are numbers or dates, and dates are converted to days since 1970-01-01."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np

from zoapmc.errors import JobError
from zoapmc.formats.array_utils import get_columns
from zoapmc.formats.arrays import ArrayFile, read_array, read_labels, wrap_file_errors
from zoapmc.formats.cells import parse_number

TimeKind = Literal["numbers", "dates", "dates with a time zone"]
NUMBER_FORMAT = "number"
"""The `time_format` of numbers that would otherwise be taken for compact dates."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COMPACT_DATE = re.compile(r"(18|19|20|21)\d{4,10}(\d\d)?")
_COMPACT_FORMATS = {6: "%Y%m", 7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
"""The format of a date without separators, by its digit count."""
_DATE_PATTERN = re.compile(r"\d[-/:]\w|\d\.\d+\.\d|\d ?[A-Za-z]{3}|[A-Za-z]{3} \d|\dT\d")
"""Matches a date or time of day in the usual formats, and no number."""
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d{8}T")


@dataclass(frozen=True)
class TimeSeries:
    times: np.ndarray
    """NaN for a row that has no time."""
    values: np.ndarray
    """Of shape (rows, columns)."""
    time_kind: TimeKind = "numbers"


def read_series(table: ArrayFile, time: int | str, overflow_as_nan: bool = False) -> TimeSeries:
    """Return the column `time` of `table`, and its `columns` of values."""
    if table.time_format not in (None, NUMBER_FORMAT):
        return _read_dated_series(table, time, read_labels(table, time), overflow_as_nan)
    columns = [time, *get_columns(table)]
    try:
        rows = read_array(table.model_copy(update={"columns": columns}), overflow_as_nan=overflow_as_nan)
    except JobError:
        cells = []
        with suppress(JobError):
            cells = read_labels(table, time)
        if table.time_format or not any(map(_DATE_PATTERN.search, cells)):
            raise
        return _read_dated_series(table, time, cells, overflow_as_nan)
    rows = rows.reshape(-1, len(columns))
    days = None if table.time_format else _convert_compact_dates(rows[:, 0].real)
    return (
        TimeSeries(rows[:, 0].real, rows[:, 1:]) if days is None else TimeSeries(days, rows[:, 1:], "dates")
    )


def format_time(time: float, kind: TimeKind) -> str:
    """Return `time`, a value of `TimeSeries.times`, as text for a message."""
    return f"{time:g}" if kind == "numbers" else f"{EPOCH + timedelta(time):%Y-%m-%d %H:%M}"


def _read_dated_series(
    table: ArrayFile, time: int | str, cells: list[str], overflow_as_nan: bool
) -> TimeSeries:
    """Return the series whose dates are `cells`, the text of the column `time`."""
    values = read_array(table, overflow_as_nan=overflow_as_nan)
    with wrap_file_errors("read", table):
        dates = [_parse_date(cell, table.time_format) for cell in cells]
        has_zones = {date.tzinfo is not None for date in dates if date}
        if len(has_zones) > 1:
            raise ValueError(f"only some of the dates in the column '{time}' have a time zone")
        values = values.reshape(len(cells), len(get_columns(table)))
    return TimeSeries(
        _convert_to_days(dates), values, "dates with a time zone" if any(has_zones) else "dates"
    )


def _parse_date(cell: str, time_format: str | None) -> datetime | None:
    """Return the date in `cell`, or None if it is missing. ISO 8601 is read whatever the `time_format`,
    since a workbook's date cells arrive in it.
    """
    if (number := parse_number(cell)) is not None and np.isnan(number):
        return None
    with suppress(ValueError):
        return datetime.strptime(cell, time_format or "")
    with suppress(ValueError):
        if _ISO_DATE.match(cell):
            return datetime.fromisoformat(cell.replace("/", "-"))
    if time_format:
        raise ValueError(f"the time {cell[:40]!r} does not match time_format '{time_format}'")
    raise ValueError(
        f"the time {cell[:40]!r} is not an ISO 8601 date such as 2020-01-31; "
        "give its 'time_format', such as '%d/%m/%Y %H:%M'"
    )


def _convert_compact_dates(numbers: np.ndarray) -> np.ndarray | None:
    """Return `numbers` as days if all are dates without separators, such as 20200131, or else None."""
    dates: list[datetime | None] = []
    for number in numbers.tolist():
        digits = f"{number:.15g}"
        try:
            is_date = _COMPACT_DATE.fullmatch(digits)
            date_format = _COMPACT_FORMATS.get(len(digits), "") if is_date else ""
            dates.append(None if math.isnan(number) else datetime.strptime(digits, date_format))
        except ValueError:
            return None
    return _convert_to_days(dates) if any(dates) else None


def _convert_to_days(dates: list[datetime | None]) -> np.ndarray:
    return np.array(
        [(d.replace(tzinfo=d.tzinfo or UTC) - EPOCH) / timedelta(1) if d else math.nan for d in dates]
    )
