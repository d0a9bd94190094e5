"""Posterior samples for a simulator without gradients: SMC, with noise-and-denoise Metropolis moves.

Adding noise and removing it by the exact reverse kernel leaves the prior invariant and is reversible. So a
move is accepted on the likelihood alone, at one query. If the prior is low-dimensional and has a density,
every other move is a differential evolution step, which follows a narrow posterior better than isotropic
noise.
"""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError, RunError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.inference.annealing import draw_prior
from zoapmc.numerics.linalg import draw_normal, resample
from zoapmc.numerics.smc import SmcState, TemperingSchedule, run_smc_step
from zoapmc.result import Check
from zoapmc.samplers.clock import Clock
from zoapmc.samplers.cost_estimate import CostEstimate
from zoapmc.samplers.fors.core import ClipStatistics
from zoapmc.samplers.fors.diffusion import Diffusion, NoiseSchedule
from zoapmc.samplers.fors.settings import ForsSettings
from zoapmc.samplers.mixing import check_mixing
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.within_bounds import Truncation, check_truncation, reflect_into_bounds

MAX_SMALL_SIZE = 256
"""Up to this size, an analytic prior's density is used, and moves equilibrate it within any bounds."""
MAX_MOVES = 3000
"""For each particle, if the job sets no budget."""
MAX_NETWORK_MOVES = 300
MIN_MOVES = 5
MAX_STAGE_MOVES = 100
"""The most moves at one temperature."""
FINAL_STAGE_FACTOR = 3
"""The final stage may take this many times the moves of another."""
MAX_FINAL_STAGE_MOVES = FINAL_STAGE_FACTOR * MAX_STAGE_MOVES
STAGE_AUTOCORRELATION = 0.45
"""A stage ends once the particles' correlation with their resampled positions is below this."""
FINAL_AUTOCORRELATION = 0.2
TARGET_RELATIVE_ESS = 0.7
TARGET_ACCEPTANCE = 0.25
MAX_DIFFUSION_STEPS = 64
"""The steps of reverse diffusion in one move."""
MAX_ANCESTRY_ERROR = 0.3
"""The threshold on 1/√(the effective number of ancestors), which bounds the error of a mode's weight."""
MAX_UNMIXED_ANCESTRY_ERROR = 0.15
"""The same if moves do not cross between modes, so that the weights rest on resampling alone."""


@renamed_from(
    "Population",
    was_rushed="is_tempering_truncated",
    ladder="schedule",
    travel="squared_jumps",
    noise="noise_scale",
    difference="difference_scale",
    stages="stage_count",
    moves="move_count",
    coins="clipping",
    start="stage_start",
    family="ancestors",
    is_folded="is_reflected",
    began_unsettled="began_unconverged",
)
@stored
class ForsParticles(SmcState):
    schedule: NoiseSchedule | None
    """None for a Gaussian prior, whose kernel needs no steps."""
    squared_jumps: Tensor
    """Each element's mean squared jump, summed over this stage."""
    noise_scale: float = 0.5
    difference_scale: float = 0.5
    """The sizes of the two kinds of move."""
    stride: float = 1.0
    stage_count: int = 0
    move_count: int = 0
    stage_end: int = 0
    """The `move_count` at which this stage ends at the latest."""
    clipping: ClipStatistics = ClipStatistics()
    is_finished: bool = False
    stage_start: Tensor | None = None
    """The particles at the start of this stage."""
    ancestors: Tensor | None = None
    """The index of the prior draw from which each particle descends."""
    is_reflected: bool = False
    """Whether particles ignore the bounds, and are reflected into them only for the simulator."""
    began_unconverged: bool = False
    """Whether the first particles were not shown to be draws of the truncated prior."""

    @property
    def autocorrelation(self) -> float:
        """An estimate of the correlation between the particles and `stage_start`."""
        return float((-self.squared_jumps / (2 * self.x.var(0)).clamp(min=1e-300)).exp().mean())

    def has_finished_stage(self, target_autocorrelation: float) -> bool:
        return self.move_count >= self.stage_end or self.autocorrelation < target_autocorrelation

    def select_particles(self, indices: Tensor) -> Self:
        ancestors = None if self.ancestors is None else self.ancestors[indices]
        return replace(super().select_particles(indices), ancestors=ancestors)


