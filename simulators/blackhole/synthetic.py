"""Synthetic observations."""

import numpy as np

from .averaging import split_into_intervals
from .visibilities import Visibilities

LOG_GAIN_STD = 0.1


def add_station_errors(table: Visibilities, rng: np.random.Generator) -> np.ndarray:
    """Return `table.value` with a random gain and phase for each station and scan, plus thermal noise."""
    station_count, pairs = table.index_stations()
    value = table.value.copy()
    for rows in split_into_intervals(table, None):
        gains = np.exp(rng.normal(0, LOG_GAIN_STD, station_count) + 2j * np.pi * rng.random(station_count))
        value[rows] *= gains[pairs[rows, 0]] * gains[pairs[rows, 1]].conj()
    return value + table.sigma * (rng.normal(size=(len(table), 2)) @ [1, 1j])  # type: ignore[no-any-return]
