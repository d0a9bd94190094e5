"""The inputs and the interface of a detector of nonlinear structure."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.models.model import Model
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import QueryBudget, QueryDesign


@dataclass(frozen=True)
class DetectionContext:
    problem: InverseProblem
    properties: SimulatorProperties
    points: Tensor
    outputs: Tensor
    """Successful queries: at least two draws of the prior, then any samples that were validated."""
    draw_prior: Callable[[int], Tensor]
    """Approximate draws of the prior. They cost no query, but a network's cost time."""
    budget: QueryBudget
    rng: torch.Generator


@dataclass(frozen=True)
class Detector:
    detect: Callable[[DetectionContext], QueryDesign[Model | None]]
    """Initialises a model, or returns None after a few queries. It may raise `BudgetExhausted`."""
    refine: Callable[[DetectionContext, Model], QueryDesign[Model]] | None = None
    """Makes further queries, after validation showed an error in the model that `detect` returned."""
    may_appear_linear: bool = False
    """Whether such a simulator can be characterised as linear with rounding."""
    needs_draft_validation: bool = False
    """Whether the model may predict draws of the prior and still mispredict posterior samples."""
