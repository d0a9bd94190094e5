"""ZO-APMC as published: annealed Langevin steps along the `page` gradient.

x ← x − γ(g − α·S(x, σ)) + √(2γ)·ξ, with S = (D(x, σ) − x)/σ², σ = max(σ₀ρᵏ, σ_min) and α = max(α₀σ², 1).
With no prior, S is zero.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.inference.annealing import draw_prior
from zoapmc.numerics.linalg import resample
from zoapmc.problem.noise import ScalarMisfit
from zoapmc.result import Check
from zoapmc.samplers.clock import Clock
from zoapmc.samplers.cost_estimate import CostEstimate
from zoapmc.samplers.mixing import check_mixing
from zoapmc.samplers.page.estimator import (
    MIN_CURVATURE_QUERIES,
    Curvature,
    GradientEstimate,
    PageEstimator,
    compute_true_gradient,
    measure_curvature,
)
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.settings import ZoApmcSettings
from zoapmc.samplers.within_bounds import Truncation, reflect_into_bounds

QUERIES_PER_SAMPLE = 300_000
QUERIES_PER_SAMPLE_AND_ELEMENT = 10_000
"""Without a budget, a sample gets the smaller of these two."""
RETUNE_FRACTIONS = (0.03, 0.15, 0.4)
"""The curvature is measured again at these fractions of the run, since the chains have moved."""
BURN_IN_FRACTION = 0.3
"""The fraction of the run that takes larger steps, whose bias then decays."""
NETWORK_STEPS = 1000
DENOISER_WEIGHT = 0.5
"""γα/σ² while a network prior anneals: how far each step goes towards the denoised image."""
MAX_TEMPERATURE_EXCESS = 0.2
"""The most by which the gradient's noise may raise the chains' temperature, as a fraction."""
STEPS_PER_CHECKPOINT = 10
MIN_QUERIES_PER_CHAIN = 20
"""For each chain."""
MAX_VARIANCE_EXCESS = 0.3
"""The most by which step size and gradient noise may raise a variance, as a fraction, in a verified run."""


@renamed_from("Tuning", stiffness="max_curvature", noise="gradient_variance")
@stored
class LangevinTuning:
    step_size: float
    burn_in_step: float
    batch: int
    small_batch: int
    probe_size: float
    curvature: Curvature
    max_curvature: float = math.nan
    """The largest curvature of the log-posterior."""
    gradient_variance: float = math.nan
    """The variance of the gradient's estimate along one direction."""


@stored
class LangevinState:
    x: Tensor
    halfway: Tensor
    tuning: LangevinTuning | None
    """None if `max_time` ran out before the curvature was measured."""
    budget: int
    """The query count at which the run ends."""
    estimate: GradientEstimate | None = None
    steps: int = 0
    progress: float = 0.0
    misfit: float | None = None


