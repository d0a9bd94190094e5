"""A zoapmc worker: the gravity anomaly over a sedimentary basin, from the basin's depth."""

import os
import struct
from pathlib import Path

import numpy as np


def compute_gravity(depth):
    """Return mGal at every second edge of columns 100 m wide and 400 kg/m³ lighter than bedrock."""
    distance = 100 * (np.arange(len(depth)) + 0.5 - np.arange(0, len(depth) + 1, 2)[:, None])
    return -0.267 * np.log1p((depth / distance) ** 2).sum(axis=1)


with (
    Path(os.environ["ZOAPMC_REQUESTS"]).open("rb") as requests,
    Path(os.environ["ZOAPMC_REPLIES"]).open("wb") as replies,
):
    replies.write(b"zoapmc1\n")
    replies.flush()
    while header := requests.read(8):
        rows, size = struct.unpack("<II", header)
        for x in np.frombuffer(requests.read(8 * rows * size), "<f8").reshape(rows, size):
            y = compute_gravity(x)
            replies.write(struct.pack("<II", y.size, 0) + y.astype("<f8").tobytes())
            replies.flush()
