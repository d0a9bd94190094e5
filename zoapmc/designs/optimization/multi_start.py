"""Optimisation from independent starts, until another start is unlikely to find a new mode."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zoapmc.designs.optimization.optimizer import Mode, Optimizer, compute_cost_tolerance
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.formats.state import stored
from zoapmc.models.dataset import Dataset
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import Probes, QueryDesign

MAX_UNSEEN_MODE_PROBABILITY = 1 / 3
MISFIT_PSEUDO_COUNT = 2.5
"""Outputs that fit show that no mode is much better. A bare misfit cannot, so it is given unseen modes."""
MAX_CANDIDATE_COUNT = 32
"""The prior draws among which starts are chosen."""
MIN_TRAILING_REDUCTION = 0.5
"""For a bare misfit, a start that trails the best mode ends after a step that gains less than this."""
HILL_VALLEY_FRACTIONS = (0.25, 0.5, 0.75)
RIDGE_TEST_COUNT = 16
MAX_POOR_VISIT_COUNT = 3
"""A mode that fits poorly is accepted once this many starts have ended there."""


@stored
class MultiStartState:
    queue: Dataset
    """The remaining starting points, in order. An output is NaN until it has been evaluated."""
    initial_query_count: int
    current: Any = None
    """The optimiser's state for the running start."""
    last_tested_point: Tensor | None = None
    """Where the running start made its last hill-valley test."""
    modes: tuple[Mode[Any], ...] = ()
    """The modes that may matter, best first."""
    start_count: int = 0
    is_finished: bool = False


def estimate_unseen_mode_probability(problem: InverseProblem, state: MultiStartState) -> float:
    """Return the Good-Turing estimate of the probability that one more start would find a new mode."""
    singleton_count = sum(mode.visit_count == 1 for mode in state.modes)
    if problem.has_residuals:
        return singleton_count / sum(mode.visit_count for mode in state.modes)
    return (singleton_count + MISFIT_PSEUDO_COUNT) / state.start_count


def needs_more_starts(problem: InverseProblem, state: MultiStartState) -> bool:
    mode_count = len(state.modes)
    has_few_starts = not problem.has_residuals and mode_count > 1 and state.start_count < 8 + 4 * mode_count
    return has_few_starts or estimate_unseen_mode_probability(problem, state) > MAX_UNSEEN_MODE_PROBABILITY


def compute_poor_chi2(problem: InverseProblem) -> float:
    """Return the reduced χ² above which a mode may be a local optimum."""
    return 1.5 + 4 * math.sqrt(2 / problem.output_size)


