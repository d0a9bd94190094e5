"""Linear interpolation of a program's time series to the times of the measurement."""

import numpy as np

from zoapmc.blackbox.pest_files.instructions import OutputParseError
from zoapmc.formats.series import NUMBER_FORMAT, TimeKind, TimeSeries, format_time

TIME_TOLERANCE = 1e-6
"""As a fraction of the largest time, since a program prints its last time rounded."""
MAX_DURATION_TOLERANCE = 1e-3
"""As a fraction of the series' duration, which may be small beside its times."""


def check_series(series: TimeSeries, file_name: str, measured_kind: TimeKind) -> None:
    """Raise `OutputParseError` unless `series` is a function of times of the `measured_kind`."""
    if series.time_kind != measured_kind:
        raise OutputParseError(
            f"The times in {file_name} are {series.time_kind}, but the measurement's are {measured_kind}. "
            f"Give each a 'time_format', such as '%Y%m%d' or '{NUMBER_FORMAT}'."
        )
    steps = np.diff(series.times)
    if not (steps >= 0).all() or not np.isfinite(series.times).all():
        raise OutputParseError(f"The times in {file_name} should be numbers or dates that never decrease.")
    is_jump = (steps == 0) & (np.abs(np.diff(series.values, axis=0)) > 0).any(1)
    if 2 * is_jump.sum() >= len(series.times):
        raise OutputParseError(
            f"{file_name} has several values for each time. Write each series in a column of its own, "
            "and the times with all their digits."
        )


def interpolate_series(
    series: TimeSeries, file_name: str, times: np.ndarray, columns: np.ndarray, is_observed: np.ndarray
) -> np.ndarray:
    """Return the value of `series` at each of `times`, in the corresponding one of `columns`.

    A time outside the series gives NaN, or raises `OutputParseError` if `is_observed` there.
    """
    first, last = series.times[[0, -1]]
    tolerance = min(
        TIME_TOLERANCE * max(abs(first), abs(last)), MAX_DURATION_TOLERANCE * (last - first) or np.inf
    )
    is_outside = (times < first - tolerance) | (times > last + tolerance)
    if (uncovered_times := times[is_outside & is_observed]).size:
        texts = [format_time(time, series.time_kind) for time in (first, last, uncovered_times[0])]
        raise OutputParseError(
            "{} runs from time {} to {}, but there is an observation at {}.".format(file_name, *texts)
        )
    values = np.empty(len(times), series.values.dtype)
    for column in np.unique(columns):
        is_in_column = columns == column
        values[is_in_column] = np.interp(times[is_in_column], series.times, series.values[:, column])
    return np.where(is_outside, np.nan, values)
