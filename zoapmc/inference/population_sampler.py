"""Exact samples of prior × exp(−misfit), for a prior with a density and any differentiable misfit.

Tempering from the prior finds the modes, and Hamiltonian Monte Carlo mixes within each. If the chains fall
into groups that do not mix, each group is weighted by its evidence.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from zoapmc.inference.populations import (
    NEGLIGIBLE_LOG_WEIGHT,
    ModePopulation,
    Populations,
    compute_autocorrelation,
    compute_log_weights,
    draw_chains,
    draw_from_populations,
    select_significant,
)
from zoapmc.inference.prior_density import PriorDensity
from zoapmc.numerics.hmc import TRAJECTORY_DURATION, Energy, Hmc
from zoapmc.numerics.jumps import MAX_DISCRETE_ELEMENTS, JumpingHmc
from zoapmc.numerics.linalg import resample
from zoapmc.numerics.modes import Region, estimate_log_evidence, separate_modes
from zoapmc.numerics.smc import temper

CHAIN_COUNT = 256
MOVES_PER_BLOCK = 3
"""The moves between two adaptations of the metric."""
MAX_BLOCK_COUNT = 16
TARGET_AUTOCORRELATION = 0.25
"""The chains stop once their correlation with their state halfway through the run is below this."""
MAX_EVIDENCE_WORK = 1 << 14
"""The particles times the dimension, in the final estimate of a mode's evidence."""


