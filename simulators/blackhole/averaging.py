"""Averaging visibilities in time."""

from dataclasses import replace

import numpy as np

from .visibilities import Visibilities, split_into_runs

SCAN_GAP_SECONDS = 65.0
"""Seconds without data that end a scan."""
MAX_SCAN_SECONDS = 720.0
"""Longer scans are split. In this time the Earth's rotation smears a ring of 50 µas by about 0.5%."""
TIME_TOLERANCE_SECONDS = 0.05
MIN_COHERENCE = 0.9
"""If averaging retains a smaller fraction of the signal power, the station phases are drifting."""


def split_into_intervals(table: Visibilities, seconds: float | None) -> list[np.ndarray]:
    """Return the row indices of each scan in the cleaned `table`, or of each `seconds` within a scan."""
    gap = TIME_TOLERANCE_SECONDS if seconds == 0 else SCAN_GAP_SECONDS
    intervals = []
    for scan in split_into_runs(table.band, np.cumsum(np.diff(table.time, prepend=0) > gap)):
        elapsed = table.time[scan] - table.time[scan[0]] + TIME_TOLERANCE_SECONDS
        span = elapsed[-1] + TIME_TOLERANCE_SECONDS
        length = seconds or span / np.ceil(span / MAX_SCAN_SECONDS)
        intervals += [scan[rows] for rows in split_into_runs(elapsed // length)]
    return intervals


def average_visibilities(table: Visibilities, seconds: float | None) -> Visibilities:
    """Return one row for each baseline and interval. The rows of an interval have the same time."""
    return Visibilities.join(
        [_average_interval(table[rows]) for rows in split_into_intervals(table, seconds)]
    )


def _average_interval(table: Visibilities) -> Visibilities:
    station_count, pairs = table.index_stations()
    _, first, baseline = np.unique(pairs @ [station_count, 1], return_index=True, return_inverse=True)
    weight = table.sigma**-2
    total = np.bincount(baseline, weight)
    mean = (baseline == np.arange(len(first))[:, None]) * weight / total[:, None]
    value = table.value
    # Whitened noise adds 2 to the power of every row and of every mean.
    power, averaged_power = (
        weight @ abs(value) ** 2 - 2 * len(table),
        total @ abs(mean @ value) ** 2 - 2 * len(first),
    )
    if averaged_power < MIN_COHERENCE * power - 6 * np.sqrt(len(table)):
        value = _self_calibrate(table, baseline, mean)
    time = np.full(len(first), table.time.mean())
    return replace(table[first], time=time, uv=mean @ table.uv, value=mean @ value, sigma=total**-0.5)


def _self_calibrate(table: Visibilities, baseline: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the values with station phase drift removed, by self-calibration against the interval's mean."""
    station_count, pairs = table.index_stations()
    time_index = np.cumsum(np.diff(table.time, prepend=table.time[0]) > TIME_TOLERANCE_SECONDS)
    model = mean @ (table.value * (time_index == np.bincount(time_index).argmax()))
    for _ in range(8):
        gain_products = np.zeros((time_index[-1] + 1, station_count, station_count), complex)
        gain_products[time_index, *pairs.T] = table.value * model[baseline].conj() / table.sigma**2
        phases = np.angle(np.linalg.eigh(gain_products, "U")[1][..., -1])
        value: np.ndarray = table.value * np.exp(1j * phases[time_index[:, None], pairs] @ [-1, 1])
        model = mean @ value
    return value
