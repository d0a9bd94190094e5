"""The proximal sampler for a log-concave target: z ~ N(x, h), then x ~ p(x)·N(z; x, h) by FORS.

Chains run in unconstrained coordinates in which the target is nearly a standard normal.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.distributions.transforms import CatTransform, Transform

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError, RunError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.linalg import draw_normal
from zoapmc.result import Check
from zoapmc.samplers.clock import Clock
from zoapmc.samplers.cost_estimate import BYTES_PER_VALUE, CostEstimate
from zoapmc.samplers.fors.core import MAX_CLIP_RATE, ClipStatistics, StepSequence
from zoapmc.samplers.fors.settings import ForsSettings
from zoapmc.samplers.mixing import check_mixing
from zoapmc.samplers.sampler import Draws, Sampler, Status

STEPS_PER_ROUND = 4
"""The steps between two inspections of the chains."""
MAX_ROUNDS = 1000
"""If the job sets no budget."""
TYPICAL_ROUND_COUNT = 50
MIXING_TIME_COUNT = 4
"""The run's length. A mixing time ends when the chains have decorrelated from their state at its start."""
TUNING_MIXING_TIME_COUNT = 2
"""The first mixing times, during which the preconditioner adapts."""
TARGET_AUTOCORRELATION = 0.2
MAX_STEP_SIZE = 4.0
MIN_CURVATURE = 1 / 256
"""Where the density is flat, this keeps the preconditioner within four times the chains' std."""
MAX_NONFINITE_ROUNDS = 20
"""The rounds that may meet a non-finite log density before the run fails."""


@renamed_from("Cloud")
@stored
class ProximalChains:
    x: Tensor
    log_density: Tensor
    score: Tensor


@renamed_from("Frame", centre="center", root="factor", slope="mean_score")
@stored
class Preconditioner:
    """x = center + y·factor, and the score in y is about mean_score − y. A diagonal factor is a vector."""

    center: Tensor
    factor: Tensor
    mean_score: Tensor

    @classmethod
    def fit(cls, chains: ProximalChains) -> "Preconditioner":
        """Fit the geometric mean of two covariances: the chains', and the inverse of their scores'.

        For a Gaussian target that is exact, wherever the chains are.
        """
        count, size = chains.x.shape
        if 1 < size <= count // 2:
            covariance = chains.x.T.cov()
            factor = torch.linalg.cholesky(covariance + 1e-10 * covariance.diag().diag()).T
            curvatures, axes = torch.linalg.eigh((chains.score @ factor.T).T.cov())
            factor = (axes * (curvatures.clamp(min=0) + MIN_CURVATURE) ** -0.25).T @ factor
        else:
            factor = chains.x.std(0) * (chains.x.var(0) * chains.score.var(0) + MIN_CURVATURE) ** -0.25
        preconditioner = cls(chains.x.mean(0), factor, chains.score.mean(0))
        return replace(preconditioner, mean_score=preconditioner.whiten_score(preconditioner.mean_score))

    def unwhiten(self, y: Tensor) -> Tensor:
        return self.center + (y @ self.factor if self.factor.ndim == 2 else y * self.factor)

    def whiten(self, x: Tensor) -> Tensor:
        x = x - self.center
        return torch.linalg.solve(self.factor, x, left=False) if self.factor.ndim == 2 else x / self.factor

    def whiten_score(self, score: Tensor) -> Tensor:
        return score @ self.factor.T if self.factor.ndim == 2 else score * self.factor


@renamed_from(
    "ProximalState",
    cloud="chains",
    lap_start="reference_chains",
    frame="preconditioner",
    laps="mixing_times",
    holes="nonfinite_rounds",
    coins="clipping",
    is_spent="is_budget_exhausted",
    tuned="tuned_x",
)
@stored
class ProximalState:
    chains: ProximalChains
    reference_chains: ProximalChains
    preconditioner: Preconditioner
    step_size: float
    mixing_times: int = 0
    rounds: int = 0
    nonfinite_rounds: int = 0
    clipping: ClipStatistics = ClipStatistics()
    """Since the preconditioner last adapted."""
    is_budget_exhausted: bool = False
    tuned_x: Tensor | None = None
    """The chains when the preconditioner last adapted."""
    convexity: float = 0.0
    """The largest violation of log-concavity at a replaced chain."""


