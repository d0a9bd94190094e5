"""The names, groups and times of observations, read from the measurement's table."""

from dataclasses import dataclass, field

import numpy as np

from zoapmc.errors import JobError
from zoapmc.formats.array_utils import get_columns
from zoapmc.formats.arrays import ArrayFile, read_labels
from zoapmc.formats.series import TimeKind, read_series

Column = str | int


@dataclass(frozen=True)
class Labels:
    """One label per entry of the flat output, observed or not. A field is None if the job omits it."""

    names: list[str] | None = None
    groups: list[str] | None = None
    times: np.ndarray | None = None
    """NaN for an entry that has no time."""
    forecasts: list[str] = field(default_factory=list)
    """The names that the job designates as forecasts."""
    time_kind: TimeKind = "numbers"

    def check_length(self, size: int) -> None:
        for key, labels in {"name": self.names, "group": self.groups, "time": self.times}.items():
            if labels is not None and len(labels) != size:
                raise JobError(
                    f"measurement.{key}: the table has {len(labels):,} labels for {size:,} values. "
                    "Leave no empty, comment or units row among its rows."
                )


def read_table_labels(
    table: ArrayFile, name: Column | None, group: Column | None, time: Column | None
) -> Labels:
    """Return the labels in the columns `name`, `group` and `time` of `table`.

    With several value columns, each is a group, and an entry's name is `row:column`.
    """
    if name is None and group is None and time is None:
        return Labels()
    columns = get_columns(table)
    if not columns or table.order != "C":
        raise JobError(
            "With names, groups or times, measurement.columns must say which columns hold the values"
        )
    names, groups = (None if column is None else read_labels(table, column) for column in (name, group))
    series = None if time is None else read_series(table, time)
    times = None if series is None else series.times.repeat(len(columns))
    if len(columns) > 1:
        rows = len(names or groups or []) or (0 if times is None else len(times) // len(columns))
        names = names and [f"{row}:{column}" for row in names for column in columns]
        groups = (
            [f"{row}:{c}" for row in groups for c in columns] if groups else list(map(str, columns)) * rows
        )
    return Labels(names, groups, times, time_kind=series.time_kind if series else "numbers")
