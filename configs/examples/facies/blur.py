"""A mock seismic simulator: blur.py FACIES IMPEDANCE. Both files are 16×16 grids of numbers."""

import math
import sys

GRID_SIZE = 16
IMPEDANCE = (7.0, 5.5)  # shale and sand, in km/s × g/cm³
BLUR_STD = 1.2  # cells


def blur_line(line):
    weights = [
        [math.exp(-0.5 * ((i - j) / BLUR_STD) ** 2) for j in range(GRID_SIZE)] for i in range(GRID_SIZE)
    ]
    return [sum(w * value for w, value in zip(row, line, strict=True)) / sum(row) for row in weights]


with open(sys.argv[1]) as file:  # noqa: PTH123
    cells = [IMPEDANCE[int(float(token))] for token in file.read().split()]
rows = [blur_line(cells[start : start + GRID_SIZE]) for start in range(0, GRID_SIZE * GRID_SIZE, GRID_SIZE)]
columns = [blur_line(column) for column in zip(*rows, strict=True)]
with open(sys.argv[2], "w") as file:  # noqa: PTH123
    for row in zip(*columns, strict=True):
        print(*(f"{value:.6f}" for value in row), file=file)
