"""Samples of the prior alone, by FORS or by one of its baselines."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.formats.state import renamed_from, stored
from zoapmc.inference.annealing import draw_prior
from zoapmc.samplers.fors.core import ClipStatistics
from zoapmc.samplers.fors.diffusion import Diffusion, NoiseSchedule
from zoapmc.samplers.fors.settings import ForsSettings
from zoapmc.samplers.prior import check_sample_count, collect_samples
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.within_bounds import Truncation

MAX_SEGMENT_STEPS = 100
"""The most steps between checkpoints. Rows synchronise only at the end of a segment."""
MIN_SEGMENT_COUNT = 4
"""So that the step size can adapt."""


@renamed_from("ForsPriorState", ladder="schedule", work="remaining_steps", coins="clipping")
@stored
class ForsPriorState:
    schedule: NoiseSchedule
    batches: tuple[Tensor, ...] = ()
    x: Tensor | None = None
    """The batch whose reverse diffusion is in progress."""
    remaining_steps: float = 0.0
    """In steps of `schedule`."""
    stride: float = 1.0
    """The steps of `schedule` that one actual step covers."""
    steps: int = 0
    clipping: ClipStatistics = ClipStatistics()
    reflected: int = 0


class ForsPrior(Sampler[ForsPriorState]):
    def __init__(self, problem: Problem, spec: ForsSettings, count: int) -> None:
        assert problem.prior
        self.problem, self.prior, self.fixed_steps, self.count = problem, problem.prior, spec.steps, count
        self.truncation = Truncation(problem.unknown)
        self.diffusion = Diffusion(self.prior, spec.factory, spec.sigma_min)

    def init(self, rng: torch.Generator) -> ForsPriorState:
        schedule = self.diffusion.build_schedule(rng)
        stride = schedule.step_counts[-1] / self.fixed_steps if self.fixed_steps else 1.0
        return ForsPriorState(schedule, stride=float(stride))

    def step(self, state: ForsPriorState, rng: torch.Generator) -> ForsPriorState:
        x, total_steps = state.x, float(state.schedule.step_counts[-1])
        missing_count = self.count - sum(map(len, state.batches))
        if x is None:
            rows = 8 if self.prior.is_network and rng.device.type == "cpu" else 4096
            x = self.diffusion.draw_initial(
                state.schedule, min(rows, self.truncation.choose_batch_size(missing_count, self.count)), rng
            )
            state = replace(state, remaining_steps=total_steps, steps=0)
        required_steps = max(1, math.ceil(state.remaining_steps / state.stride - 1e-6))
        steps = min(
            required_steps, MAX_SEGMENT_STEPS, math.ceil(total_steps / state.stride / MIN_SEGMENT_COUNT)
        )
        remaining_steps = state.remaining_steps * (1 - steps / required_steps)
        x, clipping = self.diffusion.run_reverse_diffusion(
            x, state.schedule.get_sigmas(state.remaining_steps, remaining_steps, steps), rng
        )
        stride = state.stride if self.fixed_steps else min(1.0, state.stride * clipping.step_factor)
        state = replace(
            state,
            x=x,
            remaining_steps=remaining_steps,
            stride=stride,
            steps=state.steps + steps,
            clipping=state.clipping + clipping,
        )
        if steps < required_steps:
            return state
        x, is_exact = self.truncation.truncate_draws(self.prior.denoise(x, self.diffusion.terminal_sigma))
        reflected = state.reflected + (0 if is_exact else len(x[:missing_count]))
        return replace(state, x=None, batches=(*state.batches, x[:missing_count]), reflected=reflected)

    def get_status(self, state: ForsPriorState) -> Status:
        done = sum(map(len, state.batches))
        batch_progress = (
            0 if state.x is None else 1 - state.remaining_steps / float(state.schedule.step_counts[-1])
        )
        partial_count = 0 if state.x is None else min(len(state.x), self.count - done) * batch_progress
        return Status("sampling", (done + partial_count) / self.count)

    def get_draws(self, state: ForsPriorState, rng: torch.Generator) -> Draws:
        if not state.batches:
            warning = "FORS had finished no sample in time, so these are from the multistep sampler."
            samples = self.truncation.truncate_draws(draw_prior(self.prior, min(self.count, 8), rng))[0]
            return Draws(samples, warnings=[warning], checks=[check_sample_count(0, self.count)])
        samples, truncation = collect_samples(self.problem, state.batches, state.reflected)
        clip_check = state.clipping.check
        checks = [
            check_sample_count(len(samples), self.count),
            truncation,
            clip_check,
            self.diffusion.terminal_sigma_check,
        ]
        diagnostics = {"clip_rate": state.clipping.clip_rate, "steps": state.steps}
        return Draws(
            samples, {}, {**diagnostics}, [] if clip_check.passed else [clip_check.reason], checks=checks
        )
