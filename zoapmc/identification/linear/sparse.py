"""Detection of a map whose outputs each depend on few vectors of the standard or the Hartley basis.

Each output's responses to the same random probes are a small compressed-sensing problem.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zoapmc.identification.linear.linear_map import LinearMap, StructureCandidate
from zoapmc.identification.linear.matching_pursuit import HELD_OUT_COUNT, MatchingPursuit, SparseSolution
from zoapmc.numerics.linalg import normalize_peak
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator, build_bases
from zoapmc.queries import QueryDesign

TEST_FRACTION = 1 / 48
"""The fraction of a basis that the sparsity test perturbs."""
MAX_NONZEROS = 140
"""Basis vectors for each output."""
MAX_CHEAP_NONZEROS = 8
"""With more for each output, another detector may take fewer queries and far less time."""
MIN_QUERY_COUNT = 30
MAX_RELATIVE_ERROR = 0.3
"""Of an output of a nonlinear simulator."""
TRIAL_OUTPUT_COUNT = 48
FLOPS_PER_CORE = 4e10
CUDA_SPEEDUP = 30
MAX_RECOVERY_SECONDS = 20.0
"""A recovery of up to this duration is always preferred to probing every element."""
MAX_OPERATION_COUNT = 4e11
"""Of outputs × probes × unknowns. One pass then takes a few seconds."""


@dataclass(frozen=True)
class Sparsity:
    basis_name: str
    nonzeros_per_output: float

    def count_required_probes(self, input_size: int) -> int:
        nonzeros = self.nonzeros_per_output
        return math.ceil((1.2 * nonzeros + 2) * math.log(input_size / nonzeros)) + HELD_OUT_COUNT


def detect_sparsity(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[StructureCandidate | None]:
    if linear_map.remaining_queries + linear_map.query_count < MIN_QUERY_COUNT:
        return None
    if (sparsity := (yield from estimate_sparsity(linear_map, rng))) is None:
        return None
    probe_count = sparsity.count_required_probes(linear_map.input_size)
    if _is_probing_faster(linear_map, probe_count):
        return None
    return StructureCandidate(
        f"each output depends on about {sparsity.nonzeros_per_output:.0f} {sparsity.basis_name}",
        probe_count,
        partial(fit_sparse, linear_map, sparsity, None, rng),
        is_expensive=sparsity.nonzeros_per_output > MAX_CHEAP_NONZEROS,
    )


def estimate_sparsity(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[Sparsity | None]:
    """Perturb a random TEST_FRACTION of each basis, and infer the sparsity from the unaffected outputs."""
    bases, weights = build_bases(linear_map.input_shapes), linear_map.inverse_tolerance

    def draw_coefficients() -> Tensor:
        return linear_map.build_zero_directions(1).uniform_(-1, 1, generator=rng)

    _, responses = yield from linear_map.query_random_directions(1, rng)
    magnitude = (responses[0] * weights).abs()
    directions = [
        basis.synthesize(draw_coefficients().sign() * (draw_coefficients().abs() < TEST_FRACTION))
        for basis in bases.values()
    ]
    changes = (
        (yield from linear_map.query_directions(normalize_peak(torch.cat(directions)))) * weights
    ).abs()
    noise_std = linear_map.noise_std + 1e-7 * magnitude.max()
    is_active = magnitude > 4 * noise_std
    if not bool(is_active.any()) or float(magnitude[is_active].median()) < 6 * noise_std:
        return None
    fractions = [float((c <= 4 * noise_std + 1e-4 * magnitude)[is_active].double().mean()) for c in changes]
    unaffected_fraction, basis_name = max(zip(fractions, bases, strict=True))
    nonzeros = max(1.0, math.log(max(unaffected_fraction, 1e-9)) / math.log(1 - TEST_FRACTION))
    return Sparsity(basis_name, nonzeros) if nonzeros <= MAX_NONZEROS else None


def refit_sparse(
    linear_map: LinearMap, previous: ProbedOperator, rng: torch.Generator
) -> QueryDesign[ProbedOperator | None]:
    """Start from the sparsity pattern of `previous`. Return None unless a detector gave it one."""
    if previous.nonzeros_per_output is None or not previous.is_sparse:
        return None
    sparsity = Sparsity(previous.basis_name, previous.nonzeros_per_output)
    return (yield from fit_sparse(linear_map, sparsity, previous.blocks[0], rng))


def fit_sparse(
    linear_map: LinearMap, sparsity: Sparsity, pattern: MatrixBlock | None, rng: torch.Generator
) -> QueryDesign[ProbedOperator | None]:
    """Add probes until every output is solved, starting from the support of `pattern` if it is given."""
    input_size, output_size, weights = (
        linear_map.input_size,
        linear_map.output_size,
        linear_map.inverse_tolerance,
    )
    shapes, basis_name, nonlinearity = linear_map.input_shapes, sparsity.basis_name, linear_map.nonlinearity
    basis, solution = (
        build_bases(shapes)[basis_name],
        SparseSolution(input_size, output_size, pattern, weights.device),
    )
    probe_count = expected_count = sparsity.count_required_probes(input_size)
    if pattern is not None:
        probe_count = math.ceil(1.3 * solution.initial_support.shape[1]) + 4 + HELD_OUT_COUNT
    dictionary = weights.new_empty(0, input_size, dtype=torch.float32)
    relative_error = min(max(3 * nonlinearity, 1e-3), 0.03) if nonlinearity else 3e-5
    while probe_count <= 5 * expected_count:
        directions, responses = yield from linear_map.query_random_directions(probe_count, rng)
        dictionary = torch.cat([dictionary, basis.analyze(directions[len(dictionary) :]).float()])
        responses, probe_count = responses * weights, math.ceil(1.2 * len(dictionary)) + 2

        magnitude = responses.square().mean(0).sqrt()
        noise_std = linear_map.noise_std + 1e-9 * float(magnitude.max())
        solution.is_solved |= magnitude <= 2 * noise_std
        if len(solution.unsolved_outputs) * dictionary.numel() > MAX_OPERATION_COUNT * _get_speedup(
            linear_map
        ):
            return None
        pursuit = MatchingPursuit(dictionary, responses, 3 * noise_std + relative_error * magnitude)
        _solve_after_trial(solution, pursuit, 0.9 if pattern is None else 0.3, rng)
        solved_fraction = float(solution.is_solved.double().mean())
        is_final = relative_error == MAX_RELATIVE_ERROR and len(dictionary) >= expected_count
        if solved_fraction == 1 or (is_final and solved_fraction > 0.98):
            blocks, nonzeros = (solution.build_block(weights),), sparsity.nonzeros_per_output
            return ProbedOperator(blocks, output_size, basis_name, shapes, nonzeros_per_output=nonzeros)
        if nonlinearity and (solved_fraction > 0.5 or pattern is not None):
            # Some outputs are more nonlinear than the average.
            relative_error = min(3 * relative_error, MAX_RELATIVE_ERROR)
    return None


def _solve_after_trial(
    solution: SparseSolution, pursuit: MatchingPursuit, min_solved_fraction: float, rng: torch.Generator
) -> None:
    """Try a random subset of the unsolved outputs, and the rest if `min_solved_fraction` of it is solved."""
    unsolved = solution.unsolved_outputs
    trial = unsolved[
        torch.randperm(len(unsolved), generator=rng, device=unsolved.device)[:TRIAL_OUTPUT_COUNT]
    ]
    can_try = len(trial) > 0 and len(pursuit.responses) > 2 * HELD_OUT_COUNT
    if can_try and solution.solve_outputs(pursuit, trial) >= min_solved_fraction:
        solution.solve_outputs(pursuit, solution.unsolved_outputs)


def _is_probing_faster(linear_map: LinearMap, probe_count: int) -> bool:
    """Return True if a query for each element is allowed and takes less time than a long recovery."""
    input_size = linear_map.input_size
    operation_count = linear_map.output_size * probe_count * (30 * input_size + 2 * probe_count**2)
    seconds = operation_count / FLOPS_PER_CORE / _get_speedup(linear_map)
    is_allowed = (
        not linear_map.nonlinearity and linear_map.max_directions - linear_map.query_count >= input_size
    )
    is_slow = seconds > MAX_RECOVERY_SECONDS
    probing_seconds = (input_size - probe_count) * linear_map.counter.seconds_per_query
    return is_allowed and is_slow and seconds > probing_seconds


def _get_speedup(linear_map: LinearMap) -> int:
    return CUDA_SPEEDUP if linear_map.tolerance.is_cuda else 1
