"""Detects the modulus of a complex linear operator, or its square, as in diffraction with or without masks.

Intensities are quadratic in the unknown, so their mixed difference along a direction and a fixed reference is
linear in that direction, as in holography. Three references give the complex response, up to a phase and a
conjugation of each output, which do not change the modulus. The linear detectors then identify that operator.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoapmc.identification.context import DetectionContext
from zoapmc.identification.linear.detection import identify_or_probe_operator
from zoapmc.identification.linear.linear_map import TOLERANCE, draw_smooth_directions
from zoapmc.identification.probing import (
    build_linear_map,
    choose_probe_center,
    compute_tolerance,
    compute_whitened_rms,
    predicts_known_outputs,
    query_first_ray,
    query_probes,
)
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.stages.complex_functions import ModulusStage
from zoapmc.numerics.linalg import compute_rms, draw_uniform
from zoapmc.queries import QueryDesign

REFERENCE_COUNT = 3
"""Two are nearly in phase at some outputs, and the third also tests the model."""
STEP_FRACTION = 0.9
"""A direction and a reference each take half of this."""
SMOOTHING_SCALE = 0.01
"""In noise units. The modulus is smoothed within this distance of zero, where it has no derivative."""
MAX_ROUNDING_ERROR = 1e-4
"""The relative error of intensities above which their mixed differences are too noisy."""
SIGNIFICANCE = 10
"""The multiple of its error above which a value is not zero."""


@dataclass(frozen=True)
class _Intensities:
    context: DetectionContext
    is_squared: bool
    """Whether the outputs are intensities already."""
    rounding_error: float

    def query(self, points: Tensor) -> QueryDesign[Tensor]:
        outputs = yield from query_probes(self.context, points)
        return outputs if self.is_squared else outputs.square()


def detect_modulus(context: DetectionContext) -> QueryDesign[Model | None]:
    """Initialise the chain linear → modulus."""
    if context.problem.measurement.is_complex or bool((context.outputs < 0).any()):
        return None
    intensities = yield from _detect_intensities(context)
    model = (yield from _identify_chain(context, intensities)) if intensities else None
    return model if model and predicts_known_outputs(context, model) else None


def _detect_intensities(context: DetectionContext) -> QueryDesign[_Intensities | None]:
    """Test whether the outputs, or their squares, have a third difference of zero along a ray."""
    ray = yield from query_first_ray(context, 2)
    candidates = []
    for is_squared in (True, False):
        intensities = ray if is_squared else ray.square()
        third = intensities.diff(3, dim=0)[0] / 20**0.5
        errors = third if is_squared else third / (2 * ray.amax(0)).clamp(min=1e-150)
        if compute_whitened_rms(context, errors) <= compute_tolerance(context, ray):
            rounding_error = 2 * compute_rms(third / _compute_rounding_scale(intensities)) + 1e-15
            candidates.append(_Intensities(context, is_squared, rounding_error))
    best = min(candidates, key=lambda candidate: candidate.rounding_error, default=None)
    return best if best and best.rounding_error <= MAX_ROUNDING_ERROR else None


def _identify_chain(context: DetectionContext, intensities: _Intensities) -> QueryDesign[Model | None]:
    center, margin = choose_probe_center(context, STEP_FRACTION)
    step, weights = margin / 2, context.properties.inverse_noise_std
    # Low frequencies keep the largest outputs' mixed differences above their rounding error.
    references = draw_smooth_directions(REFERENCE_COUNT, context.problem.unknown.shape or (1,), context.rng)
    references = step * (references + 2 * draw_uniform(references, context.rng) - 1) / 2
    first, second = torch.triu_indices(REFERENCE_COUNT, REFERENCE_COUNT, 1, device=center.device)
    shifts = [0 * references[:1], references, -references, references[first] + references[second]]
    measured = yield from intensities.query(center + torch.cat(shifts))
    if bool(measured.isnan().any()):
        return None
    base, forward, backward, pairs = measured.split([len(rows) for rows in shifts])
    gram = torch.diag_embed(((forward + backward) / 2 - base).T)
    gram[:, first, second] = gram[:, second, first] = (
        (pairs - forward[first] - forward[second] + base) / 2
    ).T
    error = intensities.rounding_error * _compute_rounding_scale(measured)
    if (demodulator := _compute_demodulator(gram, error)) is None:
        return None
    inner = torch.einsum("mpr,rm->mp", demodulator, (forward - backward) / 4)
    signs = torch.where(inner < 0, -1, 1)  # neighbouring outputs then agree in sign, as a convolution needs
    inner, demodulator = inner * signs, demodulator * signs[..., None]

    def respond(directions: Tensor) -> QueryDesign[Tensor]:
        points = center + step * directions[:, None] + torch.cat(shifts[:2])
        shifted = (yield from intensities.query(points.flatten(0, 1))).unflatten(0, points.shape[:2])
        products = (shifted[:, 1:] - shifted[:, :1] - forward + base) / (2 * step)
        responses = torch.einsum("mpr,nrm->nmp", demodulator, products).flatten(1)
        return responses.masked_fill(responses.isnan().any(1, keepdim=True), torch.nan)

    noise = error[:, None] * demodulator.norm(dim=2) / step
    gains = 2 * (base + base.mean()).sqrt().T if intensities.is_squared else torch.ones_like(base.T)
    tolerance = TOLERANCE / (weights[:, None] * gains) + SIGNIFICANCE * noise
    linear_map = build_linear_map(
        context, respond, tolerance.flatten(), queries_per_direction=1 + REFERENCE_COUNT
    )
    linear_map = replace(
        linear_map, is_complex=inner.shape[1] == 2, noise_std=float((noise / tolerance).max())
    )
    if not (operator := (yield from identify_or_probe_operator(linear_map, context.rng))):
        return None
    background = base[0] - inner.square().sum(1)
    if not intensities.is_squared:
        is_significant = background > SIGNIFICANCE * (error + 2 * (inner.abs() * noise).sum(1))
        background = background * is_significant + (SMOOTHING_SCALE / weights).square()
    return Model(
        (AffineStage(operator, center, inner.flatten()), ModulusStage(background, intensities.is_squared))
    )


def _compute_rounding_scale(intensities: Tensor) -> Tensor:
    """Return what each output's rounding is relative to. A transform mixes in that of its large outputs."""
    largest = intensities.abs().amax(0)
    return (largest + (largest * largest.mean()).sqrt()).clamp(min=1e-300)


def _compute_demodulator(gram: Tensor, error: Tensor) -> Tensor | None:
    """Return the map, of (m, components, references), from products with the references to components.

    None unless each output's `gram` of the references is that of complex numbers: of rank 2 at most.
    """
    values, vectors = torch.linalg.eigh(gram)
    is_significant = values.abs() > SIGNIFICANCE * error[:, None]
    if float((is_significant[:, 0] | (is_significant & (values < 0)).any(1)).double().mean()) > 0.01:
        return None
    scales = is_significant * values.abs().clamp(min=1e-300).rsqrt()
    demodulator: Tensor = (vectors * scales[:, None]).mT.flip(1)
    return demodulator[:, : 1 + bool(is_significant[:, 1].any())]
