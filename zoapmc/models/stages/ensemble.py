"""The linear regression of an ensemble's outputs on its members."""

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Stage


@stored
class EnsembleStage(Stage):
    members: Tensor
    outputs: Tensor

    @property
    def name(self) -> str:
        return "ensemble"

    def apply(self, inputs: Tensor) -> Tensor:
        mean, mean_output = self.members.mean(0), self.outputs.mean(0)
        weights: Tensor = (inputs.double() - mean) @ torch.linalg.pinv(self.members - mean)
        return mean_output + weights @ (self.outputs - mean_output)
