"""What the multi-start scheme requires of an optimiser."""

import math
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.formats.state import stored
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.queries import QueryDesign


class OptimizerState(Protocol):
    @property
    def point(self) -> Tensor: ...

    @property
    def output(self) -> Tensor: ...

    @property
    def has_converged(self) -> bool: ...


State = TypeVar("State", bound=OptimizerState)


@stored
class LevenbergMarquardtState:
    point: Tensor
    output: Tensor
    jacobian: JacobianEstimate
    damping: float
    target_rank: float = math.inf
    """The rank to reach before the error of the unprobed directions is measured."""
    max_rank: float = 0
    is_probing: bool = True
    """Whether the Jacobian needs queries before the next step."""
    is_fresh: bool = True
    """Whether the Jacobian has been measured since the last step."""
    iteration_count: int = 0
    has_converged: bool = False


@stored
class Mode(Generic[State]):
    """The result of an optimiser, with a Gaussian approximation of the posterior about it."""

    state: State
    cost: float
    """The negative log posterior, up to a constant."""
    mean: Tensor
    covariance_factor: Tensor | None = None
    """A matrix, or one standard deviation for all elements. None if it has not been estimated."""
    visit_count: int = 1
    """The number of starts that have ended here."""

    def compute_distance(self, point: Tensor) -> float:
        """Return the Mahalanobis distance of `point`."""
        if (factor := self.covariance_factor) is None:
            return math.inf
        offset = point - self.mean
        return float((torch.linalg.solve(factor, offset) if factor.ndim else offset / factor).norm())


def compute_cost_tolerance(size: int) -> float:
    """Return a negligible reduction of the cost: samples cost `size`/2 more than the mode."""
    return max(1.0, 0.1 * size)


def evaluate_trials(context: DesignContext, points: Tensor) -> QueryDesign[Tensor]:
    """Return the outputs at `points`. Those beyond the budget count as failed."""
    outputs = yield points[: int(min(len(points), context.budget.remaining))]
    return torch.nn.functional.pad(outputs, (0, 0, 0, len(points) - len(outputs)), value=math.nan)


class Optimizer(ABC, Generic[State]):
    context: DesignContext
    density: PriorDensity | None
    """None where the prior has no density, or too many elements to evaluate it."""

    @property
    @abstractmethod
    def iteration_query_count(self) -> int:
        """The minimum query count for starting an iteration."""

    @abstractmethod
    def start(self, point: Tensor, output: Tensor, best: State | None) -> QueryDesign[State]:
        """Return the state at `point`. `best` is the result of the best earlier start."""

    @abstractmethod
    def iterate(self, state: State) -> QueryDesign[State]: ...

    @abstractmethod
    def summarize(self, state: State) -> Mode[State]:
        """Return the mode at which `state` stands, with no query."""
