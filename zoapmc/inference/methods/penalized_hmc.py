"""A Gaussian truncated to a box, at sizes where its covariance is known only by products and draws.

Hamiltonian flow about a Gaussian is a rotation (Beskos et al. 2011), so only the bounds need integration
steps. Each bound is a quadratic penalty, inset so that the mass beyond the bound equals the mass that the
penalty removes inside it. That mass is reflected back at the end.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.inference.conditioning import condition_prior
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.methods.closed_form import draw_conditioned, is_linear_gaussian
from zoapmc.inference.populations import check_autocorrelation, compute_autocorrelation
from zoapmc.numerics.hmc import TARGET_ACCEPTANCE
from zoapmc.numerics.linalg import draw_uniform
from zoapmc.result import Check

PENALTY_WIDTH = 0.1
"""In standard deviations of the element."""
WARMUP_TRAJECTORY_COUNT = 6
"""The trajectories over which the penalty narrows to `PENALTY_WIDTH`."""
TRAJECTORY_COUNT = 18
TRAJECTORY_DURATION = 1.5
"""About a quarter of the Gaussian's period, after which a chain is independent of its start."""
MAX_TRAJECTORY_WORK = 1e8
"""The number of steps times the number of elements of all chains."""
MAX_REFLECTION_ERROR = 0.1
"""The mean squared change of the outputs, in noise units."""
REFLECTION_REASON = (
    "Samples violated unknown.bounds, and reflecting them changed their fit. Widen the bounds."
)


@dataclass(frozen=True)
class _Penalty:
    lower: Tensor
    upper: Tensor
    width: Tensor

    def compute_energy(self, x: Tensor) -> Tensor:
        return ((x - x.clamp(self.lower, self.upper)) / self.width).square().sum(1) / 2

    def compute_gradient(self, x: Tensor) -> Tensor:
        return (x - x.clamp(self.lower, self.upper)) / self.width.square()


def sample_truncated_gaussian(
    mean: Tensor,
    draw_deviations: Callable[[], Tensor],
    apply_covariance: Callable[[Tensor], Tensor],
    bounds: tuple[Tensor, Tensor],
    rng: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Return the chains halfway and at the end, not yet reflected into `bounds`.

    `draw_deviations` draws the Gaussian less its mean, with one row for each chain.
    """
    x = halfway = draw_deviations()
    std = x.square().mean(0).sqrt().clamp(min=1e-12).minimum((bounds[1] - bounds[0]) / 2)
    step_size, max_step_count = 0.5, min(200, max(20, int(MAX_TRAJECTORY_WORK / x.numel())))
    for index in range(TRAJECTORY_COUNT):
        width = PENALTY_WIDTH ** min(1, index / WARMUP_TRAJECTORY_COUNT)
        inset = math.sqrt(math.pi / 2) * (width * std) * (index >= WARMUP_TRAJECTORY_COUNT)
        penalty = _Penalty(bounds[0] - mean + inset, bounds[1] - mean - inset, width * std)
        angle = step_size * width * (0.5 + draw_uniform(x[:, :1], rng))
        step_count = min(max_step_count, math.ceil(TRAJECTORY_DURATION / (step_size * width)))
        proposal, energy_error = _integrate(
            x, draw_deviations(), angle, step_count, penalty, apply_covariance
        )
        acceptance = (-energy_error).nan_to_num(-math.inf).clamp(max=0).exp()
        x = proposal.where((draw_uniform(acceptance, rng) < acceptance)[:, None], x)
        step_size = min(1.0, step_size * math.exp(1.5 * (float(acceptance.mean()) - TARGET_ACCEPTANCE)))
        halfway = x if index == (WARMUP_TRAJECTORY_COUNT + TRAJECTORY_COUNT) // 2 else halfway
    return mean + halfway, mean + x


def _integrate(
    x: Tensor,
    velocity: Tensor,
    angle: Tensor,
    step_count: int,
    penalty: _Penalty,
    apply_covariance: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Alternate rotations by `angle` with the penalty's impulses. Return the end and the energy error."""
    cosine, sine, energy_error = angle.cos(), angle.sin(), -penalty.compute_energy(x)
    for step in range(step_count + 1):
        if step:
            x, velocity = cosine * x + sine * velocity, cosine * velocity - sine * x
        impulse = penalty.compute_gradient(x) * (angle if 0 < step < step_count else angle / 2)
        velocity_change = apply_covariance(impulse)
        energy_error += (impulse * (velocity_change / 2 - velocity)).sum(1)
        velocity = velocity - velocity_change
    return x, energy_error + penalty.compute_energy(x)


def _supports(request: SamplingRequest) -> bool:
    return bool(request.problem.unknown.bounds) and is_linear_gaussian(request)


def _sample(request: SamplingRequest) -> Posterior:
    problem, residual = request.problem, request.surrogate.shared_residual
    conditioning = condition_prior(request.surrogate)
    assert conditioning and problem.unknown.bounds
    mean = conditioning.update(problem.prior.mean[None], residual)
    halfway, x = sample_truncated_gaussian(
        mean,
        lambda: draw_conditioned(request, conditioning) - mean,
        conditioning.apply_covariance,
        problem.unknown.bounds,
        request.rng,
    )
    reflected = problem.unknown.reflect(x)
    reflection_error = float(residual.apply(reflected - x).square().mean())
    reflection_check = Check("moved_inside", reflection_error, MAX_REFLECTION_ERROR, REFLECTION_REASON)
    return Posterior(
        reflected, (check_autocorrelation(compute_autocorrelation(halfway, x)), reflection_check)
    )


PENALIZED_HMC = SamplingMethod("soft walls", _supports, _sample)
