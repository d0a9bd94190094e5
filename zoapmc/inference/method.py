"""The interface of a sampling method: its request, its result, and its entry in the table."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.populations import LaplaceApproximation, ModePopulation
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.result import Check


@dataclass(frozen=True)
class SamplingRequest:
    surrogate: SurrogateLikelihood
    count: int
    rng: torch.Generator
    level_count: int | None = None
    """The noise levels of a diffusion, if not the prior's default."""
    is_draft: bool = False
    """Whether the samples only train or preview the model, so that speed matters more than accuracy."""
    initial_scale: float = math.inf
    """If finite, a diffusion starts from an affine model's point, with noise of this many prior stds."""
    modes: tuple[LaplaceApproximation, ...] = ()
    """Modes that a search has found. Markov chains start there, and are not tempered from the prior."""
    populations: tuple[ModePopulation, ...] = ()
    """The chains of the previous round, from which Markov chains continue."""
    penalty: Callable[[Tensor], Tensor] | None = None
    """Added to the misfit by Markov chains, to keep them where the model is supported by data."""

    @property
    def problem(self) -> InverseProblem:
        return self.surrogate.problem


@stored
class Posterior:
    samples: Tensor
    """Latent rows inside the bounds, in double precision."""
    checks: tuple[Check, ...] = ()
    populations: tuple[ModePopulation, ...] = ()
    method: str = ""
    """The name of the sampling method or correction that produced `samples`."""


@dataclass(frozen=True)
class SamplingMethod:
    name: str
    supports: Callable[[SamplingRequest], bool]
    """Whether the method applies to the request's prior, likelihood and model."""
    sample: Callable[[SamplingRequest], Posterior | None]
    """Returns None if the method turns out to be too inefficient, so that the next one is tried."""
    inexact_reason: str | Callable[[SamplingRequest], str | None] | None = None
    """Why the method's target only approximates the posterior, or a function that says so for a request.
    None if it is exact."""
    supports_steps: bool = False
    """Whether the method can sample a model that is piecewise constant, and so has no useful gradient."""
