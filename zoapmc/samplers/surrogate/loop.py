"""The sampler's loop. It alone calls the simulator, and it owns the dataset and the budget."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.designs.context import DesignContext, Options
from zoapmc.designs.finite_differences import SimulatorFailure
from zoapmc.errors import JobError, RunError
from zoapmc.formats.state import restore_transients
from zoapmc.models.dataset import Dataset
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.numerics.devices import get_total_memory
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import DryRunFinished, Probes, QueryBudget, QueryCounter
from zoapmc.samplers.cost_estimate import CostEstimate
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.settings import ZoApmcSettings
from zoapmc.samplers.surrogate import outcome
from zoapmc.samplers.surrogate.cost import estimate_total_cost
from zoapmc.samplers.surrogate.migration.checkpoints import migrate_state
from zoapmc.samplers.surrogate.migration.jacobians import migrate_jacobian
from zoapmc.samplers.surrogate.migration.records import LegacyRecord
from zoapmc.samplers.surrogate.plan import STRATEGIES
from zoapmc.samplers.surrogate.round_size import limit_budget
from zoapmc.samplers.surrogate.rounds import advance_state
from zoapmc.samplers.surrogate.state import SurrogateState

MIN_QUERY_COUNT = 16
MIN_TIMED_QUERY_COUNT = 12
"""The first queries pay for start-up, so they overstate the time of one."""
State = SurrogateState | LegacyRecord


class SurrogateSampler(Sampler[State]):
    def __init__(self, problem: Problem, spec: ZoApmcSettings) -> None:
        self.spec, self.simulator, self.saved_model = spec, problem.simulator, problem.reused_model
        if (spec.max_queries or math.inf) < MIN_QUERY_COUNT + self.simulator.reserved_queries:
            raise JobError(
                f"sampler.max_queries should be at least {MIN_QUERY_COUNT + self.simulator.reserved_queries}"
            )
        max_bytes = int(min(spec.max_memory_gb * 2**30, get_total_memory(problem.device) / 4))
        measurement, align = self.simulator.measurement, self.simulator.backend.align_samples
        self.problem = InverseProblem(
            problem.unknown, problem.prior, measurement, problem.device, max_bytes, align
        )
        saved = problem.reused_model
        if isinstance(saved, LegacyRecord) and saved.class_name == "Model" and self.problem.has_residuals:
            saved = migrate_jacobian(saved, self.problem)
        self.options = Options(
            spec.get_default_sample_count(problem),
            spec.samples,
            spec.steps,
            spec.probe_size,
            spec.sparse,
            spec.estimator == "exact",
            bool(spec.max_queries or spec.max_time),
            saved if isinstance(saved, JacobianEstimate) else None,
        )
        self._restore_transients(self.options.saved_jacobian)
        self.counter = QueryCounter()
        self.dataset = Dataset.create_empty(self.problem)

    def init(self, rng: torch.Generator) -> State:
        """Advance until the state holds something that queries have paid for."""
        state = SurrogateState(Dataset.create_empty(self.problem))
        while state.phase == "proposing" and not (state.jacobian or len(state.dataset.points)):
            state = self.step(state, rng)
        return state

    def step(self, state: State, rng: torch.Generator) -> SurrogateState:
        state = self._load(state)
        design = advance_state(self._build_context(state, rng), state)
        try:
            request = next(design)
            while True:
                request = design.send(self._evaluate(request))
        except StopIteration as stop:
            advanced: SurrogateState = stop.value
        except SimulatorFailure:
            if not self.simulator.has_succeeded:
                raise self.simulator.build_failure_error() from None
            message = "The simulator fails at and around a point that the prior finds likely."
            raise RunError(f"{message} {self.simulator.failure_message}") from None
        dataset = replace(advanced.dataset, points=self.dataset.points, outputs=self.dataset.outputs)
        return replace(advanced, dataset=dataset)

    def get_status(self, state: State) -> Status:
        state = self._load(state)
        if state.phase == "done":
            return Status("done", 1.0, state.chi2)
        if state.phase != "proposing" and not state.is_draft:
            return Status("sampling", 0.8, state.chi2)
        expected = min(self.spec.max_queries or math.inf, 4 * self.problem.input_size + 500)
        stage = (state.strategy or "starting") if state.phase == "proposing" else "learning"
        return Status(
            stage, 0.8 * self.simulator.queries / (self.simulator.queries + expected / 4), state.chi2
        )

    def extend(self, state: State) -> State:
        return replace(self._load(state), phase="resuming")

    def get_draws(self, state: State, rng: torch.Generator) -> Draws:
        state = self._load(state)
        posterior = outcome.get_latest_posterior(self._build_context(state, rng), state)
        warnings = outcome.collect_warnings(self.problem, state)
        if self.saved_model is not None and not state.diagnostics.get("model_reused"):
            warnings.append("The saved model does not predict this simulator, so a new one was built.")
        expected_chi2 = (
            state.properties.compute_expected_chi2(self.problem.likelihood) if state.properties else 1
        )
        return Draws(
            posterior.samples,
            diagnostics={"estimator": self.spec.estimator or "secant"}
            | outcome.collect_diagnostics(state, posterior),
            warnings=warnings,
            reusable_model=self._select_saved_model(state),
            simulator_noise_std=math.sqrt(expected_chi2 - 1),
            checks=outcome.collect_checks(self.problem, state, posterior),
            handles_integers=bool(state.model and state.model.normalization),
        )

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        """Run the loop until a design announces its cost."""
        state, announcement = SurrogateState(self.dataset), DryRunFinished(0, "")
        self.counter.is_dry_run = True
        try:
            while state.phase == "proposing":
                state = self.step(state, rng)
        except DryRunFinished as finished:
            announcement = finished
        findings = state.properties.describe() if state.properties else {}
        if announcement.finding and not (
            state.properties and state.properties.is_quantized and state.properties.is_linear
        ):
            findings["structure"] = announcement.finding
        strategy = STRATEGIES[state.strategy or next(iter(STRATEGIES))]
        context = limit_budget(self._build_context(state, rng), state, strategy)
        cost = estimate_total_cost(context, state, strategy, announcement.query_count)
        return replace(cost, queries=cost.queries + self.simulator.reserved_queries, findings=findings)

    def _load(self, state: State) -> SurrogateState:
        state = migrate_state(state, self.problem) if isinstance(state, LegacyRecord) else state
        self._restore_transients(state)
        return state

    def _restore_transients(self, value: object) -> None:
        basis = self.problem.prior.spectrum.basis if self.problem.has_residuals else None
        restore_transients(
            value, unknown=self.problem.unknown, prior_basis=basis, traced_operator=None, surrogate=None
        )

    def _build_context(self, state: SurrogateState, rng: torch.Generator) -> DesignContext:
        self.dataset = state.dataset
        self._update_counter()
        budget = QueryBudget(self.counter, self.counter.spent + self.counter.available)
        return DesignContext(self.problem, self.options, budget, rng, lambda: self.dataset)

    def _update_counter(self) -> None:
        self.counter.spent, self.counter.available = self.simulator.queries, self.simulator.remaining_queries
        if self.simulator.queries >= MIN_TIMED_QUERY_COUNT:
            self.counter.seconds_per_query = self.simulator.rounded_seconds_per_query

    def _evaluate(self, request: Tensor | Probes) -> Tensor:
        """Return the outputs for a design's request. Points beyond `max_queries` count as failed."""
        points = request.points if isinstance(request, Probes) else request
        if points.requires_grad:
            outputs = self.simulator.evaluate_with_grad(points)
        else:
            count = int(min(len(points), self.simulator.remaining_budget))
            outputs = self.simulator(points[:count])
            if not isinstance(request, Probes):
                self.dataset = self.dataset.append(points[:count], outputs)
            if count < len(points):
                outputs = torch.nn.functional.pad(outputs, (0, 0, 0, len(points) - count), value=math.nan)
        self._update_counter()
        return outputs

    def _select_saved_model(self, state: SurrogateState) -> object | None:
        """Return the linear model to save. An unchanged one is the object that was loaded."""
        jacobian, saved = state.jacobian, self.options.saved_jacobian
        if not (jacobian and jacobian.properties.is_linear and jacobian.rank) or self.options.uses_autograd:
            return None
        is_unchanged = (
            state.diagnostics.get("model_reused") and saved and saved.probed_count == jacobian.probed_count
        )
        return self.saved_model if is_unchanged else jacobian
