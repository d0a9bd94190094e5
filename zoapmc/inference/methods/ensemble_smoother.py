"""The ensemble smoother, for few data and more unknowns than the budget can probe.

A sample is a prior draw, moved within the span of the other draws until it fits perturbed data of its own
(subspace EnRML; Evensen et al. 2019, Raanes et al. 2019). A member takes no part in its own gain, so the
gain's sampling error makes the samples wider than the posterior, where a shared gain would collapse them.
"""

import torch
from torch import Tensor

from zoapmc.inference.conditioning import GaussianConditioning
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.models.model import Model
from zoapmc.models.stages.ensemble import EnsembleStage
from zoapmc.numerics.linalg import draw_normal
from zoapmc.operators.matrix import DenseOperator
from zoapmc.problem.inverse_problem import InverseProblem


def get_ensemble(model: Model) -> EnsembleStage | None:
    return next((stage for stage in model.stages if isinstance(stage, EnsembleStage)), None)


class LeaveOneOutGain:
    """Row i of a matrix of weights moves member i by that combination of the other members' anomalies."""

    def __init__(self, problem: InverseProblem, ensemble: EnsembleStage) -> None:
        self.problem, self.members = problem, ensemble.members
        self.residuals = problem.likelihood.compute_residual(ensemble.outputs).double()
        self.scale = max(len(self.members) - 1, 1) ** -0.5
        self.anomalies = (self.residuals - self.residuals.mean(0)) * self.scale
        svd = DenseOperator(self.anomalies).compute_svd(torch.ones_like(self.anomalies[0]))
        assert svd
        self.svd, self.conditioning = svd, GaussianConditioning(lambda weights: weights, svd)

    @property
    def informed_direction_count(self) -> float:
        return float((1 / (1 + self.svd.values**-2)).sum())

    def solve(self, rhs: Tensor) -> Tensor:
        """Minimise |w|² + |w·anomalies − rhs|² for each row, with its own member's weight held at zero."""
        free = self.conditioning.apply_gain(self.svd.solve_coordinates(rhs))
        covariance = self.conditioning.apply_covariance(
            torch.eye(*free.shape, dtype=free.dtype, device=free.device)
        )
        return free - covariance * (free.diagonal() / covariance.diagonal())[:, None]

    def draw_first_update(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the perturbations of the data, and the weights that the members' outputs alone give."""
        noise = draw_normal(self.residuals[:count], rng)
        return noise, self.solve(noise - self.residuals[:count])

    def move_members(self, weights: Tensor) -> Tensor:
        steps = (weights - weights.mean(1, keepdim=True)) @ self.members * self.scale
        return self.problem.unknown.reflect(self.members[: len(weights)] + steps)


def _sample(request: SamplingRequest) -> Posterior:
    ensemble = get_ensemble(request.surrogate.model)
    assert ensemble
    gain = LeaveOneOutGain(request.problem, ensemble)
    return Posterior(gain.move_members(gain.draw_first_update(request.count, request.rng)[1]))


ENSEMBLE_SMOOTHER = SamplingMethod(
    "ensemble smoother",
    lambda request: get_ensemble(request.surrogate.model) is not None,
    _sample,
    "The samples come from an ensemble smoother, so they tend to spread more than the posterior, and keep to "
    "one mode. More queries, and more members if the prior is an ensemble, would narrow them.",
)
