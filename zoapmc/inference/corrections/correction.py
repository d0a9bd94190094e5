"""The interface of a correction: its request, its result, and its entry in the table."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from zoapmc.inference.method import Posterior, SamplingRequest
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryBudget, QueryDesign
from zoapmc.result import Check


@dataclass(frozen=True)
class CorrectionRequest:
    sampling: SamplingRequest
    posterior: Posterior
    """The samples under the model."""
    sample_count: int
    """The number of samples to return."""
    queries_per_sample: int
    budget: QueryBudget
    jacobian: JacobianEstimate | None = None
    """The estimate from which an affine model was built."""
    estimate_derivatives: Callable[[Tensor], QueryDesign[Tensor]] | None = None
    """Measures the simulator's derivatives at that estimate's point."""
    has_poor_fit: bool = False
    """Whether the previous round's samples did not fit the data."""
    has_discontinuities: bool = False
    progress: object | None = None
    """That of the previous step, from which the correction continues."""

    @property
    def problem(self) -> InverseProblem:
        return self.sampling.problem


@dataclass(frozen=True)
class Corrected:
    posterior: Posterior
    checks: tuple[Check, ...]
    """They replace the validation of the model."""
    outputs: Tensor | None = None
    """True outputs at or near the samples."""
    diagnostics: dict[str, int] = field(default_factory=dict)
    progress: object | None = None
    """A `stored` value, if the correction needs another step. A run can be checkpointed between steps."""


@dataclass(frozen=True)
class Correction:
    supports: Callable[[CorrectionRequest], bool]
    apply: Callable[[CorrectionRequest], QueryDesign[Corrected]]
