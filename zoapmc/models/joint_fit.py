"""The joint least-squares fit of the parameters of all stages of a chain, by Levenberg-Marquardt.

The loss and its gradient use every query. The Gauss-Newton matrix uses a few queries in each iteration, and
is averaged over recent iterations, so its cost does not grow with the dataset.
"""

import math
from functools import partial

import torch
from torch import Tensor

from zoapmc.models.stage import Stage
from zoapmc.models.stages.trainable import TrainableStage
from zoapmc.models.training_data import TrainingData
from zoapmc.numerics.least_squares import LevenbergMarquardt, Trial
from zoapmc.operators.autograd import RowwiseJacobian

TARGET_LOSS = 1e-4
"""The mean squared error, in noise units, at which the fit stops."""
MAX_ITERATIONS = 60
STAGNATION_WINDOW = 5
MAX_STAGNANT_RATIO = 0.9
"""The fit stops when STAGNATION_WINDOW iterations leave more than this fraction of the loss."""
MAX_JACOBIAN_OUTPUTS = 4096
"""The outputs whose derivatives one iteration computes, unless a single query has more."""
INITIAL_DAMPING = 1e-2
MIN_DAMPING = 1e-10
MAX_TRIAL_COUNT = 20
OPTIMIZER = LevenbergMarquardt(rejection_factor=5.0)


def fit_jointly(stages: tuple[Stage, ...], data: TrainingData) -> tuple[Stage, ...]:
    """Refine the stages' parameters to minimise the weighted squared error on `data`."""
    sizes = [parameter.numel() for stage in stages for parameter in stage.get_parameters()]
    if not sizes:
        return stages
    loss = compute_loss(stages, data)[None]
    losses, damping, gram = [float(loss)], torch.full_like(loss, INITIAL_DAMPING), None
    while not _has_converged(losses):
        newest = _estimate_gram(stages, data, len(losses))
        gram = (
            newest if gram is None or _count_jacobian_rows(data) == len(data.inputs) else (gram + newest) / 2
        )
        # One scale for each tensor: entries that the data hardly determine then stay as they are.
        scales = torch.cat([block.mean().expand(len(block)) for block in gram.diagonal().split(sizes)])
        scales = scales.clamp(min=MIN_DAMPING * float(scales.max()))
        evaluate = partial(_evaluate_step, stages, data, gram, scales, _compute_gradient(stages, data))
        start = Trial(torch.zeros_like(scales)[None], loss, loss, damping)
        step, loss, _, damping = OPTIMIZER.take_step(start, evaluate, MAX_TRIAL_COUNT)
        if not bool(step.any()):
            break
        stages = _add_step(stages, step[0])
        damping = (damping / OPTIMIZER.rejection_factor).clamp(min=MIN_DAMPING)
        losses.append(float(loss))
    return stages


def _evaluate_step(
    stages: tuple[Stage, ...],
    data: TrainingData,
    gram: Tensor,
    scales: Tensor,
    gradient: Tensor,
    damping: Tensor,
) -> Trial:
    step = torch.linalg.solve_ex(gram + damping * scales.diag(), -gradient / 2).result
    loss = compute_loss(_add_step(stages, step), data)[None]
    return Trial(step[None], loss, loss, damping)


def compute_loss(stages: tuple[Stage, ...], data: TrainingData) -> Tensor:
    """Return the chain's mean squared error on `data`, in noise units."""
    outputs = data.inputs
    for stage in stages:
        outputs = stage.apply(outputs)
    return ((outputs - data.targets) * data.weights).square().mean()


def _has_converged(losses: list[float]) -> bool:
    earlier = losses[-1 - STAGNATION_WINDOW] if len(losses) > STAGNATION_WINDOW else math.inf
    return not TARGET_LOSS < losses[-1] <= MAX_STAGNANT_RATIO * earlier or len(losses) > MAX_ITERATIONS


def _count_parameters(stage: Stage) -> int:
    return sum(parameter.numel() for parameter in stage.get_parameters())


def _add_step(stages: tuple[Stage, ...], step: Tensor) -> tuple[Stage, ...]:
    """Return the stages with the flat `step` added to their parameters."""
    pairs = zip(stages, step.split(list(map(_count_parameters, stages))), strict=True)
    return tuple(
        stage.add_step(piece) if isinstance(stage, TrainableStage) else stage for stage, piece in pairs
    )


def _compute_gradient(stages: tuple[Stage, ...], data: TrainingData) -> Tensor:
    with torch.enable_grad():
        step = data.inputs.new_zeros(sum(map(_count_parameters, stages))).requires_grad_()
        return torch.autograd.grad(compute_loss(_add_step(stages, step), data), step)[0]


def _count_jacobian_rows(data: TrainingData) -> int:
    return min(max(MAX_JACOBIAN_OUTPUTS // len(data.weights), 1), len(data.inputs))


def _estimate_gram(stages: tuple[Stage, ...], data: TrainingData, iteration: int) -> Tensor:
    """Return the mean of JᵀJ over the outputs of the queries whose turn it is in `iteration`."""
    count = _count_jacobian_rows(data)
    indices = [(iteration * count + offset) % len(data.inputs) for offset in range(count)]
    jacobian = torch.cat(
        [_compute_jacobian(stages, data.inputs[index, None]) * data.weights for index in indices], 1
    )
    return jacobian @ jacobian.T / jacobian.shape[1]


def _compute_jacobian(stages: tuple[Stage, ...], row: Tensor) -> Tensor:
    """Return the derivatives of the outputs for one `row`, of shape (parameters, m), by forward mode."""
    blocks: list[Tensor] = []
    for stage in stages:
        outputs, operator = stage.linearize(row)
        if blocks:
            tangents = torch.cat(blocks)
            if isinstance(operator, RowwiseJacobian):  # it takes one tangent for each row
                operator = stage.linearize(row.expand_as(tangents))[1]
            blocks = [operator.apply(tangents)]
        if isinstance(stage, TrainableStage):
            blocks.append(stage.differentiate_parameters(row))
        row = outputs
    return torch.cat(blocks)
