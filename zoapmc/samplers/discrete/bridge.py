"""`discrete-bridge`: a Schrödinger bridge from examples to a density, by iterative proportional fitting."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.categorical import initialize_weights
from zoapmc.result import Check
from zoapmc.samplers.clock import measure_seconds
from zoapmc.samplers.cost_estimate import CostEstimate
from zoapmc.samplers.discrete import losses
from zoapmc.samplers.discrete.buffers import EvaluatedStates
from zoapmc.samplers.discrete.checks import check_bridge
from zoapmc.samplers.discrete.density import FlatDensity, TargetDensity
from zoapmc.samplers.discrete.explorer import ChainExplorer, compute_beta
from zoapmc.samplers.discrete.learner import AdamOptimizer, AdamState, compute_learning_rate, load_weights
from zoapmc.samplers.discrete.networks.uniform import Chain
from zoapmc.samplers.discrete.settings import BridgeSettings
from zoapmc.samplers.sampler import Draws, Sampler, Status

UPDATES_PER_CYCLE = 10
"""Updates that share one set of trajectories."""


@renamed_from("BridgeState", first_power="initial_beta", arrivals="terminal_log_r")
@stored
class BridgeState:
    forward: AdamState
    backward: AdamState
    chains: EvaluatedStates
    initial_beta: float
    round: int = 0
    terminal_log_r: Tensor | None = None
    """log R at the ends of the latest trajectories from the examples."""


class Bridge(Sampler[BridgeState]):
    """A step is a round: fit the backward chain to the forward one, then the forward chain to R."""

    def __init__(self, spec: BridgeSettings, problem: Problem) -> None:
        self.spec, self.problem = spec, problem
        self.explorer = explorer = ChainExplorer(spec, problem)
        self.source = _read_source(spec, explorer).to(problem.device)
        size = explorer.sites, explorer.categories, spec.width or 128, spec.steps or 6, spec.stickiness or 2.0
        self.forward, self.backward = (Chain(*size).to(problem.device) for _ in range(2))
        self.batch = spec.batch or 128
        self.cycles = math.ceil((spec.updates or 400) / UPDATES_PER_CYCLE)
        self.chains = spec.chains or 1024

    @property
    def _min_queries(self) -> int:
        return self.spec.rounds * self.cycles * (UPDATES_PER_CYCLE * self.batch + 2 * self.chains)

    def init(self, rng: torch.Generator) -> BridgeState:
        if (budget := TargetDensity(self.problem).remaining) < (min_queries := self._min_queries):
            raise JobError(
                f"This bridge needs sampler.max_queries of {min_queries:,} or more, not {budget:,}. "
                "Fewer sampler.rounds, updates or chains need fewer"
            )
        return self._initialize_state(TargetDensity(self.problem), rng)

    def _initialize_state(self, density: TargetDensity, rng: torch.Generator) -> BridgeState:
        for chain in self.forward, self.backward:
            initialize_weights(chain, rng)
        chains, beta = self.explorer.start(self.chains, density, rng)
        return BridgeState(
            AdamOptimizer(self.forward).state, AdamOptimizer(self.backward).state, chains, beta
        )

    def step(self, state: BridgeState, rng: torch.Generator) -> BridgeState:
        return self._run_round(state, TargetDensity(self.problem), self.cycles, rng)

    @torch.enable_grad()
    def _run_round(
        self, state: BridgeState, density: TargetDensity, cycle_count: int, rng: torch.Generator
    ) -> BridgeState:
        forward, backward = (
            AdamOptimizer(self.forward, state.forward),
            AdamOptimizer(self.backward, state.backward),
        )
        chains, terminal_log_r = state.chains, []
        for cycle in range(cycle_count):
            # Untrained, the forward chain is the reference chain, which enters nowhere else.
            trajectories = self.forward.run(
                self._draw_examples(UPDATES_PER_CYCLE * self.batch, rng), rng
            ).flip(0)
            for batch in trajectories.chunk(UPDATES_PER_CYCLE, 1):
                backward.update(
                    -self.backward.log_prob(batch).mean(), self._compute_learning_rate(state, cycle)
                )
        for cycle in range(cycle_count):
            progress = (state.round + (cycle + 1) / self.cycles) / self.spec.rounds
            beta = compute_beta(
                state.initial_beta, 0.3 if self.spec.anneal is None else self.spec.anneal, progress
            )
            query_budget = density.remaining / ((self.spec.rounds - state.round) * self.cycles - cycle)
            chains = self.explorer.move(
                chains, density, 1, query_budget - UPDATES_PER_CYCLE * self.batch, beta, rng
            )
            pairs, log_ends, cycle_log_r = self._draw_trajectory_pairs(chains.feasible, density, beta, rng)
            terminal_log_r.append(cycle_log_r)
            for batch, ends in zip(
                pairs.chunk(UPDATES_PER_CYCLE, 1), log_ends.chunk(UPDATES_PER_CYCLE), strict=False
            ):
                log_weights = losses.compute_log_weights(
                    ends.flatten(), self.forward.log_prob(batch.flatten(1, 2))
                )
                forward.update(
                    losses.compute_log_variance_loss(log_weights.view(-1, 2)),
                    self._compute_learning_rate(state, cycle),
                )
        return replace(
            state,
            forward=forward.state,
            backward=backward.state,
            chains=chains,
            round=state.round + 1,
            terminal_log_r=torch.cat(terminal_log_r[-5:]),
        )

    def _compute_learning_rate(self, state: BridgeState, cycle: int) -> float:
        return compute_learning_rate(
            self.spec.rate or 5e-3, (state.round + cycle / self.cycles) / self.spec.rounds
        )

    def _draw_examples(self, count: int, rng: torch.Generator) -> Tensor:
        return self.source[torch.randint(len(self.source), (count,), generator=rng, device=rng.device)]

    @torch.no_grad()
    def _draw_trajectory_pairs(
        self, chains: EvaluatedStates, density: TargetDensity, beta: float, rng: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return trajectories, their log R + log P(backward), and log R at the ends of those from the
        examples.

        The first two are of (steps + 1, pairs, 2, sites) and (pairs, 2). A pair shares its initial state,
        whose unknown probability cancels. One of the two is the forward chain's. The other is too, or, in two
        pairs of three, runs backward from a state of the Markov chains.
        """
        count = UPDATES_PER_CYCLE * self.batch // 2
        mcmc_count = 2 * count // 3 if chains and self.explorer.kernel != "none" else 0
        first = self.forward.run(self._draw_examples(count - mcmc_count, rng), rng)
        log_r = terminal_log_r = density(first[-1])
        if mcmc_count:
            ends = chains.draw(mcmc_count, rng)
            first = torch.cat([first, self.backward.run(ends.x, rng).flip(0)], 1)
            log_r = torch.cat([log_r, ends.log_r])
        second = self.forward.run(first[0], rng)
        shuffle = torch.randperm(count, generator=rng, device=rng.device)
        pairs = torch.stack([first, second], 2)[:, shuffle]
        backward_log_prob = self.backward.log_prob(pairs.flatten(1, 2).flip(0)).view(-1, 2)
        return (
            pairs,
            beta * torch.stack([log_r, density(second[-1])], 1)[shuffle] + backward_log_prob,
            terminal_log_r,
        )

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        max_queries = (
            self.spec.rounds
            * self.cycles
            * (UPDATES_PER_CYCLE * self.batch + self.chains * self.explorer.sites)
        )
        memory = 100 * UPDATES_PER_CYCLE * self.batch * self.forward.steps * self.explorer.logits
        density = FlatDensity(self.problem)
        state = self._initialize_state(density, rng)
        cycle_seconds = measure_seconds(lambda: self._run_round(state, density, 1, rng), rng.device)
        seconds = self.spec.rounds * self.cycles * cycle_seconds
        return CostEstimate(int(min(max_queries, density.remaining)), 0, memory, compute_seconds=seconds)

    def get_status(self, state: BridgeState) -> Status:
        return Status("fitting", state.round / self.spec.rounds)

    def get_draws(self, state: BridgeState, rng: torch.Generator) -> Draws:
        """Sample i starts from example i, modulo the number of examples."""
        load_weights(self.forward, state.forward.weights)
        rows = torch.arange(self.spec.samples or len(self.source), device=rng.device) % len(self.source)
        ends = torch.cat([self.forward.run(self.source[chunk], rng)[-1] for chunk in rows.split(4096)])
        metrics = {"changed_share": float((ends != self.source[rows]).double().mean())}
        chains = state.chains[:0] if self.explorer.kernel == "none" else state.chains.feasible
        rounds_check = Check(
            "rounds_left",
            self.spec.rounds - state.round,
            0,
            "The fitting stopped early. Continue with --resume.",
        )
        checks = [rounds_check, *check_bridge(ends, state.terminal_log_r, chains, self.explorer.categories)]
        return Draws(ends.long(), metrics, checks=checks)


def _read_source(spec: BridgeSettings, explorer: ChainExplorer) -> Tensor:
    array = spec.source.read()
    if array.shape[1:] not in (explorer.shape, (explorer.sites,)):
        raise JobError(
            f"sampler.source should hold examples of {list(explorer.shape)}, not the shape {array.shape}"
        )
    if not np.isin(array, range(explorer.categories)).all():
        raise JobError(f"sampler.source should hold integers from 0 to {explorer.categories - 1}")
    return torch.from_numpy(array.real.astype(np.uint8)).flatten(1)
