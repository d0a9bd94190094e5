"""The queries of a single-index model: a test for that structure, and Jacobians for its projections."""

from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.finite_differences import count_queries
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.models.dataset import Dataset, Linearization
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.models.normalization import Normalization
from zoapmc.models.stages.single_index import select_largest_gradients
from zoapmc.numerics.linalg import draw_normal
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import Probes, QueryDesign

TEST_DIRECTION_COUNT = 3
MAX_PARALLEL_SINE = 0.05
MAX_JACOBIAN_COUNT = 10
MIN_RELATIVE_GRADIENT = 0.015
"""A gradient below this fraction of its output's range is mostly curvature, and gives no projection."""


def detect_single_index(
    context: DesignContext, properties: SimulatorProperties
) -> QueryDesign[tuple[bool, JacobianEstimate | None]]:
    """Return whether each output depends on one projection, by comparing derivatives at two points.

    The test takes one batch. It also returns an estimate of rank 0, at the first point that succeeds.
    """
    problem, margin = context.problem, properties.random_step_size or properties.step_size
    draws = draw_prior_points(problem, 3 if problem.sampling_settings.is_expensive else 18, context.rng)
    centers = torch.lerp(draws[2:].mean(0), draws[:2], 0.4)  # a symmetric simulator is flat at the mean
    centers = problem.project_to_interior(centers, margin, properties.in_training_range)
    directions = draw_normal(centers[0].expand(TEST_DIRECTION_COUNT, -1), context.rng)
    steps = directions / torch.stack(list(map(problem.unknown.compute_feature_derivatives, centers)))[:, None]
    lengths = properties.basis_step_size / steps.abs().amax(2, keepdim=True)
    offsets = [0 * steps[:, :1], lengths * steps, *[-lengths * steps] * properties.is_central]
    points = centers[:, None] + torch.cat(offsets, 1)
    outputs = (yield Probes(points.flatten(0, 1))).unflatten(0, points.shape[:2])
    forward, backward = outputs[:, 1:].tensor_split([TEST_DIRECTION_COUNT], 1)
    changes = forward - (backward if properties.is_central else outputs[:, :1])
    derivatives = (changes / lengths * properties.inverse_noise_std).nan_to_num(0)
    if not len(rows := (~outputs[:, 0, 0].isnan()).nonzero()[:, 0]):
        return False, None
    estimate = yield from JacobianEstimator(context).start(centers[rows[0]], properties, outputs[rows[0], 0])
    return are_parallel(*derivatives), estimate


def are_parallel(first: Tensor, second: Tensor) -> bool:
    """Return True if derivatives of shape (directions, m) differ only by a factor for each output."""
    norms = first.norm(dim=0) * second.norm(dim=0)
    is_nonzero = norms > 1e-6 * norms.max()
    cosines = (first * second).sum(0)[is_nonzero] / norms[is_nonzero]
    return (
        bool(is_nonzero.any()) and float((1 - cosines.square() < MAX_PARALLEL_SINE**2).double().mean()) > 0.9
    )


def measure_missing_projections(
    context: DesignContext, properties: SimulatorProperties, prior_outputs: Tensor
) -> QueryDesign[tuple[Linearization, ...]]:
    """Return the dataset's Jacobians, with more while some output that varies is flat in all of them.

    `prior_outputs`, at draws of the prior, give each output's range. A poor model's samples would inflate it.
    """
    dataset, estimator = context.get_dataset().drop_failures(), JacobianEstimator(context)
    query_count = count_queries(context, properties, context.problem.input_size)
    while 0 < len(dataset.linearizations) < MAX_JACOBIAN_COUNT and context.budget.remaining > query_count:
        if (row := _find_most_informative_row(context, dataset, prior_outputs)) is None:
            break
        estimate = yield from estimator.start(dataset.points[row], properties, dataset.outputs[row])
        linearization = (yield from estimator.complete(estimate)).to_linearization()
        dataset = replace(dataset, linearizations=(*dataset.linearizations, linearization))
    return dataset.linearizations


def _find_most_informative_row(context: DesignContext, dataset: Dataset, prior_outputs: Tensor) -> int | None:
    """Return the query at which most of the outputs that have been flat so far take new values."""
    normalization = Normalization.fit(context.problem, dataset, None)
    data, targets = normalization.build_training_data(dataset), normalization.to_targets(prior_outputs)
    ranges = (targets - targets.median(0).values).abs().quantile(0.9, dim=0).clamp(min=1e-3)
    is_flat = select_largest_gradients(data.linearizations).norm(dim=0) < MIN_RELATIVE_GRADIENT * ranges
    gaps = torch.stack([(data.targets - each.output).abs() for each in data.linearizations]).amin(0)
    count, row = (gaps[:, is_flat] > 0.3).sum(1).max(0)
    return int(row) if count else None
