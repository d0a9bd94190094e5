"""Linearisations at the posterior's modes, blended by distance."""

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.dataset import Linearization
from zoapmc.models.stage import Stage
from zoapmc.models.training_data import TrainingData


@stored
class LocalLinearStage(Stage):
    linearizations: tuple[Linearization, ...]

    @property
    def name(self) -> str:
        return "jacobian"

    def apply(self, inputs: Tensor) -> Tensor:
        outputs = [
            torch.addmm(each.output, inputs - each.point, each.jacobian) for each in self.linearizations
        ]
        if len(outputs) == 1:
            return outputs[0]
        points = torch.stack([each.point for each in self.linearizations])
        squared_distances = (inputs - points[:, None]).square().sum(2)
        weights = (-8 * squared_distances / torch.pdist(points).min().square()).softmax(0)
        return (weights[..., None] * torch.stack(outputs)).sum(0)


def fit_local_linear(data: TrainingData) -> tuple[Stage, ...]:
    """Return the chain, which is empty if no search has found a mode."""
    return (LocalLinearStage(data.mode_linearizations),) if data.mode_linearizations else ()
