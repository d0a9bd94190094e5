"""Which output file, and which of its columns, gives each entry of the measurement."""

from collections import Counter

import numpy as np

from zoapmc.blackbox.pest_files.instructions import OutputParseError
from zoapmc.problem.labels import Column, Labels

UNNAMED = -1
"""The column index of an entry whose labels name no output column."""


class OutputPairing:
    """Pairs the entries that `labels` describes with the `columns` of each file in `file_names`.

    Time series are paired by name if the entries' groups or names are their columns' names. Everything else
    is paired by order, unless the labels contradict that order.
    """

    def __init__(self, file_names: list[str], columns: list[list[Column]], labels: Labels) -> None:
        self._file_names, self._labels = file_names, labels
        self._column_counts = list(map(len, columns))
        self._first_columns = np.cumsum([0, *self._column_counts])
        self._column_names = [column for file_columns in columns for column in file_columns]
        self._named_columns = _find_named_columns(labels, self._column_names)

    def assign_entries(self, sizes: list[int | None]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return for each file the indices of its entries, and the position of each one's column.

        `sizes` has the number of values of each file, or None for a time series.
        """
        entries = self._assign_by_name(sizes) if None in sizes else None
        if entries:
            columns = [self._named_columns[e] - self._first_columns[i] for i, e in enumerate(entries)]
        else:
            entries = self._assign_by_order(sizes)
            columns = [np.arange(len(e)) % (self._column_counts[i] or 1) for i, e in enumerate(entries)]
            self.check_order(list(map(len, entries)))
        for index, size in enumerate(sizes):
            if size is None:
                self._check_times(index, entries[index])
        return entries, columns

    def check_order(self, sizes: list[int]) -> None:
        """Raise `OutputParseError` if the labels contradict files of `sizes` that are read row by row."""
        if len(self._named_columns) != sum(sizes) or (self._named_columns == UNNAMED).all():
            return
        for index, named in enumerate(np.split(self._named_columns, np.cumsum(sizes)[:-1])):
            column_count = self._column_counts[index]
            assigned = self._first_columns[index] + np.arange(len(named)) % (column_count or 1)
            is_constrained = np.isin(assigned, self._named_columns) & (
                (named != UNNAMED) | (column_count > 1)
            )
            if column_count and (is_wrong := is_constrained & (named != assigned)).any():
                entry = int(is_wrong.argmax())
                raise OutputParseError(
                    f"By row order, the column '{self._column_names[assigned[entry]]}' of "
                    f"{self._file_names[index]} would give entry {sum(sizes[:index]) + entry + 1} of the "
                    "measurement, whose labels name another. Give 'time' and a column for each group, or "
                    "list the outputs in the measurement's order, one column each."
                )

    def _assign_by_name(self, sizes: list[int | None]) -> list[np.ndarray] | None:
        """Return each file's entries if the labels name a column for all that are in time series."""
        file_indices = np.searchsorted(self._first_columns, self._named_columns, "right") - 1
        series_indices = [index for index, size in enumerate(sizes) if size is None]
        other_entries = np.flatnonzero(~np.isin(file_indices, series_indices))
        fixed_sizes = [size or 0 for size in sizes]
        if len(other_entries) != sum(fixed_sizes) or not np.isin(series_indices, file_indices).all():
            return None
        return [
            np.flatnonzero(file_indices == index) if sizes[index] is None else entries
            for index, entries in enumerate(np.split(other_entries, np.cumsum(fixed_sizes)[:-1]))
        ]

    def _assign_by_order(self, sizes: list[int | None]) -> list[np.ndarray]:
        entries, start = [], 0
        for index, size in enumerate(sizes):
            end = self._find_series_end(index, start, sizes[index + 1 :]) if size is None else start + size
            entries.append(np.arange(start, end))
            start = end
        return entries

    def _find_series_end(self, index: int, start: int, later_sizes: list[int | None]) -> int:
        """Return the end of the entries of the time series in file `index`, which begin at `start`.

        If another series follows, it is where the group changes or, without groups, where time restarts.
        """
        times, groups, column_count = self._labels.times, self._labels.groups, self._column_counts[index]
        assert times is not None
        end = len(times) - sum(filter(None, later_sizes))
        for entry in range(start + column_count, end, column_count) if None in later_sizes else ():
            previous = entry - column_count
            if groups[entry] != groups[previous] if groups else not times[entry] >= times[previous]:
                end = entry
                break
        if column_count > 1 and not self._has_complete_rows(start, end, column_count):
            raise OutputParseError(
                f"The measurement's rows do not alternate between the {column_count} columns of "
                f"{self._file_names[index]}. To match them by name, give as measurement.group a column "
                "that holds those columns' names."
            )
        return end

    def _has_complete_rows(self, start: int, end: int, column_count: int) -> bool:
        """Return True if each `column_count` entries from `start` have one time, and repeat their groups."""
        assert self._labels.times is not None
        if end <= start or (end - start) % column_count:
            return False
        times = self._labels.times[start:end].reshape(-1, column_count)
        groups = [_get_column_label(group) for group in (self._labels.groups or [])[start:end]]
        return not (np.ptp(times, axis=1) > 0).any() and groups[column_count:] == groups[:-column_count]

    def _check_times(self, index: int, entries: np.ndarray) -> None:
        assert self._labels.times is not None
        if not len(entries) or np.isnan(self._labels.times[entries]).any():
            raise OutputParseError(
                f"The measurement lacks times for {self._file_names[index]}. Its rows follow the order of "
                "the output files; measurement.group distinguishes their series."
            )


def _get_column_label(label: str) -> str:
    """Return the column in `label`, which is `row:column` if the measurement has several value columns."""
    return label.rpartition(":")[2]


def _find_named_columns(labels: Labels, columns: list[Column]) -> np.ndarray:
    """Return each entry's index of the one of `columns` that equals its group or name, or `UNNAMED`."""
    names = [column.casefold() if isinstance(column, str) else None for column in columns]
    counts = Counter(names)
    indices = {name: index for index, name in enumerate(names) if counts[name] == 1}
    label_lists = [label_list for label_list in (labels.groups, labels.names) if label_list]
    candidates = (
        (key.casefold() for label in entry_labels for key in (label, _get_column_label(label)))
        for entry_labels in zip(*label_lists, strict=False)
    )
    return np.array([next((indices[k] for k in keys if k in indices), UNNAMED) for keys in candidates], int)
