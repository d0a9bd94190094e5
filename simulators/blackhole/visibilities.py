"""A table of visibilities."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Visibilities:
    """Columns of equal length, with one row per band, time and baseline."""

    band: np.ndarray
    """Rows of different bands have different station errors."""
    time: np.ndarray
    """Seconds since the first day's midnight, UTC."""
    stations: np.ndarray
    """Pairs of names."""
    uv: np.ndarray
    """The (east, north) baseline, in wavelengths."""
    value: np.ndarray
    sigma: np.ndarray
    """The noise standard deviation of the real and of the imaginary part, in Jy."""

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def join(cls, tables: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(t, column.name) for t in tables]) for column in fields(cls)))

    def clean(self) -> Self:
        """Return the table in canonical order, without flagged rows and autocorrelations."""
        numbers = np.column_stack([self.time, self.uv, self.value, self.sigma])
        is_cross = self.stations[:, 0] != self.stations[:, 1]
        table = self[np.isfinite(numbers).all(1) & (self.sigma > 0) & (self.value != 0) & is_cross]
        is_reversed = table.stations[:, 0] > table.stations[:, 1]
        table = replace(
            table,
            stations=np.sort(table.stations),
            uv=np.where(is_reversed[:, None], -table.uv, table.uv),
            value=np.where(is_reversed, table.value.conj(), table.value),
        )
        return table[np.lexsort((*table.stations.T[::-1], table.time, table.band))]

    def index_stations(self) -> tuple[int, np.ndarray]:
        """Return the station count, and each row's pair of station indices, in the order of the names."""
        names, pairs = np.unique(self.stations, return_inverse=True)
        return len(names), pairs


def split_into_runs(*keys: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each run of consecutive rows that are equal in all `keys`."""
    changes = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return np.split(np.arange(len(keys[0])), np.flatnonzero(changes) + 1)