@dataclass(frozen=True)
class MultiStart:
    optimizer: Optimizer[Any]
    max_confirmation_queries: float
    """The query count up to which starts are made only to confirm the modes. A poor fit may exceed it."""
    expected_chi2: float = 1.0

    @property
    def problem(self) -> InverseProblem:
        return self.optimizer.context.problem

    @property
    def cost_range(self) -> float:
        """A mode whose cost exceeds the best one's by more than this does not matter."""
        return 10 + self.problem.input_size / 2

    def initialize(self, candidates: Dataset) -> MultiStartState:
        """Return the state that starts from the best of `candidates`, then from typical prior draws."""
        costs = self._compute_costs(candidates.points, candidates.outputs)
        rows = costs.argsort(stable=True)[: int(costs.isfinite().sum())]
        if (density := self.optimizer.density) and self.problem.optional_prior:
            rows = torch.cat([rows[:1], rows[1:][density.is_typical(candidates.points[rows[1:]])]])
        return MultiStartState(candidates.select_rows(rows), self.optimizer.context.budget.spent)

    def draw_candidates(self) -> QueryDesign[Dataset]:
        count = int(max(1, min(MAX_CANDIDATE_COUNT, self.optimizer.context.budget.remaining / 20)))
        points = draw_prior_points(self.problem, count, self.optimizer.context.rng)
        return Dataset(points, (yield points))

    def step(self, state: MultiStartState) -> QueryDesign[MultiStartState]:
        """Run one iteration of the current start, or begin the next one."""
        budget = self.optimizer.context.budget
        if state.is_finished or budget.remaining < self.optimizer.iteration_query_count:
            state = (yield from self._record(state, state.current)) if state.current else state
            return replace(state, is_finished=True)
        if state.current is None:
            return (yield from self._begin_start(state))
        previous, current = state.current, (yield from self.optimizer.iterate(state.current))
        state = replace(state, current=current)
        if not current.has_converged and current.point is not previous.point:
            state, current = yield from self._end_trailing_start(state, previous)
        if not current.has_converged:
            return state
        state = yield from self._record(state, current)
        return replace(state, is_finished=not self._should_start_again(state))

    def _compute_costs(self, points: Tensor, outputs: Tensor) -> Tensor:
        if density := self.optimizer.density:
            return density.compute_cost(points, outputs)
        return self.problem.likelihood.compute_misfit(outputs).nan_to_num(math.inf, math.inf)

    def _begin_start(self, state: MultiStartState) -> QueryDesign[MultiStartState]:
        queue = (
            state.queue
            if len(state.queue.points)
            else self.initialize((yield from self.draw_candidates())).queue
        )
        points, outputs = queue.points[:1], queue.outputs[:1]
        outputs = (yield points) if bool(outputs.isnan().any()) else outputs
        state = replace(state, queue=queue.select_rows(slice(1, None)))
        if not bool(self._compute_costs(points, outputs).isfinite().any()):
            return state
        current = yield from self.optimizer.start(
            points[0], outputs[0], state.modes[0].state if state.modes else None
        )
        return replace(state, current=current, last_tested_point=points[0])

    def _end_trailing_start(
        self, state: MultiStartState, previous: Any
    ) -> QueryDesign[tuple[MultiStartState, Any]]:
        """Mark the current start as converged if it leads to a known mode, or cannot reach the best cost."""
        current, budget = state.current, self.optimizer.context.budget
        if not (state.modes and self.optimizer.density and state.last_tested_point is not None):
            return state, current
        old_cost, cost = (
            float(self._compute_costs(s.point[None], s.output[None])) for s in (previous, current)
        )
        if cost < state.modes[0].cost - compute_cost_tolerance(self.problem.input_size):
            return state, current
        is_competitive = cost < state.modes[0].cost + self.cost_range and self.problem.has_residuals
        is_affordable = (
            is_competitive or budget.spent < self.max_confirmation_queries or self._is_poor(state.modes[0])
        )
        has_stagnated = not self.problem.has_residuals and old_cost - cost < MIN_TRAILING_REDUCTION
        is_inside = any(self._contains(mode, current.point, cost) for mode in state.modes)
        if is_inside or has_stagnated or not is_affordable:
            return state, replace(current, has_converged=True)
        origin = state.last_tested_point
        nearer = [
            mode
            for mode in state.modes
            if mode.compute_distance(current.point) < mode.compute_distance(origin) / 2
        ]
        if not 0 < len(nearer) * len(HILL_VALLEY_FRACTIONS) <= budget.remaining:
            return state, current
        reached = yield from self._test_hill_valley(current.point, cost, nearer)
        current = replace(reached[0].state, has_converged=True) if len(reached) == 1 else current
        return replace(state, last_tested_point=state.current.point), current

    def _test_hill_valley(
        self, point: Tensor, cost: float, modes: list[Mode[Any]]
    ) -> QueryDesign[list[Mode[Any]]]:
        """Return the modes to which the cost falls all along a straight line (Ursem 1999)."""
        ends = torch.stack([mode.mean for mode in modes])
        points = torch.lerp(point, ends[:, None], ends.new_tensor(HILL_VALLEY_FRACTIONS)[:, None]).flatten(
            0, 1
        )
        lines = self._compute_costs(points, (yield Probes(points))).view(len(modes), -1).tolist()
        profiles = (
            point.new_tensor([cost, *line, mode.cost]) for mode, line in zip(modes, lines, strict=True)
        )
        return [
            mode for mode, profile in zip(modes, profiles, strict=True) if bool((profile.diff() < 0).all())
        ]

    def _contains(self, mode: Mode[Any], point: Tensor, cost: float) -> bool:
        """Return True if `point` is as near to `mode`, in distance and in cost, as the mode's samples are."""
        size = self.problem.input_size
        typical = size + 2 * math.sqrt(size)
        return (
            mode.compute_distance(point) ** 2 < typical
            and -compute_cost_tolerance(size) < cost - mode.cost < typical / 2
        )

    def _record(self, state: MultiStartState, result: Any) -> QueryDesign[MultiStartState]:
        """Count a start towards the mode that no ridge separates it from, and drop far worse modes."""
        new = self.optimizer.summarize(result)
        state = replace(state, current=None, start_count=state.start_count + 1)
        comparable_modes = [mode for mode in state.modes if abs(mode.cost - new.cost) < self.cost_range]
        same = kept = next((mode for mode in state.modes if self._contains(mode, new.mean, new.cost)), None)
        same = same or (yield from self._find_connected_mode(new, comparable_modes))
        if same:
            new = replace(
                kept or min(same, new, key=lambda mode: mode.cost), visit_count=same.visit_count + 1
            )
        modes = sorted([new, *(mode for mode in state.modes if mode is not same)], key=lambda mode: mode.cost)
        modes = [mode for mode in modes if mode.cost <= modes[0].cost + self.cost_range]
        if not same and new in modes:
            state = replace(
                state, queue=(yield from self._reorder_queue(state.queue, new, bool(comparable_modes)))
            )
        return replace(state, modes=tuple(modes))

    def _find_connected_mode(
        self, new: Mode[Any], comparable_modes: list[Mode[Any]]
    ) -> QueryDesign[Mode[Any] | None]:
        if not (
            self.optimizer.density
            and 0 < len(comparable_modes) <= self.optimizer.context.budget.counter.available
        ):
            return None
        midpoints = (torch.stack([mode.mean for mode in comparable_modes]) + new.mean) / 2
        end_costs = midpoints.new_tensor([max(mode.cost, new.cost) for mode in comparable_modes])
        barrier, index = (self._compute_costs(midpoints, (yield Probes(midpoints))) - end_costs).min(0)
        return comparable_modes[index] if barrier < self.cost_range / 2 else None

    def _reorder_queue(
        self, queue: Dataset, mode: Mode[Any], has_comparable_modes: bool
    ) -> QueryDesign[Dataset]:
        """Put first the starts most likely to find another mode: the mirror image of `mode` about the prior's
        mean, since symmetric simulators are common, and for a bare misfit those behind the highest ridges."""
        if not (density := self.optimizer.density):
            return queue
        head = queue.select_rows(slice(RIDGE_TEST_COUNT))
        if (
            not self.problem.has_residuals
            and 0 < len(head.points) <= self.optimizer.context.budget.remaining / 4
        ):
            midpoints = (head.points + mode.mean) / 2
            barriers = self._compute_costs(midpoints, (yield Probes(midpoints))) - mode.cost
            ratios = (barriers / (self._compute_costs(head.points, head.outputs) - mode.cost)).nan_to_num(0)
            head = head.select_rows(ratios.argsort(descending=True, stable=True))
        queue = head.append(queue.points[RIDGE_TEST_COUNT:], queue.outputs[RIDGE_TEST_COUNT:])
        if not (has_comparable_modes or self.problem.has_residuals):
            return queue
        mirrored = self.problem.unknown.reflect(2 * density.mean - mode.mean)[None]
        return Dataset(mirrored, torch.full_like(self.problem.data[None], math.nan)).append(
            queue.points, queue.outputs
        )

    def _is_poor(self, mode: Mode[Any]) -> bool:
        if not self.problem.has_residuals or mode.visit_count >= MAX_POOR_VISIT_COUNT:
            return False
        return (
            self.problem.compute_chi2(mode.state.output)
            > compute_poor_chi2(self.problem) * self.expected_chi2
        )

    def _should_start_again(self, state: MultiStartState) -> bool:
        budget = self.optimizer.context.budget
        expected_queries = 0.7 * (budget.spent - state.initial_query_count) / state.start_count
        if budget.remaining < max(expected_queries, self.optimizer.iteration_query_count):
            return False
        is_affordable = budget.spent + expected_queries < self.max_confirmation_queries
        return self._is_poor(state.modes[0]) or (is_affordable and needs_more_starts(self.problem, state))
