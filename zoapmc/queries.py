"""The protocol by which code below the sampler's loop requests simulator outputs, and the query budget.

A query design is a generator. It yields latent points of shape (n, d) and receives their outputs, of shape
(n, m), with NaN in the rows that failed. Only the loop evaluates them, so a design is a deterministic
function of its random generator and of the outputs, and the journal can replay it.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class Probes(NamedTuple):
    """Points that the dataset stores only through the Jacobian or the stage that they measure."""

    points: Tensor


QueryDesign: TypeAlias = Generator[Tensor | Probes, Tensor, Result]
"""A bare tensor's rows are added to the dataset. If it requires grad, its output keeps autograd's graph."""


class BudgetExhausted(Exception):
    """A design needs more queries than its budget has left."""


@dataclass
class DryRunFinished(Exception):
    """A design has announced its cost during `zoapmc check`."""

    query_count: float
    finding: str


@dataclass
class QueryCounter:
    """The loop updates this after each batch."""

    spent: int = 0
    available: float = math.inf
    """The queries that `max_queries` and `max_time` still allow."""
    seconds_per_query: float = math.inf
    """Rounded to a power of ten, so that a choice between queries and computation is reproducible."""
    is_dry_run: bool = False


@dataclass(frozen=True)
class QueryBudget:
    """A live view of the queries that a design may still make."""

    counter: QueryCounter
    total: float = math.inf
    """The value that `spent` may reach."""
    reserved: float = 0
    """Queries that must be left for later designs."""

    @property
    def spent(self) -> int:
        return self.counter.spent

    @property
    def remaining(self) -> float:
        """An integer, or infinity."""
        count = max(0, min(self.counter.available, self.total - self.spent) - self.reserved)
        return count if count == math.inf else int(count)

    def reserve(self, count: float) -> Self:
        """Return a budget that leaves `count` further queries unspent."""
        return replace(self, reserved=self.reserved + count)

    def require(self, count: int) -> None:
        if count > self.remaining:
            raise BudgetExhausted

    def announce(self, query_count: float, finding: str = "") -> None:
        """Declare that a design has passed its tests and expects this many more queries. A dry run stops."""
        if self.counter.is_dry_run:
            raise DryRunFinished(query_count, finding)
