"""The optimiser for least squares: Levenberg-Marquardt (Marquardt 1963), for each row separately.

It chooses the dampings, and accepts or rejects their steps. Its callers linearise, and solve the damped
normal equations in the way that suits their size. Those that need queries call `propose` and `select`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Trial(NamedTuple):
    """Each tensor has one row for each independent problem."""

    x: Tensor
    cost: Tensor
    output: Tensor
    """What the caller computed at `x` beside the cost."""
    damping: Tensor


@dataclass(frozen=True)
class LevenbergMarquardt:
    damping_factors: tuple[float, ...] = (1.0,)
    """The multiples of the damping that are tried in one batch."""
    rejection_factor: float = 1.0
    """Multiplies the damping of a row whose trials all raised its cost."""

    def propose(self, current: Trial) -> Tensor:
        """Return the dampings to try, for all rows with the first factor, then with the second."""
        return current.damping.new_tensor(self.damping_factors).outer(current.damping).flatten()

    def select(self, current: Trial, trials: Trial) -> tuple[Trial, Tensor]:
        """Return each row's best trial unless it raises the cost, and a mask of the rows that accepted it."""
        row_count = len(current.x)
        indices = trials.cost.nan_to_num(math.inf, math.inf).view(-1, row_count).argmin(0) * row_count
        best = Trial(*(values[indices + torch.arange(row_count, device=indices.device)] for values in trials))
        is_accepted = best.cost <= current.cost
        rejected = current._replace(damping=current.damping * self.rejection_factor)
        pairs = zip(best, rejected, strict=True)
        merged = (new.where(is_accepted.view(-1, *[1] * (new.ndim - 1)), old) for new, old in pairs)
        return Trial(*merged), is_accepted

    def take_step(self, current: Trial, evaluate: Callable[[Tensor], Trial], max_trial_count: int) -> Trial:
        """Raise the dampings until every row has accepted a step. `evaluate` maps dampings to trials."""
        has_accepted = torch.zeros_like(current.cost, dtype=torch.bool)
        for _ in range(max_trial_count):
            current, is_accepted = self.select(current, evaluate(self.propose(current)))
            if bool((has_accepted := has_accepted | is_accepted).all()):
                break
        return current
