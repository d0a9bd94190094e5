"""`discrete-diffusion`: train a network to draw from R/Z, then correct its draws by their weights."""

import math
from dataclasses import field, replace

import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem, list_changed_keys
from zoapmc.errors import JobError, RunError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.categorical import initialize_weights
from zoapmc.samplers.clock import measure_seconds
from zoapmc.samplers.cost_estimate import CostEstimate
from zoapmc.samplers.discrete.buffers import EvaluatedStates
from zoapmc.samplers.discrete.checks import check_network, compute_check_values
from zoapmc.samplers.discrete.density import EvaluationCache, FlatDensity, TargetDensity
from zoapmc.samplers.discrete.design import TrainedSampler
from zoapmc.samplers.discrete.estimates import compute_metrics
from zoapmc.samplers.discrete.explorer import ChainExplorer
from zoapmc.samplers.discrete.learner import AdamOptimizer, AdamState, load_weights
from zoapmc.samplers.discrete.pairwise import PairwiseModel, count_queries
from zoapmc.samplers.discrete.plan import TrainingPlan, can_initialize_from_prior, choose_design, choose_plan
from zoapmc.samplers.discrete.settings import DiscreteSettings
from zoapmc.samplers.discrete.training import Trainer, TrainingBuffers, generate, propose, score_states
from zoapmc.samplers.sampler import Draws, Sampler, Status

STEP_COUNT = 25
MIN_QUERIES = 50
MIN_ESS = 50
POOR_FIT_WARNING = (
    "The network is not shown to fit the target closely, so log_z may be too low, and samples may miss "
    "modes or repeat. Raise sampler.max_queries or sampler.updates."
)


@renamed_from("Outcome", figures="check_values")
@stored
class DiscreteOutcome:
    samples: Tensor
    metrics: dict[str, float]
    warnings: list[str]
    check_values: dict[str, float] = field(default_factory=dict)


@renamed_from("DiscreteState", experience="buffers", answered="cache")
@stored
class DiscreteState:
    plan: TrainingPlan
    learner: AdamState
    buffers: TrainingBuffers
    model: PairwiseModel | None
    cache: EvaluationCache | None
    outcome: DiscreteOutcome | None = None


def get_sample_count(samples: int | None, problem: Problem) -> int:
    return samples or (8192 if math.prod(problem.unknown.shape) <= 64 else 1024)


def get_target_fingerprint(problem: Problem) -> dict[str, str]:
    return {
        key: text
        for key, text in problem.fingerprint().items()
        if key.split(".")[0] not in ("sampler", "seed")
    }


