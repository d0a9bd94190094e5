"""The Bernoulli factory: exact draws from a tilted Gaussian, given only the gradient of its log density.

To draw from q·exp(w), propose from q and make Poisson(2B) Bernoulli trials. Each succeeds with probability (B
+ W)/2B, where W is an independent unbiased estimate of w. All succeed with probability exp(w − B). W is
clipped to ±B, which is the only error.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.linalg import draw_normal
from zoapmc.result import Check

PathName = Literal["arc", "straight"]
TARGET_CLIP_RATE = 0.002
"""The clip rate that step sizes adapt towards."""
MAX_CLIP_RATE = 0.02
"""Above this clip rate, the samples are not verified."""


@renamed_from("Coins", tossed="estimate_count", clipped="clipped_count")
@stored
class ClipStatistics:
    """How many estimates were made, and how many of them were clipped."""

    estimate_count: int = 0
    clipped_count: int = 0

    def __add__(self, other: "ClipStatistics") -> "ClipStatistics":
        return ClipStatistics(
            self.estimate_count + other.estimate_count, self.clipped_count + other.clipped_count
        )

    @property
    def clip_rate(self) -> float:
        return self.clipped_count / max(self.estimate_count, 1)

    @property
    def step_factor(self) -> float:
        """The factor on the step size that brings the clip rate towards its target, with pseudocounts."""
        return float(
            min(
                2, max(0.5, ((TARGET_CLIP_RATE * self.estimate_count + 2) / (self.clipped_count + 2)) ** 0.25)
            )
        )

    @property
    def check(self) -> Check:
        reason = (
            f"FORS clipped {self.clip_rate:.1%} of its estimates, so the samples are not exact. "
            "Raise sampler.bound, or leave out sampler.steps."
        )
        return Check("clip_rate", self.clip_rate, MAX_CLIP_RATE, reason)


class StepSequence(ABC):
    """A sequence of draws, each from p(x)·N(z; x, η), where p is known by its score.

    Each row is at its own step index: `step` is of (n,). Per-row scalars are of (n, 1).
    """

    steps: int

    @abstractmethod
    def choose_anchor(self, x: Tensor, step: Tensor, rng: torch.Generator) -> Tensor:
        """Return the point whose score centres the proposal of a step from `x`."""

    @abstractmethod
    def compute_score(self, x: Tensor, step: Tensor, is_anchor: Tensor) -> Tensor: ...

    @abstractmethod
    def get_proposal_variances(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return η, and an estimate of the diagonal curvature of −log p. Accuracy allows longer steps."""

    @abstractmethod
    def compute_proposal_mean(self, anchor: Tensor, score: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the proposal's mean m, and the drift (m − z)/η."""


def compute_arc_path(end: Tensor, start: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """Return position and velocity on a quarter circle. They are independent under q, so W grows like √d."""
    sine, cosine = (time * (math.pi / 2)).sin(), (time * (math.pi / 2)).cos()
    return end * sine + start * cosine, (end * cosine - start * sine) * (math.pi / 2)


def compute_straight_path(end: Tensor, start: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """Return position and velocity on the line from the proposal's mean. W grows like d."""
    return end * time, end


PATHS = {"arc": compute_arc_path, "straight": compute_straight_path}


@dataclass(frozen=True)
class BernoulliFactory:
    bound: float = 0.75
    path: PathName = "arc"

    @property
    def cost(self) -> float:
        """The mean score evaluations of one step, including its anchor."""
        return 1 + 2 * math.expm1(self.bound)

    def run(self, sequence: StepSequence, x: Tensor, rng: torch.Generator) -> tuple[Tensor, ClipStatistics]:
        """Advance each row through every step, asynchronously: each call scores all unfinished rows."""
        result, rows = x.clone(), torch.arange(len(x), device=x.device)
        step, trials_left = torch.zeros_like(rows), torch.zeros_like(rows)
        x, mean, drift, noise = x.clone(), torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(x)
        estimate_count, clipped_count = rows.new_zeros(()), rows.new_zeros(())
        while len(rows):
            is_new = trials_left == 0
            new = is_new.nonzero()[:, 0]
            eta, curvature = sequence.get_proposal_variances(step)
            std = (1 / eta + curvature).rsqrt()
            time, uniform = torch.rand(2, len(x), generator=rng, dtype=x.dtype, device=x.device)
            position, velocity = PATHS[self.path](noise, draw_normal(x, rng), time[:, None])
            offset = std * position
            points = mean + offset
            points[new] = sequence.choose_anchor(x[new], step[new], rng)
            score = sequence.compute_score(points, step, is_new)

            estimate = (std * velocity * (score - drift + curvature * offset)).sum(1)
            estimate_count += (~is_new).sum()
            clipped_count += (~is_new & ~(estimate.abs() <= self.bound)).sum()
            mean[new], drift[new] = sequence.compute_proposal_mean(points[new], score[new], eta[new])

            # A row draws a new proposal at a new step, and at its first failed trial.
            redrawn = (is_new | (estimate < (2 * uniform - 1) * self.bound)).nonzero()[:, 0]
            trials_left -= 1
            trials_left[redrawn] = torch.poisson(x.new_full(redrawn.shape, 2 * self.bound), rng).long()
            noise[redrawn] = draw_normal(x[:1].expand(len(redrawn), -1), rng)

            is_accepted = trials_left == 0
            x = torch.addcmul(mean, std, noise)
            step += is_accepted
            if bool((is_done := step == sequence.steps).any()):
                result[rows[is_done]] = x[is_done]
                unfinished = (~is_done).nonzero()[:, 0]
                rows, step, trials_left, x, mean, drift, noise = (
                    values[unfinished] for values in (rows, step, trials_left, x, mean, drift, noise)
                )
        return result, ClipStatistics(int(estimate_count), int(clipped_count))
