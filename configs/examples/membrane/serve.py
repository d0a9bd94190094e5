"""A zoapmc worker: the deflection of a loaded membrane, from the logarithms of its 8 x 8 stiffnesses.

It solves -div(a grad u) = 10 on the unit square, with u = 0 at the edge, by bilinear elements on 32 x 32
cells, and reads u at 13 x 13 evenly spaced points.
"""

import os
import struct
from pathlib import Path

import numpy as np
from scipy.linalg import LinAlgError, solveh_banded

CELLS = 32
NODES = 31
LOAD = np.full(NODES**2, 10 / CELLS**2)
GRID = np.linspace(0, 1, CELLS + 1)
INTERPOLATION_MATRIX = np.array(
    [np.interp(np.arange(1, 14) / 14, GRID, hat) for hat in np.eye(CELLS + 1)[1:-1]]
).T
"""Interpolates along one axis, from the inner nodes to the points."""


def assemble_stiffness_bands(log_stiffness):
    """Return the nine-point stencil of the inner nodes, as the lower bands of a symmetric matrix."""
    a = np.exp(log_stiffness).reshape(8, 8).repeat(CELLS // 8, 0).repeat(CELLS // 8, 1)
    upper_left, upper_right, lower_left, lower_right = a[:-1, :-1], a[:-1, 1:], a[1:, :-1], a[1:, 1:]
    bands = np.zeros((NODES + 2, NODES, NODES))
    bands[0] = 2 * (upper_left + upper_right + lower_left + lower_right) / 3
    bands[1, :, :-1] = -(upper_right + lower_right)[:, :-1] / 6
    bands[NODES - 1, :, 1:] = -lower_left[:, 1:] / 3
    bands[NODES] = -(lower_left + lower_right) / 6
    bands[NODES + 1, :, :-1] = -lower_right[:, :-1] / 3
    return bands.reshape(NODES + 2, -1)


def deflection(log_stiffness):
    u = solveh_banded(assemble_stiffness_bands(log_stiffness), LOAD, lower=True).reshape(NODES, NODES)
    return (
        INTERPOLATION_MATRIX @ u @ INTERPOLATION_MATRIX.T
    ).T.ravel()  # the benchmark numbers its points down the columns


def serve(requests, replies):
    replies.write(b"zoapmc1\n")
    replies.flush()
    while header := requests.read(8):
        rows, size = struct.unpack("<II", header)
        for x in np.frombuffer(requests.read(8 * rows * size), "<f8").reshape(rows, size):
            try:
                y = deflection(x)
            except (LinAlgError, ValueError) as error:  # stiffnesses too far apart: this query fails
                print(error, flush=True)
                y = np.empty(0)
            replies.write(struct.pack("<II", y.size, 0) + y.astype("<f8").tobytes())
            replies.flush()


if __name__ == "__main__":
    with (
        Path(os.environ["ZOAPMC_REQUESTS"]).open("rb") as requests,
        Path(os.environ["ZOAPMC_REPLIES"]).open("wb") as replies,
    ):
        serve(requests, replies)
