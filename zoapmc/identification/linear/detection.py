"""Identification of a linear operator from few queries, by trying each detector in turn."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from zoapmc.identification.linear.convolution import detect_convolution, refit_convolution
from zoapmc.identification.linear.fourier import detect_fourier
from zoapmc.identification.linear.group_testing import detect_local_support
from zoapmc.identification.linear.linear_map import LinearMap, StructureCandidate
from zoapmc.identification.linear.nufft import detect_nufft, detect_uniform_nufft, fit_nufft
from zoapmc.identification.linear.sense import detect_sense, fit_sense
from zoapmc.identification.linear.sparse import detect_sparsity, refit_sparse
from zoapmc.numerics.basis import IdentityBasis
from zoapmc.operators.convolution import ConvolutionOperator
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator
from zoapmc.operators.nufft import NufftOperator
from zoapmc.operators.sense import SenseOperator
from zoapmc.operators.svd import MAX_ENTRY_COUNT
from zoapmc.queries import BudgetExhausted, QueryDesign

MIN_INPUT_SIZE = 256
"""Below this, probing every element costs little more than a search for structure."""
Detector = Callable[[LinearMap, torch.Generator], QueryDesign[StructureCandidate | None]]
Result = TypeVar("Result")

DETECTORS: tuple[Detector, ...] = (
    detect_convolution,
    detect_fourier,
    detect_uniform_nufft,
    detect_local_support,
    detect_sparsity,
    detect_sense,
    detect_nufft,
)
"""In the order in which they are tried: of two that may fit the same map, the cheaper is first."""


def identify_operator(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[LinearOperator | None]:
    """Return the first structured operator that predicts held-out queries."""

    def fit_candidate(candidate: StructureCandidate) -> QueryDesign[LinearOperator | None]:
        linear_map.announce(candidate.query_count, candidate.description)
        return candidate.fit_operator()

    return _search_candidates(linear_map, rng, fit_candidate)


def detect_structure(linear_map: LinearMap, rng: torch.Generator) -> QueryDesign[StructureCandidate | None]:
    """Return the first affordable candidate, without fitting it."""

    def accept_candidate(candidate: StructureCandidate) -> QueryDesign[StructureCandidate]:
        yield from ()
        return candidate

    return _search_candidates(linear_map, rng, accept_candidate)


def refit_operator(
    linear_map: LinearMap, previous: LinearOperator, rng: torch.Generator
) -> QueryDesign[LinearOperator | None]:
    """Fit an operator with the structure of `previous`. Return None if it has none, or if the fit fails."""
    with suppress(BudgetExhausted):
        match previous:
            case ConvolutionOperator():
                return (yield from refit_convolution(linear_map, previous, rng))
            case NufftOperator():
                return (yield from fit_nufft(linear_map, previous, rng))
            case SenseOperator():
                return (yield from fit_sense(linear_map, previous, rng))
            case ProbedOperator():
                return (yield from refit_sparse(linear_map, previous, rng))
    return None


def identify_or_probe_operator(
    linear_map: LinearMap, rng: torch.Generator
) -> QueryDesign[LinearOperator | None]:
    """Identify a structure or else, if `max_directions` allows it, probe every input element."""
    if operator := (yield from identify_operator(linear_map, rng)):
        return operator
    with suppress(BudgetExhausted), linear_map.lift_search_limit():
        return (yield from _probe_elements(linear_map))
    return None


def _search_candidates(
    linear_map: LinearMap,
    rng: torch.Generator,
    evaluate: Callable[[StructureCandidate], QueryDesign[Result | None]],
) -> QueryDesign[Result | None]:
    """Return the first result of `evaluate` on an affordable candidate that is not None."""

    def evaluate_if_affordable(candidate: StructureCandidate) -> QueryDesign[Result | None]:
        if candidate.query_count <= linear_map.remaining_queries:
            with suppress(BudgetExhausted):
                return (yield from evaluate(candidate))
        return None

    deferred = []
    for detect in DETECTORS if linear_map.input_size >= MIN_INPUT_SIZE else ():
        with suppress(BudgetExhausted):
            candidate = yield from detect(linear_map, rng)
            if candidate and candidate.is_expensive:
                deferred.append(candidate)
            elif candidate and (result := (yield from evaluate_if_affordable(candidate))):
                return result
    for candidate in deferred:
        if result := (yield from evaluate_if_affordable(candidate)):
            return result
    return None


def _probe_elements(linear_map: LinearMap) -> QueryDesign[ProbedOperator | None]:
    input_size, output_size = linear_map.input_size, linear_map.output_size
    if linear_map.remaining_queries < input_size or input_size * output_size > MAX_ENTRY_COUNT:
        return None
    linear_map.announce(input_size, "")
    indices, basis = torch.arange(input_size, device=linear_map.device), IdentityBasis((input_size,))
    responses = linear_map.tolerance.new_empty(input_size, output_size, dtype=torch.float32)
    for chunk in indices.split(256):
        responses[chunk] = (yield from linear_map.query_directions(basis.get_vectors(chunk))).float()
        if bool(responses[chunk].isnan().any()):
            return None
    block = MatrixBlock.from_responses(indices, responses, linear_map.inverse_tolerance, responses.dtype)
    return ProbedOperator(
        (block,), output_size, "cells", linear_map.input_shapes, nonzeros_per_output=input_size
    )
