"""The interface between the run loop and a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.blackbox.problem import Problem
from zoapmc.result import Check
from zoapmc.samplers.cost_estimate import CostEstimate as CostEstimate
from zoapmc.spec import JobPath, Plugin, Positive

State = TypeVar("State")


def get_default_sample_count(size: int, is_network: bool) -> int:
    return 8 if is_network else 500 if size <= 256 else 200 if size <= 1 << 18 else 32


@dataclass(frozen=True)
class Status:
    """The progress of a run."""

    stage: str
    fraction: float
    """The approximate fraction of the work completed. At 1 the run loop stops."""
    misfit: float | None = None
    """The latest measured misfit: reduced χ² where the likelihood has one."""


ProgressCallback = Callable[[Status, CountedSimulator | None], None]


@dataclass(frozen=True)
class Draws:
    """The samples that a sampler returns, with their diagnostics."""

    samples: Tensor
    """Latent samples of shape (n, d), in no particular order."""
    metrics: dict[str, float] = field(default_factory=dict)
    diagnostics: dict[str, float | int | str | bool] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reusable_model: object | None = None
    """A `stored` value that saves queries in another run, written to the output directory as its model."""
    simulator_noise_std: float = 0.0
    """The simulator's noise or rounding, in units of the measurement's. It adds its square to χ²."""
    checks: list[Check] = field(default_factory=list)
    """The sampler's checks. If there are none, the run cannot be verified."""
    handles_integers: bool = False
    """True if the sampler's model rounds integer parameters. If not, the `whole_numbers` check fails."""


class Sampler(ABC, Generic[State]):
    """A state is a `zoapmc.formats.state.stored` dataclass, and `step` never changes the one it is given.

    The run loop checkpoints the state, and derives each step's generator from the seed and the step's
    number. With no other source of randomness, a resumed run repeats the uninterrupted one exactly.
    """

    @abstractmethod
    def init(self, rng: torch.Generator) -> State: ...

    @abstractmethod
    def step(self, state: State, rng: torch.Generator) -> State:
        """Return the state after one step of at most `problem.simulator.remaining_queries` queries."""

    @abstractmethod
    def get_status(self, state: State) -> Status: ...

    @abstractmethod
    def get_draws(self, state: State, rng: torch.Generator) -> Draws:
        """Return the best samples available from `state`, finished or not, without making a query.

        The run loop also calls this between steps, for previews, so it must not affect later steps.
        """

    def extend(self, state: State) -> State:
        """Return the state from which a finished run continues under a larger budget."""
        return state

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate | None:
        """Return the estimated cost of a complete run. May make a few queries."""
        return None


class SamplerSpec(Plugin):
    """The keys of the `sampler` section that every sampler has."""

    group: ClassVar[str] = "zoapmc.samplers"
    differentiates_targets: ClassVar[bool] = False
    """Whether a `target` gets tensors for autograd, even though a simulator does not."""
    holds_outputs: ClassVar[bool] = False
    """Whether every sample's complete output is in memory at once."""
    samples: PositiveInt | None = None
    max_queries: PositiveInt | None = None
    max_time: Positive | None = None
    verify: NonNegativeInt | None = None
    reuse: JobPath | None = None
    """An earlier output directory, whose saved model is passed as `problem.reused_model`."""

    @property
    def needs_gradients(self) -> bool:
        return False

    @abstractmethod
    def build(self, problem: Problem) -> Sampler:  # type: ignore[type-arg]
        ...
