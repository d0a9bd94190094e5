"""The settings of a training run: the job's own, and the rest chosen from the problem and the budget."""

import math

from zoapmc.errors import JobError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.samplers.discrete.design import NetworkDesign
from zoapmc.samplers.discrete.explorer import ChainExplorer
from zoapmc.samplers.discrete.settings import DiscreteSettings

FINAL_BUDGET_FRACTION = 0.2
"""Reserved for the final draws."""
MIN_REPRESENTATIVE_CHAINS = 64


@renamed_from("TrainingPlan", fresh="draw_count", is_lean="has_few_chains")
@stored
class TrainingPlan:
    """A cycle draws `draw_count` states from the network, moves the chains, and makes `updates` updates."""

    cycles: int
    updates: int
    batch: int
    draw_count: int
    chains: int
    sweeps: float
    rate: float
    anneal: float
    warmup: float
    has_few_chains: bool
    """Whether the chains are too few to represent the target, so that every past draw is fitted instead."""


def choose_design(spec: DiscreteSettings, explorer: ChainExplorer) -> NetworkDesign:
    kind = spec.network or ("autoregressive" if explorer.coupling is None else "lattice")
    if kind == "lattice" and len(explorer.shape) != 2:
        raise JobError(f"sampler.network: lattice needs a 2-D unknown, not the shape {list(explorer.shape)}")
    if kind != "masked" and (spec.reveal or spec.depth):
        raise JobError("sampler.reveal and sampler.depth are for sampler.network: masked")
    if kind == "uniform" and (spec.mcmc == "none" or spec.loss != "log-variance" or spec.warmup is not None):
        raise JobError(
            "sampler.network: uniform fits the chains by likelihood: leave out loss, warmup and mcmc: none"
        )
    bits = explorer.known.bits_per_number if explorer.known else 1
    generic = 384 if bits > 1 else min(256, max(64, 4 * explorer.logits))
    generic = explorer.base.first.out_features if explorer.base else generic
    width = {"lattice": 24, "autoregressive": generic}.get(kind, 256)
    return NetworkDesign(
        kind,
        explorer.shape,
        explorer.categories,
        spec.width or width,
        spec.depth or 3,
        spec.reveal or (1, 1),
        spec.steps or 20,
        spec.stickiness or 2.0,
        bits,
    )


def can_initialize_from_prior(design: NetworkDesign, explorer: ChainExplorer) -> bool:
    base = explorer.base
    return base is not None and (design.kind, design.width) == ("autoregressive", base.first.out_features)


def choose_plan(
    spec: DiscreteSettings, explorer: ChainExplorer, design: NetworkDesign, budget: float
) -> TrainingPlan:
    """Return the plan for a `budget` of evaluated states in total."""
    uses_mcmc = explorer.kernel != "none"
    match design.kind:
        case "lattice":
            total, batch, rate, per_cycle = 4000, 16, 1e-2, 16
        case "autoregressive":
            total, batch, rate, per_cycle = (
                (1600, 256, 5e-3, 16) if design.bits == 1 else (4000, 256, 1e-2, 16)
            )
        case _:
            total, batch, rate, per_cycle = 6000, 128, 2e-3, 3
    if is_warm_start := can_initialize_from_prior(design, explorer):
        total, rate = 800, 1e-3
    total, batch = spec.updates or total, spec.batch or batch
    if spec.loss == "wdce":
        per_cycle, draw_count = 10, batch
    elif uses_mcmc or spec.buffer:
        draw_count = per_cycle * batch // 4
    else:
        per_cycle, draw_count = 1, batch
    cycles = math.ceil(total / per_cycle)
    chains = spec.chains or (64 if explorer.uses_cluster_moves else 1024 if explorer.sites <= 64 else 256)
    sweeps = per_cycle / (8 if explorer.uses_cluster_moves else 16)

    # A small budget first reduces the number of chains, and then merges cycles.
    affordable = (1 - FINAL_BUDGET_FRACTION) * budget
    moves = 1 if explorer.uses_cluster_moves else uses_mcmc * min(explorer.sites, 32)
    scale = min(1, affordable / cycles / (draw_count + chains * moves))
    has_few_chains = scale * chains < MIN_REPRESENTATIVE_CHAINS and scale < 1
    if scale < 1:
        cycles = min(cycles, max(10, int(affordable / 32)))
        draw_count = min(
            draw_count, max(1, int(affordable / cycles / (2 if has_few_chains or is_warm_start else 4)))
        )
        chains = max(8, int(scale * chains))

    anneal = (
        (0 if explorer.uses_cluster_moves else 0.5 if has_few_chains else 0.3)
        if spec.anneal is None
        else spec.anneal
    )
    warmup = uses_mcmc * (
        (0 if has_few_chains or is_warm_start else anneal + 0.05) if spec.warmup is None else spec.warmup
    )
    if design.kind == "uniform":
        # Replayed states get new paths from the fixed chain. A loss invariant to the mean log weight
        # would let the network move its mass onto paths that are never scored.
        warmup = 1.0
    updates = min(math.ceil(total / cycles), 4 * per_cycle)
    rate = spec.rate or rate
    return TrainingPlan(
        cycles, updates, batch, draw_count, chains, sweeps, rate, anneal, warmup, has_few_chains
    )
