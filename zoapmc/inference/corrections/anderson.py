"""A fixed-point iteration on true outputs, with Anderson acceleration for each row (Walker and Ni 2011)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.queries import Probes, QueryBudget, QueryDesign

HISTORY_LENGTH = 12
TOLERANCE = 0.02
"""The mean square of a step, in noise units, below which a row has converged."""
MAX_GROWTH = 4.0
"""A row restarts from its best iterate if its squared step grows by more than this factor."""


class FixedPointProblem(NamedTuple):
    update: Callable[[Tensor, Tensor], Tensor]
    """Maps iterates and their true outputs to the next iterates."""
    whiten: Callable[[Tensor], Tensor]
    """Maps a step to the change of the outputs, in noise units."""
    project: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Returns the iterates inside their bounds, and the latent points that they represent."""


class FixedPoints(NamedTuple):
    solutions: Tensor
    best_iterates: Tensor
    best_outputs: Tensor
    """The true outputs at `best_iterates`. They are NaN where no query succeeded."""


def solve_fixed_points(
    problem: FixedPointProblem, x: Tensor, data: Tensor, queries_per_row: int, budget: QueryBudget
) -> QueryDesign[FixedPoints]:
    """Solve x = update(x, output) for each row. Converged rows leave their queries to the others."""
    remaining = queries_per_row * len(x)
    best, best_step = x.mean(0).expand_as(x), x - x.mean(0)
    best_norm, damping = x.new_full((len(x),), math.inf), x.new_ones(len(x), 1)
    is_active = torch.ones(len(x), dtype=torch.bool, device=x.device)
    outputs = data.repeat(len(x), 1)
    best_outputs = torch.full_like(outputs, math.nan)
    history: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
    for _ in range(1 if queries_per_row == 1 else 4 * queries_per_row):
        if history and 1 <= budget.remaining < is_active.sum():  # the last queries go to the worst rows
            remaining = int(budget.remaining)
            is_active[best_norm.argsort(descending=True, stable=True)[remaining:]] = False
        if not 0 < (count := int(is_active.sum())) <= min(remaining, budget.remaining):
            break
        remaining -= count
        x, points = problem.project(x)
        new_outputs = yield Probes(points[is_active])
        has_succeeded = is_active.clone()
        has_succeeded[is_active] = ~new_outputs[:, 0].isnan()
        outputs[has_succeeded] = new_outputs[has_succeeded[is_active]]
        step = problem.update(x, outputs) - x
        whitened = problem.whiten(step)
        norm = whitened.square().mean(1).where(has_succeeded, math.inf)

        is_best = (norm < best_norm)[:, None]
        best, best_step, best_norm = (
            x.where(is_best, best),
            step.where(is_best, best_step),
            norm.minimum(best_norm),
        )
        best_outputs = outputs.where(is_best, best_outputs)
        is_stable = has_succeeded & (norm <= MAX_GROWTH * best_norm)
        damping = (damping * torch.where(is_stable, 1.3, 0.5).where(is_active, 1.0)[:, None]).clamp(max=1)
        is_active &= best_norm > TOLERANCE
        history = [
            *history[-HISTORY_LENGTH:],
            (x, step, whitened, has_succeeded & (norm <= MAX_GROWTH**2 * best_norm)),
        ]
        x = torch.where(is_stable[:, None], _extrapolate(history, damping), best + damping * best_step)
    return FixedPoints(best + damping * best_step, best, best_outputs)


def _extrapolate(history: list[tuple[Tensor, Tensor, Tensor, Tensor]], damping: Tensor) -> Tensor:
    """Return the combination of earlier iterates whose step is smallest, advanced by that step."""
    points, steps, whitened, is_usable = (torch.stack(column, 1) for column in zip(*history, strict=True))
    gram = (whitened @ whitened.mT) * (is_usable[:, :, None] & is_usable[:, None])
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal.copy_(torch.where(is_usable, diagonal * (1 + 1e-4) + 1e-12, 1))
    weights = torch.linalg.solve(gram, is_usable.to(gram.dtype))
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-300)
    return (weights[:, None] @ (points + damping[:, None] * steps))[:, 0]  # type: ignore[no-any-return]
