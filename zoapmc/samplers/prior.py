"""Samples of the prior alone."""

import math

import torch

from zoapmc.blackbox.problem import Problem
from zoapmc.formats.state import stored
from zoapmc.inference.annealing import AnnealingSchedule, draw_prior
from zoapmc.result import Check
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.settings import ZoApmcSettings
from zoapmc.samplers.within_bounds import Truncation, check_truncation, reflect_into_bounds

LEVEL_COUNT = 200
NETWORK_LEVEL_COUNT = 60
MAX_FIRST_ORDER_STEP = 0.1
"""The step in log σ at which DDPM errs by about 0.02 in total variation."""
MAX_SECOND_ORDER_STEP = 0.35
"""The same, for the multistep sampler."""


@stored
class PriorDraws:
    batches: tuple[torch.Tensor, ...] = ()
    reflected: int = 0


def check_sample_count(drawn: int, count: int) -> Check:
    reason = (
        f"sampler.max_time ran out after {drawn} of {count} samples. Raise it, and continue with --resume."
    )
    return Check("missing_samples", count - drawn, 0, reason)


def collect_samples(
    problem: Problem, batches: tuple[torch.Tensor, ...], reflected: int
) -> tuple[torch.Tensor, Check]:
    """Return the samples and the truncation check. A format 1 checkpoint may hold rows out of bounds."""
    drawn = torch.cat(batches)
    samples = reflect_into_bounds(problem.unknown, drawn)
    return samples, check_truncation((reflected + int((samples != drawn).any(1).sum())) / len(drawn))


class PriorSampler(Sampler[PriorDraws]):
    def __init__(self, problem: Problem, spec: ZoApmcSettings, extrapolation: float = 0.5) -> None:
        assert problem.prior
        self.problem, self.prior, self.extrapolation = problem, problem.prior, extrapolation
        self.level_count = spec.steps or (NETWORK_LEVEL_COUNT if self.prior.is_network else LEVEL_COUNT)
        self.count = spec.samples or spec.get_default_sample_count(problem)
        self.truncation = Truncation(problem.unknown)

    def init(self, rng: torch.Generator) -> PriorDraws:
        return PriorDraws()

    def step(self, state: PriorDraws, rng: torch.Generator) -> PriorDraws:
        missing_count = self.count - sum(map(len, state.batches))
        max_batch_size = 8 if self.prior.is_network and rng.device.type == "cpu" else 4096
        count = min(self.truncation.choose_batch_size(missing_count, self.count), max_batch_size)
        x, is_exact = self.truncation.truncate_draws(
            draw_prior(self.prior, count, rng, self.level_count, self.extrapolation)
        )
        return PriorDraws(
            (*state.batches, x[:missing_count]), state.reflected + (0 if is_exact else len(x[:missing_count]))
        )

    def get_status(self, state: PriorDraws) -> Status:
        return Status("sampling", sum(map(len, state.batches)) / self.count)

    def get_draws(self, state: PriorDraws, rng: torch.Generator) -> Draws:
        state = state if state.batches else self.step(state, rng)
        samples, truncation = collect_samples(self.problem, state.batches, state.reflected)
        checks = [check_sample_count(len(samples), self.count), truncation]
        if not self.prior.is_gaussian:
            high, low, *_ = AnnealingSchedule(self.prior, 1, self.level_count, rng).compute_sigmas()
            threshold = MAX_SECOND_ORDER_STEP if self.extrapolation else MAX_FIRST_ORDER_STEP
            reason = "The noise levels are too far apart for accurate draws. Raise sampler.steps."
            checks.append(Check("level_step", math.log(high / low), threshold, reason))
        return Draws(samples, checks=checks)
