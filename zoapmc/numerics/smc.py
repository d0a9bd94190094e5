"""Sequential Monte Carlo with adaptive tempering (Del Moral et al. 2006; Jasra et al. 2011).

The particles at inverse temperature β follow base(x)·exp(−β·misfit(x)), and β rises from 0 to 1.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self, TypeVar

import torch
from scipy.optimize import brentq
from torch import Tensor

from zoapmc.numerics.hmc import Energy
from zoapmc.numerics.linalg import compute_relative_ess, resample

TARGET_RELATIVE_ESS = 0.5
MAX_STEP_COUNT = 200
MIN_LOG_INCREMENT = -600
"""The logarithm of the smallest increment of β, near the underflow of double precision."""


@dataclass(frozen=True, eq=False)
class SmcState:
    x: Tensor
    misfit: Tensor
    """Of each particle. It is infinite where the density is zero or the evaluation failed."""
    _: KW_ONLY
    beta: float = 0.0
    log_evidence: float = 0.0
    """The log ratio of the normalising constants at `beta` and at 0."""
    is_tempering_truncated: bool = False
    """Whether the budget forced an increment of β that few particles survived."""

    def compute_log_weights(self, beta: float) -> Tensor:
        """Return the incremental log weights for a step to `beta`, relative to the best particle's."""
        return -max(beta - self.beta, 1e-300) * (self.misfit - self.misfit.min())

    def select_particles(self, indices: Tensor) -> Self:
        return replace(self, x=self.x[indices], misfit=self.misfit[indices])


State = TypeVar("State", bound=SmcState)


@dataclass(frozen=True)
class TemperingSchedule:
    """Each step keeps `target_relative_ess`, unless β would then not reach 1 in `remaining_step_count`."""

    target_relative_ess: float = TARGET_RELATIVE_ESS
    remaining_step_count: float = math.inf

    def choose_beta(self, state: SmcState) -> tuple[float, bool]:
        """Return the next β, and whether the budget forced one that few particles survive."""
        adaptive_beta = self._solve_adaptive_beta(state)
        geometric_beta = state.beta ** (1 - 1 / self.remaining_step_count)
        if adaptive_beta >= geometric_beta:
            return adaptive_beta, False
        relative_ess = compute_relative_ess(state.compute_log_weights(geometric_beta))
        return geometric_beta, relative_ess < self.target_relative_ess**4

    def _solve_adaptive_beta(self, state: SmcState) -> float:
        """Return the largest β ≤ 1 that keeps the target ESS among the particles of finite misfit."""
        misfit = state.misfit[state.misfit.isfinite()]
        excess, max_log_increment = (misfit - misfit.min()).clamp(max=1e300), math.log(1 - state.beta)

        def compute_ess_margin(log_increment: float) -> float:
            return compute_relative_ess(-math.exp(log_increment) * excess) - self.target_relative_ess

        if compute_ess_margin(max_log_increment) >= 0:
            return 1.0
        if compute_ess_margin(MIN_LOG_INCREMENT) <= 0:
            return state.beta + math.exp(MIN_LOG_INCREMENT)
        log_increment = brentq(compute_ess_margin, MIN_LOG_INCREMENT, max_log_increment, xtol=0.01)
        return min(1.0, state.beta + math.exp(log_increment))


def run_smc_step(
    state: State, schedule: TemperingSchedule, move: Callable[[State], State], rng: torch.Generator
) -> State:
    """Choose β, reweight, resample and move. At least one misfit must be finite.

    `move` leaves the distribution at its argument's β invariant, and updates both `x` and `misfit`.
    """
    beta, is_truncated = schedule.choose_beta(state)
    log_weights = state.compute_log_weights(beta)
    log_mean_weight = float(log_weights.logsumexp(0)) - math.log(len(log_weights))
    resampled = replace(
        state.select_particles(resample(log_weights, rng)),
        beta=beta,
        log_evidence=state.log_evidence + log_mean_weight - (beta - state.beta) * float(state.misfit.min()),
        is_tempering_truncated=state.is_tempering_truncated or is_truncated,
    )
    return move(resampled)


def temper(
    x: Tensor, base: Energy, misfit: Energy, move: Callable[[Energy, Tensor], Tensor], rng: torch.Generator
) -> tuple[Tensor, float]:
    """Take samples `x` of exp(−base) to samples of exp(−base − misfit).

    Returns those, and the log ratio of the two normalising constants. `move` takes an energy and particles.
    """

    def compute_misfit(x: Tensor) -> Tensor:
        return misfit(x).nan_to_num(math.inf, math.inf)

    def move_particles(state: SmcState) -> SmcState:
        moved = move(lambda x: base(x) + state.beta * misfit(x), state.x)
        return replace(state, x=moved, misfit=compute_misfit(moved))

    state = SmcState(x, compute_misfit(x))
    for step in range(1, MAX_STEP_COUNT + 1):
        if not bool(state.misfit.isfinite().any()):
            return state.x, -math.inf
        schedule = TemperingSchedule(remaining_step_count=1 if step == MAX_STEP_COUNT else math.inf)
        state = run_smc_step(state, schedule, move_particles, rng)
        if state.beta >= 1:
            break
    return state.x, state.log_evidence
