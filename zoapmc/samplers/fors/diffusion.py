"""Reverse diffusion by FORS: the exact kernel between noise levels, and levels that keep clipping rare."""

import math

import numpy as np
import torch
from scipy.integrate import cumulative_trapezoid
from torch import Tensor

from zoapmc.formats.state import renamed_from, stored
from zoapmc.inference.annealing import AnnealingSchedule, draw_prior
from zoapmc.numerics.linalg import draw_normal
from zoapmc.prior.joint import JointPrior
from zoapmc.result import Check
from zoapmc.samplers.fors.core import BernoulliFactory, ClipStatistics, StepSequence

PILOT_LEVEL_COUNT = 24
RELATIVE_PROBE_SIZE = 0.1
"""The pilot run's finite difference, as a fraction of the noise level."""
BOUND_IN_STDS = 3.0
"""The bound, in standard deviations of an estimate."""
NETWORK_TERMINAL_SIGMA = 0.04
"""A network's terminal σ, in prior stds of an element. Lower levels cost most and matter least."""
MIN_NETWORK_STEP_DENSITY = 8.0
"""The minimum step count per unit of log σ, since a network's scores are not consistent across levels."""


@renamed_from("Ladder", work="step_counts")
@stored
class NoiseSchedule:
    """`step_counts` is the number of steps from each of the ascending `log_sigmas` down to the first."""

    log_sigmas: np.ndarray
    step_counts: np.ndarray

    def interpolate_step_count(self, sigma: float) -> float:
        return float(np.interp(math.log(sigma), self.log_sigmas, self.step_counts))

    def interpolate_sigma(self, step_count: float) -> float:
        return math.exp(np.interp(step_count, self.step_counts, self.log_sigmas))

    def get_sigmas(self, high: float, low: float, steps: int) -> list[float]:
        """Return the noise levels of `steps` equal steps, from the step count `high` down to `low`."""
        return [self.interpolate_sigma(count) for count in np.linspace(high, low, steps + 1)]


class Diffusion:
    """A prior's noisy marginals. Its spectrum gives the Gaussian that proposals start from."""

    def __init__(
        self, prior: JointPrior, factory: BernoulliFactory, terminal_sigma: float | None = None
    ) -> None:
        self.prior, self.factory = prior, factory
        self.basis, self.variance = prior.spectrum.basis, prior.spectrum.variance
        default = NETWORK_TERMINAL_SIGMA * math.sqrt(self.variance.mean()) if prior.is_network else 0.0
        self.terminal_sigma = terminal_sigma or max(prior.sigma_min, default)
        for part in prior.priors:
            if hasattr(part, "bfloat16_from"):  # W divides the denoiser's rounding by σ²
                part.bfloat16_from = math.inf

    @property
    def terminal_sigma_check(self) -> Check:
        """A large sampler.sigma_min smooths the prior. The value is in prior stds of an element."""
        std = math.sqrt(self.variance.mean())
        threshold = max(self.prior.sigma_min / std, 2 * NETWORK_TERMINAL_SIGMA)
        reason = "The terminal noise level is high enough to smooth the prior. Lower sampler.sigma_min."
        return Check("blur", self.terminal_sigma / std, threshold, reason)

    def compute_score(self, coefficients: Tensor, sigma: Tensor) -> Tensor:
        """Return the score in the spectrum's basis, with `sigma` of (n, 1)."""
        x = self.basis.synthesize(coefficients)
        return self.basis.analyze(self.prior.denoise(x, sigma[:, 0]) - x) / sigma**2

    def build_schedule(self, rng: torch.Generator) -> NoiseSchedule:
        """Build the schedule by a pilot run. W's std is η·π/2 times the norm of the curvature error."""
        count = 2 if self.prior.is_network else max(4, min(512, (1 << 14) // len(self.variance)))
        max_sigma = max(
            AnnealingSchedule(self.prior, count, 1, rng).compute_sigmas()[0], 2 * self.terminal_sigma
        )
        log_sigmas = np.linspace(math.log(self.terminal_sigma), math.log(max_sigma), PILOT_LEVEL_COUNT)
        clean, density = self.basis.analyze(draw_prior(self.prior, count, rng, 30)), []
        for level in np.exp(log_sigmas):
            x = clean + level * draw_normal(clean, rng)
            probe = RELATIVE_PROBE_SIZE * level * draw_normal(clean, rng)
            probed_score, score = self.compute_score(
                torch.cat([x + probe, x]), x.new_full((2 * count, 1), level)
            ).chunk(2)
            error = (probed_score - score + probe / (self.variance + level**2)).norm(dim=1) / (
                RELATIVE_PROBE_SIZE * level
            )
            curvature_error = float(error.pow(4).mean() ** 0.25)
            density.append(math.pi * level**2 * curvature_error * BOUND_IN_STDS / self.factory.bound)
        min_density = MIN_NETWORK_STEP_DENSITY if self.prior.is_network else 0.01
        return NoiseSchedule(
            log_sigmas, cumulative_trapezoid(np.maximum(density, min_density), log_sigmas, initial=0)
        )

    def draw_initial(self, schedule: NoiseSchedule, count: int, rng: torch.Generator) -> Tensor:
        """Return draws at the highest noise level, where only the prior's mean and spectrum matter."""
        std = (self.variance + math.exp(2 * schedule.log_sigmas[-1])).sqrt()
        return self.prior.mean + self.basis.synthesize(std * draw_normal(std.expand(count, -1), rng))

    def run_reverse_diffusion(
        self, x: Tensor, sigmas: list[float], rng: torch.Generator
    ) -> tuple[Tensor, ClipStatistics]:
        """Run the reverse diffusion from the first of `sigmas` to the last."""
        coefficients, clipping = self.factory.run(
            ReverseDiffusionSteps(self, sigmas), self.basis.analyze(x), rng
        )
        return self.basis.synthesize(coefficients), clipping


class ReverseDiffusionSteps(StepSequence):
    """From x at level t, the next level s has the law pₛ(·)·N(x; ·, t² − s²). Its mean is Tweedie's."""

    def __init__(self, diffusion: Diffusion, sigmas: list[float]) -> None:
        self.diffusion, self.steps = diffusion, len(sigmas) - 1
        self.sigmas = diffusion.variance.new_tensor(sigmas)[:, None]

    def choose_anchor(self, x: Tensor, step: Tensor, rng: torch.Generator) -> Tensor:
        return x

    def compute_score(self, x: Tensor, step: Tensor, is_anchor: Tensor) -> Tensor:
        return self.diffusion.compute_score(x, self.sigmas[step + ~is_anchor])

    def get_proposal_variances(self, step: Tensor) -> tuple[Tensor, Tensor]:
        high, low = self.sigmas[step] ** 2, self.sigmas[step + 1] ** 2
        return high - low, 1 / (self.diffusion.variance + low)

    def compute_proposal_mean(self, anchor: Tensor, score: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        return anchor + eta * score, score
