"""A population of Markov chains on the target, annealed during training."""

import torch

from zoapmc.blackbox.known_target import KnownTarget
from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.samplers.discrete import mcmc
from zoapmc.samplers.discrete.buffers import EvaluatedStates
from zoapmc.samplers.discrete.density import TargetDensity
from zoapmc.samplers.discrete.settings import LearnedSettings

MAX_SITES = 4096
MAX_CATEGORIES = 255
MAX_LOGITS = 8192


class ChainExplorer:
    """The constructor also validates that the problem is discrete, and small enough to train on."""

    def __init__(self, spec: LearnedSettings, problem: Problem) -> None:
        unknown, backend = problem.unknown, problem.optional_simulator and problem.simulator.backend
        self.known = backend if isinstance(backend, KnownTarget) else None
        if not unknown.latent_category_count:
            raise JobError(f"The sampler {spec.type} needs unknown.categories, or a prior of type vq")
        self.sites, self.categories = unknown.size, unknown.latent_category_count
        if self.sites > MAX_SITES or self.categories > MAX_CATEGORIES or self.logits > MAX_LOGITS:
            raise JobError(
                f"{self.sites:,} sites of {self.categories} categories are too many for {spec.type}: its "
                f"limits are {MAX_SITES:,} sites, {MAX_CATEGORIES} categories and {MAX_LOGITS:,} for "
                "their product"
            )
        self.shape = unknown.shape if torch.Size(unknown.shape).numel() == self.sites else (self.sites,)
        self.base = unknown.discrete_prior.network if unknown.discrete_prior else None
        self.coupling = self.known.coupling if self.known else None
        self.kernel = spec.mcmc or ("hamming-ball" if self.coupling is None else "swendsen-wang")
        if self.kernel == "swendsen-wang" and self.coupling is None:
            raise JobError("sampler.mcmc: swendsen-wang is for the built-in ising and potts")
        self.uses_cluster_moves = self.kernel == "swendsen-wang"

    @property
    def logits(self) -> int:
        return self.sites * self.categories

    def start(
        self, count: int, density: TargetDensity, rng: torch.Generator
    ) -> tuple[EvaluatedStates, float]:
        """Return uniform states or draws of the prior, and a β at which the target is still close to them."""
        if self.base:
            x = self.base.generate(count, rng)[0]
        else:
            x = torch.randint(self.categories, (count, self.sites), generator=rng, device=rng.device).byte()
        chains = density.evaluate_states(x)
        values = chains.feasible.log_r - chains.feasible.log_base
        return chains, 1 / max(1.0, float(values.std())) if len(values) > 1 else 1.0

    def move(
        self,
        chains: EvaluatedStates,
        density: TargetDensity,
        sweeps: float,
        queries: float,
        beta: float,
        rng: torch.Generator,
    ) -> EvaluatedStates:
        """Advance by about `sweeps` proposals for each site, within a budget of `queries`."""
        reserved_queries = density.remaining - queries if density.remaining < torch.inf else -torch.inf

        def can_move() -> bool:
            return density.remaining - len(chains) >= reserved_queries

        if self.kernel == "none" or not can_move():
            return chains
        if self.uses_cluster_moves or density.model:
            x = chains.x
            for _ in range(max(1, round(sweeps))):
                if density.model:
                    x = density.model.sweep(x, beta, rng)
                else:
                    x = mcmc.sweep_swendsen_wang(
                        x, self.shape, self.categories, beta * (self.coupling or 0), rng
                    )
            return density.evaluate_states(x)
        propose = mcmc.propose_categorical if self.kernel == "categorical" else mcmc.propose_hamming_ball
        for _ in range(max(1, round(sweeps * self.sites))):
            if can_move():
                chains = mcmc.accept_proposals(
                    chains, density.evaluate_states(propose(chains.x, self.categories, rng)), beta, rng
                )
        return chains


def compute_beta(initial_beta: float, anneal: float, progress: float) -> float:
    """Return β, which rises geometrically to 1 over the fraction `anneal` of training."""
    return float(initial_beta ** (1 - progress / anneal)) if progress < anneal else 1.0
