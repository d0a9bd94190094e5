"""What the loop passes to every query design."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch

from zoapmc.models.dataset import Dataset
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryBudget

BATCH_SIZE = 32
"""The number of parallel workers that batches are sized for. Results do not depend on the actual number."""


@dataclass(frozen=True)
class Options:
    """The keys of the job's `sampler` section that the designs and rounds use."""

    default_sample_count: int
    sample_count: int | None = None
    level_count: int | None = None
    step_size: float | None = None
    detects_structure: bool = True
    uses_autograd: bool = False
    has_explicit_budget: bool = False
    """Whether the job sets `max_queries` or `max_time`."""
    saved_jacobian: JacobianEstimate | None = None
    """The linear model of the result that `reuse` names."""


@dataclass(frozen=True)
class DesignContext:
    problem: InverseProblem
    options: Options
    budget: QueryBudget
    rng: torch.Generator
    get_dataset: Callable[[], Dataset]
    """Returns the dataset, including the points that the running design has had evaluated."""

    def reserve(self, query_count: float) -> Self:
        """Return the context of a design that must leave `query_count` further queries unspent."""
        return replace(self, budget=self.budget.reserve(query_count))
