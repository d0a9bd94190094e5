"""The state of the loop between two steps. It is what a checkpoint holds."""

import math
from dataclasses import field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from zoapmc.designs.optimization.multi_start import MultiStartState
from zoapmc.formats.state import stored, transient_field
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import Posterior
from zoapmc.inference.populations import LaplaceApproximation
from zoapmc.models.dataset import Dataset
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.models.model import Model
from zoapmc.models.selection import Candidate
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.result import Check

Phase = Literal["proposing", "sampling", "validating", "rejected", "done", "resuming"]
Diagnostics = dict[str, float | int | str | bool]


@stored
class RoundSummary:
    """What true queries showed about one round's samples."""

    query_count: int
    error: float
    """The model's mean squared error, in noise units."""
    dispersion: float
    """Of the log importance weights."""
    has_weight_outliers: bool
    mean: Tensor
    std: Tensor
    has_failures: bool = False
    """Whether a sample, or a point just beyond the samples, lies in a region that fails."""


@stored
class SurrogateState:
    dataset: Dataset
    phase: Phase = "proposing"
    strategy: str | None = None
    exhausted_strategies: tuple[str, ...] = ()

    # What the designs have found.
    properties: SimulatorProperties | None = None
    nonlinear_point: Tensor | None = None
    """Where to characterise a simulator that queries have shown not to be linear across the prior."""
    has_failing_region: bool = False
    """Whether queries have failed, and so have their repeats at slightly different points."""
    detector_index: int = 0
    search: MultiStartState | None = None
    best_cost: float = math.inf
    """The cost of the best mode about which the rounds are made."""
    member_indices: Tensor | None = None
    """The order in which an ensemble prior's realisations are drawn."""
    design_checks: tuple[Check, ...] = ()

    # The model: a Jacobian through an anchor, or a chain with its competitors.
    jacobian: JacobianEstimate | None = None
    anchor: tuple[Tensor, Tensor] | None = None
    """The point and the true output through which the Jacobian's affine model passes."""
    model: Model | None = None
    candidates: dict[str, Candidate] = field(default_factory=dict)
    validation_rows: tuple[int, ...] = ()
    """The dataset's rows that are draws of the prior or validation points, and not chosen by a design."""
    held_out_count: int = 0
    """How many of the newest of those are held out from the next fit."""

    # The current round.
    is_draft: bool = False
    is_last_round: bool = False
    temperature: float = 1.0
    trust_radius: float = math.inf
    """In prior standard deviations, how far from the modes the chains may go."""
    has_poor_fit: bool = False
    has_discontinuities: bool = False
    proposal: Posterior | None = None
    """Samples that have not been validated yet."""
    surrogate: SurrogateLikelihood | None = transient_field()
    """The likelihood under which they were drawn, with its cached decomposition."""
    correction_progress: object | None = None

    # The latest validated samples.
    posterior: Posterior | None = None
    checks: tuple[Check, ...] = ()
    chi2: float | None = None
    history: tuple[RoundSummary, ...] = ()
    diagnostics: Diagnostics = field(default_factory=dict)

    @property
    def is_nonlinear(self) -> bool:
        """Whether queries have shown that the simulator is not linear."""
        return self.properties is not None and not self.properties.is_linear

    def get_model(self) -> Model | None:
        return self.jacobian.build_model(*self.anchor) if self.jacobian and self.anchor else self.model

    def get_properties(self) -> SimulatorProperties:
        assert self.properties
        return self.properties

    def get_laplace_approximations(self) -> tuple[LaplaceApproximation, ...]:
        """Return those of the modes about which the rounds are made."""
        modes = self.search.modes if self.search and self.dataset.modes is not None else ()
        return tuple(
            LaplaceApproximation(m.mean, m.covariance_factor)
            for m in modes
            if m.covariance_factor is not None
        )

    def discard_model(self) -> Self:
        """Keep the dataset, and the latest samples with their checks, for want of better ones."""
        return replace(
            self.discard_chains(),
            search=None,
            jacobian=None,
            anchor=None,
            model=None,
            is_draft=False,
            is_last_round=False,
            has_poor_fit=False,
            has_discontinuities=False,
            candidates={},
            held_out_count=0,
            temperature=1.0,
            trust_radius=math.inf,
            checks=(*self.checks, *self.design_checks),
            design_checks=(),
        )

    def discard_chains(self) -> Self:
        """Make the next round start new Markov chains and a new history."""
        return replace(self, history=(), posterior=self.posterior and replace(self.posterior, populations=()))

    def mark_validation_rows(self, dataset: Dataset, count: int, holds_out_all: bool = False) -> Self:
        """Mark the successful queries among the `count` newest of `dataset`, and hold out about a third."""
        indices = torch.arange(len(dataset.points) - count, len(dataset.points), device=dataset.points.device)
        rows = indices[dataset.has_succeeded[indices]].tolist()
        held_out_count = len(rows) if holds_out_all else max(1, min(len(rows) // 3, 32 + len(rows) // 8))
        return replace(self, validation_rows=(*self.validation_rows, *rows), held_out_count=held_out_count)
