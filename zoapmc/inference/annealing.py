"""What the diffusion samplers share: the noise schedule, the Langevin and flow steps, and prior draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from zoapmc.numerics.linalg import draw_normal
from zoapmc.prior.joint import JointPrior
from zoapmc.prior.settings import SamplingSettings

if TYPE_CHECKING:
    from zoapmc.inference.method import SamplingRequest

MOMENTUM_RETENTION = 0.6
"""The fraction of the momentum that a Langevin step of stride 1 keeps."""
STEP_OFFSET = 1 / 3
"""One score serves both a level's Langevin step and the flow to the next level. Under `MOMENTUM_RETENTION`,
the step is scaled for this fraction of the way to the next level, and the flow is faster by as much. A
Gaussian's variance then has no first-order error in the spacing of the levels, whether it is far wider than
the level or far narrower."""
DRAFT_LEVEL_DIVISOR = 3
MAX_DOUBLE_PRECISION_ELEMENTS = 1 << 16
"""Of all chains together. Above this, single precision saves significant time."""
MIN_SINGLE_PRECISION_SIGMA = 1e-3


@dataclass(frozen=True)
class AnnealingSchedule:
    """One pass of `count` chains through `level_count` noise levels."""

    prior: JointPrior
    count: int
    level_count: int
    rng: torch.Generator
    clip: Callable[[Tensor], Tensor] = lambda x: x
    is_antithetic: bool = False
    """Whether pairs of chains get opposite noise, to reduce their mean's variance."""
    initial_mean: Tensor | None = None
    initial_scale: float = math.inf
    """The largest initial noise level, in prior standard deviations of an element."""

    @classmethod
    def from_request(cls, request: "SamplingRequest") -> Self:
        problem, stage = request.problem, request.surrogate.model.affine_stage
        level_count = request.level_count or problem.sampling_settings.level_count
        if request.is_draft:
            level_count = max(2, level_count // DRAFT_LEVEL_DIVISOR)
        arguments = problem.prior, request.count, level_count, request.rng, problem.unknown.clip
        if not stage or math.isinf(request.initial_scale):
            return cls(*arguments)
        return cls(
            *arguments, initial_mean=torch.atleast_2d(stage.point), initial_scale=request.initial_scale
        )

    @property
    def settings(self) -> SamplingSettings:
        return self.prior.sampling_settings

    @property
    def origin(self) -> Tensor:
        """The mean of the initial states."""
        return (self.prior.mean[None] if self.initial_mean is None else self.initial_mean).to(self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        is_large = self.count * len(self.prior.mean) > MAX_DOUBLE_PRECISION_ELEMENTS
        is_resolved = self.prior.sigma_min > MIN_SINGLE_PRECISION_SIGMA
        is_single = self.settings.uses_single_precision or (is_large and is_resolved)
        return torch.float32 if is_single else torch.float64

    @property
    def stride(self) -> float:
        """The length of a Langevin step, relative to the noise level."""
        return min(1.0, self.settings.max_langevin_time / self.level_count)

    def compute_sigmas(self) -> list[float]:
        """Return the `level_count + 1` noise levels, in decreasing geometric progression."""
        variance = self.prior.spectrum.variance
        highest = min(
            self.prior.sigma_max,
            self.settings.initial_sigma_factor * max(math.sqrt(float(variance.max())), 1),
            self.initial_scale * math.sqrt(float(variance.mean())),
        )
        lowest = max(self.prior.sigma_min, self.settings.min_sigma)
        return np.geomspace(max(highest, 3 * lowest), lowest, self.level_count + 1).tolist()  # type: ignore[no-any-return]

    def draw_noise(self, width: int) -> Tensor:
        """Return standard normal noise of shape (count, width)."""
        like = self.prior.mean.new_empty((), dtype=self.dtype)
        if not self.is_antithetic:
            return draw_normal(like.expand(self.count, width), self.rng)
        half = draw_normal(like.expand(self.count // 2, width), self.rng)
        return torch.cat([half, -half])

    def denoise(self, z: Tensor, sigma: float) -> Tensor:
        return self.clip(self.prior.denoise(z, sigma / math.sqrt(self.settings.temperature)))

    def take_terminal_step(self, z: Tensor, sigma: float) -> Tensor:
        """Return samples from the states `z` of the last level `sigma`."""
        return self.denoise(z, sigma).lerp(z, self.settings.terminal_noise_fraction)

    def take_langevin_step(
        self, z: Tensor, momentum: Tensor, force: Tensor, scale: Tensor | float, sigma_ratio: float
    ) -> tuple[Tensor, Tensor]:
        """Take one BAOAB step (Leimkuhler and Matthews 2013), towards a level `sigma_ratio` times as high."""
        kicked, retention = momentum + self.stride * force, MOMENTUM_RETENTION**self.stride
        refreshed = retention * kicked + math.sqrt(1 - retention**2) * self.draw_noise(z.shape[1])
        return z + self.stride * sigma_ratio**STEP_OFFSET / 2 * scale * (kicked + refreshed), refreshed

    def compute_flow_fraction(self, sigma_ratio: float) -> float:
        """Return the fraction of the way to its denoised state that the probability flow moves a chain."""
        return (1 + STEP_OFFSET * self.stride) * (1 - sigma_ratio)

    def advance_level(
        self, z: Tensor, momentum: Tensor, denoised: Tensor, sigma: float, next_sigma: float
    ) -> tuple[Tensor, Tensor]:
        """Take a Langevin step at `sigma`, and follow the probability flow to `next_sigma`."""
        drift = denoised - z
        z, momentum = self.take_langevin_step(z, momentum, drift / sigma, sigma, next_sigma / sigma)
        return z + self.compute_flow_fraction(next_sigma / sigma) * drift, momentum


def draw_prior(
    prior: JointPrior,
    count: int,
    rng: torch.Generator,
    level_count: int | None = None,
    extrapolation: float = 0.5,
) -> Tensor:
    """Draw from a Gaussian prior exactly, and from any other by reverse diffusion.

    The default `extrapolation` gives SDE-DPM-Solver++(2M) (Lu et al. 2022), and 0 gives DDPM.
    """
    if prior.is_gaussian:
        return prior.draw(count, rng)
    anneal = AnnealingSchedule(prior, count, level_count or prior.sampling_settings.prior_level_count, rng)
    sigmas, size = anneal.compute_sigmas(), len(prior.mean)
    z, previous = prior.mean.to(anneal.dtype) + sigmas[0] * anneal.draw_noise(size), None
    for sigma, next_sigma in pairwise(sigmas):
        denoised = prior.denoise(z, sigma)
        target = denoised if previous is None else denoised + extrapolation * (denoised - previous)
        retention, previous = (next_sigma / sigma) ** 2, denoised
        z = (
            target
            + retention * (z - target)
            + next_sigma * math.sqrt(1 - retention) * anneal.draw_noise(size)
        )
    if anneal.settings.has_exact_terminal_step:
        return prior.denoise(z, sigmas[-1]).double()
    return anneal.take_terminal_step(z, sigmas[-1]).double()
