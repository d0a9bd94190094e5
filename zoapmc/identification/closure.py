"""Detects functions of products and ratios of a few Fourier samples, such as closure phases and amplitudes.

An output is then a function of Re Σ w·log V(f), with integer weights w: real for amplitudes, imaginary for
phases. Its response to single pixels is a sum of a few sinusoids, whose frequencies ESPRIT estimates from a
small lattice of pixels (Roy and Kailath 1989). Each sinusoid's amplitude is its weight over V(f).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.output_layout import get_image_shape
from zoapmc.identification.probing import (
    compute_tolerance,
    compute_whitened_rms,
    predicts_known_outputs,
    query_probes,
)
from zoapmc.models.model import Model
from zoapmc.models.stage import Stage
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.stages.complex_functions import LogarithmStage, PhaseWrapStage
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.pointwise import FUNCTIONS, ElementaryFunctionStage, ScaleStage
from zoapmc.operators.fourier_sum import FourierSumOperator, compute_phasors
from zoapmc.operators.gather import WeightedSumOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryDesign

LATTICE_SIDE = 8
WINDOW_SIDE = 5
MAX_TERM_COUNT = 10
"""The complex sinusoids in one output's response."""
STRIDES = (4, 2, 1)
"""A wide lattice resolves close frequencies, and a narrow one does not alias high ones."""
PROBE_BRIGHTNESS = 1e-3
SECOND_SOURCE_BRIGHTNESS = 0.3
"""Both are relative to a point source, so that no V is near 0."""
MIN_RELATIVE_WEIGHT = 0.3
"""A weight below this fraction of its output's largest is zero."""
FREQUENCY_RESOLUTION = 3e-4
"""In cycles across the image. Closer frequencies are merged."""
EXTRA_DRAW_COUNT = 8


@dataclass(frozen=True)
class _LatticeResponses:
    image: Tensor
    stride: int
    derivatives: Tensor
    """At `image`, along each pixel of the lattice, of shape (m, pixels)."""
    subspaces: Tensor
    """The singular vectors of each output's windows, of shape (m, WINDOW_SIDE, WINDOW_SIDE, vectors)."""

    def estimate_terms(self, count: int) -> tuple[Tensor, Tensor]:
        """Return frequencies and integer weights, of (m, count, 2). Of two conjugates, one has weight."""
        down, across = (_compute_shift_matrix(self.subspaces[..., :count], axis) for axis in (1, 2))
        vectors = torch.linalg.eig(down + across / math.e).eigenvectors
        shifts = [(vectors.pinverse() @ shift @ vectors).diagonal(dim1=1, dim2=2) for shift in (down, across)]
        frequencies = torch.stack(shifts, 2).angle() / (2 * math.pi * self.stride)

        phasors = compute_phasors(_build_lattice(self.stride, frequencies.device).double() @ frequencies.mT)
        amplitudes = (phasors.pinverse() @ self.derivatives[..., None].to(phasors.dtype))[..., 0]
        pairs = FourierSumOperator(self.image.shape, frequencies.flatten(0, 1)).apply(self.image.view(1, -1))
        half_plane = frequencies @ frequencies.new_tensor([1, 1 / math.e]) * len(self.image)
        weights = amplitudes * torch.view_as_complex(pairs.view_as(frequencies))
        weights = weights * (1 + half_plane.sign() * (half_plane.abs() > FREQUENCY_RESOLUTION))
        sizes = weights.abs()
        is_nonzero = sizes > MIN_RELATIVE_WEIGHT * sizes.amax(1, keepdim=True)
        smallest = sizes.where(is_nonzero, math.inf).amin(1, keepdim=True)
        return frequencies, (torch.view_as_real(weights) / smallest[..., None]).round()


def detect_closure_quantities(context: DetectionContext) -> QueryDesign[Model | None]:
    """Initialise the chain Fourier → logarithm → sparse → phase wrap → elementary function → scale."""
    problem, shape = context.problem, context.problem.unknown.shape
    if not get_image_shape(problem) or len(shape) != 2:
        return None
    context.budget.require(3 * LATTICE_SIDE**2)
    zero = _encode_zero_image(problem)
    sources = torch.zeros_like(zero).view(shape)
    row, column, peak = shape[0] // 2, shape[1] // 2, (context.points - zero).max()
    sources[row, column], sources[row + 3, column - 2] = peak, SECOND_SOURCE_BRIGHTNESS * peak
    probes = zero + torch.stack([sources, sources.roll((1, 2), (0, 1))]).flatten(1)
    if not torch.equal(problem.unknown.clip(probes), probes):
        return None
    output, shifted_output = yield from query_probes(context, probes)
    if not compute_whitened_rms(context, output - shifted_output) <= compute_tolerance(context, output):
        return None  # closure quantities are translation invariant
    context.budget.announce(EXTRA_DRAW_COUNT + 2 * LATTICE_SIDE**2, "the outputs are translation invariant")
    draws = context.draw_prior(EXTRA_DRAW_COUNT)
    points = torch.cat([context.points, draws])
    outputs = torch.cat([context.outputs, (yield from query_probes(context, draws))])
    has_succeeded = ~outputs[:, 0].isnan()
    for stride in (stride for stride in STRIDES if stride * LATTICE_SIDE <= min(shape)):
        if responses := (yield from _measure_lattice(context, sources, stride)):
            model = _fit_chain(problem, responses, points[has_succeeded], outputs[has_succeeded])
            if predicts_known_outputs(context, model):
                return model
    return None


