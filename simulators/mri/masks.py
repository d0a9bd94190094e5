"""Deterministic sampling patterns on the centred k-space grid."""

import math
from statistics import harmonic_mean

import numpy as np
from scipy.optimize import brentq

from zoapmc.spec import Shape


def make_radial_mask(shape: Shape, undersample: float) -> np.ndarray:
    """Return a mask of side / `undersample` evenly spaced lines through the centre."""
    if undersample == 1:
        return np.ones(shape, bool)
    line_count = max(1, round(harmonic_mean(shape) / undersample))
    angles = np.arange(line_count) * math.pi / line_count
    steps = np.arange(-max(shape), max(shape) + 1)[:, None]
    rows, columns = (
        np.floor(n // 2 + steps * direction * (n / max(shape)) + 0.5).astype(int)
        for n, direction in zip(shape, (np.sin(angles), np.cos(angles)), strict=True)
    )
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    mask = np.zeros(shape, bool)
    mask[rows[inside], columns[inside]] = True
    return mask


def make_cartesian_mask(shape: Shape, undersample: float) -> np.ndarray:
    """Return a mask of one column in `undersample`: all central ones, then a density of 1 / distance.

    The two sides are staggered, since a real image's spectrum on one side gives that on the other.
    """
    width = shape[1]
    offsets = np.arange(width) - width // 2
    distance = np.abs(offsets) + 0.5
    count = max(1, round(width / undersample))
    half_width = brentq(lambda half_width: np.minimum(1, half_width / distance).sum() - count, 0, width)
    density = np.minimum(1, half_width / distance)
    cumulative_density = np.append(0, density.cumsum())
    cumulative_density += 0.75 - (cumulative_density[width // 2] + density[width // 2] / 2)
    return np.tile(np.diff(np.floor(cumulative_density + 1e-9)) > 0, (shape[0], 1))


PATTERNS = {"radial": make_radial_mask, "cartesian": make_cartesian_mask}