class DiscreteSampler(Sampler[DiscreteState]):
    def __init__(self, spec: DiscreteSettings, problem: Problem) -> None:
        self.spec, self.problem = spec, problem
        self.explorer = ChainExplorer(spec, problem)
        self.design = choose_design(spec, self.explorer)
        self.network = self.design.build(problem.device)
        self.count = get_sample_count(spec.samples, problem)
        self.proposals = max(3 * self.count, 16_384) if spec.correct else max(self.count, 4096)
        self.tries_pairwise_model = spec.surrogate and not self.explorer.known

    def init(self, rng: torch.Generator) -> DiscreteState:
        density = TargetDensity(self.problem)
        if (self.spec.max_queries or math.inf) < MIN_QUERIES:
            raise JobError(f"sampler.max_queries is too small: {self.spec.type} needs {MIN_QUERIES} to train")
        return self._start_training(density.find_model(rng) if self.tries_pairwise_model else None, rng)

    def _start_training(self, model: PairwiseModel | None, rng: torch.Generator) -> DiscreteState:
        density = TargetDensity(
            self.problem, None if model or self.explorer.known else EvaluationCache.create_empty(), model
        )
        plan = choose_plan(self.spec, self.explorer, self.design, density.remaining)
        chains, beta = self.explorer.start(plan.chains, density, rng)
        initialize_weights(self.network, rng)
        if self.explorer.base and can_initialize_from_prior(self.design, self.explorer):
            self.network.load_state_dict(self.explorer.base.state_dict())
        buffers = TrainingBuffers(chains, chains[:0], chains[:0], beta)
        return DiscreteState(plan, AdamOptimizer(self.network).state, buffers, model, density.cache)

    @torch.enable_grad()
    def step(self, state: DiscreteState, rng: torch.Generator) -> DiscreteState:
        plan, buffers = state.plan, state.buffers
        density = TargetDensity(self.problem, state.cache, state.model)
        learner = AdamOptimizer(self.network, state.learner)
        if buffers.cycle < plan.cycles:
            trainer = Trainer(self.spec, plan, self.network.train(), self.explorer, density)
            for _ in range(min(math.ceil(plan.cycles / STEP_COUNT), plan.cycles - buffers.cycle)):
                buffers = trainer.run_cycle(buffers, learner, rng)
            state = replace(state, learner=learner.state, buffers=buffers, cache=density.cache)
            checked = buffers.chains.x[: int(density.remaining_queries > 2 * STEP_COUNT)]
        else:
            outcome = self._draw_outcome(buffers.chains, density, rng)
            if state.model and outcome.check_values:
                unconfirmed = {"unconfirmed": float(density.remaining_queries < 1)}
                outcome = replace(outcome, check_values=outcome.check_values | unconfirmed)
            state, checked = replace(state, outcome=outcome), outcome.samples[:STEP_COUNT]
        if state.model and len(checked) and not density.confirms_model(checked):
            return self._start_training(None, rng)
        return state

    def _draw_outcome(
        self, chains: EvaluatedStates, density: TargetDensity, rng: torch.Generator
    ) -> DiscreteOutcome:
        network, known = self.network.eval(), self.explorer.known
        proposals = propose(network, density, self.proposals, rng)
        chains = chains.feasible if self.explorer.kernel != "none" else chains[:0]
        if not (proposals.feasible or chains):
            raise RunError(
                "Training found no state of positive density. Replace hard constraints by steep penalties, "
                "which guide the search, or raise sampler.max_queries"
            )
        target_draws = (
            EvaluatedStates.from_log_r(
                x := known.get_reference_samples(self.count), known.compute_log_density(x)
            )
            if known
            else chains
        )
        scored_draws = score_states(network, target_draws, rng) if target_draws else None
        metrics = compute_metrics(proposals, scored_draws)
        check_values = compute_check_values(proposals, scored_draws, metrics)
        ess = metrics["effective_samples"]
        # If the target's draws outweigh all the proposals together, the network does not cover them.
        is_fitted = ess >= MIN_ESS and (
            metrics.get("eubo", -math.inf) < metrics["log_z"] + math.log(len(proposals))
        )
        warnings = [] if is_fitted else [POOR_FIT_WARNING]
        if not self.spec.correct:
            return DiscreteOutcome(generate(network, self.count, rng)[0], metrics, warnings, check_values)
        if is_fitted or not chains:
            samples = proposals[proposals.resample(self.count, 1.0, rng)]
        else:
            samples = chains.tile_rows(self.count)
        if ess < self.count / 2 or not is_fitted:
            samples = self.explorer.move(
                EvaluatedStates.from_log_r(samples.x, samples.log_r), density, 4, density.remaining, 1.0, rng
            )
        return DiscreteOutcome(samples.x, metrics, warnings, check_values)

    def get_status(self, state: DiscreteState) -> Status:
        if state.outcome:
            return Status("done", 1.0)
        progress = state.buffers.cycle / (state.plan.cycles + 1)
        return Status("cooling" if progress < state.plan.anneal else "training", progress)

    def get_draws(self, state: DiscreteState, rng: torch.Generator) -> Draws:
        outcome = state.outcome
        if not outcome:
            load_weights(self.network, state.learner.weights)
            warning = (
                "Training stopped early: these are the unfinished network's own draws, not the target's."
            )
            outcome = DiscreteOutcome(generate(self.network.eval(), self.count, rng)[0], {}, [warning])
        diagnostics: dict[str, float | int | str | bool] = {
            "network": self.design.kind,
            "pairwise": state.model is not None,
            "updates": int(state.learner.step_counts[0]),
        }
        metrics, warnings = outcome.metrics, list(outcome.warnings)
        trained = TrainedSampler(
            self.design,
            state.learner.weights,
            metrics,
            outcome.warnings,
            get_target_fingerprint(self.problem),
            outcome.check_values,
        )
        if isinstance(old := self.problem.reused_model, TrainedSampler):
            diagnostics["model_reused"] = False
            changed = ", ".join(list_changed_keys(old.target, trained.target))
            warnings.append(f"sampler.reuse is for another target ({changed}), so a new network was trained.")
        checks = check_network(outcome.check_values, self.spec.correct)
        return Draws(outcome.samples.long(), metrics, diagnostics, warnings, trained, checks=checks)

    def extend(self, state: DiscreteState) -> DiscreteState:
        """Continue training from the annealed network, if the budget had limited the plan."""
        remaining = TargetDensity(self.problem).remaining
        unlimited, plan = (
            choose_plan(self.spec, self.explorer, self.design, n) for n in (math.inf, remaining)
        )
        if not state.outcome or state.model or vars(state.plan) == vars(unlimited) or remaining < MIN_QUERIES:
            return state
        buffers = replace(state.buffers, chains=state.buffers.chains.tile_rows(plan.chains), cycle=0)
        return replace(state, plan=replace(plan, anneal=0, warmup=0), buffers=buffers, outcome=None)

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        density = TargetDensity(self.problem)
        budget = density.remaining
        degree = density.detect_model_degree(rng) if self.tries_pairwise_model else None
        plan = choose_plan(self.spec, self.explorer, self.design, budget)
        moves = 1 if self.explorer.uses_cluster_moves else plan.sweeps * self.explorer.sites
        queries = plan.cycles * (plan.draw_count + plan.chains * moves) + self.proposals
        if degree:
            queries = count_queries(*density.size, degree) + 2 * STEP_COUNT
        findings = {
            "log-density": "pairwise, so training needs no queries" if degree else "queried throughout"
        }
        weights = sum(parameter.numel() for parameter in self.network.parameters())
        memory = 48 * weights + 16 * self.proposals * self.explorer.sites
        seconds = plan.cycles * self._time_cycle(plan, rng)
        return CostEstimate(int(min(queries, budget)), 0, memory, findings, compute_seconds=seconds)

    @torch.enable_grad()
    def _time_cycle(self, plan: TrainingPlan, rng: torch.Generator) -> float:
        density = FlatDensity(self.problem)
        chains, beta = self.explorer.start(plan.chains, density, rng)
        buffers = TrainingBuffers(chains, chains[:0], chains[:0], beta, cycle=plan.cycles // 2)
        trainer = Trainer(self.spec, plan, self.network.train(), self.explorer, density)
        return measure_seconds(
            lambda: trainer.run_cycle(buffers, AdamOptimizer(self.network), rng), rng.device
        )