class ForsPosterior(Sampler[ForsParticles]):
    def __init__(self, problem: Problem, spec: ForsSettings, default_sample_count: int) -> None:
        assert problem.prior
        self.problem, self.prior, self.simulator = problem, problem.prior, problem.simulator
        self.diffusion = Diffusion(self.prior, spec.factory, spec.sigma_min)
        size = problem.unknown.size
        self.typical_moves = min(MAX_MOVES, 40 + 20 * size)
        self.spec, self.default_sample_count = spec, default_sample_count
        self.clock, self.truncation = Clock(self.simulator, spec.max_time), Truncation(problem.unknown)
        self.count = self._choose_particle_count(spec.max_queries or math.inf)
        self.max_moves = MAX_NETWORK_MOVES if self.prior.is_network else MAX_MOVES
        if spec.max_queries:
            self.max_moves = max(self.max_moves, spec.max_queries // self.count)
            if spec.max_queries < (min_queries := MIN_MOVES * self.count + self.simulator.reserved_queries):
                raise JobError(
                    f"fors needs sampler.max_queries of at least {min_queries} for {self.count} particles, "
                    f"and about {self.typical_moves * self.count:,} to be accurate. zo-apmc needs far fewer."
                )
        self.is_small = size <= MAX_SMALL_SIZE and not self.prior.is_network
        self.has_differences = spec.differences and self.is_small and self.prior.has_density

    def _choose_particle_count(self, queries: float) -> int:
        affordable = max(queries / self.typical_moves, 32)
        return max(self.spec.samples or 0, int(min(2 * self.default_sample_count, affordable)))

    def init(self, rng: torch.Generator) -> ForsParticles:
        count, center = self.count, reflect_into_bounds(self.problem.unknown, self.prior.mean[None])
        if self.spec.max_time:
            self.clock.measure_query_time(
                lambda size: self.simulator(center + 0.1 * draw_normal(center.expand(size, -1), rng)), count
            )
            budget = self.simulator.remaining_queries
            count = int(min(count, self._choose_particle_count(budget), max(budget / MIN_MOVES, 4)))
        schedule = None if self.prior.is_gaussian else self.diffusion.build_schedule(rng)
        x = self._draw_prior(count, schedule, rng)
        ancestors = torch.arange(count, device=x.device)
        state = ForsParticles(x, x.new_zeros(count), schedule, torch.zeros_like(x[0]), ancestors=ancestors)
        state = self._truncate_to_bounds(state, rng)
        misfit = self._query_misfit(state.x)
        if not bool(misfit.isfinite().any()):
            raise RunError(
                f"None of {count} prior draws has a likelihood above zero. {self.simulator.failure_message}"
            )
        return replace(state, misfit=misfit)

    def _draw_prior(self, count: int, schedule: NoiseSchedule | None, rng: torch.Generator) -> Tensor:
        if schedule is None:
            return self.prior.draw(count, rng)
        if self.prior.is_network:
            # FORS would take a hundred times longer, to gain less than the network's error.
            x = draw_prior(self.prior, count, rng)
            return x + self.diffusion.terminal_sigma * draw_normal(x, rng)
        sigmas = schedule.get_sigmas(schedule.step_counts[-1], 0, math.ceil(schedule.step_counts[-1]))
        return self.diffusion.run_reverse_diffusion(
            self.diffusion.draw_initial(schedule, count, rng), sigmas, rng
        )[0]

    def _truncate_to_bounds(self, state: ForsParticles, rng: torch.Generator) -> ForsParticles:
        """Redraw particles that are out of bounds, or else reflect them and equilibrate under the prior."""
        count = len(state.x)
        reflected = replace(state, x=self.truncation.to_truncated(state.x), is_reflected=True)
        if self.prior.is_network:
            return reflected
        x, is_exact = self.truncation.truncate_draws(state.x)
        while is_exact and len(x) < count:
            draws = self._draw_prior(self.truncation.choose_batch_size(count, count), state.schedule, rng)
            more, is_exact = self.truncation.truncate_draws(draws)
            x = torch.cat([x, more])
        state = replace(state, x=x[:count])
        if is_exact or not self.is_small:
            return state if is_exact else reflected
        while (
            state.move_count < self.max_moves
            and state.autocorrelation > FINAL_AUTOCORRELATION**3
            and self.clock.progress < 0.5
        ):
            state = self._move(state, rng)
        return replace(state, move_count=0, began_unconverged=state.autocorrelation > FINAL_AUTOCORRELATION)

    def _denoise(self, x: Tensor) -> Tensor:
        return self.prior.denoise(x, self.diffusion.terminal_sigma) if self.prior.is_network else x

    def _query_misfit(self, x: Tensor) -> Tensor:
        return self.problem.compute_misfit(reflect_into_bounds(self.problem.unknown, self._denoise(x)))

    def _count_remaining_moves(self, state: ForsParticles) -> int:
        # During the first moves, the run's query rate is dominated by its initialisation.
        queries = (
            self.simulator.remaining_queries if state.move_count < MIN_MOVES else self.clock.remaining_queries
        )
        return int(min(queries / len(state.x), self.max_moves - state.move_count))

    def step(self, state: ForsParticles, rng: torch.Generator) -> ForsParticles:
        """Make one move, so that the run loop can checkpoint between moves. An SMC step begins a stage."""
        if state.beta >= 1 or not state.has_finished_stage(STAGE_AUTOCORRELATION):
            return self._continue_stage(state, rng)
        # β must reach 1 while moves remain. At β = 0 there is no geometric schedule to follow.
        step_count = max(1, self._count_remaining_moves(state) - FINAL_STAGE_FACTOR)
        schedule = TemperingSchedule(TARGET_RELATIVE_ESS, step_count if state.beta else math.inf)
        return run_smc_step(
            state,
            schedule,
            lambda resampled: self._continue_stage(self._plan_stage(resampled, state.beta), rng),
            rng,
        )

    def _continue_stage(self, state: ForsParticles, rng: torch.Generator) -> ForsParticles:
        if self._count_remaining_moves(state) < 1:
            return replace(state, is_finished=True)
        state = self._move(state, rng)
        return replace(state, is_finished=state.beta >= 1 and state.has_finished_stage(FINAL_AUTOCORRELATION))

    def _plan_stage(self, state: ForsParticles, previous_beta: float) -> ForsParticles:
        """Give the stage at `state.beta` its fraction of the remaining moves, as if β grew geometrically."""
        growth = max(state.beta / previous_beta, 1.01) if previous_beta else 2
        stages_left = -math.log(state.beta) / math.log(growth)
        affordable_moves = self._count_remaining_moves(state) / (stages_left + FINAL_STAGE_FACTOR)
        stage_moves = max(1, int(min(MAX_STAGE_MOVES, affordable_moves)))
        return replace(
            state,
            stage_start=state.x,
            squared_jumps=torch.zeros_like(state.squared_jumps),
            stage_count=state.stage_count + 1,
            stage_end=state.move_count + (stage_moves if state.beta < 1 else MAX_FINAL_STAGE_MOVES),
        )

    def _move(self, state: ForsParticles, rng: torch.Generator) -> ForsParticles:
        x = state.x
        is_difference = self.has_differences and len(x) >= 2 * x.shape[1] and state.move_count % 2 == 1
        if is_difference:
            proposal, clipping = _propose_difference(x, state.difference_scale, rng), ClipStatistics()
            log_prior_ratio = self.prior.compute_log_density(proposal) - self.prior.compute_log_density(x)
        else:
            proposal, clipping = self._propose_by_diffusion(self.truncation.from_truncated(x), state, rng)
            proposal, log_prior_ratio = self.truncation.to_truncated(proposal), torch.zeros_like(state.misfit)
        is_inside, misfit = self.truncation.is_inside(proposal) | state.is_reflected, state.misfit.clone()
        if state.beta:
            misfit[is_inside] = self._query_misfit(proposal[is_inside])
        uniform = torch.rand(len(x), generator=rng, dtype=x.dtype, device=x.device)
        is_accepted = is_inside & (uniform.log() < log_prior_ratio - state.beta * (misfit - state.misfit))
        moved = proposal.where(is_accepted[:, None], x)
        # Adapt to the best-fitting particles: they are the hardest to move, and have the most offspring.
        best = state.misfit.topk(min(len(x), max(16, len(x) // 10)), largest=False).indices
        growth = math.exp(2 * (float(is_accepted[best].double().mean()) - TARGET_ACCEPTANCE))
        if is_difference:
            state = replace(state, difference_scale=min(state.difference_scale * growth, 1.0))
        else:
            state = replace(state, noise_scale=min(state.noise_scale * growth, 3.0))
        return replace(
            state,
            x=moved,
            misfit=misfit.where(is_accepted, state.misfit),
            squared_jumps=state.squared_jumps + (moved - x)[best].square().mean(0),
            stride=min(1.0, state.stride * clipping.step_factor),
            move_count=state.move_count + 1,
            clipping=state.clipping + clipping,
        )

    def _propose_by_diffusion(
        self, x: Tensor, state: ForsParticles, rng: torch.Generator
    ) -> tuple[Tensor, ClipStatistics]:
        schedule, terminal_sigma = state.schedule, self.diffusion.terminal_sigma
        if schedule is None:  # in whitened coordinates, noising and denoising make one Gaussian step
            correlation, mean = 1 / (1 + state.noise_scale**2), self.prior.mean
            innovation = self.prior.draw(len(x), rng) - mean
            proposal = mean + correlation * (x - mean) + math.sqrt(1 - correlation**2) * innovation
            return proposal, ClipStatistics()
        level = max(math.hypot(terminal_sigma, state.noise_scale), terminal_sigma * (1 + 1e-9))
        step_count = min(schedule.interpolate_step_count(level), MAX_DIFFUSION_STEPS * state.stride)
        sigmas = schedule.get_sigmas(step_count, 0, math.ceil(step_count / state.stride))
        noisy = x + math.sqrt(sigmas[0] ** 2 - sigmas[-1] ** 2) * draw_normal(x, rng)
        return self.diffusion.run_reverse_diffusion(noisy, sigmas, rng)

    def get_status(self, state: ForsParticles) -> Status:
        misfit = float(state.misfit.median())
        if self.problem.likelihood.is_quadratic:
            misfit *= 2 / len(self.simulator.measurement.fitted.data)
        done = max(
            state.move_count / (state.move_count + max(self._count_remaining_moves(state), 1)),
            0.8 * state.beta**0.25,
        )
        stage = "tempering" if state.beta < 1 else "sampling"
        return Status(stage, 1.0 if state.is_finished else done, misfit if math.isfinite(misfit) else None)

    def extend(self, state: ForsParticles) -> ForsParticles:
        if state.beta < 1:
            return replace(state, is_finished=False)
        stage_end = state.move_count + self._count_remaining_moves(state)
        return replace(state, is_finished=state.autocorrelation < FINAL_AUTOCORRELATION, stage_end=stage_end)

    def get_draws(self, state: ForsParticles, rng: torch.Generator) -> Draws:
        x = state.x if state.beta >= 1 else state.x[resample(state.compute_log_weights(1.0), rng)]
        clean = self._denoise(x[: self.spec.samples or self.default_sample_count])
        outside = 1 - float(self.truncation.is_inside(clean).double().mean())
        move_checks = self._check_moves(state)
        checks = [
            *move_checks,
            self._check_ancestry(state),
            check_truncation(max(outside, state.began_unconverged)),
        ]
        if state.schedule:
            checks += [state.clipping.check, self.diffusion.terminal_sigma_check]
        warnings = dict.fromkeys(
            check.reason for check in (state.clipping.check, *move_checks) if not check.passed
        )
        diagnostics = {
            "clip_rate": state.clipping.clip_rate,
            "particles": len(x),
            "temperatures": state.stage_count,
            "moves": state.move_count,
            "memory": state.autocorrelation,
        }
        return Draws(
            reflect_into_bounds(self.problem.unknown, clean),
            {},
            {**diagnostics},
            list(warnings),
            checks=checks,
        )

    def _check_moves(self, state: ForsParticles) -> list[Check]:
        reason = (
            f"The particles had too few moves ({state.move_count}), so the standard deviations or the modes' "
            "weights may be wrong. Rerun with a larger sampler.max_queries, or use zo-apmc."
        )
        return [
            Check("tempering_left", 1 - state.beta, 0, reason),
            Check("rushed", float(state.is_tempering_truncated), 0, reason),
            Check("memory", state.autocorrelation, STAGE_AUTOCORRELATION, reason),
        ]

    def _check_ancestry(self, state: ForsParticles) -> Check:
        reason = (
            "The particles descend from few prior draws, so modes may be lost or have the wrong weights. "
            "Rerun with a larger sampler.samples."
        )
        if state.ancestors is None or state.stage_start is None:
            return Check("ancestry", math.nan, MAX_ANCESTRY_ERROR, reason)
        is_mixing = check_mixing(state.stage_start, state.x, "")[0].passed
        value = float(state.ancestors.unique(return_counts=True)[1].double().norm()) / len(state.x)
        return Check(
            "ancestry", value, MAX_ANCESTRY_ERROR if is_mixing else MAX_UNMIXED_ANCESTRY_ERROR, reason
        )

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        queries = int(
            min(self.simulator.remaining_queries, self.count * min(self.typical_moves, self.max_moves))
        )
        steps = MAX_DIFFUSION_STEPS / 2 if self.prior.is_network else 2
        evaluations = int(queries * steps * self.diffusion.factory.cost)
        return CostEstimate(queries, evaluations, 160 * self.count * self.problem.unknown.size)


def _propose_difference(x: Tensor, size: float, rng: torch.Generator) -> Tensor:
    """Propose by differential evolution over a range of scales. One in ten has scale 1, to switch modes."""
    first, second = torch.randint(len(x), (2, len(x)), generator=rng, device=x.device)
    exponent, uniform = torch.rand(2, len(x), generator=rng, dtype=x.dtype, device=x.device)
    scale: Tensor = (size * 4 ** (2 * exponent - 1)).where(uniform > 0.1, 1.0)
    return x + scale[:, None] * (x[first] - x[second])
