"""Detects a chain of local stages on one image, such as a blur, a saturating sensor and another blur.

Each chain starts near the identity. Rounds of the joint fit alternate with choices of boundary modes and with
increases of the stages' capacity.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.identification.augmentation import query_augmented_images
from zoapmc.identification.context import DetectionContext
from zoapmc.identification.output_layout import detect_output_grid
from zoapmc.identification.probing import compute_whitened_rms
from zoapmc.models.joint_fit import compute_loss, fit_jointly
from zoapmc.models.model import Model
from zoapmc.models.output_grid import OutputGrid
from zoapmc.models.stage import Stage
from zoapmc.models.stages.b_spline import BSplineStage
from zoapmc.models.stages.convolution import ConvolutionStage
from zoapmc.models.stages.flat_field import FlatFieldStage
from zoapmc.models.stages.linear import LinearStage
from zoapmc.models.stages.pointwise import ScaleStage
from zoapmc.models.stages.trainable import TrainableImageStage
from zoapmc.models.training_data import TrainingData
from zoapmc.operators.gather import GatherOperator
from zoapmc.queries import QueryDesign

Initializer = Callable[[OutputGrid, Tensor, Tensor], TrainableImageStage]
BASE_CHAIN = ConvolutionStage.initialize, BSplineStage.initialize, ConvolutionStage.initialize
CHAINS: tuple[tuple[Initializer, ...], ...] = (
    BASE_CHAIN,
    (ConvolutionStage.regress, *BASE_CHAIN[1:]),
    (FlatFieldStage.initialize, *BASE_CHAIN),
)
"""In the order in which they are fitted, all to the same queries."""
TARGET_EXAMPLE_COUNT = 12_000
"""The number of outputs that the queries should give."""
MIN_QUERY_COUNT = 8
MAX_QUERY_COUNT = 32
CONTRAST_GAIN = 1.3
"""The queries exceed the contrast of the prior's draws, so that a spline need not extrapolate at samples."""
MAX_ROUNDS = 5
MAX_STAGNANT_RATIO = 0.6
"""A round that leaves more than this fraction of the loss is the last."""
TARGET_SQUARED_ERROR = 1e-3
MAX_SQUARED_ERROR = 0.05
"""In noise units, beyond simulator noise: where the rounds stop, and where a chain is rejected."""


def detect_image_chain(context: DetectionContext) -> QueryDesign[Model | None]:
    """Return the first of CHAINS that predicts the context's outputs, which it is not fitted to."""
    grid = yield from detect_output_grid(context)
    if not grid or grid.shape[0] > 1 or grid.channel_count > 1:
        return None
    count = min(max(TARGET_EXAMPLE_COUNT // context.problem.output_size, MIN_QUERY_COUNT), MAX_QUERY_COUNT)
    context.budget.announce(count, f"each output depends on the pixels within {grid.radius} of it")
    amplified = context.points.mean() + CONTRAST_GAIN * (context.points - context.points.mean())
    sources = context.problem.project_to_interior(amplified, 0, in_training_range=True)
    data = yield from query_augmented_images(context, grid.shape, sources, count)
    noise_variance = context.properties.relative_noise_std**2
    for initializers in CHAINS if len(data.inputs) >= count / 2 else ():
        model = Model(_fit_chain(_initialize_chain(initializers, grid, data), grid, data, noise_variance))
        error = compute_whitened_rms(context, model.predict(context.points) - context.outputs)
        if error**2 <= MAX_SQUARED_ERROR + 2 * noise_variance:
            return model
    return None


def _initialize_chain(
    initializers: tuple[Initializer, ...], grid: OutputGrid, data: TrainingData
) -> tuple[Stage, ...]:
    """Return the initial stages, followed by those that select the outputs and hold masked ones constant."""
    stages: list[Stage] = []
    inputs = data.inputs
    for initialize in initializers:
        stages.append(initialize(grid, inputs, data.targets))
        inputs = stages[-1].apply(inputs)
    if not torch.equal(grid.flat_indices, torch.arange(inputs.shape[1], device=inputs.device)):
        stages.append(LinearStage(GatherOperator(grid.flat_indices, inputs.shape[1])))
    if bool((is_constant := (data.targets == data.targets[0]).all(0)).any()):
        stages.append(ScaleStage(~is_constant, data.targets[0] * is_constant))
    return tuple(stages)


def _fit_chain(
    stages: tuple[Stage, ...], grid: OutputGrid, data: TrainingData, noise_variance: float
) -> tuple[Stage, ...]:
    """Return `stages` fitted to `data`.

    The first fit leaves out the image's border, where wrong boundary modes would bias it.
    """
    positions, sides = grid.positions[:2].T, grid.positions.new_tensor(grid.shape[1:])
    is_interior = (positions.minimum(sides - 1 - positions) >= (sides // 4).clamp(max=grid.radius)).all(1)
    stages = fit_jointly(stages, replace(data, weights=data.weights * is_interior))
    for _ in range(MAX_ROUNDS):
        if (loss := float(compute_loss(stages, data))) < TARGET_SQUARED_ERROR + noise_variance:
            break
        stages = fit_jointly(_adapt_stages(stages, data), data)
        if not float(compute_loss(stages, data)) < MAX_STAGNANT_RATIO * loss:
            break
    return stages


def _adapt_stages(stages: tuple[Stage, ...], data: TrainingData) -> tuple[Stage, ...]:
    """Replace each trainable stage in turn by its best variant, with more capacity."""
    inputs: Tensor = data.inputs
    for index, stage in enumerate(stages):
        if isinstance(stage, TrainableImageStage):
            variants = stage.increase_capacity(inputs).list_variants(inputs)
            chains = ((*stages[:index], variant, *stages[index + 1 :]) for variant in variants)
            stages = min(chains, key=lambda chain: float(compute_loss(chain, data)))
        inputs = stages[index].apply(inputs)
    return stages