class Langevin(Sampler[LangevinState]):
    def __init__(self, problem: Problem, spec: ZoApmcSettings) -> None:
        self.problem, self.spec, self.prior, self.simulator = problem, spec, problem.prior, problem.simulator
        self.size = problem.unknown.size
        self.is_network = bool(self.prior and self.prior.is_network)
        self.queries_per_sample = min(QUERIES_PER_SAMPLE, QUERIES_PER_SAMPLE_AND_ELEMENT * self.size)
        self.count, self.clock = self._choose_chain_count(), Clock(self.simulator, spec.max_time)
        self.is_scalar_misfit = isinstance(problem.likelihood, ScalarMisfit)
        self.dtype = torch.float32 if self.is_network and not self.is_scalar_misfit else torch.float64
        if self.simulator.remaining_queries < (
            min_queries := 2 * MIN_CURVATURE_QUERIES + MIN_QUERIES_PER_CHAIN * self.count
        ):
            raise JobError(
                f"The page estimator needs sampler.max_queries of at least "
                f"{min_queries + self.simulator.reserved_queries} for {self.count} samples, "
                "and thousands for each sample to be accurate"
            )

    def _choose_chain_count(self) -> int:
        affordable = int(min(self.simulator.remaining_queries, 1e12) // (self.queries_per_sample // 4))
        return self.spec.samples or min(self.spec.get_default_sample_count(self.problem), max(affordable, 8))

    def init(self, rng: torch.Generator) -> LangevinState:
        if self.prior and self.is_network:
            x = self.prior.mean.expand(self.count, -1)
        elif self.prior:
            x = Truncation(self.problem.unknown).to_truncated(draw_prior(self.prior, self.count, rng))
        else:
            x = torch.randn(self.count, self.size, generator=rng, dtype=self.dtype, device=rng.device)
        x = self._reflect(x.to(self.dtype))
        if self.spec.max_time:
            self.clock.measure_query_time(lambda count: self.simulator(x[:count]), len(x))
            max_chain_count = max(
                (self.simulator.remaining_queries - 2 * MIN_CURVATURE_QUERIES) / MIN_QUERIES_PER_CHAIN, 2
            )
            x = x[: int(min(self._choose_chain_count(), max_chain_count))]
        x = x if self.prior else self._move_into_support(x, rng)
        return self._start_tuning(LangevinState(x, x, None, self._compute_budget(len(x))), rng)

    def _compute_budget(self, count: int) -> int:
        if self.spec.max_queries:
            return self.spec.max_queries - self.simulator.reserved_queries
        return 1 << 62 if self.spec.steps else count * self.queries_per_sample

    def _start_tuning(self, state: LangevinState, rng: torch.Generator) -> LangevinState:
        if self.simulator.remaining_queries < MIN_CURVATURE_QUERIES:
            return replace(state, progress=1.0)
        budget = min(state.budget, self.simulator.queries + self.simulator.remaining_queries)
        return replace(state, tuning=self._tune(state.x, budget, None, rng))

    def _move_into_support(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """Replace the chains whose density is zero, or whose query fails, by copies of the others."""
        for scale in (1.0, 0.1, 10.0, 100.0):
            points = self._reflect(scale * x)
            is_inside = self.problem.compute_misfit(points).isfinite()
            if bool(is_inside.any()):
                return points.where(is_inside[:, None], points[resample(is_inside.double().log(), rng)])
        raise JobError(
            "The target's density is zero at every point tried. Give unknown.bounds around its support."
        )

    def _tune(
        self, x: Tensor, budget: float, previous: LangevinTuning | None, rng: torch.Generator
    ) -> LangevinTuning:
        """Choose step and batch sizes from the misfit's curvature, unless the job gives them."""
        spec = self.spec
        queries_per_sample = min(budget / len(x), 1e3 * self.queries_per_sample)
        tuning_queries = max(
            MIN_CURVATURE_QUERIES,
            int(min(0.005 * queries_per_sample * len(x), self.simulator.remaining_queries / 4)),
        )
        points = max(1, min(len(x), 16, tuning_queries // max(100, 6 * self.size)))
        scale = math.sqrt(self.size / previous.curvature.trace) if previous else 0.1 * math.sqrt(self.size)
        queries_per_point = min(tuning_queries // points, 200 + 6 * self.size)
        curvature = measure_curvature(
            self.problem, x[:points], queries_per_point, min(scale, self._compute_max_std(x)), rng
        )
        # In equilibrium |∇f|² averages tr H, which gives a scale to piecewise linear log densities.
        max_curvature = max(
            curvature.max_eigenvalue,
            min(curvature.squared_gradient_norm / self.size, self._compute_max_std(x) ** -2),
        )
        max_curvature += self._estimate_prior_curvature(x[:16], rng)
        if bounds := self.problem.unknown.bounds:
            max_curvature += 12 / float((bounds[1] - bounds[0]).min()) ** 2

        # The batch that balances the gradient's noise against the step's own error, if enough steps are left.
        cost = spec.p + (1 - spec.p) / 5
        steps = spec.steps or (NETWORK_STEPS if self.is_network else 500)
        affordable = max(1, int((queries_per_sample / steps - 1) / cost))
        balanced = math.ceil(max(3, 2 * curvature.trace / max_curvature) / spec.p)
        if spec.steps and not spec.max_queries:
            sufficient = (
                max(balanced, 1) if not self.is_network else int(self.queries_per_sample / steps / cost)
            )
            affordable = min(affordable, sufficient) if spec.max_time else sufficient
        batch = spec.batch or (affordable if self.is_network else min(affordable, balanced))
        small_batch = spec.small_batch or max(1, batch // 10)
        steps = spec.steps or int(queries_per_sample / self._count_step_queries(batch, small_batch))

        gradient_variance = curvature.trace * (2 - spec.p) / spec.p / batch
        gradient_variance += 0 if spec.p == 1 else curvature.trace / small_batch / spec.p
        step_size = stable = min(0.5 / max_curvature, 2 * MAX_TEMPERATURE_EXCESS / gradient_variance)
        if not self.is_network:  # smaller steps have less bias, as long as the chains still mix
            step_size = min(
                step_size, max(0.02 / max_curvature, 15 * self._compute_max_std(x) ** 2 / max(steps, 1))
            )
        return LangevinTuning(
            spec.step_size or step_size,
            spec.step_size or max(step_size, stable / 2),
            batch,
            small_batch,
            spec.probe_size or curvature.probe_size,
            curvature,
            max_curvature,
            0.0 if spec.true_gradients else gradient_variance,
        )

    def _count_step_queries(self, batch: int, small_batch: int) -> float:
        """Return the expected queries of one step of one chain."""
        return 1 + self.spec.p * batch + (1 - self.spec.p) * 2 * small_batch

    def _compute_max_std(self, x: Tensor) -> float:
        """Return the chains' standard deviation along their first principal axis."""
        if self.is_network or len(x) < 2:
            return math.sqrt(self.size)
        return float(torch.linalg.matrix_norm((x - x.mean(0))[:256], 2)) / math.sqrt(min(len(x), 256))

    def _estimate_prior_curvature(self, x: Tensor, rng: torch.Generator) -> float:
        """Return the largest curvature of an analytic prior's log density, by power iteration."""
        if not self.prior or self.is_network:
            return 0.0
        sigma = self.spec.sigma_min or self.prior.sigma_min
        score, v = self.prior.denoise(x, sigma) - x, torch.empty_like(x).normal_(generator=rng)
        for _ in range(6):
            moved = x + sigma * torch.nn.functional.normalize(v, dim=1)
            v = (self.prior.denoise(moved, sigma) - moved - score) / sigma**3
        return float(v.norm(dim=1).quantile(0.75))

    def _compute_weighted_score(
        self, x: Tensor, tuning: LangevinTuning, steps: int, progress: float
    ) -> Tensor | float:
        """Return α·S(x, σ) at this point of the schedule."""
        if not self.prior:
            return 0.0
        sigma, alpha = self._compute_noise_level(tuning, steps, progress)
        return (self.prior.denoise(x, sigma) - x) * max(alpha, sigma**-2)

    def _compute_noise_level(
        self, tuning: LangevinTuning, steps: int, progress: float
    ) -> tuple[float, float]:
        """Return σ and α₀."""
        assert self.prior
        spec, gamma = self.spec, tuning.step_size
        if self.is_network:
            first = min(self.prior.sigma_max, 3.0)
            last = max(self.prior.sigma_min, math.sqrt(gamma / DENOISER_WEIGHT))
            alpha, length = DENOISER_WEIGHT / gamma, 0.85
        else:
            first, last, alpha, length = 0.3, self.prior.sigma_min, 0.0, 0.2
        first, last, alpha = spec.sigma_max or first, spec.sigma_min or last, spec.alpha or alpha
        sigma = max(
            first * (spec.decay**steps if spec.decay else (last / first) ** (progress / length)), last
        )
        return sigma, alpha

    def _reflect(self, x: Tensor) -> Tensor:
        return reflect_into_bounds(self.problem.unknown, x)

    def step(self, state: LangevinState, rng: torch.Generator) -> LangevinState:
        tuning, x, estimate, steps = state.tuning, state.x, state.estimate, state.steps
        if tuning is None:
            return self._start_tuning(state, rng)
        page = PageEstimator(self.problem, self.spec.p, tuning.batch, tuning.small_batch, tuning.probe_size)
        progress = state.progress
        gamma = tuning.burn_in_step if progress < BURN_IN_FRACTION else tuning.step_size
        for _ in range(STEPS_PER_CHECKPOINT):
            remaining_queries = min(self.simulator.remaining_queries, state.budget - self.simulator.queries)
            if progress >= 1 or remaining_queries < len(x) * (page.max_queries_per_chain + 1):
                progress = 1.0
                break
            output = self.simulator(x)
            if estimate:  # a chain whose query failed, or that left the support, reverts its last step
                is_failed = ~output.sum(1, keepdim=True).isfinite()
                x, output = estimate.point.where(is_failed, x), estimate.output.where(is_failed, output)
            if self.spec.true_gradients:
                estimate = GradientEstimate(compute_true_gradient(self.problem, x), x, output)
            else:
                estimate = page(x, output, estimate, rng)
            drift = gamma * (self._compute_weighted_score(x, tuning, steps, progress) - estimate.gradient)
            # In a steep tail an unclipped step would overshoot and diverge.
            max_drift = math.sqrt(self.size) + x.norm(dim=1, keepdim=True)
            drift *= (max_drift / drift.norm(dim=1, keepdim=True)).clamp(max=1)
            x = self._reflect(x + drift + torch.empty_like(x).normal_(0, math.sqrt(2 * gamma), generator=rng))
            steps += 1
            query_count = self.simulator.queries
            progress = (
                steps / self.spec.steps
                if self.spec.steps
                else query_count / (query_count + remaining_queries)
            )
            progress = max(progress, self.clock.progress)

        if (
            any(state.progress < fraction <= progress < 1 for fraction in RETUNE_FRACTIONS)
            and remaining_queries > 50 * MIN_CURVATURE_QUERIES
        ):
            tuning = self._tune(
                x, min(state.budget, self.simulator.queries + self.clock.remaining_queries), tuning, rng
            )
        halfway = x if state.progress < 0.5 else state.halfway
        return LangevinState(
            x,
            halfway,
            tuning,
            state.budget,
            estimate,
            steps,
            min(progress, 1),
            self._compute_median_misfit(estimate),
        )

    def _compute_median_misfit(self, estimate: GradientEstimate | None) -> float | None:
        if estimate is None:
            return None
        measure = (
            self.problem.likelihood.compute_misfit
            if self.is_scalar_misfit
            else self.problem.likelihood.compute_chi2
        )
        return float(measure(estimate.output.double()).nanmedian())

    def get_status(self, state: LangevinState) -> Status:
        return Status("sampling", state.progress, state.misfit)

    def extend(self, state: LangevinState) -> LangevinState:
        budget = self._compute_budget(len(state.x))
        progress = state.steps / self.spec.steps if self.spec.steps else self.simulator.queries / budget
        return replace(state, budget=budget, progress=min(progress, 1))

    def get_draws(self, state: LangevinState, rng: torch.Generator) -> Draws:
        x, tuning = state.estimate.point if state.estimate else state.x, state.tuning
        if tuning is None:
            reason = "sampler.max_time ran out before the first step, so these are initial points. Raise it."
            return Draws(
                x,
                {},
                {"estimator": "page", "steps": 0},
                checks=[Check("step_error", math.nan, MAX_VARIANCE_EXCESS, reason)],
            )
        if self.is_network:
            reason = (
                "With a network prior, the page estimator's samples understate the variance. If the "
                "simulator can return its outputs, use estimator: secant."
            )
            checks = [Check("spread", math.nan, 0, reason)]
        else:
            advice = (
                "Raise sampler.max_queries, sampler.steps or sampler.samples; for separate modes, use fors."
            )
            checks = [*check_mixing(state.halfway, x, advice), self._check_step_error(state, tuning)]
        settings = {"step_size": tuning.step_size, "batch": tuning.batch, "probe_size": tuning.probe_size}
        diagnostics = {"steps": state.steps, **settings}
        warnings = [] if checks[0].passed else [checks[0].reason]
        return Draws(x, {}, {"estimator": "page", **diagnostics}, warnings, checks=checks)

    def _check_step_error(self, state: LangevinState, tuning: LangevinTuning) -> Check:
        """Check the relative bias in the narrowest direction's variance. No step is Metropolis-adjusted."""
        excess = tuning.step_size * (tuning.max_curvature + tuning.gradient_variance) / 2
        if self.prior:
            sigma, alpha = self._compute_noise_level(tuning, state.steps, state.progress)
            smoothing_excess = max(0, sigma**2 - self.prior.sigma_min**2) * tuning.max_curvature
            excess += smoothing_excess + max(alpha * sigma**2 - 1, 0)
        reason = (
            "The steps were too large or too noisy, or the prior was still annealed, so variances may be "
            f"{excess:.0%} too large. Raise sampler.max_queries or sampler.steps, and leave the step size "
            "and the schedule at their defaults."
        )
        # The misfit sums the bias of all stiff directions, and must not shift by half its std.
        directions = tuning.curvature.trace / tuning.max_curvature
        return Check("step_error", excess, min(MAX_VARIANCE_EXCESS, (2 * directions) ** -0.5), reason)

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        spec = self.spec
        queries = spec.max_queries or self.count * self.queries_per_sample
        if spec.steps and spec.batch:
            step_queries = self._count_step_queries(spec.batch, spec.small_batch or max(1, spec.batch // 10))
            queries = int(min(spec.max_queries or math.inf, spec.steps * self.count * step_queries))
        steps = spec.steps or (NETWORK_STEPS if self.is_network else queries // self.count // 5)
        return CostEstimate(queries, steps * self.count if self.prior else 0, 80 * self.count * self.size)
