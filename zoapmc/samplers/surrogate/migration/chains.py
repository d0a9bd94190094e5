"""Converts the nonlinear forms of checkpoint format 1 to models. Parameters keep their stored names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoapmc.formats.state import renamed_from
from zoapmc.identification.block_codec import CodecFrame, detect_block_codec
from zoapmc.identification.closure import build_closure_stages, detect_closure_quantities
from zoapmc.identification.detectors import DETECTORS
from zoapmc.identification.elementwise import detect_elementwise
from zoapmc.identification.local_network import detect_local_network
from zoapmc.identification.modulus import detect_modulus
from zoapmc.identification.parametric import detect_parametric_operator
from zoapmc.identification.wiener import detect_wiener_model
from zoapmc.models.dataset import Dataset
from zoapmc.models.model import Model
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.residuals.conv_net import ConvNetResidual
from zoapmc.models.residuals.conv_net_layers import ConvNet
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.stages.complex_functions import ModulusStage
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.linear_spline import MonotoneSplineStage, PerOutputSplineStage
from zoapmc.models.stages.parametric import ParametricLinearStage
from zoapmc.models.stages.pointwise import ElementaryFunctionStage, InvertibleStage, ScaleStage
from zoapmc.models.stages.power import PowerStage
from zoapmc.operators.block_dct import BlockDctOperator
from zoapmc.operators.gather import GatherOperator
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.samplers.surrogate.migration.records import LegacyRecord

renamed_from("PowerLink")(PowerStage)
renamed_from("TableLink", inner="knots", outputs="values")(MonotoneSplineStage)
renamed_from("Canvas", sites="positions", wraps="is_periodic")(OutputGrid)
renamed_from("Stencil")(ConvNet)


def _migrate_cellwise(
    problem: InverseProblem, cells: Tensor, knots: Tensor, values: Tensor, has_steps: bool = False
) -> Model:
    gather = LinearStage(GatherOperator(cells, problem.input_size))
    return Model((gather, PerOutputSplineStage(knots, values, has_steps)))


def _migrate_codec(problem: InverseProblem, side: int, gain: float, steps: Tensor, offsets: Tensor) -> Model:
    frame = CodecFrame.from_gain(problem, gain, torch.arange(problem.input_size, device=problem.device))
    transform = BlockDctOperator.from_sides(side, problem.unknown.shape[-1], problem.device)
    return frame.build_model(transform, steps, offsets)


def _migrate_tuned(
    problem: InverseProblem,
    is_number: Tensor,
    centre: Tensor,
    nodes: Tensor,
    maps: tuple[tuple[Tensor, LinearOperator], ...],
) -> Model:
    return Model((ParametricLinearStage(is_number, centre, nodes, maps, problem.unknown),))


def _migrate_curved(
    _: InverseProblem, link: InvertibleStage, structure: LinearOperator, centre: Tensor, inner: Tensor
) -> Model:
    return Model((AffineStage(structure, centre, inner), link))


def _migrate_modulus(
    _: InverseProblem,
    is_squared: bool,
    structure: LinearOperator,
    centre: Tensor,
    inner: Tensor,
    background: Tensor,
) -> Model:
    return Model((AffineStage(structure, centre, inner.flatten()), ModulusStage(background, is_squared)))


def _migrate_local(
    _: InverseProblem, canvas: OutputGrid, own: Dataset, origin: Tensor, scale: Tensor, network: ConvNet
) -> Model:
    return Model((), ConvNetResidual(canvas, origin, scale, network))


def _migrate_ratios(
    problem: InverseProblem,
    turns: Tensor,
    index: Tensor,
    weights: Tensor,
    curve: Tensor,
    gain: Tensor,
    offset: Tensor,
) -> Model:
    stages = build_closure_stages(problem, turns, index, weights)
    return Model((*stages, ElementaryFunctionStage(curve), ScaleStage(gain, offset)))


FORMS: dict[str, tuple[Callable[..., Model], Callable[..., Any]]] = {
    "Cellwise": (_migrate_cellwise, detect_elementwise),
    "Codec": (_migrate_codec, detect_block_codec),
    "Tuned": (_migrate_tuned, detect_parametric_operator),
    "Curved": (_migrate_curved, detect_wiener_model),
    "Modulus": (_migrate_modulus, detect_modulus),
    "Local": (_migrate_local, detect_local_network),
    "Ratios": (_migrate_ratios, detect_closure_quantities),
}
"""Each form's conversion and the detector that replaces it, in the order in which format 1 tried them."""


def migrate_form(record: LegacyRecord, problem: InverseProblem) -> Model:
    return FORMS[record.class_name][0](problem, **record.fields)


def count_tried_detectors(form_count: int) -> int:
    """Return the index in DETECTORS that follows the detectors of the first `form_count` forms."""
    order = [detector.detect for detector in DETECTORS]
    return max((order.index(detect) + 1 for _, detect in list(FORMS.values())[:form_count]), default=0)
