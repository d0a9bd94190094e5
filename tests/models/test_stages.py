"""Stages compose, have consistent derivatives, and are refined by the joint fit."""

from dataclasses import replace

import pytest
import torch

from zoapmc.models.joint_fit import compute_loss, fit_jointly
from zoapmc.models.model import Model
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.stages.b_spline import BSplineStage
from zoapmc.models.stages.complex_functions import LogarithmStage, ModulusStage, PhaseWrapStage
from zoapmc.models.stages.convolution import ConvolutionStage
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.linear_spline import MonotoneSplineStage, PerOutputSplineStage
from zoapmc.models.stages.pointwise import ClipStage, ElementaryFunctionStage, ScaleStage
from zoapmc.models.stages.power import PowerStage
from zoapmc.models.training_data import TrainingData
from zoapmc.operators.block_dct import BlockDctOperator, InverseBlockDctOperator
from zoapmc.operators.fourier_sum import FourierSumOperator
from zoapmc.operators.gather import GatherOperator, WeightedSumOperator

SIDE = 12
SIZE = SIDE**2
RNG = torch.Generator().manual_seed(0)


def draw_normal(*shape):
    return torch.randn(shape, generator=RNG, dtype=torch.float64)


INPUTS, STEPS = draw_normal(2, 6, SIZE)
GRID = OutputGrid((1, SIDE, SIDE), torch.zeros(3, SIZE).long(), 2, is_periodic=False)
CONVOLUTION = ConvolutionStage.initialize(GRID, INPUTS, INPUTS).add_step(0.05 * draw_normal(26))
KNOTS = torch.linspace(-2, 2, 9).double()
SPLINE = BSplineStage(-1.5, 1.5, KNOTS.tanh())
DCT = BlockDctOperator.from_sides(4, SIDE, torch.device("cpu"))
INDICES = torch.randint(SIZE, (20, 3), generator=RNG)
STAGES = [
    SPLINE,
    CONVOLUTION,
    ClipStage(-1.0, 1.0),
    ScaleStage(draw_normal(SIZE), draw_normal(SIZE)),
    ElementaryFunctionStage(torch.arange(SIZE) % 5),
    PowerStage(0.0, 2.0),
    PowerStage(0.5, 2.0),
    MonotoneSplineStage(KNOTS, KNOTS.exp()),
    PerOutputSplineStage(KNOTS.expand(SIZE, -1), draw_normal(SIZE, 9)),
    ModulusStage(torch.ones(SIZE // 2), is_squared=False),
    LogarithmStage(),
    PhaseWrapStage(),
    LinearStage(DCT),
    LinearStage(InverseBlockDctOperator(DCT)),
    LinearStage(GatherOperator(INDICES.flatten(), SIZE)),
    LinearStage(WeightedSumOperator(INDICES, draw_normal(20, 3), SIZE)),
    LinearStage(FourierSumOperator((SIDE, SIDE), draw_normal(7, 2))),
]


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
def test_a_stage_after_another_has_the_derivatives_of_its_outputs(stage):
    model = Model((CONVOLUTION, stage))
    outputs, jacobian = model.linearize(INPUTS)
    expected = (model.predict(INPUTS + 1e-7 * STEPS) - model.predict(INPUTS - 1e-7 * STEPS)) / 2e-7
    torch.testing.assert_close(outputs, model.predict(INPUTS))
    torch.testing.assert_close(jacobian.apply(STEPS), expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        (jacobian.apply_adjoint(expected) * STEPS).sum(), expected.square().sum(), rtol=1e-6, atol=0
    )
    assert model.predict(INPUTS.float()).dtype == torch.float32


@pytest.mark.parametrize(
    "stage", [SPLINE, *CONVOLUTION.list_variants(INPUTS)[::2]], ids=lambda stage: stage.name
)
def test_parameter_derivatives_match_finite_differences(stage):
    derivatives = stage.differentiate_parameters(INPUTS[:1])
    step = draw_normal(len(derivatives))
    forward, backward = (stage.add_step(size * step).apply(INPUTS[:1])[0] for size in (1e-4, -1e-4))
    torch.testing.assert_close(step @ derivatives, (forward - backward) / 2e-4)


@pytest.mark.parametrize("stage", [SPLINE, CONVOLUTION], ids=lambda stage: stage.name)
def test_increasing_capacity_preserves_the_outputs(stage):
    larger = stage.increase_capacity(INPUTS)
    assert larger.get_parameters()[0].numel() > stage.get_parameters()[0].numel()
    torch.testing.assert_close(larger.apply(INPUTS), stage.apply(INPUTS), atol=2e-3, rtol=0)


def test_the_joint_fit_refines_stages_before_fixed_ones():
    fixed = ModulusStage(torch.ones(SIZE // 2), is_squared=False)
    data = TrainingData(
        INPUTS, Model((SPLINE, CONVOLUTION, fixed)).predict(INPUTS), torch.full((SIZE // 2,), 100.0)
    )
    initial = (
        replace(SPLINE, coefficients=KNOTS / 2),
        ConvolutionStage.initialize(GRID, INPUTS, INPUTS),
        fixed,
    )
    assert compute_loss(fit_jointly(initial, data), data) < 1e-3 < 1 < compute_loss(initial, data)
    assert fit_jointly((fixed,), data) == (fixed,)