def build_closure_stages(
    problem: InverseProblem, frequencies: Tensor, indices: Tensor, weights: Tensor
) -> tuple[Stage, ...]:
    """Return the stages whose output i is Re Σⱼ weights[i, j]·log V(frequencies[indices[i, j]])."""
    zero = _encode_zero_image(problem)
    pair_indices = torch.stack([2 * indices, 2 * indices + 1], 1).flatten(0, 1)
    return (
        AffineStage(FourierSumOperator(tuple(problem.unknown.shape), frequencies), zero, zero.new_zeros(())),
        LogarithmStage(),
        LinearStage(WeightedSumOperator(pair_indices, weights.mT.flatten(0, 1), frequencies.numel())),
        PhaseWrapStage(),
    )


def _measure_lattice(
    context: DetectionContext, sources: Tensor, stride: int
) -> QueryDesign[_LatticeResponses | None]:
    rows, columns = (_build_lattice(stride, sources.device) + sources.new_tensor(sources.shape).long() // 2).T
    steps = torch.nn.functional.one_hot(rows * sources.shape[1] + columns, sources.numel()).double()
    steps *= PROBE_BRIGHTNESS * sources.max()
    image = sources.flatten() + steps.sum(0)
    points = _encode_zero_image(context.problem) + image + torch.cat([steps, -steps])
    forward, backward = (yield from query_probes(context, points)).chunk(2)
    if bool((derivatives := (forward - backward).T).isnan().any()):
        return None
    windows = derivatives.unflatten(1, (LATTICE_SIDE, -1)).unfold(1, WINDOW_SIDE, 1).unfold(2, WINDOW_SIDE, 1)
    subspaces = torch.linalg.svd(windows.flatten(3).flatten(1, 2), full_matrices=False).Vh.mT
    return _LatticeResponses(
        image.view_as(sources), stride, derivatives, subspaces.unflatten(1, (WINDOW_SIDE, -1))
    )


def _fit_chain(
    problem: InverseProblem, responses: _LatticeResponses, points: Tensor, outputs: Tensor
) -> Model:
    """Give each output the term count and the function that best predict `outputs`."""
    terms, fits = [], []
    for count in range(1, MAX_TERM_COUNT + 1):
        frequencies, weights = responses.estimate_terms(count)
        indices = torch.arange(len(weights) * count, device=problem.device).view(-1, count)
        sums = Model(build_closure_stages(problem, frequencies.flatten(0, 1), indices, weights)).predict(
            points
        )
        fits += [_fit_lines(function(sums), outputs) for function in FUNCTIONS]
        terms.append(
            torch.nn.functional.pad(torch.cat([frequencies, weights], 2), (0, 0, 0, MAX_TERM_COUNT - count))
        )
    lines, output_indices = torch.stack(fits), torch.arange(outputs.shape[1], device=problem.device)
    best = lines[..., 0].nan_to_num(math.inf, math.inf).argmin(0)
    frequencies, weights = torch.stack(terms)[best // len(FUNCTIONS), output_indices].split(2, 2)
    spacing = FREQUENCY_RESOLUTION / max(problem.unknown.shape)
    frequencies = (frequencies / spacing).round() * spacing * weights.any(2, keepdim=True)
    frequencies, indices = frequencies.flatten(0, 1).unique(dim=0, return_inverse=True)
    stages = build_closure_stages(problem, frequencies, indices.view(weights.shape[:2]), weights)
    _, gain, offset = lines[best, output_indices].T
    return Model((*stages, ElementaryFunctionStage(best % len(FUNCTIONS)), ScaleStage(gain, offset)))


def _compute_shift_matrix(subspaces: Tensor, axis: int) -> Tensor:
    """Return the map of a window's coordinates under a shift by one pixel. Its eigenvectors are sinusoids."""
    before, after = (subspaces.narrow(axis, start, WINDOW_SIDE - 1).flatten(1, 2) for start in (0, 1))
    return (before.pinverse() @ after).to(torch.complex128)


def _encode_zero_image(problem: InverseProblem) -> Tensor:
    return problem.unknown.parts[0].encode_interval((0, math.inf))[0]


def _build_lattice(stride: int, device: torch.device) -> Tensor:
    offsets = stride * (torch.arange(LATTICE_SIDE, device=device) - LATTICE_SIDE // 2)
    return torch.cartesian_prod(offsets, offsets)


def _fit_lines(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the squared error, gain and offset of each column's least-squares line, of shape (m, 3)."""
    u, v = inputs - inputs.mean(0), outputs - outputs.mean(0)
    gain = (u * v).sum(0) / (u.square().sum(0) + 1e-12)
    return torch.stack([(v - gain * u).square().sum(0), gain, outputs.mean(0) - gain * inputs.mean(0)], 1)