@dataclass(frozen=True)
class PopulationSampler:
    prior: PriorDensity
    misfit: Energy
    rng: torch.Generator

    def compute_energy(self, x: Tensor) -> Tensor:
        return self.misfit(x) + self.prior.compute_energy(x)

    def temper_from_prior(self) -> ModePopulation:
        """Return the particles of one SMC run from the prior. They may span several modes."""
        x = self.prior.draw(CHAIN_COUNT, self.rng)
        kernel = self._build_kernel(ModePopulation(x, self.prior.covariance_factor, Hmc.step_size))
        x = kernel.move(self.prior.compute_energy, x, 2 * MOVES_PER_BLOCK)
        x, _ = temper(x, self.prior.compute_energy, self.misfit, partial(kernel.move, move_count=2), self.rng)
        return ModePopulation(x, kernel.covariance_factor, kernel.step_size)

    def explore_modes(self, run_count: int, previous: Populations = ()) -> Populations:
        """Return initial populations for `sample_modes`, from `run_count` independent SMC runs.

        One run may miss a mode that forms at a low temperature. Symmetric simulators are common, so the
        reflection of some chains about the prior's mean is added as an initialiser, as is `previous`.
        """
        replicates = [self.temper_from_prior() for _ in range(run_count)]
        x = self.prior.problem.unknown.reflect(2 * self.prior.mean - replicates[0].x[: CHAIN_COUNT // 4])
        mirrored = replace(replicates[0], x=x)
        for _ in range(4):
            mirrored = self._move(mirrored, self.compute_energy)
        return (
            *replicates,
            *(replace(population, is_initializer=True) for population in (mirrored, *previous)),
        )

    def sample_modes(self, initial: Populations, block_count: int = MAX_BLOCK_COUNT) -> Populations:
        """Return one population for each mode near `initial`, after up to `block_count` blocks of moves."""
        max_count, energy = max(3 * CHAIN_COUNT // len(initial), 64), self.compute_energy
        earlier = [self._move(self._resize(start, min(max_count, len(start.x))), energy) for start in initial]
        later = [self._move(population, energy) for population in earlier]
        before, after = (torch.cat([population.x for population in state]) for state in (earlier, later))
        regions = separate_modes(before, Region(after), later[0].covariance_factor)
        if len(regions) == 1:
            x = torch.cat([population.x for population in later if not population.is_initializer])
            merged = ModePopulation(x, later[0].covariance_factor, later[0].step_size)
            return (self._equilibrate(self._resize(merged, CHAIN_COUNT), energy, block_count),)
        median_energies = [float(energy(region.x).nan_to_num(math.inf).median()) for region in regions]
        max_energy = min(median_energies) + 2 * NEGLIGIBLE_LOG_WEIGHT + 2 * after.shape[1]
        return tuple(
            self._estimate_evidence(_build_population(region, later), region, block_count)
            if median_energy <= max_energy
            else replace(_build_population(region, later), log_evidences=(-1e300, -1e300))
            for region, median_energy in zip(regions, median_energies, strict=True)
        )

    def draw(self, populations: Populations, count: int) -> Tensor:
        """Return `count` samples from the significant modes, adding chains if there are too few."""
        return draw_from_populations(self.enlarge(select_significant(populations), count), count, self.rng)

    def enlarge(self, populations: Populations, count: int, evenness: float = 0.0) -> Populations:
        """Add chains until `draw_from_populations` can draw `count` at `evenness` without duplicates."""
        weights = ((1 - evenness) * compute_log_weights(populations)).softmax(0)
        return tuple(
            population if required <= len(population.x) else self._extend(population, required + 8)
            for population, required in zip(
                populations, (count * weights).ceil().long().tolist(), strict=True
            )
        )

    def _extend(self, population: ModePopulation, count: int) -> ModePopulation:
        """Append the chains' states after each further block of moves, until there are `count` rows."""
        states = [population]
        for _ in range(math.ceil(count / len(population.x)) - 1):
            states.append(self._move(states[-1], self.compute_energy, 2 * TRAJECTORY_DURATION))
        return replace(population, x=torch.cat([state.x for state in states]))

    def _build_kernel(self, population: ModePopulation) -> Hmc:
        unknown = self.prior.problem.unknown
        settings = population.covariance_factor, unknown.bounds, self.rng, population.step_size
        flags = [bool(part.spec.integer) for part in unknown.parts for _ in range(part.size)]
        if not 0 < sum(flags) <= MAX_DISCRETE_ELEMENTS:
            return Hmc(*settings)
        is_integer = torch.tensor(flags, device=population.x.device)
        return JumpingHmc(*settings, is_discrete=is_integer, quantize=unknown.compute_features)

    def _resize(self, population: ModePopulation, count: int) -> ModePopulation:
        return replace(population, x=draw_chains(population, count, self.rng))

    def _move(
        self, population: ModePopulation, energy: Energy, duration: float = TRAJECTORY_DURATION
    ) -> ModePopulation:
        kernel = self._build_kernel(population)
        x = kernel.move(energy, population.x, MOVES_PER_BLOCK, duration)
        return replace(
            population, x=x, covariance_factor=kernel.covariance_factor, step_size=kernel.step_size
        )

    def _equilibrate(self, population: ModePopulation, energy: Energy, block_count: int) -> ModePopulation:
        """Replace the chains that are trapped in negligible modes, then move until all have decorrelated."""
        values = energy(population.x).nan_to_num(math.inf)
        scale = max(float((values - values.median()).abs().median()), math.sqrt(population.x.shape[1]) / 2)
        is_inlier = values <= values.median() + NEGLIGIBLE_LOG_WEIGHT + 8 * scale
        population = replace(population, x=population.x[resample(is_inlier.double().log(), self.rng)])
        trace = [_append_energy(population.x, energy)]
        for block in range(block_count):
            population = self._move(population, energy, TRAJECTORY_DURATION * (1 + block // 2))
            trace.append(_append_energy(population.x, energy))
            autocorrelation = compute_autocorrelation(trace[(block + 1) // 2], trace[-1])
            population = replace(population, autocorrelation=autocorrelation)
            if block and autocorrelation < TARGET_AUTOCORRELATION:
                break
        return population

    def _estimate_evidence(
        self, population: ModePopulation, region: Region, block_count: int
    ) -> ModePopulation:
        """Return equilibrated chains in `region`, with two independent estimates of its log evidence."""
        energy, count = region.confine_energy(self.compute_energy), CHAIN_COUNT // 2
        if block_count == MAX_BLOCK_COUNT:  # the weights may be final, so more particles are worth their cost
            count = max(count, min(4 * CHAIN_COUNT, MAX_EVIDENCE_WORK // region.x.shape[1]))
        population = self._move(self._move(self._resize(population, CHAIN_COUNT), energy), energy)
        runs = [
            estimate_log_evidence(energy, population.x, self._build_kernel(population), count)
            for _ in range(2)
        ]
        particles, log_evidences = zip(*runs, strict=True)
        population = replace(population, x=torch.cat(particles), log_evidences=log_evidences)
        return self._equilibrate(self._resize(population, CHAIN_COUNT), energy, block_count // 2)


def _build_population(region: Region, candidates: list[ModePopulation]) -> ModePopulation:
    """Return the chains of `region`, with the metric of the candidate that lies most inside it."""
    barrier = region.confine_energy(lambda x: 0 * x[:, 0])
    nearest = max(candidates, key=lambda candidate: float(barrier(candidate.x).isfinite().double().mean()))
    return replace(nearest, x=region.x, is_initializer=False)


def _append_energy(x: Tensor, energy: Energy) -> Tensor:
    return torch.cat([x, energy(x).nan_to_num(0, 0, 0)[:, None]], 1)
