"""Directional derivatives of the simulator, by finite differences or by autograd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.numerics.linalg import draw_normal, normalize_peak
from zoapmc.operators.autograd import TracedJacobian
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import Probes, QueryDesign

RETRY_STEP_FACTORS = (-1.0, 0.7, -0.5, 0.25)
"""The steps with which a failed probe is repeated, relative to its first step."""
OUTLIER_RATIO = 3.0
"""A derivative this many times larger than its neighbours' is measured again from the other side."""
MAX_POINT_ATTEMPTS = 8


class SimulatorFailure(Exception):
    """The simulator fails at a point and at every point tried around it."""


def count_queries(context: DesignContext, properties: SimulatorProperties, direction_count: int) -> int:
    """Return the queries that `direction_count` derivatives at one point take, if none fails."""
    return 1 if context.options.uses_autograd else direction_count * (1 + properties.is_central)


def evaluate_near(context: DesignContext, point: Tensor, jitter: float) -> QueryDesign[tuple[Tensor, Tensor]]:
    """Return `point` and its output or, if the simulator fails there, a point within about `jitter`."""
    candidate = point
    for attempt in range(MAX_POINT_ATTEMPTS):
        context.budget.require(1)
        output = (yield Probes(candidate[None]))[0]
        if not bool(output.isnan().any()):
            return candidate, output
        offset = jitter * 4.0 ** (attempt - 6) * normalize_peak(draw_normal(point, context.rng))
        candidate = context.problem.unknown.clip(point + offset)
    raise SimulatorFailure


def trace_jacobian(point: Tensor) -> QueryDesign[TracedJacobian]:
    """Return autograd's Jacobian at `point`, by one query."""
    leaf = point[None].clone().requires_grad_()
    return TracedJacobian(leaf, (yield leaf))


@dataclass(frozen=True)
class FiniteDifferences:
    """Differences about `point`, whose output is `output`. No probe moves an element by over `step_size`."""

    context: DesignContext
    properties: SimulatorProperties
    point: Tensor
    output: Tensor
    step_size: float

    def estimate_derivatives(self, directions: Tensor) -> QueryDesign[Tensor]:
        """Return the derivative along each direction, of shape (n, m). It is NaN where every probe failed."""
        if self.context.options.uses_autograd:
            return (yield from trace_jacobian(self.point)).apply(directions)
        signs = directions.new_empty(len(directions), 1).bernoulli_(0.5, generator=self.context.rng) * 2 - 1
        steps = signs * self.step_size / directions.abs().amax(1, keepdim=True).clamp(min=1e-300)
        derivatives = yield from self._compute_differences(directions, steps)
        for factor in RETRY_STEP_FACTORS:
            if not len(rows := self._select_affordable(derivatives[:, 0].isnan())):
                break
            derivatives[rows] = yield from self._compute_differences(directions[rows], factor * steps[rows])
        if not (self.properties.is_linear or self.properties.is_central) and len(directions) >= 8:
            yield from self._replace_outliers(derivatives, directions, steps)
        return derivatives

    def _compute_differences(self, directions: Tensor, steps: Tensor) -> QueryDesign[Tensor]:
        forward = yield Probes(torch.addcmul(self.point, steps, directions))
        if self.properties.is_central and self.context.budget.remaining >= len(directions):
            backward = yield Probes(torch.addcmul(self.point, -steps, directions))
            return forward.sub_(backward).div_(2 * steps)
        return forward.sub_(self.output).div_(steps)

    def _select_affordable(self, mask: Tensor) -> Tensor:
        return mask.nonzero()[: int(min(len(mask), self.context.budget.remaining)), 0]

    def _compute_norms(self, derivatives: Tensor) -> Tensor:
        return (derivatives * self.properties.inverse_noise_std).square().sum(1).sqrt()

    def _replace_outliers(self, derivatives: Tensor, directions: Tensor, steps: Tensor) -> QueryDesign[None]:
        """Replace outlying `derivatives` by differences in the opposite direction, where those are smaller.

        A jump in the output, as where a solver's iteration count changes, lies on one side only.
        """
        norms = self._compute_norms(derivatives).nan_to_num(0)
        padded = torch.nn.functional.pad(norms[None], (7, 7), mode="reflect")[0]
        typical = padded.unfold(0, 15, 1).quantile(0.65, dim=1)
        if len(rows := self._select_affordable((norms > OUTLIER_RATIO * typical) & (typical > 0))):
            opposite = yield from self._compute_differences(directions[rows], -steps[rows])
            is_smaller = self._compute_norms(opposite) < norms[rows]
            derivatives[rows[is_smaller]] = opposite[is_smaller]
