"""Detects a simulator that is local and translation invariant, and trains a convolutional network on it.

Each query then gives thousands of training examples, so a few dozen suffice.
"""

import torch

from zoapmc.identification.augmentation import query_augmented_images
from zoapmc.identification.context import DetectionContext
from zoapmc.identification.output_layout import detect_output_grid
from zoapmc.identification.probing import compute_whitened_rms
from zoapmc.models.model import Model
from zoapmc.models.residuals import conv_net
from zoapmc.models.residuals.conv_net import ConvNetResidual
from zoapmc.queries import QueryDesign

TARGET_EXAMPLE_COUNT = 300_000
"""The number of outputs that the first queries should give."""
MIN_QUERY_COUNT = 32
MAX_QUERY_COUNT = 160
EXTRA_DRAW_COUNT = 4
VALIDATION_COUNT = 8
INITIAL_STEP_COUNT = 1500
TARGET_SQUARED_ERROR = 0.05
"""The mean squared training error, in noise units, at which the initial steps suffice."""
MAX_RELATIVE_ERROR = 0.2
"""The largest acceptable error at the prior's draws, over the outputs' standard deviation."""


def detect_local_network(context: DetectionContext) -> QueryDesign[Model | None]:
    context.budget.require(MIN_QUERY_COUNT + VALIDATION_COUNT)
    if not (grid := (yield from detect_output_grid(context))):
        return None
    count = min(
        TARGET_EXAMPLE_COUNT // context.problem.output_size, MAX_QUERY_COUNT, context.budget.remaining / 2
    )
    context.budget.announce(count, f"each output depends on the pixels within {grid.radius} of it")
    sources = torch.cat([context.points, context.draw_prior(EXTRA_DRAW_COUNT)])
    data = yield from query_augmented_images(context, grid.shape, sources, max(int(count), MIN_QUERY_COUNT))
    if len(data.inputs) < MIN_QUERY_COUNT // 2:
        return None
    residual = ConvNetResidual.initialize(grid, data.targets, context.rng).train(
        data, INITIAL_STEP_COUNT, context.rng
    )
    error = compute_whitened_rms(context, residual.apply(context.points) - context.outputs)
    if not error < MAX_RELATIVE_ERROR * compute_whitened_rms(
        context, context.outputs - residual.output_offset
    ):
        return None
    # More training costs far less than samples that must be drawn again.
    errors = residual.apply(data.inputs[:VALIDATION_COUNT]) - data.targets[:VALIDATION_COUNT]
    if (
        compute_whitened_rms(context, errors) ** 2
        >= TARGET_SQUARED_ERROR + context.properties.relative_noise_std**2
    ):
        residual = residual.train(data, conv_net.REFIT_STEP_COUNT, context.rng)
    return Model((), residual)


def refine_local_network(context: DetectionContext, model: Model) -> QueryDesign[Model]:
    """Add augmentations of the newest samples to the dataset, for `Model.refit`."""
    assert isinstance(model.residual, ConvNetResidual)
    if count := int(min(MIN_QUERY_COUNT, context.budget.remaining / 2)):
        sources = context.points[-VALIDATION_COUNT:]
        yield from query_augmented_images(context, model.residual.grid.shape, sources, count)
    return model
