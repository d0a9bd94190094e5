"""The interface of a strategy. It chooses query designs, and the loop plans and reviews the rounds."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from zoapmc.designs.context import DesignContext
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryDesign
from zoapmc.samplers.surrogate.state import SurrogateState


class Strategy(ABC):
    """It holds no state of its own and makes no query. The loop calls its methods in this order."""

    name: ClassVar[str]
    is_learned: ClassVar[bool] = False
    """Whether rounds refit the model. Otherwise it is measured once, and true queries correct the samples."""
    is_regression: ClassVar[bool] = False
    """Whether the model is learned from the dataset alone, with no chain from `propose`."""

    def get_default_budget(self, problem: InverseProblem) -> float:
        return math.inf

    @abstractmethod
    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool: ...

    @abstractmethod
    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Run one step of the designs. Set the phase to `sampling` when they are done, or to `rejected`."""

    def refine(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        """Make the queries that the model needs before a round's fit."""
        yield from ()
        return state

    def escalate(self, context: DesignContext, state: SurrogateState) -> SurrogateState | None:
        """Return the state that tries a costlier design, if one is needed once rounds no longer help."""
        return None