class _BudgetExhaustedError(Exception):
    """The budget ran out within a round."""


class _NonfiniteDensityError(Exception):
    """The log density or its gradient is not finite at a queried point."""


class _Target:
    """The log density in unconstrained coordinates."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        parts = problem.unknown.parts
        self.constrain = CatTransform(
            [_build_bijection(part.spec.bounds) for part in parts], 1, [p.size for p in parts]
        )

    def __call__(self, x: Tensor) -> ProximalChains:
        if len(x) > self.problem.simulator.remaining_queries:
            raise _BudgetExhaustedError
        with torch.enable_grad():
            unconstrained = x.detach().requires_grad_()
            latent = self.constrain(unconstrained)
            log_density = self.constrain.log_abs_det_jacobian(unconstrained, latent).sum(1)
            log_density = log_density - self.problem.likelihood.compute_misfit(
                self.problem.simulator.evaluate_with_grad(latent)
            )
            (score,) = torch.autograd.grad(log_density.sum(), unconstrained)
        if not bool((log_density + score.sum(1)).isfinite().all()):
            raise _NonfiniteDensityError
        return ProximalChains(x, log_density.detach(), score)

    def measure_convexity(self, chains: ProximalChains, rows: Tensor) -> float:
        """Return how far the best chain is above the tangents at `rows`, relative to its height over them."""
        with torch.enable_grad():
            unconstrained = chains.x.detach().requires_grad_()
            x = self.constrain(unconstrained)
            log_jacobian = self.constrain.log_abs_det_jacobian(unconstrained, x)
            log_jacobian_gradient = torch.autograd.grad(
                log_jacobian.sum() + 0 * unconstrained.sum(), unconstrained
            )[0]
        log_density = chains.log_density - log_jacobian.sum(1)
        score = (chains.score - log_jacobian_gradient) / log_jacobian.exp()
        best = log_density.argmax()
        gap = log_density[best] - log_density
        excess = (gap - (score * (x[best] - x)).sum(1)) / (1 + gap)
        return float(excess[rows].nan_to_num(0, 0, 0).max()) if len(rows) else 0.0


def _build_bijection(bounds: tuple[float, float] | None) -> Transform:
    low, high = bounds or (-math.inf, math.inf)
    region: constraints.Constraint
    if math.isfinite(low):
        region = constraints.interval(low, high) if math.isfinite(high) else constraints.greater_than(low)
    else:
        region = constraints.less_than(high) if math.isfinite(high) else constraints.real
    return biject_to(region)  # type: ignore[no-any-return]


class _ProximalSteps(StepSequence):
    steps = STEPS_PER_ROUND

    def __init__(self, target: _Target, preconditioner: Preconditioner, step_size: float) -> None:
        self.target, self.preconditioner, self.step_size = target, preconditioner, step_size

    def choose_anchor(self, x: Tensor, step: Tensor, rng: torch.Generator) -> Tensor:
        """Return the proximal point of z under the preconditioner's Gaussian approximation."""
        z = x + math.sqrt(self.step_size) * draw_normal(x, rng)
        return (z + self.step_size * self.preconditioner.mean_score) / (1 + self.step_size)

    def compute_score(self, x: Tensor, step: Tensor, is_anchor: Tensor) -> Tensor:
        return self.preconditioner.whiten_score(self.target(self.preconditioner.unwhiten(x)).score)

    def get_proposal_variances(self, step: Tensor) -> tuple[Tensor, Tensor]:
        ones = self.preconditioner.center.new_ones(len(step), 1)
        return self.step_size * ones, ones

    def compute_proposal_mean(self, anchor: Tensor, score: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        shift = eta / (1 + eta) * (score - self.preconditioner.mean_score + anchor)
        return anchor + shift, score - shift


class Proximal(Sampler[ProximalState]):
    def __init__(self, problem: Problem, spec: ForsSettings, default_sample_count: int) -> None:
        self.problem, self.factory, self.target = problem, spec.factory, _Target(problem)
        self.spec = spec
        self.default_sample_count = default_sample_count
        self.clock = Clock(problem.simulator, spec.max_time)
        self.queries_per_round = 1 + STEPS_PER_ROUND * self.factory.cost
        self.count = self._choose_chain_count(spec.max_queries or math.inf)
        self.max_rounds = math.inf if spec.max_queries else MAX_ROUNDS
        if (spec.max_queries or math.inf) < (
            min_queries := math.ceil(MIXING_TIME_COUNT * self.queries_per_round * self.count)
        ):
            raise JobError(
                f"fors needs sampler.max_queries of at least {min_queries} for {self.count} chains"
            )

    def _choose_chain_count(self, queries: float) -> int:
        affordable = max(queries / (TYPICAL_ROUND_COUNT * self.queries_per_round), 32)
        return max(self.spec.samples or 0, int(min(self.default_sample_count, affordable)))

    def init(self, rng: torch.Generator) -> ProximalState:
        size = self.problem.unknown.size
        x = torch.randn(self.count, size, generator=rng, dtype=torch.float64, device=rng.device)
        try:
            if self.spec.max_time:
                self.clock.measure_query_time(lambda count: self.target(x[:count]), self.count)
                remaining_queries = self.problem.simulator.remaining_queries
                x = x[
                    : int(
                        min(
                            self._choose_chain_count(remaining_queries),
                            max(remaining_queries / (MIXING_TIME_COUNT * self.queries_per_round), 4),
                        )
                    )
                ]
            chains = self.target(x)
        except _NonfiniteDensityError:
            raise self._build_nonfinite_error() from None
        except _BudgetExhaustedError:
            raise RunError("sampler.max_time ran out before the first step") from None
        except (JobError, RunError) as error:
            if self.problem.simulator.has_succeeded and "autograd" not in str(error):
                raise
            raise JobError(
                "fors needs a log-density written in torch, whose gradient autograd can take. For queries "
                f"alone, use zo-apmc. {self.problem.simulator.failure_message}".strip()
            ) from None
        return ProximalState(chains, chains, Preconditioner.fit(chains), 0.5 / math.sqrt(size))

    def _build_nonfinite_error(self) -> RunError:
        return RunError(
            "fors needs a finite log-density and gradient everywhere within unknown.bounds. Give the "
            f"bounds of its support, or use zo-apmc. {self.problem.simulator.failure_message}".strip()
        )

    def step(self, state: ProximalState, rng: torch.Generator) -> ProximalState:
        state = replace(
            state, rounds=state.rounds + 1, is_budget_exhausted=state.rounds + 1 >= self.max_rounds
        )
        preconditioner = state.preconditioner
        try:
            sequence = _ProximalSteps(self.target, preconditioner, state.step_size)
            y, clipping = self.factory.run(sequence, preconditioner.whiten(state.chains.x), rng)
            if clipping.clip_rate > MAX_CLIP_RATE:
                return replace(state, step_size=state.step_size / 3)
            chains = self.target(preconditioner.unwhiten(y))
        except (
            _BudgetExhaustedError
        ):  # the rows that finished first are a biased sample, so the round is discarded
            return replace(state, is_budget_exhausted=True)
        except _NonfiniteDensityError:
            if (
                state.nonfinite_rounds >= MAX_NONFINITE_ROUNDS
                or state.mixing_times >= TUNING_MIXING_TIME_COUNT
            ):
                raise self._build_nonfinite_error() from None
            return replace(state, step_size=state.step_size / 3, nonfinite_rounds=state.nonfinite_rounds + 1)

        state = replace(state, step_size=min(MAX_STEP_SIZE, state.step_size * clipping.step_factor))
        if state.mixing_times >= TUNING_MIXING_TIME_COUNT:
            return _count_mixing_times(replace(state, chains=chains, clipping=state.clipping + clipping))
        rows = _replace_outliers(chains)
        replaced = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        state = replace(
            state, convexity=max(state.convexity, self.target.measure_convexity(chains, replaced))
        )
        chains = ProximalChains(chains.x[rows], chains.log_density[rows], chains.score[rows])
        return _count_mixing_times(
            replace(
                state,
                chains=chains,
                preconditioner=Preconditioner.fit(chains),
                clipping=clipping,
                tuned_x=chains.x,
            )
        )

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        typical_queries = TYPICAL_ROUND_COUNT * self.count * self.queries_per_round
        queries = int(min(self.problem.simulator.remaining_queries, typical_queries))
        return CostEstimate(queries, 0, BYTES_PER_VALUE * self.count * self.problem.unknown.size)

    def get_status(self, state: ProximalState) -> Status:
        stage = "tuning" if state.mixing_times < TUNING_MIXING_TIME_COUNT else "sampling"
        fraction = 1.0 if state.is_budget_exhausted else state.mixing_times / MIXING_TIME_COUNT
        return Status(stage, fraction, -float(state.chains.log_density.median()))

    def extend(self, state: ProximalState) -> ProximalState:
        return replace(state, is_budget_exhausted=False)

    def get_draws(self, state: ProximalState, rng: torch.Generator) -> Draws:
        advice = "Raise sampler.max_queries; or, if the target has several modes, use zo-apmc."
        not_converged = f"The chains had not converged, so the samples may be wrong. {advice}"
        not_concave = (
            "The target is not log-concave, and chains of low density were replaced, so a mode or a tail may "
            "be lost. Use zo-apmc."
        )
        x = state.chains.x
        checks = [
            Check(
                "laps_left",
                MIXING_TIME_COUNT - state.mixing_times,
                MIXING_TIME_COUNT - TUNING_MIXING_TIME_COUNT - 1,
                not_converged,
            ),
            state.clipping.check,
            Check("convexity", state.convexity, 0.1, not_concave),
            *check_mixing(x if state.tuned_x is None else state.tuned_x, x, advice),
        ]
        steps = STEPS_PER_ROUND * state.rounds
        diagnostics = {"clip_rate": state.clipping.clip_rate, "steps": steps, "step_size": state.step_size}
        warnings = [not_converged] if state.mixing_times < TUNING_MIXING_TIME_COUNT else []
        return Draws(
            self.target.constrain(x[: self.spec.samples]), {}, {**diagnostics}, warnings, checks=checks
        )


def _replace_outliers(chains: ProximalChains) -> Tensor:
    """Return indices that replace outliers, up to half of the chains, by the chains of highest density.

    Under a log-concave density, the drop in log density from the mode has mean and variance of at most d.
    """
    count, size = chains.x.shape
    min_log_density = chains.log_density.max() - (size + 6 * math.sqrt(size) + 15)
    excess_variance_count = count // 4 if chains.log_density.var() > 3 * size + 2 else 0
    outlier_count = min(
        count // 2, max(excess_variance_count, int((chains.log_density < min_log_density).sum()))
    )
    order, rows = chains.log_density.argsort(), torch.arange(count, device=chains.x.device)
    rows[order[:outlier_count]] = order[count - outlier_count :]
    return rows


def _count_mixing_times(state: ProximalState) -> ProximalState:
    """Count a completed mixing time. One over which the mean log density drifted resets the count."""
    current, reference = state.chains, state.reference_chains
    first, second = ((chains.x - chains.x.mean(0)) / chains.x.std(0) for chains in (current, reference))
    if float((first * second).mean()) > TARGET_AUTOCORRELATION:
        return state
    drift = (current.log_density.mean() - reference.log_density.mean()).abs()
    is_stationary = bool(drift <= 4 * (2 * current.log_density.var() / len(current.x)).sqrt())
    return replace(
        state, reference_chains=current, mixing_times=state.mixing_times + 1 if is_stationary else 0
    )
