"""Travel times along straight rays between two boreholes, through a 24 × 24 grid of 1 m cells."""

import numpy as np

GRID_SIZE = 24
DEPTHS = np.linspace(0.5, GRID_SIZE - 0.5, 12)
RAY_FRACTIONS = (np.arange(20 * GRID_SIZE) + 0.5) / (20 * GRID_SIZE)


def compute_ray_lengths(source, receiver):
    """Return the length in each cell of the ray from depth `source` to depth `receiver`."""
    rows, columns = source + (receiver - source) * RAY_FRACTIONS, GRID_SIZE * RAY_FRACTIONS
    counts = np.histogram2d(rows, columns, GRID_SIZE, [(0, GRID_SIZE), (0, GRID_SIZE)])[0]
    return counts * np.hypot(GRID_SIZE, receiver - source) / len(RAY_FRACTIONS)


RAY_LENGTHS = np.array([[compute_ray_lengths(source, receiver) for receiver in DEPTHS] for source in DEPTHS])


def travel_times(slowness):
    """Return (n, source, receiver) travel times in ms, for (n, 24, 24) `slowness` in ms/m."""
    return np.tensordot(slowness, RAY_LENGTHS, [(1, 2), (2, 3)])
