"""Angles and brightness scales."""

import math

MICROARCSECOND = math.radians(1e-6 / 3600)

TYPICAL_MEAN = 1 / 40
"""The mean pixel value of a typical training source. It maps the prior's range [0, 1] to a job's flux."""
