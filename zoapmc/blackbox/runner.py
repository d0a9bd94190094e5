"""The part of an external simulator that differs between back ends: how one query is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from zoapmc.problem.output_layout import OutputLayout
from zoapmc.spec import Shape

InputRows = dict[str, np.ndarray]
"""Inputs by part name, each of shape (n, *shape)."""

NO_VALUE_MAGNITUDE = 1e30
"""Programs write magnitudes like this for "no value", as MODFLOW does for a dry cell."""
SHUTDOWN_DELAY_SECONDS = 0.25
"""The delay before reporting a run that was killed by a signal.

A batch system ends a job by signalling all its processes, so this process may be next. If the failure reached
the journal first, it would change the results of the resumed run.
"""


@dataclass(frozen=True)
class Failure:
    """A run that gave no usable output."""

    message: str
    directory: Path | None = None
    """The directory in which the run's files were kept."""
    has_invalid_values: bool = False
    """True if the run finished with a complete output, but its values are invalid."""
    is_malformed: bool = False
    """True if a function returned the wrong type or shape. If it always does, the job is invalid."""
    is_shared: bool = False
    """True if one call failed for several rows, which does not indicate an outage."""


def make_timeout_failure(timeout: float | None) -> Failure:
    return Failure(f"The run was stopped at its time limit of {timeout:g} s (simulator.timeout).")


Outcome = np.ndarray | Failure | None
"""None marks a row that was never started, because an earlier row crashed the process."""


def count_rows(rows: InputRows) -> int:
    return len(next(iter(rows.values())))


def flatten_rows(rows: InputRows) -> np.ndarray:
    """Return one vector per row: the parts in the job's order, each row-major, complex values as pairs."""
    parts = (np.stack([p.real, p.imag], -1) if np.iscomplexobj(p) else p for p in rows.values())
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


@dataclass(frozen=True)
class OutputRequirements:
    """The requirements that a valid output meets."""

    shape: Shape | None
    observed: np.ndarray | None
    invalid: tuple[float, ...] | None
    layout: OutputLayout | None = None

    def check_shape(self, shape: Shape) -> Failure | None:
        """Return a `Failure` if an output of `shape` has the wrong number of values, or else None."""
        if self.shape is not None and prod(shape) != prod(self.shape):
            return Failure(f"The output has shape {shape}, but the measurement has shape {self.shape}.")
        return None if prod(shape) else Failure("The output is empty.")

    def validate_output(self, output: np.ndarray) -> np.ndarray | Failure:
        """Return `output` in the measurement's shape, or a `Failure` if its size or values are invalid."""
        if failure := self.check_shape(output.shape):
            return failure
        if output.dtype.kind not in "fc":
            output = output.astype(np.float64)
        values = output.reshape(-1) if self.observed is None else output.reshape(-1)[self.observed]
        # The tolerances recognise a value that has been rounded to float32.
        is_valid = np.abs(values) < np.float64(
            np.inf if self.invalid == () else NO_VALUE_MAGNITUDE * (1 - 1e-7)
        )
        for sentinel in self.invalid or ():
            is_valid &= ~(np.abs(values - np.float64(sentinel)) <= 1e-7 * abs(sentinel))
        if is_valid.all():
            return output if self.shape is None else output.reshape(self.shape)
        invalid_indices = np.arange(output.size)[slice(None) if self.observed is None else self.observed][
            ~is_valid
        ]
        value = output.reshape(-1)[invalid_indices[0]]
        return Failure(
            f"Output value {invalid_indices[0] + 1} of {output.size} is {value:g}, which "
            + ("marks a failure (simulator.invalid)" if np.isfinite(value) else "is not a finite number")
            + (f"; {len(invalid_indices) - 1} more are unusable too." if len(invalid_indices) > 1 else "."),
            has_invalid_values=True,
        )


class Runner(ABC):
    """Runs queries, and may be called from several threads. The caller handles retries and the journal."""

    def get_chunk_size(self, pending_count: int, workers: int) -> int:
        """Return how many of the `pending_count` rows to pass to the next call of `run`."""
        return 1

    def get_max_concurrency(self) -> int:
        """Return the number of concurrent calls of `run` for a job that does not set `workers`."""
        return 1

    @abstractmethod
    def run(
        self, rows: InputRows, query_indices: list[int], expected: OutputRequirements
    ) -> Iterator[list[Outcome]]:
        """Yield the outcomes of `rows` in order, in lists. `query_indices` determine their seeds."""

    @abstractmethod
    def close(self) -> None:
        """Stop all runs, so that calls of `run` in other threads return. Safe to call twice."""
