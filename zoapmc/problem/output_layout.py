"""The shape and type that a simulator's output must have to be compared with the measurement."""

import math
from dataclasses import dataclass

from zoapmc.spec import Shape, squeeze_shape


@dataclass(frozen=True)
class OutputLayout:
    shape: Shape
    is_complex: bool
    is_flat_sequence: bool
    """Whether the measurement is a row-major sequence of numbers with no stored shape."""
    is_misfit: bool
    """Whether the output is a scalar misfit or log-density."""
    has_blanks: bool = False
    """Whether the measurement is a table with wholly blank rows or columns."""

    def describe_mismatch(self, shape: Shape, is_complex: bool) -> str:
        """Return why an output with `shape` and `is_complex` is incompatible, or an empty string if it is
        not.
        """
        is_reshapable = self.is_flat_sequence and (math.prod(shape),) == self.shape
        if squeeze_shape(shape) != squeeze_shape(self.shape) and not is_reshapable:
            if self.is_misfit:
                return f"The function should return one number for each input, not the shape {shape}"
            hint = self.has_blanks * (
                ". Its blank rows and columns count as unobserved values; "
                "measurement.skip_blanks: true leaves them out"
            )
            hint += self.is_flat_sequence * (
                f". A row of totals counts as data; measurement.shape: {list(shape)} lays the file out"
            )
            return f"The simulator returns the shape {shape}, but the measurement has {self.shape}{hint}"
        if is_complex != self.is_complex:
            kinds = ("real", "complex") if self.is_complex else ("complex", "real")
            return "The simulator returns {} numbers, but the measurement is {}".format(*kinds)
        return ""
