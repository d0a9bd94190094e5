"""The interface between the engine and a simulator, built in or external."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.evaluation_log import EvaluationLog
from zoapmc.blackbox.runner import InputRows
from zoapmc.formats.arrays import ArrayFile
from zoapmc.problem.measurement import MeasurementSpec, Observation
from zoapmc.problem.output_layout import OutputLayout
from zoapmc.problem.parameters import ParameterTable
from zoapmc.spec import Plugin, Shape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from zoapmc.result import Result


@dataclass(frozen=True)
class Batch:
    """Queries to evaluate."""

    inputs: dict[str, Tensor]
    """Physical values by part, each of (n, *shape): real or complex floats, or int64 for categories."""
    start_index: int = 0
    """The index of the first row among all the rows that this run has requested."""
    max_total_retries: int | None = None
    """The number of retries that the budget allows, beyond one run per row. None means no limit."""
    observed: np.ndarray | None = None
    """The entries of the flattened output that are used, or None for all. The others may have any value."""
    layout: OutputLayout | None = None
    """The required shape and type of an output, if there is a measurement."""
    has_retried: bool = False
    """True if this run has retried any row."""
    is_journaled: bool = True

    @cached_property
    def arrays(self) -> InputRows:
        """The inputs in float64, complex128 or int64. They may share the tensors' memory."""
        return {
            name: part.numpy(force=True).astype(
                np.complex128 if part.is_complex() else np.float64 if part.is_floating_point() else np.int64,
                copy=False,
            )
            for name, part in self.inputs.items()
        }

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))


@dataclass(frozen=True)
class BatchResult:
    """The result of evaluating a `Batch`."""

    outputs: Tensor | None
    """Real or complex, of (n, *output shape), with NaN in the rows that failed. None if all did."""
    retries: int = 0
    """Runs made beyond one per row. Each follows a failed run, and counts as a query."""
    failure_message: str = ""
    """The error message of the last failed run, for the user."""
    is_malformed: bool = False
    """True if that run returned the wrong type or shape."""
    replayed_count: int = 0
    """The number of rows read from the journal, which are excluded from the time per query."""


@dataclass(frozen=True)
class SimulatorContext:
    """The information about the job that a simulator is built with."""

    shapes: dict[str, Shape]
    """The unknown's parts. Empty if the job leaves the unknown to the simulator."""
    device: torch.device
    job_directory: Path
    work_directory: Path | None = None
    """A directory that survives an interrupted run, for the journal and failed runs. May not exist yet."""
    measurement: list[ArrayFile] = field(default_factory=list)
    output_shape: Shape | None = None
    seed: int = 0
    requires_gradients: bool = False
    """Whether the job asks for `estimator: exact`."""
    categories: int | None = None
    measurement_spec: MeasurementSpec | None = None
    """The job's `measurement`, for a simulator that calibrates itself on the data."""
    complex_parts: frozenset[str] = frozenset()


class Simulator(ABC):
    """Evaluates batches of queries. The engine counts them, and treats the simulator as a black box."""

    is_differentiable: bool = False
    """Whether `evaluate` keeps autograd's graph, which only `estimator: exact` uses."""
    workers: int = 1
    """The number of concurrent queries. Batches are made large enough to keep all workers busy."""
    is_function: bool = False
    """True for the user's Python function, in this or other processes."""
    batched: bool = False
    """True if that function takes batches."""
    evaluation_log: EvaluationLog | None = None
    """Set by a simulator whose runs are worth journalling, if it has a `work_directory`."""

    shape: Shape | None = None
    value_range: tuple[float, float] | None = None
    bounds: tuple[float, float] | None = None
    """`shape`, `value_range` and `bounds` are defaults for the keys of `unknown`, if the data imply them."""
    parameters: ParameterTable | None = None
    """The unknown's elements, if the simulator's files give their names, bounds and prior."""
    observation: Observation | None = None
    notes: Sequence[str] = ()
    """Messages for the user on how the simulator interpreted its files."""
    measured_mask: np.ndarray | None = None
    """The measured entries of the output, or None for all. `simulate --noise` adds noise only to these."""

    @abstractmethod
    def evaluate(self, batch: Batch) -> BatchResult: ...

    def close(self) -> None:  # noqa: B027
        """Stop any running queries. Safe to call twice."""

    def read_field(self, source: ArrayFile, shape: Shape) -> np.ndarray:
        """Read the unknown from `source`, by the domain's conventions, for `truth` and `simulate`."""
        return source.read(shape)

    def write_observation(self, x: np.ndarray, path: Path, rng: np.random.Generator | None) -> bool:
        """Write an observation of `x` and return True, if `path` has a domain-specific format.

        Noise is drawn from `rng`, unless it is None.
        """
        return False

    def align_samples(self, samples: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
        """Return physical `samples` aligned under the data's invariances, for averaging and comparison."""
        return samples

    def compute_details(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        """Return arrays to store in the result, for `build_figures` and `build_exports`. Makes no query."""
        return {"parameter_names": np.char.encode(self.parameters.names, "utf-8")} if self.parameters else {}

    def compute_metrics(self, samples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return domain-specific metrics, from physical `samples` and the `outputs` of the verified ones."""
        return {}


class SimulatorSpec(Plugin):
    """The `simulator` section of a job, or its `target`, whose output is a log-density."""

    group: ClassVar[str] = "zoapmc.simulators"
    resumable_keys: ClassVar[frozenset[str]] = frozenset()
    """Keys that do not affect the outputs, and so may differ when a run is resumed."""
    reads_measurement: ClassVar[bool] = False
    """Whether the simulator reads `SimulatorContext.measurement` itself, into its `observation`."""
    needs_measurement: ClassVar[bool] = True
    """False if the simulator's files contain the data, so that the job may omit `measurement`."""

    @abstractmethod
    def build(self, context: SimulatorContext) -> Simulator: ...

    def split_into_slices(self, measurement: list[ArrayFile], shape: Shape | None) -> list[Self]:
        """Return one spec per slice, if `measurement` has independent slices on the unknown's first axis."""
        return []

    def describe_execution(self) -> list[str]:
        """Describe the user's code and servers that `build` and `evaluate` would use, without using them."""
        return []

    def list_referenced_files(self) -> dict[str, Path]:
        """Return the files that affect the outputs, and that the job references only through another file."""
        return {}

    @classmethod
    def build_figures(cls, result: "Result") -> "dict[str, Figure]":
        """Return domain-specific figures for the report, by title, computed from `result` alone."""
        return {}

    @classmethod
    def build_exports(cls, result: "Result") -> dict[str, bytes]:
        """Return domain-specific files for the output directory, by name, computed from `result` alone."""
        return {}
