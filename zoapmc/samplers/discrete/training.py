"""Training a network on its own draws, on replayed ones, and on Markov chains."""

from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.categorical import Network
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.samplers.discrete import losses
from zoapmc.samplers.discrete.buffers import EvaluatedStates
from zoapmc.samplers.discrete.density import TargetDensity
from zoapmc.samplers.discrete.explorer import ChainExplorer, compute_beta
from zoapmc.samplers.discrete.learner import AdamOptimizer, compute_learning_rate
from zoapmc.samplers.discrete.mcmc import accept_proposals
from zoapmc.samplers.discrete.plan import FINAL_BUDGET_FRACTION, TrainingPlan
from zoapmc.samplers.discrete.settings import DiscreteSettings


@renamed_from("Experience", first_power="initial_beta")
@stored
class TrainingBuffers:
    """The states that training has collected, after `cycle` cycles."""

    chains: EvaluatedStates
    history: EvaluatedStates
    """The chains' past states."""
    replay: EvaluatedStates
    """The network's past draws."""
    initial_beta: float
    cycle: int = 0
    log_z: float | None = None
    """Trajectory balance's estimate."""


def generate(network: Network, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Call `Network.generate` in chunks of bounded memory."""
    size = max(1024, compute_chunk_rows(network.sites, rng.device) // 4)
    chunks = [network.generate(min(size, count - done), rng) for done in range(0, count, size)]
    x, log_q = map(torch.cat, zip(*chunks, strict=True))
    return x, log_q.double()


def propose(network: Network, density: TargetDensity, count: int, rng: torch.Generator) -> EvaluatedStates:
    """Return evaluated draws: as many of `count` as the budget allows, and at least one."""
    x, log_q = generate(network, count, rng)
    states = density.evaluate_states(x[: max(1, int(min(count, density.remaining)))])
    for _ in range(50):  # cached states cost no query, which leaves budget for more
        if more := int(min(count - len(states), density.remaining)):
            states += density.evaluate_states(x[len(states) :][:more])
    return replace(states, log_q=log_q[: len(states)])


@torch.no_grad()
def score_states(network: Network, states: EvaluatedStates, rng: torch.Generator) -> EvaluatedStates:
    chunks = states.x.split(compute_chunk_rows(network.sites * 32, rng.device))
    return replace(states, log_q=torch.cat([network.score_paths(x, rng) for x in chunks]).double())


class Trainer:
    def __init__(
        self,
        spec: DiscreteSettings,
        plan: TrainingPlan,
        network: Network,
        explorer: ChainExplorer,
        density: TargetDensity,
    ) -> None:
        self.spec = spec
        self.plan = plan
        self.network = network
        self.explorer = explorer
        self.density = density
        self.uses_mcmc = explorer.kernel != "none"

    def run_cycle(
        self, previous: TrainingBuffers, learner: AdamOptimizer, rng: torch.Generator
    ) -> TrainingBuffers:
        plan = self.plan
        beta = compute_beta(previous.initial_beta, plan.anneal, (previous.cycle + 1) / plan.cycles)
        current = self._collect_states(previous, beta, rng)
        log_z = previous.log_z
        for update in range(plan.updates):
            progress = (previous.cycle + update / plan.updates) / plan.cycles
            if progress < plan.warmup and len(current.history):
                x = current.history[-4 * plan.chains :].draw(plan.batch, rng).x
                loss = self.network.compute_cross_entropy(x, rng).mean()
            elif not len(batch := self._draw_batch(current, beta, rng)):
                break
            elif self.spec.loss == "wdce":
                loss = losses.compute_weighted_cross_entropy(
                    batch.compute_log_weights(beta), self.network.compute_cross_entropy(batch.x, rng)
                )
            else:
                log_weights = losses.compute_log_weights(
                    batch.compute_tempered_log_r(beta), self.network.score_paths(batch.x, rng)
                )
                baseline = losses.estimate_log_z(log_weights)
                if self.spec.loss == "trajectory-balance":
                    log_z = float(baseline if log_z is None else log_z + 0.1 * (baseline - log_z))
                    baseline = baseline.new_tensor(log_z)
                loss = losses.compute_trajectory_balance_loss(log_weights, baseline)
            learner.update(loss, compute_learning_rate(plan.rate, progress))
        return replace(current, cycle=previous.cycle + 1, log_z=log_z)

    def _collect_states(
        self, previous: TrainingBuffers, beta: float, rng: torch.Generator
    ) -> TrainingBuffers:
        """Draw from the network and move the chains. The draws are also proposals that switch modes."""
        plan, chains = self.plan, previous.chains
        reserved_cycles = plan.cycles * FINAL_BUDGET_FRACTION / (1 - FINAL_BUDGET_FRACTION)
        query_budget = self.density.remaining / (plan.cycles - previous.cycle + reserved_cycles)
        draws = propose(self.network, self.density, max(1, int(min(plan.draw_count, query_budget))), rng)
        current = replace(previous, replay=previous.replay.append_bounded(draws))
        if not self.uses_mcmc:
            return current
        count = min(len(chains), len(draws))
        scored = score_states(self.network, chains[:count], rng)
        chains = chains[count:] + accept_proposals(scored, draws[:count], beta, rng)
        chains = self.explorer.move(chains, self.density, plan.sweeps, query_budget - len(draws), beta, rng)
        return replace(current, chains=chains, history=previous.history.append_bounded(chains.feasible))

    def _draw_batch(self, current: TrainingBuffers, beta: float, rng: torch.Generator) -> EvaluatedStates:
        plan = self.plan
        if self.spec.loss == "wdce" or not (self.uses_mcmc or self.spec.buffer):
            return current.replay[-plan.draw_count :]
        if plan.has_few_chains:
            batch = current.replay.draw(plan.batch * 5 // 8, rng)
        else:
            batch = current.replay[-4 * plan.draw_count :].draw(plan.batch // 4, rng)
        if self.uses_mcmc:
            count = plan.batch - len(batch) - self.spec.buffer * plan.batch // 8
            batch += current.history[len(current.history) // 2 :].draw(count, rng)
        if self.spec.buffer and len(batch) < plan.batch and current.replay.log_r.isfinite().any():
            batch += current.replay[current.replay.resample(plan.batch - len(batch), beta, rng)]
        return batch
